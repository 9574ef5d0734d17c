"""Hermite coefficients of φ(s g), for a standard normal g and one scale s for each row."""

import math
from dataclasses import dataclass
from functools import cached_property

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

_ORDER, _CHUNK = 24, 128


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

    @cached_property
    def moments(self) -> Float[Tensor, " rows"]:
        """E φ(s g)²."""
        return self.coefficients.square().sum(1)

    @cached_property
    def leftover(self) -> Float[Tensor, " rows"]:
        """The share of the moment that the last two terms carry."""
        return (self.coefficients[:, -2:].square().sum(1) / self.moments).nan_to_num(0.0)

    @cached_property
    def degrees(self) -> range:
        """The degrees that matter: an odd or an even activation needs only every second one."""
        matters = (self.coefficients.square() > 1e-26 * self.moments[:, None]).any(0)
        even, odd = bool(matters[::2].any()), bool(matters[1::2].any())
        return range(int(not even), len(matters), 1 if even and odd else 2)


def expand(
    activation: Pointwise, scales: Float[Tensor, " rows"], degree: int
) -> Float[Tensor, "rows terms"]:
    """The coefficients of an `Expansion` that is exact below an even `degree`."""
    # Degree k oscillates at frequency √k, and one panel's polynomial follows two periods.
    panels = 2 * math.ceil(REACH * (math.sqrt(degree) + 3) / 12)
    shared = panel_rule(scales.new_empty(1, 0), panels, _ORDER)
    basis = _hermite_functions(shared[0].flatten(), degree).T
    coefficients, smooth = scales.new_empty(len(scales), degree + 2), False
    # Longest rows first: often only they need nodes of their own.
    for rows in scales.argsort(descending=True).split(_CHUNK):
        chunk = scales[rows]
        smooth = smooth or is_smooth(activation, chunk[0], panels)
        nodes, weights = shared
        if not smooth:
            cuts = landmarks(activation, chunk[0]) / chunk[:, None]
            nodes, weights = panel_rule(cuts, panels, _ORDER)
        values = activation(chunk[:, None, None] * nodes)
        masses = _parity_masses(values.flatten(1), (weights * density(nodes)).flatten(1), chunk)
        weighted = values * weights if smooth else _onto_panels(values * weights, nodes, panels)
        coefficients[rows] = _with_tail(weighted.flatten(1) @ basis, masses)
    return coefficients


def _with_tail(head: Float[Tensor, "rows degree"], masses: Float[Tensor, "rows 2"]) -> Tensor:
    tail = masses - head.square().unflatten(1, (-1, 2)).sum(1)
    # What is left of a finished series is rounding, and its square root would not be small.
    tail = tail.where(tail > 1e-14 * masses.sum(1, keepdim=True), 0.0)
    return torch.cat([head, tail.sqrt()], 1)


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
    local, index = 2 * (position - panel[..., None]) - 1, panel.long()
    before, legendre = torch.zeros_like(weighted), weighted.clone()
    moments = weighted.new_zeros(_ORDER, len(weighted), panels)
    for k in range(_ORDER):
        moments[k].scatter_add_(1, index, legendre.sum(2))
        following = before.mul_(-k / (k + 1)).addcmul_(local, legendre, value=(2 * k + 1) / (k + 1))
        before, legendre = legendre, following
    points, weights = legendre_rule(_ORDER)
    table = np.polynomial.legendre.legvander(points, _ORDER - 1) * (np.arange(_ORDER) + 0.5)
    return moments.permute(1, 2, 0) @ weighted.new_tensor(table.T * weights)


def _hermite_functions(points: Tensor, degree: int) -> Float[Tensor, "degree points"]:
    """Heₖ(g) / √k! times the normal density."""
    rows = [torch.zeros_like(points), density(points)]
    for k in range(1, degree):
        rows.append((points * rows[-1] - math.sqrt(k - 1) * rows[-2]) / math.sqrt(k))
    return torch.stack(rows[1:])
