"""Find the modules behind a callable, and the names of their weights."""

import inspect
import re
from collections.abc import Callable, Container, Iterable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy

from nhl_lightning._compat.modules import inner_module, own_buffers, own_parameters, plain_name

Model = Callable[..., Any]

_WEIGHT_ENDING = re.compile(r"(\.parametrizations\..*|(^|[._])weight(_orig|_[vg])?)$")


class Modules:
    """Every module that a callable holds: itself, its owner, or what it closes over."""

    def __init__(self, model: object) -> None:
        roots = _roots(model, "", reach=3)
        alone = len(roots) == 1 and not any(own_parameters(root) for root in roots)
        self.names: dict[nn.Module, str] = {}
        # Outer modules first, since a function may also close over one of their parts.
        ordered = sorted(roots, key=lambda r: -len(list(r.modules()))) if len(roots) > 1 else roots
        for root in ordered:
            for name, module in root.named_modules(prefix="" if alone else roots[root]):
                self.names.setdefault(module, plain_name(name))
        self.all = list(self.names)
        #: Each stored tensor's dotted name. A readout that is tied to an embedding keeps its own.
        self.tensors: dict[Tensor, str] = {}
        for module in sorted(self.all, key=lambda module: isinstance(module, nn.Embedding)):
            prefix = f"{self.names[module]}.".lstrip(".")
            for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
                if tensor is not None:
                    self.tensors.setdefault(tensor, prefix + name)

    @cached_property
    def placement(self) -> tuple[torch.dtype, list[torch.device]] | None:
        """The type of the largest weight, and the weights' devices in order."""
        stored = [tensor for tensor in self.tensors if tensor.is_floating_point()]
        weights = [tensor for tensor in stored if isinstance(tensor, nn.Parameter)] or stored
        devices = list(dict.fromkeys(weight.device for weight in weights))
        return (max(weights, key=Tensor.numel).dtype, devices) if weights else None

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        """The submodules that could hold a residual block, by name."""
        return {
            name: module
            for module, name in self.names.items()
            if name
            and _holds_anything(module)
            and may_be_deep(module)
            and not isinstance(module, ScriptModule)
            and inner_module(module) is None
        }

    @property
    def has_lazy_layers(self) -> bool:
        """Whether a forward pass would create weights, and so change how training starts."""
        return any(map(is_lazy, self.tensors))

    def stop_observers(self) -> None:
        """Under a guard: keep quantisation's ranges as training left them, whatever the probe."""
        for module in (m for m in self.all if "observer_enabled" in own_buffers(m)):
            for buffers in map(own_buffers, module.modules()):
                buffers.update({k: v.clone() for k, v in buffers.items() if v is not None})
            copies = dict(module.named_buffers())
            copies["observer_enabled"].zero_()
            # A layer that has seen no data yet has no range to round to.
            lows = (values for name, values in copies.items() if name.endswith("min_val"))
            if "fake_quant_enabled" in copies and (low := next(lows, None)) is not None:
                copies["fake_quant_enabled"].mul_(low.isfinite().any())

    def idle_layers(self, used: set[Tensor], trained: Container[Tensor] | None) -> list[str]:
        """The names of the trained matrices that are not among those `used`."""
        idle = (tensor for tensor in self.tensors if tensor not in used and is_matrix(tensor))
        return [
            self.layer_name([tensor]) or self.tensors[tensor]
            for tensor in idle
            if (tensor.requires_grad if trained is None else tensor in trained)
        ]

    def layer_name(self, weights: Iterable[Tensor]) -> str:
        """The name of the layer that is made of these tensors; empty if they have none."""
        known = (self.tensors[weight] for weight in weights if weight in self.tensors)
        return common_name(_WEIGHT_ENDING.sub("", name) for name in known)


def common_name(names: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def may_be_deep(module: nn.Module) -> bool:
    """torch's own layers, such as `nn.Linear`, hold no hidden layer unless they have children."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules")
    return not is_torchs or next(module.children(), None) is not None


def _holds_anything(module: nn.Module) -> bool:
    return any(map(len, (own_parameters(module), own_buffers(module), list(module.children()))))


def _roots(holder: object, name: str, reach: int) -> dict[nn.Module, str]:
    if isinstance(holder, nn.Module):
        return {holder: name}
    held = _held(holder, name) if reach else {}
    found = (_roots(item, key, reach - 1) for key, item in reversed(held.items()))
    return dict(reversed({root: key for roots in found for root, key in roots.items()}.items()))


def _held(holder: object, name: str) -> dict[str, Any]:
    if inspect.ismethod(holder):
        return {name: holder.__self__}
    if inspect.isfunction(holder):
        variables = inspect.getclosurevars(holder)
        return {**variables.globals, **variables.nonlocals}
    if isinstance(holder, partial):
        return {name: holder.func, **_held(holder.args, name), **holder.keywords}
    if isinstance(holder, dict | list | tuple):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return {f"{name}.{key}".lstrip("."): item for key, item in items}
    is_instance = callable(holder) and not isinstance(holder, type)
    return dict(getattr(holder, "__dict__", {})) if is_instance else {}
