"""A layer's kernel, and numbers that describe it."""

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.centred import Centred, PerLayer, Scalar
from nhl_lightning.functional.inputs import Array, as_rows
from nhl_lightning.functional.precision import full_precision, widened, widest_dtype


@full_precision()
def layer_kernel(features: Array) -> Float[Tensor, "rows rows"]:
    """κ(x, x') = mean over neurons of σ(h(x)) σ(h(x')), from (rows, neurons) activations.

    >>> layer_kernel(torch.tensor([[1.0, 1.0], [0.0, 2.0]]))
    tensor([[1., 1.],
            [1., 2.]])
    """
    rows = widened(as_rows(features, "features"))
    return rows @ rows.T / rows.shape[1]


def kernel_scale(features: Array) -> Scalar:
    """The mean of the layer kernel's diagonal."""
    rows = widened(as_rows(features, "features"))
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square().sum() / rows.numel()


@full_precision()
def participation_ratio(features: Array) -> Scalar:
    """(tr K)² / ‖K‖² of the centred kernel: how many directions the features use.

    >>> participation_ratio(torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]]))
    tensor(2.)
    """
    return directions(Centred(as_rows(features, "features")))


def directions(kernel: Centred) -> PerLayer:
    """The participation ratio of a centred kernel."""
    return (kernel.trace.square() / kernel.energy).where(kernel.varies, torch.nan)


@full_precision()
def kernel_spectrum(features: Array) -> Float[Tensor, " rows"]:
    """The eigenvalues of κ / n, largest first. Those lost in rounding are 0."""
    given = as_rows(features, "features")
    rows = given.to(widest_dtype(given.device))
    finite = rows.isfinite().all()
    rows = rows.where(finite, 0.0)
    narrow = rows if len(rows) <= rows.shape[1] else rows.T
    values = torch.linalg.eigvalsh(narrow @ narrow.T / rows.numel()).flip(0)
    floor = max(torch.finfo(given.dtype).eps ** 2, len(narrow) * torch.finfo(rows.dtype).eps)
    values = values.where(values > floor * values[0], 0.0)
    padded = torch.nn.functional.pad(values, (0, len(rows) - len(values)))
    return padded.where(finite, torch.nan).to(widened(given).dtype)
