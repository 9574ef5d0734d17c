"""Keep the maths in at least float32, whatever training runs in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_EXACT = ("ieee", "none")


def widened(tensor: Tensor) -> Tensor:
    """Cast to at least float32."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64 where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, keeping its type if the device has it."""
    return tensor.to(device, widest_dtype(device) if tensor.dtype == torch.float64 else None)


def frobenius_norm(matrix: Tensor) -> Tensor:
    """Row by row, since one norm over millions of float32 values loses digits."""
    norm: Tensor = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1))
    return norm


@cache
def rounding_floor(dtype: torch.dtype) -> float:
    """The relative variation below which values of this type hold mostly rounding error."""
    accumulated = 8 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    return max(accumulated, torch.finfo(dtype).eps)


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off autocast and TF32. Also a decorator."""
    with ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        backends: Any = torch.backends
        _exact_products(stack, [backends.cuda.matmul, backends.mkldnn.matmul])
        yield


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Switch off TF32 in convolutions, where cuDNN has it on by default."""
    with ExitStack() as stack:
        backends: Any = torch.backends
        for flags in (backends.cudnn.conv, backends.mkldnn.conv):
            if flags.fp32_precision not in _EXACT:
                stack.callback(_restore, flags, flags.fp32_precision)
                flags.fp32_precision = "ieee"
        yield


def _exact_products(stack: ExitStack, backends: list[Any]) -> None:
    if all(flags.fp32_precision in _EXACT for flags in backends):
        return
    for flags in backends:
        stack.callback(_restore, flags, flags.fp32_precision)
    # torch has an older switch too, and raises when it is read while the two disagree.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for flags in backends:
        flags.fp32_precision = "ieee"


def _restore(flags: Any, precision: str) -> None:
    # "none" inherits the global flag; prefer it, so that the user can still change that later.
    flags.fp32_precision = "none"
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision
