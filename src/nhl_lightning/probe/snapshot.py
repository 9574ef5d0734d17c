"""What some objects hold at one moment, to be put back after a user's code has run."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nhl_lightning._compat.modules import BUILT_IN, own_buffers, own_parameters

#: Containers with more entries hold data, and are not searched for further containers.
_MOST_SEARCHED = 1000
_CONTAINERS = (dict, list, deque, set)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_ATOMS = frozenset({bool, int, float, str, type(None), Tensor, nn.Parameter})
#: Their objects belong to the whole program, and other threads may be using them.
_SHARED = sys.stdlib_module_names | {"lightning", "lightning_fabric", "pytorch_lightning"}


class Snapshot:
    """Attributes, the contents of containers, and the states of random generators.

    Tensors are kept by reference, so a write into one is not undone.
    """

    def __init__(self) -> None:
        #: By id: a container or a generator, and what it holds.
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._classes: dict[nn.Module, type] = {}
        self._data: dict[Tensor, Tensor] = {}
        self._seen: set[int] = set()

    @classmethod
    def of_modules(cls, modules: Iterable[nn.Module]) -> "Snapshot":
        """With their hooks and weights, and the plain objects that come from their own files."""
        snapshot = cls()
        for module in modules:
            snapshot.add_module(module)
        return snapshot

    @classmethod
    def of_all_behind(cls, holder: object) -> "Snapshot":
        """Of all that a function or an object can reach, but for modules and a Trainer."""
        snapshot = cls()
        snapshot._add(holder, _is_private)
        return snapshot

    def add_module(self, module: nn.Module) -> None:
        """In place of what it had of this module."""
        state, home = vars(module), type(module).__module__
        registries = own_parameters(module), own_buffers(module)
        if module in self._classes:
            self._seen.clear()
        self._classes[module] = type(module)
        built_in = (state[name] for name in BUILT_IN if isinstance(state.get(name), _CONTAINERS))
        self._kept |= {
            id(held): (held, _contents(held)) for held in (state, *registries, *built_in)
        }
        # Assigning to `.data`, as weight constraints do, is no op that a tape would see.
        stored = (t for registry in registries for _, t in registry.items() if t is not None)
        self._data |= {t: t.data for t in stored if type(t) in (Tensor, nn.Parameter)}
        for name in state.keys() - BUILT_IN:
            self._add(state[name], partial(_is_plain, home))

    @property
    def holds_an_iterator(self) -> bool:
        """Whether something may have been consumed that cannot be put back."""
        held = (c.values() for _, c in self._kept.values() if isinstance(c, dict))
        return any(isinstance(item, Iterator) for items in held for item in items)

    def restore(self) -> None:
        for holder, contents in self._kept.values():
            if contents or len(holder):
                _refill(holder, contents)
        for module, kind in self._classes.items():
            if type(module) is not kind:
                object.__setattr__(module, "__class__", kind)
        for tensor, data in self._data.items():
            if tensor.layout == torch.strided and tensor.data_ptr() != data.data_ptr():
                tensor.data = data

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to it for a while."""
        present = Snapshot()
        present._kept = {key: (held, _contents(held)) for key, (held, _) in self._kept.items()}
        present._classes = {module: type(module) for module in self._classes}
        present._data = {tensor: tensor.data for tensor in self._data}
        try:
            self.restore()
            yield
        finally:
            present.restore()

    def _add(self, value: Any, enters: Callable[[Any], bool]) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or isinstance(value, nn.Module):
            return
        self._seen.add(id(value))
        inside: Iterable[Any] = ()
        if isinstance(value, _CONTAINERS + _GENERATORS):
            self._kept[id(value)] = value, _contents(value)
        if isinstance(value, (*_CONTAINERS, tuple)):
            items = value.values() if isinstance(value, dict) else value
            inside = items if len(value) <= _MOST_SEARCHED else ()
        elif enters(value):
            inside = _parts_of(value)
        for item in inside:
            self._add(item, enters)


def _is_plain(home: str, value: Any) -> bool:
    kind = type(value)
    return kind is SimpleNamespace or kind.__module__ == home or is_dataclass(kind)


def _is_private(value: Any) -> bool:
    if inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, partial):
        return str(getattr(value, "__module__", "")).partition(".")[0] not in _SHARED - {
            "functools"
        }
    is_shared = type(value).__module__.partition(".")[0] in _SHARED
    return type(value) is SimpleNamespace or not (is_shared or isinstance(value, type | ModuleType))


def _parts_of(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        return [*variables.nonlocals.values(), *variables.globals.values(), value.__defaults__]
    if inspect.ismethod(value):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [getattr(value, "__dict__", None)]


def _contents(holder: Any) -> Any:
    # First, since most are a module's empty hooks, and asking for a `torch.Generator` is slow.
    if isinstance(holder, dict):
        return dict(holder) if holder else {}
    if isinstance(holder, _GENERATORS):
        return (_generator_state(holder),)
    # A scripted module's registries are no dicts, but have items.
    return dict(holder.items()) if hasattr(holder, "items") else list(holder)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _refill(holder: Any, contents: Any) -> None:
    if isinstance(holder, _CONTAINERS):
        if not _is_same(holder, contents):
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = contents[0]
    elif isinstance(holder, random.Random):
        holder.setstate(contents[0])
    elif isinstance(holder, torch.Generator | np.random.RandomState):
        holder.set_state(contents[0])
    else:
        for name, tensor in contents.items():
            if holder[name] is not tensor:
                holder[name] = tensor


def _is_same(holder: Any, contents: Any) -> bool:
    """By identity, since tensors have no single truth value."""
    if len(holder) != len(contents) or not all(map(is_, holder, contents)):
        return False
    return not isinstance(holder, dict) or all(map(is_, holder.values(), contents.values()))
