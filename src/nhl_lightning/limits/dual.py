"""The dual activation V(A) = E φ(u) φ(u)ᵀ, u ~ N(0, A)."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from nhl_lightning.ladder.activations import Activation
from nhl_lightning.limits.closed_forms import closed_form
from nhl_lightning.limits.hermite import Expansion, expand
from nhl_lightning.limits.quadrature import landmarks, pair_expectation

Kernel = Float[Tensor, "rows rows"]
Pairs = Int[Tensor, "2 pairs"]

#: The error allowed in V(x, x'), relative to √(V(x, x) V(x', x')).
TOLERANCE = 1e-9
#: Relative differences below this are rounding.
ROUNDING = 1e-13
_DEGREES = (32, 128, 512, 2048)
# Integrating one pair takes milliseconds, so beyond a few pairs only the worst are integrated.
_FEW_PAIRS, _BULK_TOLERANCE = 200, 1e-5


class Dual:
    """V as a function of the correlations, at fixed standard deviations."""

    def __init__(self, activation: Activation, scales: Float[Tensor, " rows"]) -> None:
        self._activation, self._scales = activation, scales
        self._formula = closed_form(activation)
        self._tables: dict[int, Tensor] = {}

    def diagonal(self) -> Float[Tensor, " rows"]:
        """E φ(u)² for each row."""
        if self._formula is None:
            return self._expansion(_DEGREES[0]).moments
        return self._formula(self._scales, self._scales, torch.ones_like(self._scales))

    def __call__(self, correlations: Kernel) -> Kernel:
        formula, scales = self._formula, self._scales
        if formula is None:
            return self._series(correlations)
        return _by_strips(correlations, lambda i, j, rho: formula(scales[i, None], scales[j], rho))

    def _expansion(self, degree: int, pairs: Pairs | None = None) -> Expansion:
        """The expansion of every row, or at least of the rows of `pairs`; the others stay 0."""
        scales = self._scales
        if degree not in self._tables:
            self._tables[degree] = scales.new_zeros(len(scales), degree + 2)
        table, rows = self._tables[degree], torch.arange(len(scales), device=scales.device)
        rows = (
            rows
            if pairs is None
            else rows[torch.bincount(pairs.flatten(), minlength=len(rows)) > 0]
        )
        if len(missing := rows[~table.any(1)[rows]]):
            table[missing] = expand(self._activation, scales[missing], degree)
        return Expansion(table)

    def _series(self, correlations: Kernel) -> Kernel:
        """A short series for all pairs, then longer ones for those whose error may be too large."""
        expansion = self._expansion(_DEGREES[0])
        kernel = _sum_everywhere(expansion, correlations)
        pairs = self._candidates(expansion, correlations)
        for degree in _DEGREES[1:]:
            pairs = pairs[:, _error_bound(expansion, correlations, pairs) > TOLERANCE]
            if not pairs.numel():
                return kernel
            expansion = self._expansion(degree, pairs)
            _put(kernel, pairs, _sum_at(expansion, correlations, pairs))
        bounds = _error_bound(expansion, correlations, pairs)
        few = (bounds > TOLERANCE).sum() <= _FEW_PAIRS
        self._integrate(
            kernel, correlations, pairs[:, bounds > (TOLERANCE if few else _BULK_TOLERANCE)]
        )
        return kernel

    def _candidates(self, expansion: Expansion, correlations: Kernel) -> Pairs:
        """The pairs above the diagonal that the worst row's leftover could spoil."""
        safe = (TOLERANCE / (2 * expansion.leftover.max())) ** (1 / expansion.degree)
        pairs = (correlations.abs() > safe).triu_(1).nonzero().T
        i, j = pairs
        return pairs[:, ~are_twins(self._scales[i], self._scales[j], correlations[i, j])]

    def _integrate(self, kernel: Kernel, correlations: Kernel, pairs: Pairs) -> None:
        activation, scales = self._activation, self._scales
        cuts = landmarks(activation, scales.max())
        for i, j in pairs.T.tolist():
            value = pair_expectation(activation, cuts, scales[i], scales[j], correlations[i, j])
            kernel[i, j] = kernel[j, i] = value


def dual(activation: Activation, covariance: Kernel) -> Kernel:
    """V(A) of a float64 covariance."""
    scales, correlations = standardise(covariance)
    return Dual(activation, scales)(correlations)


def standardise(covariance: Kernel) -> tuple[Float[Tensor, " rows"], Kernel]:
    """Standard deviations and correlations. A row of zeros is uncorrelated with every row."""
    scales = covariance.diagonal().sqrt()
    if not scales.isfinite().all():
        raise OverflowError(
            f"The variances reach {covariance.diagonal().max():.3g}. "
            "Scale the inputs or weights down, or use fewer layers."
        )
    inverse = scales.reciprocal().where(scales > 0, 0.0)

    def correlate(i: slice, j: slice, block: Tensor) -> Tensor:
        rho = block * inverse[i, None] * inverse[j]
        # Large weights amplify any gap between equal rows, so rounding must not open one.
        return rho.where(rho.abs() < 1 - ROUNDING, rho.sign())

    return scales, _by_strips(covariance, correlate)


def are_twins(s: Tensor, t: Tensor, correlations: Tensor) -> Bool[Tensor, "..."]:
    """Whether two rows are equal or antipodal."""
    return (correlations.abs() == 1) & ((s - t).abs() <= ROUNDING * s)


def _by_strips(matrix: Kernel, function: Callable[[slice, slice, Tensor], Tensor]) -> Kernel:
    """Map a symmetric matrix entry by entry, working on its upper half in cache-sized strips."""
    result = torch.empty_like(matrix)
    height = max(32, len(matrix) // 32)
    for top in range(0, len(matrix), height):
        rows, columns = slice(top, top + height), slice(top, None)
        strip = function(rows, columns, matrix[rows, columns])
        result[rows, columns], result[columns, rows] = strip, strip.T
        corner = strip[:, : len(strip)]
        result[rows, rows] = corner / 2 + corner.T / 2
    return result


def _sum_everywhere(expansion: Expansion, correlations: Kernel) -> Kernel:
    """Σ cₖ cₖ' ρᵏ by Horner's rule."""
    degrees = expansion.degrees
    terms = expansion.coefficients.T[list(reversed(degrees))].contiguous()

    def horner(i: slice, j: slice, rho: Tensor) -> Tensor:
        total, power = torch.zeros_like(rho), rho**degrees.step
        for left, right in zip(terms[:, i, None], terms[:, j], strict=True):
            total.mul_(power).addcmul_(left, right)
        return total.mul_(rho) if degrees.start else total

    return _by_strips(correlations, horner)


def _sum_at(expansion: Expansion, correlations: Kernel, pairs: Pairs) -> Float[Tensor, " pairs"]:
    """Σ cₖ cₖ' ρᵏ for some pairs."""
    degrees, sums = expansion.degrees, []
    terms = expansion.coefficients[:, list(degrees)]
    for i, j in pairs.split(max(1, 2**16 // len(degrees)), dim=1):
        rho = correlations[i, j, None]
        factors = rho.pow(degrees.step).repeat(1, len(degrees))
        factors[:, :1] = rho**degrees.start
        products = terms.index_select(0, i).mul_(terms.index_select(0, j))
        sums.append(products.mul_(factors.cumprod_(1)).sum(1))
    return torch.cat(sums)


def _error_bound(expansion: Expansion, correlations: Kernel, pairs: Pairs) -> Tensor:
    """By Cauchy-Schwarz, both the true tail and its stand-in are at most half of this."""
    (i, j), leftover = pairs, expansion.leftover
    bound: Tensor = 2 * (leftover[i] * leftover[j]).sqrt() * correlations[i, j] ** expansion.degree
    return bound


def _put(kernel: Kernel, pairs: Pairs, values: Tensor) -> None:
    i, j = pairs
    kernel[i, j] = kernel[j, i] = values
