"""Note which arguments a step hands to which modules and methods. Nothing else is run.

Hooks would miss `self.forward(x)`, other methods and ScriptModules, so the attributes themselves
are wrapped, and only while the step runs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nhl_lightning._compat import autograd
from nhl_lightning._compat.dispatch import in_backward_pass, pytree
from nhl_lightning._compat.modules import COMPILED_CALL
from nhl_lightning.capture.batches import is_dense
from nhl_lightning.probe.call import Call, opened, tensors_in
from nhl_lightning.tracker.subject import IS_PROBING

#: A loop may call one module many times.
_MOST_CALLS = 8
#: What a checkpoint can hold besides tensors.
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


@dataclass(eq=False)
class RecordedCall:
    """One call in a step."""

    path: str
    #: Whether it is a module's forward pass, and the calls that it lies inside.
    is_forward: bool = True
    outer: tuple["RecordedCall", ...] = ()
    #: The sequence numbers of the autograd nodes that it made.
    nodes: range = range(0)
    #: The autograd nodes of its arguments, and the parameters among those.
    upstream: list[Any] = field(default_factory=list)
    #: The autograd node and slot, and the shape, of each tensor with rows that it returned.
    outputs: list[tuple[autograd.GradNode, int]] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)
    #: Whether it ran inside `vmap`, `grad` or the like.
    is_transformed: bool = False
    #: None where its arguments cannot be kept.
    arguments: Call | None = None
    #: For arguments that are not copies, their versions when it was made.
    versions: list[int] | None = None

    def call(self) -> Call | None:
        """Its arguments as they were then; None if they have since been overwritten."""
        if self.arguments is None or self.versions is None:
            return self.arguments
        unchanged = _versions(self.arguments) == self.versions
        return self.arguments.mapped(lambda tensor, _: tensor.clone()) if unchanged else None


class CallRecorder:
    """Listens while it is `installed`. Its own errors are kept, and do not reach the step."""

    def __init__(self, points: Iterable[tuple[str, nn.Module, str]], *, inner: bool) -> None:
        """`inner` also records the calls inside a forward pass, which keeps their arguments."""
        self._points, self._inner = list(points), inner
        self.calls: list[RecordedCall] = []
        self.errors: list[Exception] = []
        self._open: list[RecordedCall] = []
        self._counts: Counter[str] = Counter()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module, name in self._points:
                stack.enter_context(_wrapped(module, name, self, path))
            yield

    def observe(
        self, recorded: RecordedCall, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self._counts[recorded.path] += 1
        is_wanted = self._inner or not any(outer.is_forward for outer in self._open)
        if self._counts[recorded.path] > _MOST_CALLS or not is_wanted:
            return function(*args, **kwargs)
        recorded.outer = tuple(self._open)
        with self._quietly():
            _note_arguments(recorded, args, kwargs)
        self._open.append(recorded)
        try:
            result = function(*args, **kwargs)
        finally:
            self._open.pop()
        with self._quietly():
            recorded.nodes = range(recorded.nodes.start, autograd.next_sequence_number())
            rows = [t for t in tensors_in(result) if t.ndim and not t.is_nested]
            recorded.shapes = [tensor.shape for tensor in rows]
            recorded.outputs = [(tensor.grad_fn, tensor.output_nr) for tensor in rows]
            self.calls.append(recorded)
        return result

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(error)


def _note_arguments(recorded: RecordedCall, args: Any, kwargs: Any) -> None:
    # Inside a module's forward pass nothing is copied, since those calls are only a last resort.
    copies = not any(outer.is_forward for outer in recorded.outer)
    recorded.nodes = range(autograd.next_sequence_number(), 0)
    # pytree opens only the kinds of mapping that it knows.
    args = [dict(a) if isinstance(a, Mapping) and type(a) is not defaultdict else a for a in args]
    leaves, shape = pytree.tree_flatten(opened((args, kwargs)))
    leaves = [leaf.item() if isinstance(leaf, np.generic) else leaf for leaf in leaves]
    if not all(is_dense(v) if isinstance(v, Tensor) else type(v) in _CONSTANTS for v in leaves):
        return
    with autograd.outside_transforms(), torch.no_grad():
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                plain = autograd.unwrapped(leaf)
                recorded.is_transformed |= plain is not leaf
                recorded.upstream += [plain.grad_fn or plain] if plain.requires_grad else []
                leaves[index] = plain.detach().clone() if copies else plain.detach()
        call = Call.of(*pytree.tree_unflatten(leaves, shape))
    if call.samples and call.tensors[0].numel():
        recorded.arguments, recorded.versions = call, None if copies else _versions(call)


def _versions(call: Call) -> list[int]:
    return [autograd.version_of(leaf) for leaf in call.leaves if isinstance(leaf, Tensor)]


@contextmanager
def _wrapped(module: nn.Module, name: str, recorder: CallRecorder, path: str) -> Iterator[None]:
    attributes = vars(module)
    original, was_own = getattr(module, name), name in attributes
    attributes[name] = _Wrapper(original, recorder, path, name in ("forward", COMPILED_CALL))
    try:
        yield
    finally:
        del attributes[name]
        if was_own:
            attributes[name] = original


class _Wrapper:
    def __init__(
        self, original: Callable[..., Any], recorder: CallRecorder, path: str, is_forward: bool
    ) -> None:
        self.__wrapped__, self._recorder, self._path, self._is_forward = (
            original,
            recorder,
            path,
            is_forward,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls modules again in the backward pass.
        if torch.compiler.is_compiling() or IS_PROBING.get() or in_backward_pass():
            return self.__wrapped__(*args, **kwargs)
        recorded = RecordedCall(self._path, self._is_forward)
        return self._recorder.observe(recorded, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        # A model that is saved or copied during the step gets its own method.
        return self.__wrapped__.__reduce__()
