"""Test a reading against the recorded values.

The numbers of each check stay on the device until `settle`, so that all of them cost one transfer.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from nhl_lightning.ladder import Ladder, LadderError, Link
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


def check_close(
    found: Tensor, expected: Tensor, tolerance: float, error: Exception, size: float = 0
) -> Check:
    """Passes where a value is NaN: a diverged model is still read rightly."""
    scalars = torch.dist(found, expected), vector_norm(expected)
    return Check(scalars, lambda distance, norm: distance > tolerance * (norm + size), error)


def check_ladder(ladder: Ladder) -> list[Check]:
    """Every link and activation, since a zero readout would hide a fault from the output."""
    rows = _sample(ladder.rungs[0].activations.shape[0], _ROWS)
    checks, befores, afters = [], [ladder.inputs[rows]], []
    for layer, rung in enumerate(ladder.rungs, 1):
        afters.append(rung.preactivations[rows])
        befores.append(rung.activations[rows])
        if rung.activation is not PER_NEURON:
            found = rung.activation(afters[-1])
            error = _mismatch(f"activation function of layer {layer}")
            # Absolute as well: far in the tails, two spellings of one function differ by rounding.
            checks.append(check_close(found, befores[-1], _TOLERANCE, error, found.numel() ** 0.5))
    afters += [ladder.outputs[rows]] if ladder.links else []
    for layer, (link, before, after) in enumerate(zip(ladder.links, befores, afters, strict=False)):
        error = _mismatch(f"weight and bias of layer {layer + 1}")
        neurons = _sample(after.shape[1], _NEURONS)
        checks.append(_check_link(link.only(neurons), before, after[:, neurons], error))
    return checks


def _sample(size: int, most: int) -> slice:
    return slice(0, None, -(-size // most))


def _check_link(link: Link, before: Tensor, after: Tensor, error: Exception) -> Check:
    found = link.push(before.to(after.dtype))
    distance = torch.dist(found if link.bias is None else found + link.bias, after)

    def fails(distance: float, after: float, before: float, weight: float) -> bool:
        # Rounding follows the size of the terms, not of their sum, which may cancel to nothing.
        return distance > _TOLERANCE * (after + weight * before / math.sqrt(link.fan_in))

    return Check([distance, *map(vector_norm, (after, before, link.row_norms))], fails, error)


def _mismatch(part: str) -> LadderError:
    return LadderError(
        f"The {part}, as read, did not give the values that the model computed. The model may "
        "reorder its rows between layers, or change tensors outside torch. Watch a part of it."
    )
