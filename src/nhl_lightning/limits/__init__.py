"""Infinite width: the training dynamics, and the kernels at initialisation."""

from nhl_lightning.limits.initial import (
    dual_activation,
    equilibrium_kernel,
    is_positive_definite,
    nngp_kernels,
)

__all__ = ["dual_activation", "equilibrium_kernel", "is_positive_definite", "nngp_kernels"]
