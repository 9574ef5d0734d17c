"""Gather a sharded model into a plain one, which one rank can run alone."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning.callbacks.weights import is_within
from nhl_lightning.reader.guard import is_sharded

_FSDP_INNER = "_fsdp_wrapped_module"


def gathered(wrapped: nn.Module, owner: str) -> nn.Module:
    """A stand-in with whole copies of the weights under `owner`. Every rank must call this.

    No code of the user's runs here, so a model that fails on one rank cannot strand the others.
    """
    with torch.inference_mode(False), torch.no_grad(), _whole_parameters(wrapped):
        plain: nn.Module = _stand_in(wrapped, "", owner, {})
    return plain


def _whole_parameters(wrapped: nn.Module) -> AbstractContextManager[Any]:
    wrapper = next((m for m in wrapped.modules() if _FSDP_INNER in m._modules), None)
    if wrapper is None:
        return nullcontext()
    summon: Any = type(wrapper).summon_full_params  # type: ignore[attr-defined]
    context: AbstractContextManager[Any] = summon(wrapped, writeback=False)
    return context


def _stand_in(module: Any, prefix: str, owner: str, copies: dict[Tensor, nn.Parameter]) -> Any:
    for wrapper in (_FSDP_INNER, "_orig_mod"):
        if wrapper in module._modules:
            return _stand_in(module._modules[wrapper], prefix, owner, copies)

    def whole(name: str, parameter: Any) -> Any:
        if parameter is not None and is_within(prefix + name, owner) and parameter not in copies:
            values = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
            copies[parameter] = nn.Parameter(values.clone(), parameter.requires_grad)
        return copies.get(parameter, parameter)

    plain: Any = object.__new__(type(module).__bases__[-1] if is_sharded(module) else type(module))
    state = vars(plain)
    for name, value in vars(module).items():
        is_own_method = inspect.ismethod(value) and value.__self__ is module
        if not is_own_method and name != "_compiled_call_impl":
            state[name] = value
    state["_parameters"] = {name: whole(name, p) for name, p in module._parameters.items()}
    state["_modules"] = {
        name: None if child is None else _stand_in(child, f"{prefix}{name}.", owner, copies)
        for name, child in module._modules.items()
    }
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        state[hooks] = {key: hook for key, hook in state[hooks].items() if not _is_fsdp_hook(hook)}
    return plain


def _is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")
