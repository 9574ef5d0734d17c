"""Name the submodules and methods of a model that can be watched."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NoReturn

from torch import nn

from nhl_lightning._compat.modules import COMPILED_CALL, COMPILED_INNER, plain_name
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.modules import Model

_LIBRARIES: tuple[str, ...] = ("torch", "torchmetrics", "transformers")
_LIBRARIES += ("lightning", "lightning_fabric", "pytorch_lightning")
_TRAINING_CALLS = ("manual_backward", "optimizers", "toggle_optimizer", "lr_schedulers")


def resolve(root: nn.Module, path: str) -> Model:
    try:
        found = reduce(getattr, path.split("."), root)
    except AttributeError:
        found = None
    if not callable(found):
        valid = list(dict.fromkeys(name for name, _, _ in entry_points(root)))
        listed = ", ".join(valid[:40]) + ", ..." * (len(valid) > 40)
        raise ValueError(
            f"`module` is {path!r}, which the model does not have. Pass one of: {listed}."
        )
    return found


def owner_of(root: nn.Module, path: str | None) -> str:
    """The name of the module that holds the weights of a submodule or method."""
    if path is None:
        return ""
    return path if isinstance(resolve(root, path), nn.Module) else path.rpartition(".")[0]


def is_within(name: str, owner: str) -> bool:
    return not owner or name.startswith(f"{plain_name(owner)}.")


def entry_points(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Each (dotted name, module, attribute) through which weights may be called."""
    if next(module.parameters(), None) is None:
        return
    prefix = f"{path}." if path else ""
    if vars(module).get(COMPILED_CALL) is not None:
        yield path or "forward", module, COMPILED_CALL
        return
    if path or has_forward(module):
        yield path or "forward", module, "forward"
    yield from ((prefix + name, module, name) for name in _own_methods(module))
    for name, child in module.named_children():
        # Not inside compiled code, which would have to be compiled again.
        if name != COMPILED_INNER:
            yield from entry_points(child, plain_name(prefix + name))


def has_forward(module: nn.Module) -> bool:
    return any("forward" in vars(kind) for kind in type(module).__mro__ if _is_own(kind))


def _is_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES


def _own_methods(module: nn.Module) -> list[str]:
    """Not those that a library calls, such as `training_step`."""
    kinds = type(module).__mro__
    names = (n for k in kinds if _is_own(k) for n, f in vars(k).items() if inspect.isfunction(f))
    bases = [kind for kind in kinds if not _is_own(kind)]
    return [name for name in dict.fromkeys(names) if not any(name in vars(b) for b in bases)]


@contextmanager
def muted(root: nn.Module) -> Iterator[None]:
    """Keep a LightningModule's method from logging the probe's values, or from training on it."""
    stubs = {"log": _ignore, "log_dict": _ignore} | dict.fromkeys(_TRAINING_CALLS, _refuse)
    attributes = vars(root)
    shadowed = {name: attributes[name] for name in stubs if name in attributes}
    attributes.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            del attributes[name]
        attributes.update(shadowed)


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise LadderError("This method runs an optimizer. Watch the network that it calls.")
