"""Tensor maths. All of it is differentiable, stays on its input's device and accepts NumPy."""

from nhl_lightning.functional.alignment import (
    cka,
    kernel_alignment,
    kernel_change,
    kernel_cka,
    target_alignment,
)
from nhl_lightning.functional.drift import preactivation_drift
from nhl_lightning.functional.kernels import (
    feature_change,
    kernel_scale,
    kernel_spectrum,
    layer_kernel,
    participation_ratio,
)
from nhl_lightning.functional.norms import complexity_bound, group_norms
from nhl_lightning.functional.score import score

__all__ = [
    "cka",
    "complexity_bound",
    "feature_change",
    "group_norms",
    "kernel_alignment",
    "kernel_change",
    "kernel_cka",
    "kernel_scale",
    "kernel_spectrum",
    "layer_kernel",
    "participation_ratio",
    "preactivation_drift",
    "score",
    "target_alignment",
]
