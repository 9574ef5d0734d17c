"""Centred kernels, held as their features so that every quantity shares one Gram matrix."""

from abc import ABC, abstractmethod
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


def strips(rows: int) -> list[slice]:
    """Column ranges of a symmetric matrix; each is computed from the diagonal down only."""
    width = max(64, -(-rows // 16))
    return [slice(left, min(left + width, rows)) for left in range(0, rows, width)]


def _packed(matrix: Tensor) -> Tensor:
    """M Mᵀ as a vector with the same inner products, for a little over half the arithmetic."""
    blocks = [matrix[strip.start :] @ matrix[strip].T for strip in strips(len(matrix))]
    for block in blocks[:-1]:
        block[block.shape[1] :].mul_(2**0.5)
    return torch.cat([block.view(-1) for block in blocks])


class CentredKernel(ABC):
    """A kernel whose rows sum to zero, known up to a positive factor."""

    rows: int
    diagonal: Float[Tensor, " rows"]
    #: False where the rows are equal, or differ by no more than their rounding.
    varies: Bool[Tensor, ""]

    @property
    @abstractmethod
    def energy(self) -> Scalar:
        """‖K‖²."""

    @abstractmethod
    def inner(self, other: "Centred") -> Scalar:
        """⟨K, K'⟩."""

    @abstractmethod
    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        """⟨K, K'⟩ for an explicit, centred K'."""

    @cached_property
    def trace(self) -> Scalar:
        return self.diagonal.sum()

    @cached_property
    def norm(self) -> Scalar:
        """‖K‖, or NaN where the kernel does not vary."""
        return self.energy.sqrt().where(self.varies, torch.nan)

    @cached_property
    def debiased_norm(self) -> Scalar:
        own = self.debiased(self, self.energy)
        # A kernel that is all diagonal, as when no class repeats, leaves only rounding error.
        floor = 100 * torch.finfo(torch.float32).eps
        return own.sqrt().where(self.varies & (own > floor * self.energy), torch.nan)

    def debiased(self, other: "CentredKernel", inner: Scalar) -> Scalar:
        """n(n - 3) times the unbiased HSIC estimator, given ⟨K, K'⟩."""
        n, diagonals = self.rows, (self.diagonal * other.diagonal).sum()
        off_diagonal = inner.sub(diagonals, alpha=n / (n - 2))
        return off_diagonal.addcmul(self.trace, other.trace, value=1 / ((n - 1) * (n - 2)))


class Centred(CentredKernel):
    """H X Xᵀ H for features X, which are scaled so that fourth powers stay in range."""

    def __init__(self, features: Float[Tensor, "rows neurons"]) -> None:
        wide = widened(features)
        centred = centre(wide)
        low, high = torch.aminmax(centred.detach())
        unit = (high - low).clamp_min_(torch.finfo(wide.dtype).tiny)
        self.features: Float[Tensor, "rows neurons"] = centred.div_(unit)
        self.rows, self.neurons = features.shape
        self.diagonal = torch.linalg.vector_norm(centred, dim=1).square()
        size = wide.detach()[0] / unit
        self.varies = self.trace > size.dot(size) * (
            self.rows * rounding_floor(features.dtype) ** 2
        )

    @property
    def has_gram(self) -> bool:
        return "gram" in vars(self)

    @cached_property
    def gram(self) -> Tensor:
        return _packed(self.features)

    @cached_property
    def energy(self) -> Scalar:
        use_gram = self.has_gram or self.rows <= self.neurons
        return (self.gram if use_gram else _packed(self.features.T)).square().sum()

    def inner(self, other: "Centred") -> Scalar:
        """Over pairs of rows or pairs of neurons, whichever takes less arithmetic."""
        pending = [side.neurons for side in (self, other) if not side.has_gram]
        over_rows = self.rows * sum(pending)
        over_neurons = 2 * self.neurons * other.neurons + sum(width**2 for width in pending)
        # The margin favours Gram matrices, because a baseline's is reused.
        if over_rows <= 1.25 * over_neurons:
            return (self.gram * other.gram).sum()
        dtype = torch.promote_types(self.features.dtype, other.features.dtype)
        return (self.features.to(dtype).T @ other.features.to(dtype)).square().sum()

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        features = self.features.to(kernel.dtype)
        return (features * (kernel @ features)).sum()


class Classes(CentredKernel):
    """H [y = y'] H for class labels."""

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        # Searching the sorted labels numbers the classes without `unique`, which syncs the host.
        labels = labels.long().contiguous()
        ordered = labels.sort().values
        self._index = torch.searchsorted(ordered, labels)
        self._size = size = torch.searchsorted(ordered, labels, right=True) - self._index
        self.rows = len(labels)
        # Whole numbers up to the division, since these terms cancel when one class dominates.
        scaled = size.sum().sub(size, alpha=2 * self.rows) + self.rows**2
        self.diagonal = scaled.to(dtype) / self.rows**2
        self.varies = size[0] < self.rows

    @cached_property
    def energy(self) -> Scalar:
        return (self._size * self.diagonal).sum()

    def inner(self, other: Centred) -> Scalar:
        """The squared norm of each class's summed features; no n × n matrix is needed."""
        sums = torch.zeros_like(other.features).index_add_(0, self._index, other.features)
        rows: Tensor = torch.linalg.vector_norm(sums, dim=1)
        return rows.dot(rows)

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        return (kernel * (self._index[:, None] == self._index)).sum()
