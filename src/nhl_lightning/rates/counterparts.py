"""Pair the parameters of two sizes of one model."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from nhl_lightning._compat.modules import inner_module
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.modules import Modules

_Member = nn.Module | Tensor


class Counterpart(NamedTuple):
    tensor: Tensor
    #: How many times as many blocks like its own the model has as the base.
    depth: float


def counterparts(model: Modules, base: Modules) -> dict[Tensor, Counterpart]:
    """With k times as many blocks of a kind, block j's counterpart is block j // k."""
    found: dict[Tensor, Counterpart] = {}
    for tensor, counterpart in _paired(_roots(model), _roots(base), 1.0):
        found.setdefault(tensor, counterpart)
    for tensor, name in model.tensors.items():
        if isinstance(tensor, nn.Parameter) and tensor not in found:
            raise LadderError(
                f"`{name}` has no counterpart in `base`. Pass a `base` that is made by the same "
                "code as the model, and has at least one block of each kind."
            )
    return found


def _paired(
    members: list[tuple[str, _Member]], others: list[tuple[str, _Member]], depth: float
) -> Iterator[tuple[Tensor, Counterpart]]:
    theirs = _by_kind(others)
    for kind, ours in _by_kind(members).items():
        for index, member in enumerate(ours if kind in theirs else ()):
            twin = theirs[kind][index * len(theirs[kind]) // len(ours)]
            ratio = depth * len(ours) / len(theirs[kind])
            if isinstance(member, Tensor) and isinstance(twin, Tensor):
                yield member, Counterpart(twin, ratio)
            else:
                yield from _paired(_members(member), _members(twin), ratio)


def _by_kind(members: list[tuple[str, _Member]]) -> dict[Hashable, list[_Member]]:
    found = defaultdict(list)
    for name, member in members:
        found[_kind(name, member)].append(member)
    return found


def _kind(name: str, member: _Member) -> Hashable:
    """Equal for numbered copies of one thing, whatever their sizes."""
    inside = member.ndim if isinstance(member, Tensor) else frozenset(_by_kind(_members(member)))
    return re.sub(r"\d+", "", name), inside


def _members(holder: _Member) -> list[tuple[str, _Member]]:
    """A module's parameters, and those of its children that have any."""
    assert isinstance(holder, nn.Module)
    if (inner := inner_module(holder)) is not None:
        return _members(inner)
    children = [(name, child) for name, child in holder.named_children() if _has_parameters(child)]
    return [*holder.named_parameters(recurse=False), *children]


def _roots(modules: Modules) -> list[tuple[str, _Member]]:
    inner = {child for module in modules.all for child in module.children()}
    return [("", module) for module in modules.all if module not in inner]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
