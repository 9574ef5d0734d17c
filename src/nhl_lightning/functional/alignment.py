"""Centred kernel alignment (CKA) between two sets of features, or features and targets."""

import torch
from torch import Tensor

from nhl_lightning.functional.centred import (
    Centred,
    CentredKernel,
    CentredMatrix,
    Classes,
    PerLayer,
    Scalar,
)
from nhl_lightning.functional.inputs import Array, as_rows, as_tensor, require_same_rows
from nhl_lightning.functional.precision import full_precision, moved, widened


@full_precision()
def cka(features_a: Array, features_b: Array, *, debiased: bool = False) -> Scalar:
    """Linear CKA, ⟨HKH, HK'H⟩ / (‖HKH‖ ‖HK'H‖), of two (rows, neurons) feature matrices.

    From "Similarity of Neural Network Representations Revisited". `debiased` uses the unbiased
    HSIC estimator, which needs four rows and may be negative. The result is NaN where either side
    is constant, or varies by no more than its rounding.

    >>> features = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0]])
    >>> round(cka(features, 1e-13 * features.flip(1)).item(), 5)
    1.0
    """
    a, b = as_rows(features_a, "features_a"), as_rows(features_b, "features_b")
    require_same_rows(features_a=a, features_b=b)
    return _compare(Centred(a), Centred(moved(b, a.device)), debiased)


@full_precision()
def target_alignment(features: Array, targets: Array, *, debiased: bool = False) -> Scalar:
    """CKA of the features' kernel with Y Yᵀ. Integer targets are classes, with kernel [y = y'].

    `features` are (rows, neurons). For a kernel, call `kernel_alignment`.

    >>> features = torch.tensor([[1.0], [1.0], [-1.0], [-1.0]])
    >>> target_alignment(features, torch.tensor([7, 7, 3, 3]))
    tensor(1.)
    """
    features, targets = as_tensor(features, "features"), as_tensor(targets, "targets")
    if (
        features.ndim > 2
        and targets.shape == features.shape[:-1]
        and not targets.is_floating_point()
    ):
        raise ValueError(
            f"`targets` has shape {tuple(targets.shape)}, a label for each token. "
            "Pass `features.flatten(0, -2)` and `targets.flatten()`."
        )
    rows, values = as_rows(features, "features"), as_targets(targets)
    require_same_rows(features=rows, targets=values)
    centred = Centred(rows)
    return _compare(target_kernel(values, centred.features), centred, debiased)


@full_precision()
def kernel_cka(a: Array, b: Array) -> Scalar:
    """`cka` for two (rows, rows) kernels, such as those of `History.kernels`.

    The result is NaN where the rows of a kernel differ by little more than its rounding, as those
    of deep layers can at the start. `cka` of the features is precise there.

    >>> kernel = torch.tensor([[2.0, 1.0, 0.0], [1.0, 2.0, 0.0], [0.0, 0.0, 2.0]])
    >>> round(kernel_cka(kernel, 3 * kernel + 1).item(), 5)
    1.0
    """
    a, b = _as_kernel(a, "a"), _as_kernel(b, "b")
    require_same_rows(a=a, b=b)
    first, second = CentredMatrix(a), CentredMatrix(moved(b, a.device))
    inner = (first.matrix * second.matrix).sum()
    return (inner / (first.norm * second.norm)).to(widened(a).dtype)


@full_precision()
def kernel_alignment(kernel: Array, targets: Array) -> Scalar:
    """`target_alignment` for a (rows, rows) kernel, and NaN where `kernel_cka` is.

    >>> labels = torch.tensor([7, 7, 3, 3])
    >>> kernel_alignment((labels[:, None] == labels).float(), labels)
    tensor(1.)
    """
    kernel, values = _as_kernel(kernel, "kernel"), as_targets(targets)
    require_same_rows(kernel=kernel, targets=values)
    centred = CentredMatrix(kernel)
    wanted = target_kernel(values, centred.matrix)
    inner = wanted.quadratic(centred.matrix)
    return (inner / (wanted.norm * centred.norm)).to(widened(kernel).dtype)


def _as_kernel(values: Array, name: str) -> Tensor:
    kernel = as_tensor(values, name)
    if kernel.ndim != 2 or kernel.shape[0] != kernel.shape[1]:
        raise ValueError(
            f"`{name}` has shape {tuple(kernel.shape)}, but a kernel is (rows, rows). "
            "For features, call `cka` or `target_alignment`."
        )
    return as_rows(kernel, name)


def kernel_change(now: Array, start: Array) -> Scalar:
    """1 - CKA of a layer's features now and at the start."""
    return 1 - cka(now, start)


def as_targets(targets: Array) -> Tensor:
    """Class labels as an integer vector; anything else as a (rows, outputs) float matrix."""
    values = as_tensor(targets, "targets")
    rows = as_rows(values, "targets")
    if values.is_floating_point():
        return rows
    if rows.shape[1] == 1:
        return values.reshape(-1).long()
    # Integer columns are indicators. Several columns of class numbers have no kernel.
    return rows.where((rows == 0) | (rows == 1), torch.nan)


def target_kernel(targets: Tensor, like: Tensor) -> CentredKernel:
    """The centred kernel of `as_targets` values, on the device of the features `like`."""
    if not targets.is_floating_point():
        return Classes(targets.to(like.device), like.dtype)
    return Centred(moved(widened(targets), like.device))


def alignment(a: CentredKernel, b: Centred, inner: PerLayer) -> PerLayer:
    """CKA, given ⟨K, K'⟩."""
    return (inner / (a.norm * b.norm)).to(b.features.dtype)


def debiased_alignment(a: CentredKernel, b: Centred, inner: PerLayer) -> PerLayer:
    """Debiased CKA, given ⟨K, K'⟩; NaN on fewer than four rows."""
    if b.rows < 4:
        return torch.full_like(b.trace, torch.nan)
    return (a.debiased(b, inner) / (a.debiased_norm * b.debiased_norm)).to(b.features.dtype)


def chance_alignment(a: CentredKernel, b: Centred) -> PerLayer:
    """The mean CKA over all ways to pair the rows, for which E⟨K, K'⟩ = tr K tr K' / (n - 1)."""
    return alignment(a, b, a.trace * b.trace / max(b.rows - 1, 1))


def _compare(a: CentredKernel, b: Centred, debiased: bool) -> Scalar:
    if debiased and b.rows < 4:
        raise ValueError(f"Debiased CKA needs at least 4 rows, but got {b.rows}. Pass more rows.")
    return (debiased_alignment if debiased else alignment)(a, b, a.inner(b))
