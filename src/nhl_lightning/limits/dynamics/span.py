"""Coordinates in the span of the rows, so that the input dimension costs nothing."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

# Directions with a smaller share of the largest singular value hold only rounding.
_ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class Span:
    """z moves only along the training rows, and is seen only along them and the probe's.

    The particles hold z along these axes alone.
    """

    #: Orthonormal. The training rows' principal axes come first, then what the probe adds.
    axes: Float[Tensor, "seen features"]
    inputs: Float[Tensor, "rows moving"]
    probe: Float[Tensor, "probe seen"]
    held_out: Float[Tensor, "held_out seen"]


def span_of(inputs: Float[Tensor, "rows features"], probe: Tensor, held_out: Tensor) -> Span:
    # Always on the CPU in float64, so that every device gets the same axes.
    rows, others = inputs.cpu().double(), torch.cat([probe, held_out]).cpu().double()
    _, sizes, axes = torch.linalg.svd(rows, full_matrices=False)
    moving = axes[: max(1, int((sizes > _ROUNDING * sizes[0]).sum()))]
    _, sizes, axes = torch.linalg.svd(outside(others, moving), full_matrices=False)
    added = axes[sizes > _ROUNDING * torch.linalg.matrix_norm(others)]
    seen = torch.cat([moving, outside(added, moving)])
    read = (others @ seen.T).to(inputs).split([len(probe), len(held_out)])
    return Span(seen.to(inputs), (rows @ moving.T).to(inputs), *read)


def outside(rows: Float[Tensor, "rows size"], axes: Float[Tensor, "axes size"]) -> Tensor:
    """The part of each row that is orthogonal to the orthonormal `axes`."""
    return rows - rows @ axes.T @ axes
