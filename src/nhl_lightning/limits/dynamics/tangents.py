"""The rates at which the outputs relax, and a damping that slows the fastest of them."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.limits.dynamics.network import Fields, Network


def tangent_kernel(
    network: Network, fields: Fields, rates: Sequence[tuple[float, float]]
) -> Float[Tensor, "rows outputs rows outputs"]:
    """θ = Σ (rₗ κₗ₋₁ + βₗ) γₗ with the couplings between outputs, for each layer's (r, β)."""
    (rows, outputs), inputs = fields.outputs.shape, fields.reads[0]
    grams = (u @ u.T / width for u, width in zip(fields.after, network.widths, strict=True))
    pairs = zip([inputs @ inputs.T, *grams], rates, strict=True)
    *kernels, last = (weight * gram + bias for gram, (weight, bias) in pairs)
    theta = torch.diag_embed(last[:, :, None].expand(-1, -1, outputs), dim1=1, dim2=3)
    sensitivities = network.sensitivities(fields)
    for kernel, part, width in zip(kernels, sensitivities, network.widths, strict=True):
        flat = part.flatten(0, 1)
        gamma = (flat @ flat.T / width).view(rows, outputs, rows, outputs)
        theta += kernel[:, None, :, None] * gamma
    return theta


class Damping:
    """Maps the residuals to those under which no mode of the outputs relaxes faster than `cap`.

    The rates are the eigenvalues of Sᵀ θ S / n, with S Sᵀ the loss's Hessian. Slower modes are
    untouched. Faster ones have already settled, and stay near rest, but no longer limit the step.
    """

    def __init__(
        self,
        theta: Float[Tensor, "rows outputs rows outputs"],
        root: Float[Tensor, "rows outputs outputs"],
        cap: float,
    ) -> None:
        rows, outputs, _ = root.shape
        size = rows * outputs
        half = (root.mT @ theta.flatten(2)).view(size, rows, outputs) / rows
        rates, modes = torch.linalg.eigh((half.transpose(0, 1) @ root).transpose(0, 1).flatten(1))
        #: The fastest rate before damping.
        self.fastest = float(rates[-1])
        slow = int((rates <= cap).sum())
        rates, modes = rates[slow:], modes[:, slow:]
        self._excess = ((1 - cap / rates) / rates * modes).T @ half.flatten(1)
        self._directions = (root @ modes.reshape(rows, outputs, len(rates))).flatten(0, 1)

    def __call__(self, residuals: Float[Tensor, "rows outputs"]) -> Float[Tensor, "rows outputs"]:
        flat = residuals.flatten()
        return flat.addmv(self._directions, self._excess @ flat, alpha=-1).view_as(residuals)
