"""Gather a sharded model into a plain one, which one rank can run alone."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from nhl_lightning._compat.modules import unsharded, whole_parameters
from nhl_lightning.probe.guard import untracked
from nhl_lightning.tracker.paths import is_within
from nhl_lightning.tracker.subject import named_parameters


def gathered(trainer: Trainer, wrapped: nn.Module, owner: str) -> nn.Module:
    """A stand-in with whole copies of the weights under `owner`. Every rank must call this.

    If one rank fails, it still enters every collective, and then all of them raise.
    """
    copies: dict[Tensor, nn.Parameter | None] = {}
    errors: list[Exception] = []

    def whole(name: str, parameter: Any) -> Any:
        if parameter is None or not is_within(name, owner):
            return parameter
        if parameter not in copies:
            copies[parameter] = None
            try:
                values = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
                # Only rank 0 runs the stand-in.
                if trainer.is_global_zero and not errors:
                    copies[parameter] = nn.Parameter(values.clone(), parameter.requires_grad)
            except Exception as error:
                errors.append(error)
                copies.update(dict.fromkeys(copies))
        return parameter if copies[parameter] is None else copies[parameter]

    # A rank that has no room for a collective's result could not enter it, so that is tried first.
    sizes = [p.nbytes for name, p in named_parameters(wrapped).items() if is_within(name, owner)]
    try:
        needed = 2 * max(sizes, default=0) + sum(sizes) * trainer.is_global_zero
        torch.empty(needed, dtype=torch.uint8, device=trainer.strategy.root_device)
    except Exception as error:
        errors.append(error)
    _raise_together(trainer, errors)
    with untracked(), whole_parameters(wrapped):
        plain: nn.Module = unsharded(wrapped, whole)
    _raise_together(trainer, errors)
    return plain


def _raise_together(trainer: Trainer, errors: list[Exception]) -> None:
    if trainer.strategy.reduce_boolean_decision(bool(errors), all=False):
        raise errors[0] if errors else RuntimeError("Another rank could not gather the weights.")
