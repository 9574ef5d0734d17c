"""See which tensors a training step hands to which modules and methods.

Hooks would miss `self.forward(x)`, other methods and ScriptModules, so the attributes themselves
are wrapped, and only while the step runs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning.reader.tape import tensors_in

#: Set while any monitor runs the model, so that no monitor takes that for training.
_PROBING = ContextVar("probing", default=False)


@contextmanager
def untapped() -> Iterator[None]:
    token = _PROBING.set(True)
    try:
        yield
    finally:
        _PROBING.reset(token)


@dataclass
class Call:
    path: str
    #: A copy of the first rows, taken before the callee could change them.
    rows: Tensor
    #: The tensor as it was passed.
    passed: Tensor
    #: False for a method that returns a loss, or nothing.
    returns_rows: bool = False


class Taps:
    """Hands each outermost call with one tensor, and then those inside it, to `listener`."""

    def __init__(
        self,
        points: Iterable[tuple[str, nn.Module, str]],
        most_rows: int,
        listener: Callable[[list[Call]], None],
    ) -> None:
        self._points, self._most_rows, self._listener = list(points), most_rows, listener
        self._calls: list[Call] = []
        self._seen: set[str] = set()
        self._strategy: Any = None

    def attach(self, strategy: Any) -> None:
        """Wrap the strategy's training step, so that nothing is on the model outside it."""
        self._strategy, self._step = strategy, strategy.training_step
        strategy.training_step = self

    def detach(self) -> None:
        strategy, self._strategy = self._strategy, None
        # Several monitors' taps lie on top of each other, and come off in any order.
        while strategy and isinstance(top := strategy.training_step, Taps) and not top._strategy:
            del strategy.training_step
            if top._step != strategy.training_step:
                strategy.training_step = top._step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for path, module, name in self._points if self._strategy else ():
                stack.enter_context(_tapped(module, name, self, path))
            return self._step(*args, **kwargs)

    def observe(self, path: str, call: Callable[[], Any], given: list[Any]) -> Any:
        if path in self._seen or len(given) != 1 or not _has_rows(given[0]):
            return call()
        self._seen.add(path)
        record = Call(path, given[0][: self._most_rows].detach().clone(), given[0])
        self._calls.append(record)
        try:
            result = call()
            record.returns_rows = any(map(_has_rows, tensors_in(result)))
        finally:
            finished = self._calls if record is self._calls[0] else []
            if finished:
                self._calls = []
        if finished:
            self._listener(finished)
        return result


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.numel() > 0


@contextmanager
def _tapped(module: nn.Module, name: str, taps: Taps, path: str) -> Iterator[None]:
    attributes = vars(module)
    original, was_own = getattr(module, name), name in attributes
    attributes[name] = _Tap(original, taps, path)
    try:
        yield
    finally:
        del attributes[name]
        if was_own:
            attributes[name] = original


class _Tap:
    def __init__(self, original: Callable[..., Any], taps: Taps, path: str) -> None:
        self.__wrapped__, self._taps, self._path = original, taps, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _PROBING.get():
            return self.__wrapped__(*args, **kwargs)
        given = [value for value in (*args, *kwargs.values()) if value is not None]
        return self._taps.observe(self._path, lambda: self.__wrapped__(*args, **kwargs), given)

    def __reduce__(self) -> Any:
        # A model that is saved or copied during the step gets its own method.
        return self.__wrapped__.__reduce__()
