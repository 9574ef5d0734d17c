"""Run a user's model without leaving a trace on it, or on the random generators."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy

from nhl_lightning.functional.precision import exact_convolutions, full_precision

Model = Callable[..., Any]


def modules_of(model: object, reach: int = 3) -> list[nn.Module]:
    """Every module that a callable holds: itself, its owner, or what it closes over."""
    if isinstance(model, nn.Module):
        return list(model.modules())
    held = _held(model) if reach else []
    return list(dict.fromkeys(found for item in held for found in modules_of(item, reach - 1)))


def _held(holder: object) -> list[Any]:
    if inspect.ismethod(holder):
        return [holder.__self__]
    if inspect.isfunction(holder):
        variables = inspect.getclosurevars(holder)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, list | tuple):
        return list(holder)
    is_instance = callable(holder) and not isinstance(holder, type)
    return list(getattr(holder, "__dict__", {}).values()) if is_instance else []


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or FSDP2 manages this module's own forward pass."""
    kinds = (type(module), *type(module).__bases__)
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in kinds)


def has_lazy_layers(modules: list[nn.Module]) -> bool:
    """Whether a forward pass would create weights, and so change how training starts."""
    return any(t is not None and is_lazy(t) for m in modules for t in m._parameters.values())


@contextmanager
def forked_generators(device: torch.device) -> Iterator[None]:
    """Put back the global generators of torch, NumPy and Python afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    on_host = device.type in ("cpu", "meta")
    try:
        with torch.random.fork_rng(
            [] if on_host else [device], device_type="cuda" if on_host else device.type
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def undisturbed(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluate eagerly, in eval mode and full precision, and restore everything afterwards."""
    restorers = [_restorer(module) for module in modules]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        for module in modules:
            _set_training(module, False)
        torch.backends.mha.set_fastpath_enabled(False)
        with (
            torch.inference_mode(False),
            forked_generators(device),
            full_precision(),
            exact_convolutions(),
            sdpa_kernel(SDPBackend.MATH),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
            torch.no_grad(),
            # A dispatch mode would otherwise switch compilation off for this model for good.
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for restore in restorers:
            restore()


def _set_training(module: nn.Module, training: bool) -> None:
    """Not `eval()`: users override `train`, and `train()` would thaw a frozen BatchNorm."""
    if "training" in vars(module):
        vars(module)["training"] = training
    else:
        # Scripted and compiled modules keep the flag outside their own attributes.
        module.training = training


def _restorer(module: nn.Module) -> Callable[[], None]:
    """Undo what a forward pass assigns: counters, cached activations, replaced buffers."""
    state = vars(module)
    attributes, training = dict(state), module.training
    buffers = dict(module._buffers.items())
    lengths = [(value, len(value)) for value in attributes.values() if type(value) is list]

    def restore() -> None:
        for name in state.keys() - attributes.keys():
            del state[name]
        state.update(attributes)
        for name, buffer in buffers.items():
            if module._buffers[name] is not buffer:
                module._buffers[name] = buffer
        for items, length in lengths:
            del items[length:]
        _set_training(module, training)

    return restore
