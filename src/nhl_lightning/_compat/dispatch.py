"""torch's dispatcher and its nested arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nhl_lightning._compat.names import private

__all__ = [
    "EagerDispatchMode",
    "arguments_of",
    "composite_kernel",
    "in_backward_pass",
    "is_higher_order",
    "is_transformed",
    "packing_calls",
    "pytree",
    "version_restorer",
]


class EagerDispatchMode(TorchDispatchMode):
    """For use while compilation is switched off."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Each op then needs no wrapper of its own. Older releases wrap it anyway.
        return False


def arguments_of(op: Any) -> list[Any]:
    """The arguments in an ATen op's schema."""
    return list(private(op, "_schema.arguments"))


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel that writes an ATen op out in other ops, if it has one."""
    name, key = op.name(), torch.DispatchKey.CompositeImplicitAutograd
    if not private(torch, "_C._dispatch_has_kernel")(name):
        return None
    has_one = private(torch, "_C._dispatch_has_kernel_for_dispatch_key")(name, key)
    return partial(private(op, "_op_dk"), key) if has_one else None


def is_higher_order(op: Any) -> bool:
    """Whether it takes functions and has no schema, as `cond` and `flex_attention` do."""
    return isinstance(op, private(torch, "_ops.HigherOrderOperator"))


def packing_calls() -> list[Any]:
    """What `pack_padded_sequence` and `pad_packed_sequence` call."""
    return [private(torch, name) for name in ("_pack_padded_sequence", "_pad_packed_sequence")]


def in_backward_pass() -> bool:
    return bool(private(torch, "_C._current_graph_task_id")() != -1)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is a wrapper of `torch.func`, which has no storage of its own."""
    return bool(private(torch, "_C._functorch.is_functorch_wrapped_tensor")(tensor))


def version_restorer(tensor: Tensor) -> Callable[[], object]:
    """Call the result to put a tensor's version counter back to what it is now."""
    keeper = private(torch, "autograd.grad_mode._unsafe_preserve_version_counter")(tensor)
    restore: Callable[[], object] = keeper.__exit__
    return restore
