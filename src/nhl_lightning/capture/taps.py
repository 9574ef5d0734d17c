"""Note which arguments a training step hands to which modules and methods. Nothing else is run.

Hooks would miss `self.forward(x)`, other methods and ScriptModules, so the attributes themselves
are wrapped, and only while the step runs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning._compat import autograd
from nhl_lightning._compat.dispatch import in_backward_pass, pytree
from nhl_lightning._compat.modules import COMPILED_CALL
from nhl_lightning.capture.batches import is_dense
from nhl_lightning.probe.call import Call
from nhl_lightning.reader import tensors_in
from nhl_lightning.tracker.subject import IS_PROBING

#: A loop may call one module many times.
_MOST_CALLS = 8
#: What a checkpoint can hold besides tensors.
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


@dataclass(eq=False)
class Heard:
    """One call in a training step."""

    path: str
    #: Whether it is a module's forward pass, and the calls that it lies inside.
    is_forward: bool = True
    outer: tuple["Heard", ...] = ()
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


class Taps:
    """Listens while it is `installed`. Its own errors are kept, and do not reach the step."""

    def __init__(self, points: Iterable[tuple[str, nn.Module, str]]) -> None:
        self._points = list(points)
        self.heard: list[Heard] = []
        self.errors: list[Exception] = []
        self._open: list[Heard] = []
        self._counts: Counter[str] = Counter()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module, name in self._points:
                stack.enter_context(_tapped(module, name, self, path))
            yield

    def observe(self, heard: Heard, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._counts[heard.path] += 1
        if self._counts[heard.path] > _MOST_CALLS:
            return function(*args, **kwargs)
        heard.outer = tuple(self._open)
        with self._quietly():
            _note_arguments(heard, args, kwargs)
        self._open.append(heard)
        try:
            result = function(*args, **kwargs)
        finally:
            self._open.pop()
        with self._quietly():
            heard.nodes = range(heard.nodes.start, autograd.next_sequence_number())
            rows = [t for t in tensors_in(result) if t.ndim and not t.is_nested]
            heard.shapes = [tensor.shape for tensor in rows]
            heard.outputs = [(tensor.grad_fn, tensor.output_nr) for tensor in rows]
            self.heard.append(heard)
        return result

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(error)


def _note_arguments(heard: Heard, args: Any, kwargs: Any) -> None:
    # Inside a module's forward pass nothing is copied, since those calls are only a last resort.
    copies = not any(outer.is_forward for outer in heard.outer)
    heard.nodes = range(autograd.next_sequence_number(), 0)
    args = [dict(arg) if isinstance(arg, Mapping) else arg for arg in args]
    leaves, shape = pytree.tree_flatten((args, kwargs))
    if not all(is_dense(v) if isinstance(v, Tensor) else type(v) in _CONSTANTS for v in leaves):
        return
    with autograd.outside_transforms(), torch.no_grad():
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                plain = autograd.unwrapped(leaf)
                heard.is_transformed |= plain is not leaf
                heard.upstream += [plain.grad_fn or plain] if plain.requires_grad else []
                leaves[index] = plain.detach().clone() if copies else plain.detach()
        call = Call.of(*pytree.tree_unflatten(leaves, shape))
    if call.samples and call.tensors[0].numel():
        heard.arguments, heard.versions = call, None if copies else _versions(call)


def _versions(call: Call) -> list[int]:
    return [autograd.version_of(leaf) for leaf in call.leaves if isinstance(leaf, Tensor)]


@contextmanager
def _tapped(module: nn.Module, name: str, taps: Taps, path: str) -> Iterator[None]:
    attributes = vars(module)
    original, was_own = getattr(module, name), name in attributes
    attributes[name] = _Tap(original, taps, path, name in ("forward", COMPILED_CALL))
    try:
        yield
    finally:
        del attributes[name]
        if was_own:
            attributes[name] = original


class _Tap:
    def __init__(
        self, original: Callable[..., Any], taps: Taps, path: str, is_forward: bool
    ) -> None:
        self.__wrapped__, self._taps, self._path, self._is_forward = (
            original,
            taps,
            path,
            is_forward,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls modules again in the backward pass.
        if torch.compiler.is_compiling() or IS_PROBING.get() or in_backward_pass():
            return self.__wrapped__(*args, **kwargs)
        heard = Heard(self._path, self._is_forward)
        return self._taps.observe(heard, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        # A model that is saved or copied during the step gets its own method.
        return self.__wrapped__.__reduce__()
