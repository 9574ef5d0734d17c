"""Turn what users pass into tensors with one row for each input, and check their numbers."""

import math
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = Tensor | NDArray[Any]


def as_tensor(values: Array, name: str) -> Tensor:
    """Return a tensor as it is, and a copy of a NumPy array or nested list."""
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        kind = getattr(values, "dtype", type(values).__name__)
        raise TypeError(
            f"`{name}` must be a tensor or an array of numbers, but holds {kind}. "
            "Encode class names as integers, and pass one array."
        ) from error


def as_rows(values: Array, name: str) -> Float[Tensor, "rows columns"]:
    """Flatten all but the first axis. Half precision is kept, since it tells the rounding."""
    tensor = as_tensor(values, name)
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(
            f"`{name}` has shape {tuple(tensor.shape)}. Pass at least one row and one column."
        )
    if tensor.is_complex():
        raise TypeError(f"`{name}` has dtype {tensor.dtype}. Pass real numbers.")
    floats = tensor if tensor.is_floating_point() else tensor.float()
    return floats if floats.ndim == 2 else floats.reshape(len(floats), -1)


def require_same_rows(**named: Tensor) -> None:
    """Raise unless the tensors agree along their first axis."""
    (first, reference), *others = named.items()
    for name, tensor in others:
        if len(tensor) != len(reference):
            raise ValueError(
                f"`{first}` has {len(reference)} rows but `{name}` has {len(tensor)}. "
                "Pass both from the same batch."
            )


def require_counts(**named: int) -> None:
    for name, value in named.items():
        if not (isinstance(value, Integral) and value >= 1):
            raise ValueError(f"`{name}` is {value!r}. Pass a whole number of at least 1.")


def require_nonnegative(**named: float) -> None:
    for name, value in named.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"`{name}` is {value}. Pass a finite number of at least 0.")
