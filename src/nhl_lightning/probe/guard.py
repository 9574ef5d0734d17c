"""Run a user's model without leaving a trace on it, or on the random generators."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nhl_lightning._compat.modules import BUILT_IN, own_buffers, own_parameters
from nhl_lightning.probe.backends import plain_backends

#: Containers with more entries hold data, and are not searched for further containers.
_MOST_SEARCHED = 1000


@contextmanager
def forked_generators(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Put back the global generators of torch, NumPy and Python afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    others = [device for device in devices if device.type not in ("cpu", "meta")]
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def undisturbed(modules: list[nn.Module], devices: Iterable[torch.device]) -> Iterator[None]:
    """Evaluate eagerly, in eval mode and full precision, and restore everything afterwards."""
    restorers = [_restorer(module) for module in modules]
    try:
        for module in modules:
            _set_training(module, False)
        with untracked(), forked_generators(devices), plain_backends():
            yield
    finally:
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
    state, training = vars(module), module.training
    kept: dict[int, tuple[Any, Any]] = {id(state): (state, dict(state))}
    registries = [(own, dict(own.items())) for own in (own_parameters(module), own_buffers(module))]
    # Assigning to `.data`, as weight constraints do, is no op that a tape would see.
    stored = (t for _, own in registries for t in own.values() if t is not None)
    contents = [(t, t.data) for t in stored if type(t) in (Tensor, nn.Parameter)]
    for name in state.keys() - BUILT_IN:
        _keep(state[name], kept, type(module).__module__)

    def restore() -> None:
        _set_training(module, training)
        for container, items in kept.values():
            _refill(container, items)
        for registry, tensors in registries:
            # Item by item, since a scripted module's registries are no dicts.
            for name in set(registry.keys()) - tensors.keys():
                del registry[name]
            for name, tensor in tensors.items():
                if name not in registry or registry[name] is not tensor:
                    registry[name] = tensor
        for tensor, data in contents:
            if tensor.layout == torch.strided and tensor.data_ptr() != data.data_ptr():
                tensor.data = data

    return restore


def _keep(value: Any, kept: dict[int, tuple[Any, Any]], home: str) -> None:
    """Note the contents of plain containers, and of plain objects from the model's own file."""
    if not isinstance(value, (dict, list, deque, set, tuple)):
        is_plain = isinstance(value, SimpleNamespace) or is_dataclass(type(value))
        is_own = type(value).__module__ == home and not isinstance(value, nn.Module)
        if not ((is_plain or is_own) and hasattr(value, "__dict__")):
            return
        value = vars(value)
    if id(value) in kept:
        return
    kept[id(value)] = value, dict(value) if isinstance(value, dict) else list(value)
    if len(value) <= _MOST_SEARCHED:
        for item in value.values() if isinstance(value, dict) else value:
            _keep(item, kept, home)


def _refill(container: Any, contents: Any) -> None:
    # Compared by identity, since tensors have no single truth value.
    same = len(container) == len(contents) and all(map(is_, container, contents))
    if isinstance(container, dict):
        if not (same and all(map(is_, container.values(), contents.values()))):
            container.clear()
            container.update(contents)
    elif not same:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def untracked() -> Iterator[None]:
    """Without gradients, and outside inference mode, so that the tensors made can be kept."""
    with torch.inference_mode(False), torch.no_grad():
        yield
