"""Keep the maths in at least float32, whatever training runs in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import RLock

import torch
from torch import Tensor

from nhl_lightning._compat.precision import exact_convolutions as exact_convolutions
from nhl_lightning._compat.precision import exact_products

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
#: By device type. Other types are added as they are tried.
_WIDEST = {"cpu": torch.float64, "cuda": torch.float64}
#: torch's flags belong to the process, so two threads would put back each other's settings.
_FLAGS = RLock()


def widened(tensor: Tensor) -> Tensor:
    """Cast to at least float32."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64 where the device has it."""
    if device.type not in _WIDEST:
        _WIDEST[device.type] = torch.float64 if _has_float64(device) else torch.float32
    return _WIDEST[device.type]


def _has_float64(device: torch.device) -> bool:
    # MPS refuses to make the tensor, and some Intel cards only to compute with it.
    try:
        torch.ones(1, dtype=torch.float64, device=device).exp_()
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, keeping its type if the device has it."""
    return tensor.to(device, widest_dtype(device) if tensor.dtype == torch.float64 else None)


def frobenius_norm(matrix: Tensor) -> Tensor:
    """Row by row, since one norm over millions of float32 values loses digits."""
    norm: Tensor = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=-1), dim=-1)
    return norm


@cache
def rounding_floor(dtype: torch.dtype) -> float:
    """The relative variation below which values of this type hold mostly rounding error."""
    accumulated = 8 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    return max(accumulated, torch.finfo(dtype).eps)


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off autocast and TF32. Also a decorator. Other threads wait to do the same."""
    with _FLAGS, ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(exact_products())
        yield
