"""Inspect a tape only if its ops differ from those of the pass before.

Where the layers are follows from the ops, their shapes and their plain arguments. No value of a
tensor is remembered: each pass folds its links afresh, and checks them against its own values.
"""

from collections.abc import Hashable
from types import NoneType
from typing import Any

import torch

from nhl_lightning.probe.modules import Modules
from nhl_lightning.reader.layers.architecture import Architecture, HiddenLayer
from nhl_lightning.reader.layers.inspection import inspect_tape
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.tape import Tape

_PLAIN = frozenset({bool, complex, float, int, str, NoneType}).union(
    (torch.device, torch.dtype, torch.layout, torch.memory_format)
)
_NOTHING = torch.empty(0, device="cpu")


class Memory:
    """The architectures of one reading of a probe, and of the reading before it."""

    def __init__(self) -> None:
        self._present: dict[Hashable, Architecture] = {}
        self._earlier: dict[Hashable, Architecture] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # ATen's ops cannot be pickled.
        return Memory, ()

    def begin_reading(self) -> None:
        self._earlier, self._present = self._present, {}

    def architecture(self, tape: Tape, modules: Modules) -> Architecture:
        key = _signature(tape, modules)
        if (known := self._present.get(key) or self._earlier.get(key)) is not None:
            self._present[key] = known
            return known.on(tape.nodes)
        found = inspect_tape(tape, modules)
        if not any(map(_has_tensor_constant, found.hidden.values())):
            self._present[key] = found.on([Node(_NOTHING, node.order) for node in tape.nodes])
        return found


def _has_tensor_constant(layer: HiddenLayer) -> bool:
    """Such an activation is named by the tensor's value, which training may change."""
    start = layer.before.node
    nodes = ancestors([layer.after.node], lambda node: node is start or not node.varies)
    return not all(node.varies for node in nodes)


def _signature(tape: Tape, modules: Modules) -> Hashable:
    """All that `inspect_tape` goes by."""
    entries: list[Hashable] = [tape.branches, _key(tape.outputs), _key(tape.arguments)]
    entries += [(scope.name, scope.orders, _key(scope.outputs)) for scope in tape.scopes]
    for node in tape.nodes:
        value, stored = node.value, node.stored
        is_dense = value.layout is torch.strided and not value.is_nested
        form = (value.shape, value.stride()) if is_dense else object()
        flags = node.varies, node.trainable, node.trained, node.is_gradient
        if stored is None:
            keywords = tuple([(name, _key(item)) for name, item in node.kwargs.items()])
            origin = node.name, node.op, node.slot, _key(node.args), keywords
            entries.append((form, value.dtype, flags, origin))
        else:
            entries.append((form, value.dtype, flags, type(stored), modules.tensors.get(stored)))
    return tuple(entries)


def _key(argument: Any) -> Hashable:
    """An argument of any other type equals no other, so that its tape is always inspected."""
    kind = type(argument)
    if kind is Node:
        order: int = argument.order
        return order
    if kind is list or kind is tuple:
        return tuple([_key(item) for item in argument])
    return (kind, argument) if kind in _PLAIN else object()
