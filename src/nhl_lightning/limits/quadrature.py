"""Gaussian expectations of an activation, on panels that follow its kinks and bends."""

import math
from functools import cache

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from nhl_lightning.ladder.activations import Pointwise

#: Standard deviations covered on each side. Hermite functions fall only like exp(-g²/4).
REACH = 11.0
_MOST_CUTS = 2000


@cache
def legendre_rule(order: int) -> np.ndarray:
    """Gauss-Legendre nodes and weights on [-1, 1], as two rows."""
    return np.stack(np.polynomial.legendre.leggauss(order))


def density(points: Tensor) -> Tensor:
    """The standard normal density."""
    return (-points.square() / 2).exp() / math.sqrt(2 * math.pi)


def panel_rule(
    cuts: Float[Tensor, "batch cuts"], panels: int, order: int
) -> tuple[Float[Tensor, "batch pieces order"], Float[Tensor, "batch pieces order"]]:
    """Nodes and weights on equal panels of [-REACH, REACH], cut further at each row's `cuts`."""
    cuts = cuts[:, (cuts.abs() < REACH).any(0)].nan_to_num(0.0).clamp(-REACH, REACH)
    grid = torch.linspace(-REACH, REACH, panels + 1, dtype=cuts.dtype, device=cuts.device)
    edges = torch.cat([grid.expand(len(cuts), -1), cuts], 1).sort().values[..., None]
    nodes, weights = cuts.new_tensor(legendre_rule(order))
    half = edges.diff(dim=1) / 2
    return edges[:, :-1] + half * (1 + nodes), half * weights


def is_smooth(activation: Pointwise, scale: Tensor, panels: int) -> bool:
    """Whether equal panels resolve φ(s g) for every s up to `scale`."""
    # The windows overlap, since a kink on this scale's edge lies inside a panel of another's.
    edges = scale * torch.linspace(-REACH, REACH, 2 * panels + 1).to(scale)
    error, size = _interpolation_error(activation, edges[:-2], edges[2:], degree=32)
    return bool((error <= 1e-10 * _outward_maximum(size)).all())


def landmarks(activation: Pointwise, scale: Tensor) -> Float[Tensor, " cuts"]:
    """Points, symmetric about 0, between which φ is nearly a polynomial out to REACH · `scale`."""
    octaves = math.ceil(math.log2(max(REACH * float(scale), 1.0)))
    powers = 2 ** torch.arange(octaves + 1).to(scale)
    cuts = torch.cat([-powers.flip(0), powers.new_zeros(1), powers])
    low, high = cuts[:-1], cuts[1:]
    size = _outward_maximum(_interpolation_error(activation, low, high)[1])
    allowed = 1e-10 * size * (high - low)
    while len(low):
        rough: Bool[Tensor, " panels"] = (
            _interpolation_error(activation, low, high)[0] * (high - low) > allowed
        )
        low, high, allowed = low[rough], high[rough], allowed[rough].repeat(2)
        middle = (low + high) / 2
        cuts = torch.cat([cuts, middle])
        low, high = torch.cat([low, middle]), torch.cat([middle, high])
        if len(cuts) > _MOST_CUTS:
            raise ValueError(
                f"The activation varies too fast to integrate at variance {scale**2:.3g}. "
                "Scale the inputs or weights down, and keep the activation in its input's dtype."
            )
    mirrored: Tensor = torch.cat([cuts, -cuts]).unique()
    return mirrored


def pair_expectation(
    activation: Pointwise, cuts: Tensor, scale_u: Tensor, scale_v: Tensor, correlation: Tensor
) -> Float[Tensor, ""]:
    """E φ(u) φ(v) for one pair, with u = s g and v = s' (ρ g + √(1 - ρ²) ξ).

    `cuts` are the activation's `landmarks`. Integrating over g first puts the kinks of both
    factors on panel edges, and leaves a smoother function of ξ.
    """
    spread = scale_v * (1 - correlation.square()).sqrt()
    if spread > 0:
        noise, masses = (part.flatten() for part in panel_rule((cuts / spread)[None], 10, 12))
        shifts, masses = spread * noise[:, None], masses * density(noise)
    else:
        shifts, masses = cuts.new_zeros(1, 1), cuts.new_ones(1)
    slope = scale_v * correlation
    both = torch.cat([(cuts / scale_u).expand(len(shifts), -1), (cuts - shifts) / slope], 1)
    nodes, weights = (part.flatten(1) for part in panel_rule(both, 10, 12))
    products = activation(scale_u * nodes) * activation(slope * nodes + shifts)
    return masses @ (products * weights * density(nodes)).sum(1)


def _interpolation_error(
    activation: Pointwise, low: Tensor, high: Tensor, degree: int = 16
) -> tuple[Tensor, Tensor]:
    """For each interval, the size of φ's last Chebyshev coefficients, and of φ itself."""
    angles = torch.arange(degree + 1).to(low) * math.pi / degree
    # Just inside the ends, so that a jump exactly on an edge does not count.
    fractions = (1 + angles.cos() * (1 - 1e-13)) / 2
    values = activation(low[:, None] + (high - low)[:, None] * fractions)
    spectrum = torch.fft.rfft(torch.cat([values, values[:, 1:-1].flip(1)], 1))
    return spectrum[:, -3:].abs().amax(1) / degree, values.abs().amax(1)


def _outward_maximum(sizes: Tensor) -> Tensor:
    """For intervals placed symmetrically about 0, the largest size at or within each distance."""
    outward = torch.maximum(sizes, sizes.flip(0))[len(sizes) // 2 :].cummax(0).values
    return torch.cat([outward.flip(0)[: len(sizes) // 2], outward])
