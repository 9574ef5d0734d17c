"""The insides of `nn.Module`, and of the wrappers that compiling and sharding put around one."""

import inspect
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from nhl_lightning._compat.names import private

#: The attributes that every module has.
BUILT_IN = frozenset(vars(nn.Module()))
#: What `module.compile()` sets, and `__call__` then runs in place of `forward`.
COMPILED_CALL = "_compiled_call_impl"
COMPILED_INNER = "_orig_mod"
#: Where a LightningModule holds its Trainer.
TRAINER = "_trainer"
_FSDP_INNER = "_fsdp_wrapped_module"
_WRAPPERS = (_FSDP_INNER, COMPILED_INNER, "_checkpoint_wrapped_module")


def own_parameters(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    registry: MutableMapping[str, Tensor | None] = private(module, "_parameters")
    return registry


def own_buffers(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    registry: MutableMapping[str, Tensor | None] = private(module, "_buffers")
    return registry


def plain_name(name: str) -> str:
    """A dotted name without the levels that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def inner_module(module: nn.Module) -> nn.Module | None:
    """What a wrapper holds; None for any other module."""
    return next((child for name, child in module.named_children() if name in _WRAPPERS), None)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or FSDP2 manages this module's own forward pass."""
    kinds = (type(module), *type(module).__bases__)
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in kinds)


def whole_parameters(wrapped: nn.Module) -> AbstractContextManager[Any]:
    """Inside it, FSDP's flat parameters are gathered. Every rank must enter it."""
    # After a pass without gradients, FSDP2's root shows rounded copies in place of its shards.
    for module in (m for m in wrapped.modules() if is_sharded(m) and hasattr(m, "reshard")):
        private(module, "reshard")()
    wrapper = next((m for m in wrapped.modules() if _FSDP_INNER in private(m, "_modules")), None)
    if wrapper is None:
        return nullcontext()
    summon = private(type(wrapper), "summon_full_params")
    context: AbstractContextManager[Any] = summon(wrapped, writeback=False)
    return context


def unsharded(module: nn.Module, whole: Callable[[str, Any], Any], prefix: str = "") -> Any:
    """A stand-in without wrappers, whose parameters are `whole(dotted name, parameter)`."""
    if (inner := inner_module(module)) is not None:
        return unsharded(inner, whole, prefix)
    plain: Any = object.__new__(type(module).__bases__[-1] if is_sharded(module) else type(module))
    state = vars(plain)
    for name, value in vars(module).items():
        is_own_method = inspect.ismethod(value) and value.__self__ is module
        if not is_own_method and name != COMPILED_CALL:
            state[name] = value
    parameters = own_parameters(module).items()
    state["_parameters"] = {name: whole(prefix + name, value) for name, value in parameters}
    state["_modules"] = {
        name: None if child is None else unsharded(child, whole, f"{prefix}{name}.")
        for name, child in private(module, "_modules").items()
    }
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        state[hooks] = {key: hook for key, hook in state[hooks].items() if not _is_fsdp_hook(hook)}
    return plain


def _is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")


def without_process_wrappers(model: Any) -> Any:
    """What Fabric or DDP wraps. Their forward passes wait for the other processes."""
    while type(model).__name__ in ("_FabricModule", "DistributedDataParallel", "DataParallel"):
        model = model.module
    return model
