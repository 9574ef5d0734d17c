"""Solve Σ* = σ_w² V(Σ* + Σ¹): first the variances, then each pair's correlation.

Plain iteration slows without limit as σ_w nears the edge of stability, and so cannot tell a slow
approach from a slow escape. Neither step here depends on that rate.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder.activations import Activation
from nhl_lightning.limits.dual import ROUNDING, TOLERANCE, Dual, Kernel, are_twins, standardise

Variances = Float[Tensor, " rows"]

_SECANT_STEPS, _BISECTIONS = 1200, 44
# The rounding of the variance map is amplified by one over its slope's distance from 1.
_MARGIN = 1e-6


def fixed_point(activation: Activation, injected: Kernel, weight_std: float) -> Kernel:
    """Σ*, given Σ¹."""
    # The longest row is the likeliest to diverge, and alone it gives the refusal at once.
    _variances(activation, injected.diagonal().max()[None], weight_std)
    scales = _variances(activation, injected.diagonal(), weight_std).sqrt()
    dual, products = Dual(activation, scales), scales[:, None] * scales

    def excess(correlations: Kernel) -> Kernel:
        return weight_std**2 * dual(correlations) + injected - correlations * products

    # Rows that start equal or antipodal, and stay so, sit on an end point that may be unstable.
    start_scales, start = standardise(injected)
    twins = are_twins(start_scales[:, None], start_scales, start).fill_diagonal_(True)
    correlations = start.where(twins, 0.0).fill_diagonal_(1.0)
    free = ~twins | (excess(correlations).abs() > TOLERANCE * products)
    # Any other pair's map takes the unit disc into itself, so by Schwarz's lemma it has one root.
    correlations = correlations.masked_fill(free, 0.0)
    for step in range(1, _BISECTIONS + 1):
        correlations += excess(correlations).sign() * free / 2**step
    return weight_std**2 * dual(correlations)


def _variances(activation: Activation, injected: Variances, weight_std: float) -> Variances:
    """The least q = σ_w² E φ(√q g)² + Σ¹(x, x) for each row."""

    def excess(variances: Variances) -> Variances:
        return weight_std**2 * Dual(activation, variances.sqrt()).diagonal() + injected - variances

    ceiling = 1e12 * (injected + 1 + weight_std**2)
    root = _least_root(excess, injected, ceiling)
    if root is None or (excess(1.001 * root) > -1e-3 * _MARGIN * root).any():
        raise ValueError(
            f"With `weight_std={weight_std:g}` the variance does not settle from layer to layer, "
            "so there is no fixed point. Lower `weight_std` (ReLU needs less than √2), "
            "or pass a finite `depth`."
        )
    return root


def _least_root(
    excess: Callable[[Tensor], Tensor], start: Variances, ceiling: Variances
) -> Variances | None:
    """Secant steps where the excess falls, and at least doubling where it does not."""
    point, value = start, excess(start)
    low, high = start, torch.full_like(start, torch.inf)
    following, settled = point + value, value == 0
    for _ in range(_SECANT_STEPS):
        settled |= torch.minimum(value.abs(), high - low) <= ROUNDING / 10 * point
        if settled.all():
            return point
        following = following.where(~settled, point)
        if (following > ceiling).any():
            return None
        try:
            next_value = excess(following)
        except OverflowError:
            return None
        slope = (next_value - value) / (following - point)
        point, value = following, next_value
        low, high = point.where(value > 0, low), point.where(value < 0, high)
        following = point + (-value / slope).where(slope < 0, torch.maximum(value, point))
        following = following.where((low <= following) & (following < high), (low + high) / 2)
    return None
