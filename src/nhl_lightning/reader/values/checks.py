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
from torch.nn.functional import linear

from nhl_lightning.functional.precision import moved
from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.ladder import number_of, numbered_part
from nhl_lightning.probe.probe import not_finite_error
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.layers.architecture import Architecture, HiddenLayer
from nhl_lightning.reader.layers.naming import PER_NEURON
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.wiring import WiredLink

_ROWS, _NEURONS = 16, 32
_TOLERANCE = 1e-5


class Check(NamedTuple):
    scalars: Sequence[Tensor]
    #: Takes the scalars as numbers.
    fails: Callable[..., bool]
    error: Exception
    #: The named part that a failure leaves out. Without one, it is raised.
    part: str | None = None
    #: Why the part is then left out, as a clause.
    reason: str = "as read, it did not give the values that the model computed"


class Settled(NamedTuple):
    numbers: list[float]
    #: By part, why it must be left out.
    failed: dict[str, str]


def settle(checks: Sequence[Check], values: Sequence[Tensor] = ()) -> Settled:
    """Raise the error of the first check that fails; else return the values as numbers."""
    pending = stacked(checks, values)
    return judged(checks, pending.tolist() if len(pending) else [])


def stacked(checks: Sequence[Check], values: Sequence[Tensor]) -> Tensor:
    """What `settle` moves to the host."""
    tensors = [*(scalar for check in checks for scalar in check.scalars), *values]
    if len({tensor.device for tensor in tensors}) > 1:
        tensors = [moved(tensor, tensors[-1].device) for tensor in tensors]
    return torch.stack(tensors) if tensors else torch.empty(0, device="cpu")


def judged(checks: Sequence[Check], on_host: list[float]) -> Settled:
    """The rest of `settle`, for a caller that has moved the `stacked` values itself."""
    numbers = iter(on_host)
    failed: dict[str, str] = {}
    for check in checks:
        if check.fails(*islice(numbers, len(check.scalars))):
            if check.part is None:
                raise check.error
            failed.setdefault(check.part, check.reason)
    return Settled(list(numbers), failed)


def check_finite(values: Tensor, error: Exception) -> Check:
    ends = torch.aminmax(values) if values.is_floating_point() else ()
    return Check(ends, lambda *numbers: not all(map(math.isfinite, numbers)), error)


def check_inputs(found: Architecture, arguments: Sequence[Node]) -> list[Check]:
    """Fails on NaN or inf in the probe if it reaches a layer: a model may fill missing cells."""
    given = [
        node.value for node in arguments if node.value.is_floating_point() and node.value.numel()
    ]
    error = not_finite_error("inputs")
    if not given:
        return []
    if found.chain and found.chain[0].source.node in arguments:
        return [check_finite(found.chain[0].source.node.value, error)]
    first = (wired for wired in (*found.chain, *found.weights.values()) if wired.role == "first")
    last = max((layer.before.node for layer in found.hidden.values()), key=lambda node: node.order)
    reached = [node.value for node in {last, *(wired.source.node for wired in first)}]

    def fails(*ends: float) -> bool:
        ranges = list(zip(ends[::2], ends[1::2], strict=True))
        # Zeros and -inf make a mask that is added to attention scores.
        bad = [not all(map(math.isfinite, pair)) and pair != (-math.inf, 0) for pair in ranges]
        return any(bad[: len(given)]) and any(bad[len(given) :])

    ends = [end for values in (*given, *reached) for end in torch.aminmax(values.detach())]
    return [Check(ends, fails, error)]


def check_close(found: Tensor, expected: Tensor, tolerance: float, error: Exception) -> Check:
    """Passes where a value is NaN: a diverged model is still read rightly."""
    scalars = torch.dist(found, expected), vector_norm(expected)
    return Check(scalars, lambda distance, norm: distance > tolerance * norm, error)


@torch.inference_mode()
def check_architecture(found: Architecture, by_position: set[Signal], samples: int) -> list[Check]:
    """Every link and activation, since a zero readout would hide a fault from the output.

    `by_position` holds the signals that list every sample's first position first.
    """
    samples_of: dict[tuple[Signal, int], Tensor] = {}

    def sampled(signal: Signal, aligned: bool) -> Tensor:
        key = signal, samples if aligned and signal in by_position else 1
        if key not in samples_of:
            samples_of[key] = _sampled(*key)
        return samples_of[key]

    checks = []
    for part, layer in found.hidden.items():
        if layer.activation is not PER_NEURON and layer.before != layer.after:
            check = _check_activation(
                part, layer, sampled(layer.before, True), sampled(layer.after, True)
            )
            checks.append(check._replace(part=part if number_of(part) is None else None))
    chain = {numbered_part(number): wired for number, wired in enumerate(found.chain, 1)}
    for part, wired in (chain | found.weights).items():
        if wired.op.name in ops.CONVOLUTIONS:
            check = _check_convolution(part, wired)
        else:
            # Outside a chain, a layer's two ends always have their rows in one order.
            ends = sampled(wired.source, part in chain), sampled(wired.result, part in chain)
            check = _check_link(part, wired, *ends)
        checks.append(check._replace(part=None if part in chain else part))
    return checks


def _sampled(signal: Signal, interleaved: int) -> Tensor:
    """Evenly spaced rows, counted sample by sample although so many samples are `interleaved`."""
    rows, (width, later) = _sample(signal.rows, _ROWS), signal.axis
    if later == interleaved == 1:
        return signal.features()[rows].contiguous()
    # Picked before they are rearranged, which would copy them all.
    values, positions = signal.node.value.reshape(-1, width, later), signal.rows // interleaved
    picked = torch.arange(0, signal.rows, rows.step, device=values.device)
    picked = picked % positions * interleaved + picked // positions
    return values[picked // later, :, picked % later]


def _sample(size: int, most: int) -> slice:
    return slice(0, None, -(-size // most))


def _check_activation(part: str, layer: HiddenLayer, before: Tensor, after: Tensor) -> Check:
    size = after.numel()

    def fails(distance: float, norm: float) -> bool:
        # Absolute as well: far in the tails, two spellings of one function differ by rounding.
        return distance > _TOLERANCE * (norm + math.sqrt(size))

    after = after if layer.gain == 1 else after / layer.gain
    scalars = torch.dist(layer.activation(before.to(after.device)), after), vector_norm(after)
    return Check(scalars, fails, _mismatch("activation function", part))


def _check_link(part: str, wired: WiredLink, before: Tensor, after: Tensor) -> Check:
    link, neurons = wired.link, _sample(after.shape[1], _NEURONS)
    after = wired.outputs(after)[:, neurons].to(link.matrix.device)
    before, weight = wired.inputs(before).to(after), link.weight_rows(neurons).to(after.dtype)
    found = linear(before, weight)
    found = found if link.bias is None else found + link.bias[neurons]
    return _check_sums(part, found, after, before, weight)


def _check_convolution(part: str, wired: WiredLink) -> Check:
    """On one sample."""
    op, link = wired.op, wired.link
    shape, transposed = op.args[1].shape, op.args[6]
    weight = link.weight
    if transposed:
        kernels = weight.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1)
    else:
        kernels = weight.reshape(shape)
    before = wired.inputs(_first_sample(wired.source, op.args[0].shape).to(weight))
    found = torch.convolution(before, kernels, link.bias, *op.args[3:9])
    after = _first_sample(wired.result, op.shape).to(found)
    # A patch holds each value of the input once for each entry of the kernel.
    return _check_sums(part, found, after, before, weight, math.prod(shape[2:]))


def _first_sample(signal: Signal, shape: torch.Size) -> Tensor:
    """As (1, channels, pixels...), for a batch of this shape."""
    return signal.by_sample(shape[0])[:1].mT.reshape(1, *shape[1:])


def _check_sums(
    part: str, found: Tensor, after: Tensor, before: Tensor, weight: Tensor, uses: int = 1
) -> Check:
    spread = math.sqrt(uses / weight.shape[1])

    def fails(distance: float, after: float, before: float, weight: float) -> bool:
        # Rounding follows the size of the terms, not of their sum, which may cancel to nothing.
        return distance > _TOLERANCE * (after + weight * before * spread)

    scalars = torch.dist(found, after), *map(vector_norm, (after, before, weight))
    return Check(scalars, fails, _mismatch("weight and bias", part))


def _mismatch(what: str, part: str) -> LadderError:
    return LadderError(
        f"The {what} of {part.replace('layer_', 'layer ')}, as read, did not give the values that "
        "the model computed. The model may reorder its rows between layers, or change tensors "
        "outside torch. Watch a part of it."
    )
