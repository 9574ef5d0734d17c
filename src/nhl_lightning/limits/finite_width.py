"""How far a freshly drawn chain's kernels are from their infinite-width values."""

import math

from torch import Tensor

from nhl_lightning.functional import layer_kernel
from nhl_lightning.functional.precision import widest_dtype
from nhl_lightning.ladder import Ladder, Link
from nhl_lightning.limits import nngp_kernels

_ROWS = 128
#: In standard errors: wide, since a Gaussian draw must pass several tests for each layer.
_TOLERANCE = 4.5
_FEWEST_WEIGHTS = 64
_MOST_WEIGHTS = 2**18


def distances_from_limit(ladder: Ladder) -> list[float]:
    """‖κ - κ∞‖ / ‖κ∞‖ of each hidden layer; empty unless the weights look iid Gaussian."""
    hidden, activation = ladder.links[:-1], ladder.rungs[0].activation
    if not hidden or ladder.shares_weights or any(r.activation != activation for r in ladder.rungs):
        return []
    if not all(map(_looks_gaussian, hidden)):
        return []
    try:
        limits = nngp_kernels(
            ladder.inputs[:_ROWS].to(widest_dtype(ladder.inputs.device)),
            depth=ladder.depth,
            activation=activation,
            weight_std=[_rms(link.row_norms) for link in hidden],
            bias_std=[0.0 if link.bias is None else _rms(link.bias) for link in hidden],
        )
    except ValueError:
        # The limit is refused where it cannot be computed accurately.
        return []
    return [
        float((layer_kernel(features[:_ROWS]) - limit).norm() / limit.norm())
        for features, limit in zip(ladder.activations, limits, strict=True)
    ]


def _looks_gaussian(link: Link) -> bool:
    sample = link.weight_rows(slice(max(1, _MOST_WEIGHTS // link.fan_in)))
    if sample.numel() < _FEWEST_WEIGHTS or not _has_gaussian_moments(sample):
        return False
    # Orthogonal weights have Gaussian entries too, but rows or columns of equal norm.
    rows, columns = link.row_norms.square(), link.weight.square_().sum(0)
    if not (_is_chi_squared(rows, len(columns)) and _is_chi_squared(columns, len(rows))):
        return False
    bias = link.bias
    negligible = bias is None or _rms(bias) <= 0.1 * _rms(link.row_norms)
    return negligible or (bias is not None and _has_gaussian_moments(bias))


def _has_gaussian_moments(values: Tensor) -> bool:
    standard = values / _rms(values)
    squares = standard.square()
    first, third, fourth = (float(v.mean()) for v in (standard, squares * standard, squares**2))
    # The means of the Hermite polynomials of degrees 1, 3 and 4, with their variances.
    polynomials = ((first, 1), (third - 3 * first, 6), (fourth - 3, 24))
    return all(
        abs(mean) < _TOLERANCE * (variance / values.numel()) ** 0.5
        for mean, variance in polynomials
    )


def _is_chi_squared(squares: Tensor, terms: int) -> bool:
    if len(squares) < 16:
        return True
    spread = float(squares.var() / squares.mean().square()) * terms / 2
    standard_error = ((2 + 12 / terms) / len(squares)) ** 0.5
    return spread > 0 and abs(math.log(spread)) < _TOLERANCE * standard_error


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
