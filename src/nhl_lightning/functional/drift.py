"""How far pre-activations have moved."""

import torch

from nhl_lightning.functional.centred import PerLayer, Scalar
from nhl_lightning.functional.inputs import Array, as_rows, require_same_rows
from nhl_lightning.functional.precision import frobenius_norm, moved, widened


def preactivation_drift(now: Array, start: Array) -> Scalar:
    """The root mean square, over rows and neurons, of h now - h at the start.

    >>> preactivation_drift(torch.tensor([[3.0, -3.0]]), torch.zeros(1, 2))
    tensor(3.)
    """
    return root_mean_square_(displacement(now, start))


def root_mean_square_(values: torch.Tensor) -> PerLayer:
    """Over the last two axes. Values whose squares would overflow are scaled down, in place."""
    axes, plain = (-2, -1), values.detach() if values.requires_grad else values
    largest = torch.maximum(plain.amax(axes, keepdim=True), plain.amin(axes, keepdim=True).neg_())
    unit = largest.mul_(2**-40).clamp_(1, torch.finfo(values.dtype).max)
    norm = frobenius_norm(values.div_(unit))
    return norm.div(values.shape[-2:].numel() ** 0.5).mul(unit.view(norm.shape))


def displacement(now: Array, start: Array) -> torch.Tensor:
    """h now - h at the start, as (rows, neurons) in at least float32."""
    a, b = as_rows(now, "now"), as_rows(start, "start")
    require_same_rows(now=a, start=b)
    if a.shape != b.shape:
        raise ValueError(
            f"`now` has {a.shape[1]} neurons but `start` has {b.shape[1]}. "
            "Pass the same layer at two times."
        )
    return widened(a) - moved(widened(b), a.device)
