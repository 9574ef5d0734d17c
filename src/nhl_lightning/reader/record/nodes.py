"""The recorded computation: one node for each tensor that an op returned."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.functional.precision import widened
from nhl_lightning.reader.record.ops import LEAF, Kind, Op

HALF = (torch.float16, torch.bfloat16)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    value: Tensor
    #: The position on the tape; parents come first.
    order: int
    op: Op = LEAF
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
    #: For a leaf, the model's own tensor.
    stored: Tensor | None = None
    #: These outlast a value that is dropped.
    name: str = field(init=False)
    kind: Kind = field(init=False)
    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.kind = self.op.name, self.op.kind
        self.hold(self.value)
        for parent in self.parents:
            self.varies |= parent.varies
            self.is_gradient |= parent.is_gradient
            if self.name != "detach":
                self.trainable |= parent.trainable
                self.trained |= parent.trained

    def hold(self, value: Tensor) -> None:
        self.value, self.dtype, self.device = value, value.dtype, value.device
        self.shape = torch.Size([value.numel()]) if value.is_nested else value.shape

    @property
    def size(self) -> int:
        return self.shape.numel()

    def argument(self, name: str, default: Any = None) -> Any:
        """By its name in the op's schema."""
        position = self.op.arguments.index(name) if name in self.op.arguments else len(self.args)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def rerun(self, resolve: Callable[[Any], Any]) -> Tensor:
        """Call the op again, on what `resolve` makes of each argument."""
        kwargs = {key: _mapped(resolve, item) for key, item in self.kwargs.items()}
        result = self.op.pure(*_mapped(resolve, self.args), **kwargs)
        value: Tensor = result if self.slot is None else result[self.slot]
        return value


def _mapped(resolve: Callable[[Any], Any], argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)([_mapped(resolve, item) for item in argument])
    return resolve(argument)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.order)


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
    return in_order(seen)


def evaluate(node: Node, replaced: Mapping[Node, Tensor]) -> Tensor:
    """Run a node's op again, in at least float32, with some of its parents' values replaced."""

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Node):
            return replaced.get(argument, argument.value)
        if argument is True and node.kind is Kind.SOFTMAX:
            return False  # half_to_float
        return torch.float32 if isinstance(argument, torch.dtype) and argument in HALF else argument

    return node.rerun(resolve)


def widen(nodes: Iterable[Node]) -> bool:
    """Evaluate a pass in half precision again, in float32, from the model's own tensors.

    Returns whether a kernel refused that, so that its results stay rounded.
    """
    seen, is_rounded = {node: node.value for node in nodes}, False

    def as_seen(argument: Any) -> Any:
        return seen[argument] if isinstance(argument, Node) else argument

    for node, old in seen.items():
        value = widened(old) if old.is_floating_point() else old
        try:
            again = evaluate(node, {}) if node.parents else value
        except (RuntimeError, AssertionError) as error:
            if node.kind is not Kind.OPAQUE or isinstance(error, torch.OutOfMemoryError):
                raise
            again, is_rounded = value, True
        is_computed = node.varies and node.parents and not node.op.is_view
        if is_computed and again is not value and again.shape == old.shape:
            # Where the op does not give what the model went on with, a kernel has written there.
            again = again.where(node.rerun(as_seen) == old, value)
        node.hold(again)
    return is_rounded
