"""Test a reading against the recorded values.

The numbers of each check stay on the device until `settle`, so that all of them cost one transfer.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from nhl_lightning.ladder import Activation, Ladder, LadderError, Link
from nhl_lightning.reader.naming import PER_NEURON

_ROWS, _NEURONS = 16, 32
_TOLERANCE = 1e-5


class Check(NamedTuple):
    scalars: Sequence[Tensor]
    #: Takes the scalars as numbers.
    fails: Callable[..., bool]
    error: Exception


def settle(checks: Sequence[Check], values: Sequence[Tensor] = ()) -> list[float]:
    """Raise the error of the first check that fails; else return the values as numbers."""
    tensors = [*(scalar for check in checks for scalar in check.scalars), *values]
    numbers = iter(torch.stack(tensors).tolist() if tensors else [])
    for check in checks:
        if check.fails(*islice(numbers, len(check.scalars))):
            raise check.error
    return list(numbers)


def check_finite(values: Tensor, error: Exception) -> Check:
    ends = torch.aminmax(values) if values.is_floating_point() else ()
    return Check(ends, lambda *numbers: not all(map(math.isfinite, numbers)), error)


def check_close(found: Tensor, expected: Tensor, tolerance: float, error: Exception) -> Check:
    """Passes where a value is NaN: a diverged model is still read rightly."""
    scalars = torch.dist(found, expected), vector_norm(expected)
    return Check(scalars, lambda distance, norm: distance > tolerance * norm, error)


@torch.inference_mode()
def check_ladder(ladder: Ladder) -> list[Check]:
    """Every link and activation, since a zero readout would hide a fault from the output."""
    rows = _sample(ladder.rungs[0].activations.shape[0], _ROWS)
    signals = [values[rows] for values in (ladder.inputs, *ladder.activations)]
    sums = [values[rows] for values in ladder.preactivations]
    norms = [vector_norm(signal) for signal in signals[1:]]
    checks = [
        _check_activation(n + 1, rung.activation, sums[n], signals[n + 1], norms[n])
        for n, rung in enumerate(ladder.rungs)
        if rung.activation is not PER_NEURON
    ]
    if ladder.links:
        signals[0] = signals[0].to(sums[0].dtype)
        sides = signals, [*sums, ladder.outputs[rows]], [vector_norm(signals[0]), *norms]
        checks += map(_check_link, count(1), ladder.links, *sides)
    return checks


def _sample(size: int, most: int) -> slice:
    return slice(0, None, -(-size // most))


def _check_activation(
    layer: int, activation: Activation, before: Tensor, after: Tensor, after_norm: Tensor
) -> Check:
    def fails(distance: float, norm: float) -> bool:
        # Absolute as well: far in the tails, two spellings of one function differ by rounding.
        return distance > _TOLERANCE * (norm + math.sqrt(after.numel()))

    scalars = torch.dist(activation(before), after), after_norm
    return Check(scalars, fails, _mismatch(f"activation function of layer {layer}"))


def _check_link(layer: int, link: Link, before: Tensor, after: Tensor, norm: Tensor) -> Check:
    def fails(distance: float, after: float, before: float, weight: float) -> bool:
        # Rounding follows the size of the terms, not of their sum, which may cancel to nothing.
        return distance > _TOLERANCE * (after + weight * before / math.sqrt(link.fan_in))

    neurons = _sample(after.shape[1], _NEURONS)
    weight, after = link.weight_rows(neurons).to(after.dtype), after[:, neurons]
    found = linear(before.to(after.dtype), weight)
    distance = torch.dist(found if link.bias is None else found + link.bias[neurons], after)
    scalars = distance, vector_norm(after), norm, vector_norm(weight)
    return Check(scalars, fails, _mismatch(f"weight and bias of layer {layer}"))


def _mismatch(part: str) -> LadderError:
    return LadderError(
        f"The {part}, as read, did not give the values that the model computed. The model may "
        "reorder its rows between layers, or change tensors outside torch. Watch a part of it."
    )
