"""Gather a sharded model into a plain one, which one rank can run alone."""

from typing import Any

from torch import Tensor, nn

from nhl_lightning._compat.modules import unsharded, whole_parameters
from nhl_lightning.probe.guard import untracked
from nhl_lightning.tracker.paths import is_within


def gathered(wrapped: nn.Module, owner: str) -> nn.Module:
    """A stand-in with whole copies of the weights under `owner`. Every rank must call this.

    No code of the user's runs here, so a model that fails on one rank cannot strand the others.
    """
    copies: dict[Tensor, nn.Parameter] = {}

    def whole(name: str, parameter: Any) -> Any:
        if parameter is not None and is_within(name, owner) and parameter not in copies:
            values = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
            copies[parameter] = nn.Parameter(values.clone(), parameter.requires_grad)
        return copies.get(parameter, parameter)

    with untracked(), whole_parameters(wrapped):
        plain: nn.Module = unsharded(wrapped, whole)
    return plain
