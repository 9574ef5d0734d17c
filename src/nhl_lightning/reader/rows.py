"""Make sure that each row of a layer belongs to one input, and to no other."""

from collections.abc import Callable

import torch
from torch import Tensor

from nhl_lightning.ladder import LadderError
from nhl_lightning.reader.checks import Check, differs
from nhl_lightning.reader.cut import Cut

_TRIAL_ROWS = 8
_TOLERANCE = 1e-4
# A solver that stops on the whole batch's residual stops elsewhere on a part of it.
_SOLVER_TOLERANCE = 5e-2


def dependent_rows(detail: str = "") -> LadderError:
    return LadderError(
        f"The model's rows depend on each other, or are random even in eval mode{detail}. Batch "
        "statistics, a hard-coded batch size and dropout that ignores `training` all do this. "
        "Put the samples on the first axis, and watch a part that treats each one alone."
    )


def check_rows(
    whole: Cut, probe: Tensor, cut: Callable[[Tensor], Cut], branches: bool
) -> tuple[list[Check], list[Tensor]]:
    """Run a few inputs alone and compare. Also says which layers list their rows token by token."""
    count = min(_TRIAL_ROWS, len(probe) // 2)
    # From the middle, since a recurrence along the rows would leave the first ones alone.
    chosen = slice((len(probe) - count + 1) // 2, (len(probe) + count + 1) // 2)
    try:
        part = cut(probe[chosen])
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise dependent_rows(f" ({count} rows alone gave: {error})") from error
    solved = branches and any(site.tied for site in whole.sites)
    tolerance = _SOLVER_TOLERANCE if solved else _TOLERANCE
    if len(part.sites) != len(whole.sites):
        raise dependent_rows()
    checks, token_major = [], []
    for ours, theirs in zip(whole.sites, part.sites, strict=True):
        everything, some = ours.before.features(), theirs.before.features()
        if everything.numel() * count != some.numel() * len(probe) or len(some) % count:
            raise dependent_rows()
        width = everything.shape[1]
        by_input = everything.reshape(len(probe), -1, width)[chosen].reshape(-1, width)
        by_token = everything.reshape(-1, len(probe), width)[:, chosen].reshape(-1, width)
        token_major.append(differs(some, by_input, tolerance))
        checks.append(Check(token_major[-1] & differs(some, by_token, tolerance), dependent_rows()))
    return checks, token_major


def in_input_order(rows: Tensor, inputs: int, token_major: Tensor | None) -> Tensor:
    """Rows with all the tokens of one input together."""
    if token_major is None or len(rows) == inputs:
        return rows
    regrouped = rows.reshape(-1, inputs, rows.shape[1]).transpose(0, 1).reshape(rows.shape)
    return regrouped.where(token_major, rows)
