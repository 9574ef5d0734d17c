"""Hermite coefficients of φ(s g), for a standard normal g and one scale s for each row."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder.activations import Pointwise
from nhl_lightning.limits.quadrature import (
    REACH,
    density,
    is_smooth,
    landmarks,
    legendre_rule,
    panel_rule,
)

_ORDER = 24


@dataclass(frozen=True)
class Expansion:
    """φ(s g) = Σ cₖ Heₖ(g) / √k!, with the last two terms standing for the rest of the series.

    They carry all the even and all the odd mass that is left, so the kernel Σ cₖ cₖ' ρᵏ is positive
    semi-definite, and exact for equal and for antipodal rows.
    """

    coefficients: Float[Tensor, "rows terms"]

    @property
    def degree(self) -> int:
        """The first degree that is not exact."""
        return self.coefficients.shape[1] - 2

    @property
    def moments(self) -> Float[Tensor, " rows"]:
        """E φ(s g)²."""
        return self.coefficients.square().sum(1)

    @property
    def leftover(self) -> Float[Tensor, " rows"]:
        """The share of the moment that the last two terms carry."""
        return (self.coefficients[:, -2:].square().sum(1) / self.moments).nan_to_num(0.0)


def expand(activation: Pointwise, scales: Float[Tensor, " rows"], degree: int) -> Expansion:
    """The expansion below an even `degree`."""
    # Degree k oscillates at frequency √k, and one panel's polynomial follows two periods.
    panels = 2 * math.ceil(REACH * (math.sqrt(degree) + 3) / 12)
    shared, weights = panel_rule(scales.new_empty(1, 0), panels, _ORDER)
    nodes, smooth = shared, is_smooth(activation, scales.max(), panels)
    if not smooth:
        cuts = landmarks(activation, scales.max())
        nodes, weights = panel_rule(cuts / scales[:, None], panels, _ORDER)
    values = activation(scales[:, None, None] * nodes)
    masses = _parity_masses(values.flatten(1), (weights * density(nodes)).flatten(1), scales)
    weighted = values * weights if smooth else _onto_panels(values * weights, nodes, panels)
    head = weighted.flatten(1) @ _hermite_functions(shared.flatten(), degree).T
    tail = masses - head.square().unflatten(1, (-1, 2)).sum(1)
    # What is left of a finished series is rounding, and its square root would not be small.
    tail = tail.where(tail > 1e-14 * masses.sum(1, keepdim=True), 0.0)
    return Expansion(torch.cat([head, tail.sqrt()], 1))


def _parity_masses(values: Tensor, weights: Tensor, scales: Tensor) -> Float[Tensor, "rows 2"]:
    """The second moments of φ's even and odd parts, from nodes that are symmetric about 0."""
    weighted = values * weights
    total, mirrored = (torch.linalg.vecdot(weighted, side) for side in (values, values.flip(1)))
    rim = (values[:, [0, -1]].square().sum(1) * math.exp(-(REACH**2) / 2)).nan_to_num(math.inf)
    if not (total.isfinite() & (rim <= 1e-12 * total.clamp_min(1e-3))).all():
        raise OverflowError(
            f"The activation is not finite, or grows too fast to integrate, at variances up to "
            f"{scales.max() ** 2:.3g}. Scale the inputs or weights down."
        )
    return torch.stack([total + mirrored, total - mirrored], 1) / 2


def _onto_panels(
    weighted: Tensor, nodes: Tensor, panels: int
) -> Float[Tensor, "rows panels order"]:
    """Move each row's own rule onto the shared nodes, keeping its integral of every polynomial.

    All rows can then share one table of Hermite functions, wherever their kinks lie.
    """
    position = (nodes + REACH) * panels / (2 * REACH)
    panel = position.mean(2).floor().clamp(0, panels - 1)
    local = 2 * (position - panel[..., None]) - 1
    before, legendre = torch.zeros_like(weighted), weighted
    moments = weighted.new_zeros(_ORDER, len(weighted), panels)
    for k in range(_ORDER):
        moments[k].scatter_add_(1, panel.long(), legendre.sum(2))
        before, legendre = legendre, ((2 * k + 1) * local * legendre - k * before) / (k + 1)
    points, weights = legendre_rule(_ORDER)
    table = np.polynomial.legendre.legvander(points, _ORDER - 1) * (np.arange(_ORDER) + 0.5)
    return moments.permute(1, 2, 0) @ weighted.new_tensor(table.T * weights)


def _hermite_functions(points: Tensor, degree: int) -> Float[Tensor, "degree points"]:
    """Heₖ(g) / √k! times the normal density."""
    rows = [torch.zeros_like(points), density(points)]
    for k in range(1, degree):
        rows.append((points * rows[-1] - math.sqrt(k - 1) * rows[-2]) / math.sqrt(k))
    return torch.stack(rows[1:])
