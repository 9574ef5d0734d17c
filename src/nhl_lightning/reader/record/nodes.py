"""The recorded computation: one node for each tensor that an op returned."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    value: Tensor
    #: The position on the tape; parents come first.
    order: int
    #: The ATen op's name, without the underscore of an in-place variant. Empty for a leaf.
    name: str = ""
    #: Computes the value again from `args` and `kwargs`, with no side effect.
    op: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: Which of the op's outputs this is, if it has several.
    slot: int | None = None
    parents: tuple["Node", ...] = ()
    #: Whether the value depends on the probe.
    varies: bool = False
    #: Whether a gradient could reach a trainable tensor from here.
    trainable: bool = False
    #: Whether one of those tensors is really being trained, as far as the caller knows.
    trained: bool = False
    #: Whether it is, or follows from, a gradient that the forward pass took.
    is_gradient: bool = False
    pointwise: bool = False
    #: For a leaf, the model's own tensor.
    stored: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    def inherit(self) -> None:
        """Take the flags from the parents."""
        for parent in self.parents:
            self.varies |= parent.varies
            self.is_gradient |= parent.is_gradient
            if self.name != "detach":
                self.trainable |= parent.trainable
                self.trained |= parent.trained

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """Apply a function to an op's argument, or to each item if it is a list."""
    if isinstance(argument, list | tuple):
        return [function(item) for item in argument]
    return function(argument)


def ancestors(ends: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The ends and all that they come from, in tape order. The walk includes `stop` nodes."""
    seen = set(ends)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            fresh = {parent for parent in node.parents if parent not in seen}
            seen |= fresh
            pending += fresh
    return sorted(seen, key=lambda node: node.order)


def evaluate(node: Node, replaced: Mapping[Node, Tensor]) -> Tensor:
    """Run a node's op again, in at least float32, with some of its parents' values replaced."""
    assert node.op is not None

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Node):
            return replaced.get(argument, argument.value)
        return torch.float32 if isinstance(argument, torch.dtype) and argument in HALF else argument

    args = [_mapped(resolve, argument) for argument in node.args]
    if node.name in ("_softmax", "_log_softmax"):
        args[2] = False  # half_to_float
    result = node.op(*args, **{key: _mapped(resolve, item) for key, item in node.kwargs.items()})
    value: Tensor = result if node.slot is None else result[node.slot]
    return value


def recompute(nodes: Iterable[Node]) -> None:
    """Evaluate nodes again from the model's own tensors, in at least float32."""
    for node in nodes:
        if node.op is not None:
            node.value = evaluate(node, {})
        elif node.value.dtype in HALF:
            node.value = node.value.float()
