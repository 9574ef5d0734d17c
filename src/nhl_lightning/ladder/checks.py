"""Checks whose numbers stay on the device until `settle`, so that all cost one transfer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from nhl_lightning.functional.precision import moved


@dataclass
class Check:
    scalars: Sequence[Tensor]
    #: Takes the scalars as numbers.
    fails: Callable[..., bool]
    error: Exception
    #: The named part that a failure leaves out. Without one, it is raised.
    part: str | None = None
    #: Why the part is then left out, as a clause.
    reason: str = "as read, it did not give the values that the model computed"
    #: Until `settle` has set this, readings that skip their checks repeat this one.
    has_passed: bool = False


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
        check.has_passed = not check.fails(*islice(numbers, len(check.scalars)))
        if not check.has_passed:
            if check.part is None:
                raise check.error
            failed.setdefault(check.part, check.reason)
    return Settled(list(numbers), failed)


def check_finite(values: Tensor, error: Exception) -> Check:
    ends = torch.aminmax(values) if values.is_floating_point() else ()
    return Check(ends, lambda *numbers: not all(map(math.isfinite, numbers)), error)
