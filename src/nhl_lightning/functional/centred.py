"""Centred kernels, held as their features so that every quantity shares one Gram matrix."""

from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from nhl_lightning.functional.precision import rounding_floor, widened

Scalar = Float[Tensor, ""]


def centre(features: Float[Tensor, "rows neurons"]) -> Float[Tensor, "rows neurons"]:
    """Subtract each neuron's mean."""
    # Deep features are nearly constant at the start. Subtracting a row is then exact, whereas the
    # rounding of their mean is as large as the variation.
    shifted = features - features[:1]
    return shifted.sub_(shifted.mean(0))


def upper_strips(matrix: Float[Tensor, "rows columns"]) -> list[Tensor]:
    """The blocks of M Mᵀ on and above the diagonal, one horizontal strip at a time."""
    height = max(64, -(-len(matrix) // 16))
    return [matrix[top : top + height] @ matrix[top:].T for top in range(0, len(matrix), height)]


def _packed(matrix: Tensor) -> Tensor:
    """M Mᵀ as a vector with the same inner products, for a little over half the arithmetic."""
    strips = upper_strips(matrix)
    for strip in strips[:-1]:
        strip[:, len(strip) :].mul_(2**0.5)
    return torch.cat([strip.flatten() for strip in strips])


class Centred:
    """The kernel H X Xᵀ H of features X, up to a positive factor that keeps it in range."""

    def __init__(self, features: Float[Tensor, "rows neurons"]) -> None:
        wide = widened(features)
        centred = centre(wide)
        low, high = torch.aminmax(centred.detach())
        unit = torch.maximum(-low, high).clamp_min(torch.finfo(wide.dtype).tiny)
        self.features: Float[Tensor, "rows neurons"] = centred.div_(unit)
        self.rows, self.neurons = features.shape
        self.diagonal: Float[Tensor, " rows"] = torch.linalg.vector_norm(centred, dim=1).square()
        size = torch.linalg.vector_norm(wide[0].detach() / unit)
        #: False where the rows are equal, or differ by no more than their rounding.
        self.varies: Bool[Tensor, ""] = (
            self.diagonal.mean().sqrt() > rounding_floor(features.dtype) * size
        )

    @cached_property
    def _gram(self) -> Tensor:
        return _packed(self.features)

    @cached_property
    def energy(self) -> Scalar:
        """‖K‖²."""
        use_gram = "_gram" in vars(self) or self.rows <= self.neurons
        return (self._gram if use_gram else _packed(self.features.T)).square().sum()

    def inner(self, other: "Centred") -> Scalar:
        """⟨K, K'⟩, over pairs of rows or pairs of neurons, whichever takes less arithmetic."""
        pending = [side.neurons for side in (self, other) if "_gram" not in vars(side)]
        over_rows = self.rows * sum(pending)
        over_neurons = 2 * self.neurons * other.neurons + sum(width**2 for width in pending)
        # The margin favours Gram matrices, because a baseline's is reused.
        if over_rows <= 1.25 * over_neurons:
            return (self._gram * other._gram).sum()
        dtype = torch.promote_types(self.features.dtype, other.features.dtype)
        return (self.features.to(dtype).T @ other.features.to(dtype)).square().sum()

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        """⟨K, K'⟩ for an explicit K'."""
        features = self.features.to(kernel.dtype)
        return (features * (kernel @ features)).sum()


class Classes:
    """The centred kernel H [y = y'] H of class labels, which is never formed."""

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        # Searching the sorted labels numbers the classes without `unique`, which syncs the host.
        labels = labels.long().contiguous()
        ordered = labels.sort().values
        self._index = torch.searchsorted(ordered, labels)
        size = torch.searchsorted(ordered, labels, right=True) - self._index
        self.rows = len(labels)
        # Whole numbers up to the division: these terms cancel when one class dominates.
        scaled = (self.rows - size).square() + size.sum() - size.square()
        self.diagonal: Float[Tensor, " rows"] = scaled.to(dtype) / self.rows**2
        self.energy: Scalar = (size * self.diagonal).sum()
        self.varies: Bool[Tensor, ""] = size[0] < self.rows

    def inner(self, other: Centred) -> Scalar:
        """⟨K, K'⟩: the squared norm of each class's summed features."""
        sums = torch.zeros_like(other.features).index_add_(0, self._index, other.features)
        return sums.square().sum()

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        """⟨K, K'⟩ for an explicit, centred K'."""
        return (kernel * (self._index[:, None] == self._index)).sum()
