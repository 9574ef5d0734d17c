"""Group norms, and their product: the upper bound on the NHL complexity."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.centred import Scalar
from nhl_lightning.functional.inputs import Array, as_tensor
from nhl_lightning.functional.precision import widened


def group_norms(
    weights: Sequence[Array], biases: Sequence[Array | None] | None = None, *, p: float = 2.0
) -> Float[Tensor, " depth"]:
    """M₁ ... M_L of mean-field weights (z, W₁, ..., a), each (out, in).

    A hidden layer has M = (mean over neurons of rᵖ + |b|ᵖ)^(1/p), where r is the norm of the
    neuron's row of z, or the root mean square of its row of W. The readout has
    M² = Σ over outputs of mean a². `biases` has one entry for each hidden layer.
    From Section 4.1 and Appendix B.1 of "Neural Hilbert Ladders".

    >>> group_norms([torch.tensor([[3.0, 4.0], [0.0, 5.0]]), torch.tensor([[2.0, -2.0]])])
    tensor([5., 2.])
    """
    matrices = [widened(as_tensor(weight, "weights")) for weight in weights]
    offsets = [None] * (len(matrices) - 1) if biases is None else list(biases)
    vectors = [None if b is None else widened(as_tensor(b, "biases")).flatten() for b in offsets]
    if matrices:
        matrices[-1] = torch.atleast_2d(matrices[-1])
    _check_shapes(matrices, vectors)
    radii = [torch.linalg.vector_norm(matrix, dim=1) for matrix in matrices]
    radii[1:] = [r / w.shape[1] ** 0.5 for r, w in zip(radii[1:], matrices[1:], strict=True)]
    check_p(p)
    hidden = [power_mean(r, b, p) for r, b in zip(radii[:-1], vectors, strict=True)]
    return torch.stack([*hidden, torch.linalg.vector_norm(radii[-1])])


def complexity_bound(
    weights: Sequence[Array], biases: Sequence[Array | None] | None = None, *, p: float = 2.0
) -> Scalar:
    """The product of the `group_norms`, which bounds the NHL complexity (Theorem 8)."""
    return group_norms(weights, biases, p=p).prod()


def check_p(p: float) -> None:
    """Raise unless p is in [2, ∞]."""
    if not (isinstance(p, Real) and p >= 2):
        raise ValueError(f"`p` is {p!r}, but the bound holds for p ≥ 2. Pass 2 to math.inf.")


def power_mean(radii: Tensor, bias: Tensor | None, p: float, factor: float = 1.0) -> Tensor:
    """A hidden layer's group norm, times a factor."""
    terms = radii if bias is None else torch.cat([radii, bias])
    if p == 2:
        return torch.mul(torch.linalg.vector_norm(terms), factor / len(radii) ** 0.5)
    largest = terms.abs().amax()
    if math.isinf(p):
        return torch.mul(largest, factor)
    # Dividing by the largest term keeps high powers in range.
    unit = largest.detach().clamp_min(torch.finfo(terms.dtype).tiny)
    norm: Tensor = torch.linalg.vector_norm(terms / unit, p) * unit
    return torch.mul(norm, factor / len(radii) ** (1 / p))


def _check_shapes(weights: list[Tensor], biases: list[Tensor | None]) -> None:
    shapes = [tuple(weight.shape) for weight in weights]
    if len(shapes) < 2:
        raise ValueError(f"`weights` has shapes {shapes}, so no hidden layer. Pass at least two.")
    widths = [shape[0] for shape in shapes[:-1] if len(shape) == 2]
    if len(widths) < len(shapes) - 1 or [shape[1:] for shape in shapes[1:]] != [
        (width,) for width in widths
    ]:
        raise ValueError(f"`weights` has shapes {shapes}. Pass (out, in) matrices, first to last.")
    sizes = [None if bias is None else len(bias) for bias in biases]
    if len(sizes) != len(widths) or any(
        size not in (None, width) for size, width in zip(sizes, widths, strict=True)
    ):
        raise ValueError(
            f"`biases` has sizes {sizes} but the hidden widths are {widths}. "
            "Pass one vector, or None, for each hidden layer, and leave out the output bias."
        )
