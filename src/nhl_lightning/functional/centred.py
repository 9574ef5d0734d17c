"""Centred kernels, held as their features so that every quantity shares one Gram matrix.

A leading axis may list several layers, which then cost one call of each op.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from nhl_lightning.functional.precision import frobenius_norm, rounding_floor, widened, widest_dtype
from nhl_lightning.functional.symmetric import dot, pack, packed_diagonal, packed_gram, strips

Scalar = Float[Tensor, ""]
PerLayer = Float[Tensor, " *layers"]
#: A centred kernel must be this many times its rounding, which then costs a CKA under 1%.
_KERNEL_MARGIN = 16


def centre(features: Float[Tensor, "rows neurons"]) -> Float[Tensor, "rows neurons"]:
    """Subtract each neuron's mean."""
    # Deep features are nearly constant at the start. Subtracting a row is then exact, whereas the
    # rounding of their mean is as large as the variation.
    shifted = features - features[0]
    return shifted.sub_(shifted.mean(0))


def differences(layers: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
    """Each layer minus its other, written straight into one stack."""
    stack = layers[0].new_empty(len(layers), *layers[0].shape)
    for layer, other, difference in zip(layers, others, stack.unbind(), strict=True):
        torch.sub(layer, other, out=difference)
    return stack


class CentredKernel(ABC):
    """A kernel whose rows sum to zero, known up to a positive factor."""

    rows: int
    diagonal: Float[Tensor, "*layers rows"]
    #: False where the rows are equal, or differ by no more than their rounding.
    varies: Bool[Tensor, " *layers"]

    @property
    @abstractmethod
    def energy(self) -> PerLayer:
        """‖K‖²."""

    @abstractmethod
    def inner(self, other: "Centred") -> PerLayer:
        """⟨K, K'⟩."""

    @abstractmethod
    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        """⟨K, K'⟩ for an explicit, centred K'."""

    @cached_property
    def trace(self) -> PerLayer:
        return self.diagonal.sum(-1)

    @cached_property
    def norm(self) -> PerLayer:
        """‖K‖, or NaN where the kernel does not vary."""
        return self.energy.sqrt().where(self.varies, torch.nan)

    @cached_property
    def debiased_norm(self) -> PerLayer:
        own = self.debiased(self, self.energy)
        # A kernel that is all diagonal, as when no class repeats, leaves only rounding error.
        floor = 100 * torch.finfo(torch.float32).eps
        return own.sqrt().where(own > floor * self.norm.square(), torch.nan)

    def debiased(self, other: "CentredKernel", inner: PerLayer) -> PerLayer:
        """n(n - 3) times the unbiased HSIC estimator, given ⟨K, K'⟩."""
        n, diagonals = self.rows, (self.diagonal * other.diagonal).sum(-1)
        off_diagonal = inner.sub(diagonals, alpha=n / (n - 2))
        return off_diagonal.addcmul(self.trace, other.trace, value=1 / ((n - 1) * (n - 2)))


class Centred(CentredKernel):
    """H X Xᵀ H for features X, which are scaled so that fourth powers stay in range.

    A list of float32 or float64 layers of one shape is stacked, and is not differentiable.
    """

    def __init__(self, features: Float[Tensor, "rows neurons"] | Sequence[Tensor]) -> None:
        if isinstance(features, Tensor):
            self._floor, features = rounding_floor(features.dtype), widened(features)
            first = features[:1]
            shifted = features - first
        else:
            self._floor, rows = rounding_floor(features[0].dtype), [x[:1] for x in features]
            first, shifted = torch.stack(rows), differences(features, rows)
        # As in `centre`, a row is subtracted first.
        offset = shifted.mean(-2, keepdim=True)
        centred, mean = shifted.sub_(offset), first + offset
        plain, mean = (centred.detach(), mean.detach()) if mean.requires_grad else (centred, mean)
        # Each column sums to zero, so the largest value is within a factor n of the largest size.
        unit = plain.amax((-2, -1), keepdim=True).clamp_min_(torch.finfo(centred.dtype).tiny)
        self.unit, self._mean = unit.view(centred.shape[:-2]), mean
        self._relative_mean = mean / unit
        self.features: Float[Tensor, "*layers rows neurons"] = centred.div_(unit)
        self.rows, self.neurons = centred.shape[-2:]

    @cached_property
    def diagonal(self) -> Float[Tensor, "*layers rows"]:  # type: ignore[override]
        if self.has_gram:
            return packed_diagonal(self.gram, self.rows)
        norms: Tensor = torch.linalg.vector_norm(self.features, dim=-1)
        return norms.square()

    @cached_property
    def varies(self) -> Bool[Tensor, " *layers"]:  # type: ignore[override]
        size = self._relative_mean.square().sum((-2, -1))
        return self.trace > size * (self.rows * self._floor**2)

    @property
    def mean_square(self) -> PerLayer:
        """Of the features as they were given."""
        mean = self._mean.square().mean((-2, -1))
        return mean.addcmul(self.trace, self.unit.square(), value=1 / (self.rows * self.neurons))

    @property
    def has_gram(self) -> bool:
        return "gram" in vars(self)

    @property
    def uses_gram(self) -> bool:
        return self.has_gram or self.rows <= self.neurons

    @cached_property
    def gram(self) -> Tensor:
        return packed_gram(self.features)

    @cached_property
    def energy(self) -> PerLayer:
        packed = self.gram if self.uses_gram else packed_gram(self.features.mT)
        return dot(packed, packed)

    def inner(self, other: "Centred") -> PerLayer:
        """Over pairs of rows or pairs of neurons, whichever takes less arithmetic."""
        pending = [side.neurons for side in (self, other) if not side.has_gram]
        over_rows = self.rows * sum(pending)
        over_neurons = 2 * self.neurons * other.neurons + sum(width**2 for width in pending)
        # The margin favours Gram matrices, because a baseline's is reused.
        if over_rows <= 1.25 * over_neurons:
            return dot(self.gram, other.gram)
        ours, theirs = self.features, other.features
        if ours.dtype != theirs.dtype:
            ours, theirs = ours.double(), theirs.double()
        return (ours.mT @ theirs).square().sum((-2, -1))

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        features = self.features.to(kernel.dtype)
        return (features * (kernel @ features)).sum()


class CentredMatrix:
    """H K H for a kernel that is given as a matrix, over its largest entry."""

    def __init__(self, kernel: Float[Tensor, "rows rows"]) -> None:
        wide = kernel.to(widest_dtype(kernel.device))
        wide = wide / wide.detach().abs().amax().clamp_min(torch.finfo(wide.dtype).tiny)
        self.matrix = centre(centre(wide).T)
        size = frobenius_norm(self.matrix)
        # Centring cancels what the rows share, but not the rounding of the entries.
        floor = _KERNEL_MARGIN * torch.finfo(kernel.dtype).eps * frobenius_norm(wide)
        self.varies = size > floor
        self.norm = size.where(self.varies, torch.nan)


class Classes(CentredKernel):
    """H [y = y'] H for class labels."""

    def __init__(self, labels: Tensor, dtype: torch.dtype) -> None:
        # Searching the sorted labels numbers the classes without `unique`, which syncs the host.
        labels = labels.long().contiguous()
        ordered = labels.sort().values
        self._index = torch.searchsorted(ordered, labels)
        self._size = size = torch.searchsorted(ordered, labels, right=True) - self._index
        self.rows = labels.shape[0]
        # Whole numbers up to the division, since these terms cancel when one class dominates.
        scaled = size.sum().sub(size, alpha=2 * self.rows) + self.rows**2
        self.diagonal = scaled.to(dtype) / self.rows**2
        self.varies = size[0] < self.rows

    @cached_property
    def energy(self) -> Scalar:
        return (self._size * self.diagonal).sum()

    def inner(self, other: Centred) -> PerLayer:
        if other.uses_gram:
            return dot(self._pairs, other.gram)
        # The squared norm of each class's summed features, which needs no n × n matrix.
        # `index_add_` adds one row after another, which would cost float32 two digits.
        features = other.features.to(widest_dtype(other.features.device), copy=True)
        features = features.sub_(features.mean(-2, keepdim=True))
        sums = torch.zeros_like(features).index_add_(-2, self._index, features)
        return sums.square_().sum((-2, -1)).to(other.features.dtype)

    def quadratic(self, kernel: Float[Tensor, "rows rows"]) -> Scalar:
        return (kernel * (self._index[:, None] == self._index)).sum()

    @cached_property
    def _pairs(self) -> Tensor:
        # Floats compare faster, and these whole numbers are far below 2²⁴.
        index = self._index.to(self.diagonal.dtype)
        differences = [index[part.start :, None] - index[part] for part in strips(self.rows)]
        return pack([block.eq_(0) for block in differences])
