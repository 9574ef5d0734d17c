"""Record the ATen ops of one forward pass."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning._compat.dispatch import (
    EagerDispatchMode,
    in_backward_pass,
    is_transformed,
    version_restorer,
)
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model
from nhl_lightning.reader.graph.stored import parameters_of
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass(frozen=True)
class Scope:
    """One call of a submodule."""

    name: str
    #: The orders of the nodes that it made.
    orders: range
    outputs: list[Node]


@dataclass(frozen=True)
class Tape:
    #: The floating-point tensors that depend on the probe, and were returned or differentiated.
    outputs: list[Node]
    #: Whether Python read a value that depends on the probe, as a stopping rule does.
    branches: bool
    nodes: list[Node]
    #: Innermost first.
    scopes: list[Scope]
    #: The leaves for the call's `tensors`.
    arguments: list[Node]

    @cached_property
    def embeddings(self) -> set[Tensor]:
        """The tables that rows were looked up in."""
        tables = (node.parents[0] for node in self.nodes if node.name in ops.EMBEDDINGS)
        return {tensor for table in tables for tensor in parameters_of(table)}


def record(
    model: Model,
    call: Call,
    blocks: Mapping[str, nn.Module],
    trained: Container[Tensor] | None = None,
) -> Tape:
    """Call the model on a copy of the probe. What it writes into its own tensors is undone.

    The calls of `blocks` are noted. `trained` holds the weights that are being trained, if known.
    """
    recorder = _Recorder(trained)

    def copy(tensor: Tensor, per_sample: bool) -> Tensor:
        return recorder.add(tensor.clone(), varies=per_sample).value

    given = call.mapped(copy)
    arguments = [node for node in recorder.nodes if node.varies]
    with ExitStack() as stack:
        stack.callback(recorder.undo)
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_pre_hook(recorder.enter))
            stack.enter_context(block.register_forward_hook(partial(recorder.leave, name)))
        with recorder:
            returned = model(*given.args, **given.kwargs)
        nodes = recorder.varying(returned)
    outputs = [node for node in nodes if not node.is_gradient]
    if len(outputs) < len(nodes):
        outputs += recorder.differentiated
    return Tape(outputs, recorder.branches, recorder.nodes, recorder.scopes, arguments)


def tensors_in(returned: object, reach: int = 4) -> Iterator[Tensor]:
    if isinstance(returned, Tensor):
        yield returned
    elif reach:
        fields = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
        for item in returned if isinstance(returned, list | tuple) else fields.values():
            yield from tensors_in(item, reach - 1)


@dataclass
class _Allocation:
    #: Whether it was there before the forward pass.
    foreign: bool
    #: The tensor through which it was last written, and that write's node.
    writer: tuple[Tensor, Node]
    #: The nodes whose values a write would change.
    nodes: list[Node] = field(default_factory=list)

    def preserve(self) -> None:
        for node in self.nodes:
            node.value = node.value.clone()
        self.nodes.clear()


class _Recorder(EagerDispatchMode):
    def __init__(self, trained: Container[Tensor] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.branches = False
        self.nodes: list[Node] = []
        self.scopes: list[Scope] = []
        #: What the forward pass took gradients of.
        self.differentiated: list[Node] = []
        self._trained = trained
        self._entered: list[int] = []
        # The tensors are held so that their ids and addresses are not reused.
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self._storages: dict[int, _Allocation] = {}
        self._written: set[int] = set()
        self._has_writes = False
        self._undo: list[Callable[[], object]] = []

    def enter(self, *_: Any) -> None:
        self._entered.append(len(self.nodes))

    def leave(self, name: str, _: nn.Module, __: Any, returned: Any) -> None:
        outputs = self.varying(returned)
        self.scopes.append(Scope(name, range(self._entered.pop(), len(self.nodes)), outputs))

    def varying(self, returned: object) -> list[Node]:
        nodes = [self.node_of(t) for t in tensors_in(returned) if not is_transformed(t)]
        return [node for node in nodes if node.varies and node.value.is_floating_point()]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if op.collective or types:
            _refuse_shared_work(op, types)
        if op.plainer is not None:
            with self:
                if (result := op.plainer(*args, **kwargs)) is not NotImplemented:
                    return result
        parents: list[Node] = []
        node_args = tuple([self._linked(parents, argument) for argument in args])
        node_kwargs = {k: self._linked(parents, v) for k, v in kwargs.items() if k not in op.outs}
        written = op.written(args, kwargs)
        for tensor in written:
            self._before_write(tensor, op.moves_no_data)
        if (generator := kwargs.get("generator")) is not None:
            self._undo.append(partial(generator.set_state, generator.get_state()))

        result = func(*args, **kwargs)

        several = isinstance(result, (list, tuple))
        for slot, tensor in enumerate(result if several else [result]):
            if not isinstance(tensor, Tensor):
                self.branches |= any(parent.varies for parent in parents)
                continue
            node = self._add_result(tensor, op, parents)
            if node.parents and node.op is None:
                node.op, node.args, node.kwargs = op.pure, node_args, node_kwargs
                node.slot = slot if several else None
            if written and not op.moves_no_data and any(tensor is target for target in written):
                self._storages[_address(tensor)].writer = (tensor, node)
                self._has_writes = True
        return result

    def _add_result(self, tensor: Tensor, op: ops.Op, parents: list[Node]) -> Node:
        node = self.add(tensor, name=op.name)
        # A factory function's result reaches Python through a `detach`.
        if op.name in ops.FILLS or (op.name == "detach" and parents[0].name in ops.FILLS):
            # Strides of zero show that the tensor holds one number, whatever is written later.
            self._storages[_address(tensor)].nodes.pop()
            node.value = tensor.flatten()[:1].sum(dtype=tensor.dtype).expand(tensor.shape)
        elif op.name == "copy" and parents[0].shape == parents[1].shape:
            node.name, node.parents, node.args = "_to_copy", (parents[1],), (parents[1],)
            node.op, node.kwargs = torch.ops.aten._to_copy.default, {"dtype": tensor.dtype}
        elif op.name not in ops.SHAPE_ONLY:
            node.parents, node.pointwise = tuple(parents), op.pointwise
        node.inherit()
        if in_backward_pass():
            self._mark_gradient(node)
        return node

    def _mark_gradient(self, node: Node) -> None:
        node.is_gradient = True
        if self.differentiated:
            return
        # The last thing that was computed is what is differentiated, often as a sum.
        forward = (n for n in reversed(self.nodes) if n.varies and not n.is_gradient)
        end = next((n for n in forward if n.name != "detach"), None)
        while end is not None and end.parents and end.value.numel() == 1:
            end = max(end.parents, key=lambda parent: (parent.varies, parent.order))
        self.differentiated += [end] if end else []

    def add(self, tensor: Tensor, **fields: Any) -> Node:
        node = Node(tensor, len(self.nodes), **fields)
        self.nodes.append(node)
        self._nodes[id(tensor)] = (tensor, node)
        address = _address(tensor)
        if address not in self._storages:
            self._storages[address] = _Allocation(node.stored is not None, (tensor, node))
        self._storages[address].nodes.append(node)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        """The node of a tensor's present value, which a write through a view may have changed."""
        known = self._nodes.get(id(tensor))
        if known and not self._has_writes:
            return known[1]
        storage = self._storages.get(_address(tensor)) if tensor.numel() else None
        if storage is not None:
            writer = storage.writer[1]
            if writer.order > known[1].order if known else writer.varies:
                return self._alias(tensor, known[1] if known else None, *storage.writer)
        if known:
            return known[1]
        trainable = tensor.requires_grad
        trained = trainable if self._trained is None else tensor in self._trained
        return self.add(tensor, stored=tensor, trainable=trainable, trained=trained)

    def undo(self) -> None:
        for address in self._written:
            self._storages[address].preserve()
        for step in reversed(self._undo):
            step()

    def _linked(self, parents: list[Node], argument: Any) -> Any:
        """An op's argument with nodes for its tensors, which are added to `parents`."""
        if isinstance(argument, Tensor):
            parents.append(self.node_of(argument))
            return parents[-1]
        if isinstance(argument, (list, tuple)):
            return [self._linked(parents, item) for item in argument]
        return argument

    def _before_write(self, tensor: Tensor, moves_no_data: bool) -> None:
        self.node_of(tensor)
        storage = self._storages[_address(tensor)]
        storage.preserve()
        if storage.foreign and not moves_no_data:
            self._written.add(_address(tensor))
            if not tensor.is_inference():
                # A backward pass that is still to come checks the version of what it saved.
                self._undo.append(version_restorer(tensor))
            self._undo.append(partial(tensor.data.copy_, tensor.clone()))

    def _alias(self, tensor: Tensor, before: Node | None, target: Tensor, write: Node) -> Node:
        ours, theirs = _geometry(tensor), _geometry(target)
        if ours == theirs:
            return write
        parents = (write,) if before is None else (write, before)
        op: Callable[..., Tensor] = partial(_overlay, ours, theirs)
        name = "write into a slice"
        whole = tensor.is_contiguous() and target.is_contiguous() and ours[2] == theirs[2]
        if whole and tensor.numel() == target.numel():
            parents, op, name = (write,), partial(torch.reshape, shape=ours[0]), "view"
        node = self.add(tensor, name=name, op=op, args=parents, parents=parents)
        node.inherit()
        return node


def _refuse_shared_work(op: ops.Op, types: Any) -> None:
    # One rank measures alone, so a collective would hang.
    if op.collective or any(_is_wrapper(kind) for kind in types):
        raise LadderError(
            f"The model's `{op.name}` op talks to other processes or uses a tensor subclass, as "
            "sharded and tensor-parallel layers do. Watch a part made of plain tensors."
        )


@cache
def _is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else -id(tensor)


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _overlay(
    ours: Geometry, theirs: Geometry, written: Tensor, before: Tensor | None = None
) -> Tensor:
    """What one view of a storage holds after a write through another."""
    ends = [
        offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        for sizes, strides, offset in (ours, theirs)
    ]
    storage = written.new_zeros(max(ends) + 1)
    if before is not None:
        storage.as_strided(*ours).copy_(before)
    storage.as_strided(*theirs).copy_(written)
    return storage.as_strided(*ours)
