"""The backward pass of a mean-field network, and the tangent kernel built from it."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder.activations import Activation


def pull_back(
    signal: Float[Tensor, "... rows outputs"],
    weights: Sequence[Tensor],
    preactivations: Sequence[Tensor],
    activation: Activation,
) -> list[Float[Tensor, "... rows neurons"]]:
    """mₗ ∂(signal · f)/∂hₗ for each hidden layer: the paper's Q σ'(H)."""
    # One call for all layers: on small problems autograd's overhead is most of the cost.
    widths = [before.shape[1] for before in preactivations]
    slopes = activation.derivative(torch.cat(list(preactivations), dim=1)).split(widths, dim=1)
    pulled: list[Tensor] = []
    for weight, slope in zip(weights[:0:-1], slopes[::-1], strict=True):
        pulled.append((signal @ weight) * slope)
        signal = pulled[-1] / slope.shape[1]
    return pulled[::-1]


def sensitivities(
    weights: Sequence[Tensor], preactivations: Sequence[Tensor], activation: Activation
) -> list[Float[Tensor, "rows outputs neurons"]]:
    """`pull_back` for each output in turn."""
    readout = weights[-1]
    each = torch.eye(len(readout), dtype=readout.dtype, device=readout.device)[:, None]
    return [part.transpose(0, 1) for part in pull_back(each, weights, preactivations, activation)]


def tangent_kernel(
    inputs: Float[Tensor, "rows features"],
    activations: Sequence[Tensor],
    sensitivity: Sequence[Float[Tensor, "rows outputs neurons"]],
    bias_lr: float,
) -> Float[Tensor, "rows outputs rows outputs"]:
    """θ = Σ κₗ₋₁ γₗ, with the couplings between outputs."""
    rows, outputs, _ = sensitivity[0].shape
    *kernels, last = [inputs @ inputs.T, *(u @ u.T / u.shape[1] for u in activations)]
    theta = torch.diag_embed(last[:, :, None].expand(-1, -1, outputs), dim1=1, dim2=3)
    for kernel, part in zip(kernels, sensitivity, strict=True):
        flat = part.flatten(0, 1)
        gamma = (flat @ flat.T / flat.shape[1]).view(rows, outputs, rows, outputs)
        theta += (kernel + bias_lr)[:, None, :, None] * gamma
    return theta


def capped_residuals(
    residuals: Float[Tensor, "rows outputs"],
    theta: Float[Tensor, "rows outputs rows outputs"],
    root: Float[Tensor, "rows outputs outputs"],
    cap: float,
) -> Float[Tensor, "rows outputs"]:
    """The residuals under which no mode of the outputs relaxes at a rate above `cap`.

    The rates are the eigenvalues of Sᵀ θ S / n, with S Sᵀ the loss's Hessian. Slower modes are
    untouched. Faster ones have already settled, and stay near rest, but no longer limit the step.
    """
    size = residuals.numel()
    half = (root.mT @ theta.flatten(2)).view(size, *residuals.shape) / len(residuals)
    rates = (half.transpose(0, 1) @ root).transpose(0, 1).reshape(size, size)
    if not cap < float(torch.linalg.matrix_norm(rates)) < torch.inf:
        return residuals
    values, modes = torch.linalg.eigh(rates)
    fast = values.clamp_min(cap)
    excess = modes @ ((1 - cap / fast) / fast * (modes.T @ (half.flatten(1) @ residuals.flatten())))
    removed: Tensor = root @ excess.view(*residuals.shape, 1)
    return residuals - removed[..., 0]
