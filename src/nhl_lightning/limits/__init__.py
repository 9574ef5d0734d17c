"""Infinite width: the training dynamics, and the kernels at initialisation."""

from nhl_lightning.limits.initial import (
    dual_activation,
    equilibrium_kernel,
    is_positive_definite,
    nngp_kernels,
)
from nhl_lightning.limits.own_run import infinite_width
from nhl_lightning.limits.solution import NHLSolution
from nhl_lightning.limits.solver import solve_nhl

__all__ = [
    "NHLSolution",
    "dual_activation",
    "equilibrium_kernel",
    "infinite_width",
    "is_positive_definite",
    "nngp_kernels",
    "solve_nhl",
]
