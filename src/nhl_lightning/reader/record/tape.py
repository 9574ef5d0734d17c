"""Record the ops of one forward pass."""

import math
import re
from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from types import NoneType
from typing import Any, NamedTuple, NoReturn
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nhl_lightning._compat import dispatch
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.call import Call, tensors_in
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind, Op

#: A view's sizes, strides and offset in its storage.
_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]

_DROPPED = torch.empty(0, device="cpu")
_PLAIN = {bool, complex, float, int, str, NoneType, torch.device, torch.dtype, torch.layout}
_WANTS_HALF = re.compile(r"(?i)\b(b?f|fp|b?float)16|\bhalf|dtype|data type|^$")


class Scope(NamedTuple):
    """One call of a submodule."""

    name: str
    #: The orders of the nodes that it made.
    orders: range
    outputs: list[Node]


class Needs(NamedTuple):
    """Which values to keep of a pass whose ops are expected. Constants always stay."""

    kept: Container[int]
    #: Orders, each with what takes that node's value as soon as it is there.
    taps: list[tuple[int, Callable[[Tensor], None]]]


@dataclass
class Tape:
    #: For each stored tensor of the model, its name.
    names: Mapping[Tensor, str]
    nodes: list[Node] = field(default_factory=list)
    #: The leaves for the call's `tensors`.
    arguments: list[Node] = field(default_factory=list)
    #: The floating-point tensors that depend on the probe, and were returned or differentiated.
    outputs: list[Node] = field(default_factory=list)
    #: Innermost first.
    scopes: list[Scope] = field(default_factory=list)
    #: Whether Python read a value that depends on the probe, as a stopping rule does.
    branches: bool = False
    #: The ops that read memory which no op had written: a kernel outside torch did.
    unwritten: list[str] = field(default_factory=list)
    #: Whether some values are in half precision although the tape has been widened.
    is_rounded: bool = False

    @property
    def doubts(self) -> dict[str, str]:
        if not self.unwritten:
            return {}
        return {
            "kernel": f"`{self.unwritten[0]}` reads values that a kernel outside torch's ops "
            "wrote, so the layers in front of that kernel may be left out. Register it with "
            "`torch.library.custom_op`, or switch it off while the model is in eval mode."
        }

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two passes with the same ops, shapes and plain arguments."""
        entries: list[Hashable] = [self.branches, _key(self.outputs), _key(self.arguments)]
        entries += [(scope.name, scope.orders, _key(scope.outputs)) for scope in self.scopes]
        for n in self.nodes:
            own = n.op, n.slot, n.shape, n.dtype, n.device, n.trainable, n.trained, n.is_gradient
            strides = None if n.varies else _geometry(n.value)[1]
            name = None if n.stored is None else (type(n.stored), self.names.get(n.stored))
            entries.append((own, _key([*n.args, *n.kwargs.items()]), strides, name))
        return tuple(entries)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, Node):
        return argument.order
    if (kind := type(argument)) is list or kind is tuple:
        return tuple([_key(item) for item in argument])
    return kind.__name__, argument if kind in _PLAIN else None


def record(
    model: Model,
    call: Call,
    modules: Modules,
    trained: Container[Tensor] | None = None,
    *,
    needs: Needs | None = None,
    checks_indices: bool = True,
) -> Tape:
    """Call the model on a copy of the probe. What it writes into its own tensors is undone.

    `trained` holds the weights that are being trained, if known. Without `needs` all values stay.
    """
    call = call.placed(modules)
    recorder = partial(_Recorder, modules, trained, needs, checks_indices)
    try:
        return recorder().run(model, call)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        if not _WANTS_HALF.search(str(error)) or isinstance(error, LadderError):
            raise
        failure = error.with_traceback(None)
    # A kernel such as FlashAttention, which training reaches under autocast.
    for dtype in (torch.bfloat16, torch.float16):
        try:
            with torch.autocast(call.tensors[0].device.type, dtype, cache_enabled=False):
                return recorder().run(model, call)
        except type(failure):
            continue
    raise failure


@dataclass(slots=True)
class _Allocation:
    #: Weak, so that its memory can be freed; the address may then be another's.
    storage: Callable[[], object]
    #: Whether it was there before the forward pass.
    foreign: bool
    #: The node of the last write, and the view that it went through.
    writer: Node
    view: _Geometry
    #: The nodes whose values a write would change.
    nodes: list[Node]

    def preserve(self) -> None:
        for node in self.nodes:
            node.value = node.value.clone()
        self.nodes.clear()


class _Recorder(dispatch.EagerDispatchMode):
    def __init__(
        self,
        modules: Modules,
        trained: Container[Tensor] | None,
        needs: Needs | None,
        checks_indices: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._modules, self._trained, self._needs = modules, trained, needs
        self._checks_indices, self._tape = checks_indices, Tape(modules.tensors)
        self._taps = sorted(needs.taps if needs else (), key=lambda tap: -tap[0])
        #: What the forward pass took gradients of.
        self._differentiated: list[Node] = []
        self._entered: list[int] = []
        self._nodes: dict[int, tuple[Callable[[], object], Node]] = {}
        self._storages: dict[int, _Allocation] = {}
        self._undo: list[Callable[[], object]] = []
        self._has_writes = self._has_empties = self._is_paused = False

    def run(self, model: Model, call: Call) -> Tape:
        tape, modules = self._tape, self._modules

        def copy(tensor: Tensor, per_sample: bool) -> Tensor:
            self._add(tensor := tensor.clone(), varies=per_sample)
            return tensor

        given = call.mapped(copy)
        tape.arguments = [node for node in tape.nodes if node.varies]
        with ExitStack() as stack:
            stack.callback(lambda: [step() for step in reversed(self._undo)])
            for name, block in modules.blocks.items():
                stack.enter_context(block.register_forward_pre_hook(self._enter))
                stack.enter_context(block.register_forward_hook(partial(self._leave, name)))
            if any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in modules.all):
                stack.enter_context(_WholeCalls(self))
            with self:
                returned = given.run(model)
            nodes = self._varying(returned)
        tape.outputs = [node for node in nodes if not node.is_gradient]
        tape.outputs += self._differentiated if len(tape.outputs) < len(nodes) else []
        return tape

    def _enter(self, *_: Any) -> None:
        self._entered.append(len(self._tape.nodes))

    def _leave(self, name: str, _: nn.Module, __: Any, returned: Any) -> None:
        outputs, tape = self._varying(returned), self._tape
        tape.scopes.append(Scope(name, range(self._entered.pop(), len(tape.nodes)), outputs))

    def _varying(self, returned: object) -> list[Node]:
        nodes = [self._node_of(t) for t in tensors_in(returned) if not dispatch.is_transformed(t)]
        return [node for node in nodes if node.varies and node.dtype.is_floating_point]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        op, kwargs = ops.describe(func), kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if op.is_collective or (types and any(map(_is_wrapper, types))):
            # One rank measures alone, so a collective would hang.
            raise LadderError(
                f"The model's `{op.name}` op talks to other processes or uses a tensor subclass, "
                "as sharded and tensor-parallel layers do. Watch a part made of plain tensors."
            )
        if op.rewrite is not None:
            with self:
                if (result := op.rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if self._checks_indices:
            ops.check_indices(op, args)
        return self.note(op, func, args, kwargs)

    def note(self, op: Op, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op, and add a node for each tensor that it returns."""
        parents: list[Node] = []
        node_args = tuple([self._linked(parents, argument) for argument in args])
        node_kwargs = {k: self._linked(parents, v) for k, v in kwargs.items() if k not in op.outs}
        written = op.written(args, kwargs)
        if self._has_empties and not op.is_view and op.kind not in Kind.SOURCE:
            self._find_unwritten(op, [*args, *kwargs.values()], written)
        for tensor in written:
            self._before_write(tensor, op.moves_no_data)
        if (generator := kwargs.get("generator")) is not None:
            self._undo.append(partial(generator.set_state, generator.get_state()))

        result = self._unrecorded(func, *args, **kwargs)

        several = isinstance(result, (list, tuple))
        for slot, tensor in enumerate(result if several else [result]):
            if isinstance(tensor, Tensor):
                origin = op, node_args, node_kwargs, slot if several else None, tuple(parents)
                node = self._add_result(tensor, *origin)
                if written and not op.moves_no_data and any(tensor is t for t in written):
                    self._note_write(tensor, node)
            elif tensor is not None:
                self._tape.branches |= any(parent.varies for parent in parents)
        for tensor in written if result is None and op.kind is Kind.OPAQUE else ():
            self._note_write(tensor, self._add(tensor, _KERNEL, (), {}, None, tuple(parents)))
        return result

    def _unrecorded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._is_paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_paused = False

    def _add_result(self, tensor: Tensor, op: Op, *origin: Any) -> Node:
        parents = origin[-1]
        # A factory function's result reaches Python through a `detach`.
        if op.name == "detach" and parents[0].kind in Kind.SOURCE:
            op = parents[0].op
        if op.kind in Kind.SOURCE:
            node = self._add(tensor, op)
            self._has_empties |= op.kind is Kind.EMPTY
            if op.kind is Kind.FILL:
                # Strides of zero show that the tensor holds one number, whatever is written later.
                self._storages[_address(tensor)].nodes.pop()
                node.value = tensor.flatten()[:1].sum(dtype=tensor.dtype).expand(tensor.shape)
        elif op.name == "copy" and parents[0].shape == parents[1].shape:
            node = self._add(tensor, _CAST, parents[1:], {"dtype": tensor.dtype}, None, parents[1:])
        else:
            node = self._add(tensor, op, *origin)
        if dispatch.in_backward_pass():
            self._mark_gradient(node)
        return node

    def _mark_gradient(self, node: Node) -> None:
        node.is_gradient = True
        if self._differentiated:
            return
        # The last thing that was computed is what is differentiated, often as a sum.
        forward = (n for n in reversed(self._tape.nodes) if n.varies and not n.is_gradient)
        end = next((n for n in forward if n.name != "detach"), None)
        while end is not None and end.parents and end.size == 1:
            end = max(end.parents, key=lambda parent: (parent.varies, parent.order))
        self._differentiated += [end] if end else []

    def _add(self, tensor: Tensor, *origin: Any, **flags: Any) -> Node:
        node = Node(tensor, len(self._tape.nodes), *origin, **flags)
        self._tape.nodes.append(node)
        self._nodes[id(tensor)] = ref(tensor), node
        if (allocation := self._allocation(tensor)) is None:
            holder = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
            allocation = _Allocation(ref(holder), "stored" in flags, node, _geometry(tensor), [])
            self._storages[_address(tensor)] = allocation
        if self._needs is None or not node.varies or node.order in self._needs.kept:
            allocation.nodes.append(node)
        else:
            node.value = _DROPPED
        while self._taps and self._taps[-1][0] == node.order:
            self._unrecorded(self._taps.pop()[1], tensor)
        return node

    def _allocation(self, tensor: Tensor) -> _Allocation | None:
        found = self._storages.get(_address(tensor))
        return found if found and found.storage() is not None else None

    def _node_of(self, tensor: Tensor) -> Node:
        """The node of a tensor's present value, which a write through a view may have changed."""
        entry = self._nodes.get(id(tensor))
        known = entry[1] if entry and entry[0]() is tensor else None
        if known and not self._has_writes:
            return known
        last = self._allocation(tensor) if tensor.numel() else None
        if last and (last.writer.order > known.order if known else last.writer.varies):
            return self._alias(tensor, known, last)
        if known:
            return known
        trainable = tensor.requires_grad
        trained = trainable if self._trained is None else tensor in self._trained
        return self._add(tensor, stored=tensor, trainable=trainable, trained=trained)

    def _linked(self, parents: list[Node], argument: Any) -> Any:
        """An op's argument with nodes for its tensors, which are added to `parents`."""
        if isinstance(argument, Tensor):
            parents.append(self._node_of(argument))
            return parents[-1]
        if isinstance(argument, (list, tuple)):
            items = [self._linked(parents, item) for item in argument]
            return tuple(items) if type(argument) is tuple else items
        return argument

    def _find_unwritten(self, op: Op, arguments: list[Any], written: list[Tensor]) -> None:
        # Floats only: torch itself fills integer lengths through pointers.
        for tensor in (t for t in tensors_in(arguments) if t.is_floating_point() and t.numel()):
            last = self._allocation(tensor)
            if last and last.writer.kind is Kind.EMPTY and all(tensor is not t for t in written):
                self._tape.unwritten.append(op.name)

    def _before_write(self, tensor: Tensor, moves_no_data: bool) -> None:
        self._node_of(tensor)
        allocation = self._storages[_address(tensor)]
        allocation.preserve()
        if allocation.foreign and not moves_no_data:
            if not tensor.is_inference():
                # A backward pass that is still to come checks the version of what it saved.
                self._undo.append(dispatch.version_restorer(tensor))
            self._undo += [partial(tensor.data.copy_, tensor.clone()), allocation.preserve]

    def _note_write(self, tensor: Tensor, node: Node) -> None:
        allocation = self._storages[_address(tensor)]
        allocation.writer, allocation.view, self._has_writes = node, _geometry(tensor), True

    def _alias(self, tensor: Tensor, before: Node | None, last: _Allocation) -> Node:
        ours, theirs, write = _geometry(tensor), last.view, last.writer
        if ours == theirs:
            return write
        is_whole = tensor.numel() == write.size and ours[2] == theirs[2]
        if is_whole and _is_packed(ours) and _is_packed(theirs):
            return self._add(tensor, _VIEW, (write, ours[0]), {}, None, (write,))
        parents = (write,) if before is None else (write, before)
        return self._add(tensor, _OVERLAY, (ours, theirs, *parents), {}, None, parents)


class _WholeCalls(TorchFunctionMode):
    """Catches recurrent layers above the dispatcher, where every device still has the same call."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (op := ops.whole_calls().get(func)) is None:
            return func(*args, **kwargs or {})
        return self._recorder.note(op, func, args, kwargs or {})


@cache
def _is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else -id(tensor)


def _geometry(tensor: Tensor) -> _Geometry:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return (), (), 0
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _is_packed(view: _Geometry) -> bool:
    """Whether a view is contiguous."""
    sizes, strides, _ = view
    return all(n == 1 or strides[d] == math.prod(sizes[d + 1 :]) for d, n in enumerate(sizes))


def _overlay(
    ours: _Geometry, theirs: _Geometry, written: Tensor, before: Tensor | None = None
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


def _unrepeatable() -> NoReturn:
    raise RuntimeError("a custom op writes its result in place")


_KERNEL = Op("a custom op", Kind.OPAQUE, _unrepeatable)
_CAST = ops.describe(torch.ops.aten._to_copy.default)
_VIEW = Op("view", Kind.RESHAPE, torch.reshape)
_OVERLAY = Op("write into a slice", Kind.SHUFFLE, _overlay)
