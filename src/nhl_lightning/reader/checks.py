"""Test a reading against the recorded values.

Each check stays a tensor on the device until `settle`, so that all of them cost one transfer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from nhl_lightning.ladder import Ladder, LadderError, Link
from nhl_lightning.reader.naming import PER_NEURON

_ROWS = 16
_TOLERANCE = 1e-5


class Check(NamedTuple):
    failed: Bool[Tensor, ""]
    error: Exception


def settle(checks: Sequence[Check], values: Sequence[Tensor] = ()) -> list[float]:
    """Raise the error of the first check that failed; else return the scalars as numbers."""
    tensors = [*(check.failed for check in checks), *values]
    numbers: list[float] = torch.stack(tensors).tolist() if tensors else []
    for check, failed in zip(checks, numbers, strict=False):
        if failed:
            raise check.error
    return numbers[len(checks) :]


def differs(found: Tensor, expected: Tensor, tolerance: float, size: Tensor | float = 0) -> Tensor:
    """False where a value is NaN: a diverged model is still read rightly."""
    return _norm(found - expected) > tolerance * (_norm(expected) + size)


def check_ladder(ladder: Ladder) -> list[Check]:
    """Every link and activation, since a zero readout would hide a fault from the output."""
    rows = slice(0, None, -(-len(ladder.rungs[0].activations) // _ROWS))
    checks = []
    for layer, rung in enumerate(ladder.rungs, 1):
        if rung.activation is not PER_NEURON:
            found = rung.activation(rung.preactivations[rows])
            # Absolute as well: far in the tails, two spellings of one function differ by rounding.
            failed = differs(found, rung.activations[rows], _TOLERANCE, found.numel() ** 0.5)
            checks.append(Check(failed, _mismatch(f"activation function of layer {layer}")))
    befores, afters = (ladder.inputs, *ladder.activations), (*ladder.preactivations, ladder.outputs)
    for layer, (link, before, after) in enumerate(zip(ladder.links, befores, afters, strict=False)):
        failed = _link_differs(link, before[rows], after[rows])
        checks.append(Check(failed, _mismatch(f"weight and bias of layer {layer + 1}")))
    return checks


def _link_differs(link: Link, before: Tensor, after: Tensor) -> Tensor:
    found = link.push(before.to(after.dtype))
    # Rounding follows the size of the terms, not of their sum, which may cancel to nothing.
    size = _norm(found) + _norm(link.row_norms) * _norm(before) / link.fan_in**0.5
    return differs(found if link.bias is None else found + link.bias, after, _TOLERANCE, size)


def _norm(values: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(values)
    return norm


def _mismatch(part: str) -> LadderError:
    return LadderError(
        f"The {part}, as read, did not give the values that the model computed. The model may "
        "reorder its rows between layers, or change tensors outside torch. Watch a part of it."
    )
