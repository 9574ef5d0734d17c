"""The tangent kernel of a chain, factorised by layer so that no Jacobian is formed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import full_precision, widened
from nhl_lightning.functional.tangent import Kernel, centre_kernel, lower_gram, mirrored
from nhl_lightning.ladder import Ladder, LadderError


@dataclass(frozen=True)
class Tangent:
    kernel: Kernel
    #: The trace of each weight layer's term.
    traces: Float[Tensor, " depth"]
    #: The type of the features that it was computed from.
    dtype: torch.dtype

    @cached_property
    def centred(self) -> Kernel:
        return centre_kernel(self.kernel, self.dtype)


@torch.no_grad()
@full_precision()
def tangent_kernel(ladder: Ladder) -> Kernel:
    """θ = Σₗ κₗ₋₁ ⊙ γₗ, with γₗ = mₗ Gₗ Gₗᵀ and Gₗ = ∂f/∂hₗ; a trained bias adds γₗ.

    Under the mean-field rates, df/dt = -mean(ζ θ). For several outputs θ is the mean over them.
    From Section 7.1 of "Neural Hilbert Ladders".
    """
    if ladder.shares_weights:
        raise LadderError("The tangent kernel's formula needs each layer to have its own weights.")
    tangent = tangent_of(ladder)
    return tangent.kernel.to(tangent.dtype)


def tangent_of(ladder: Ladder) -> Tangent:
    links = ladder.chain()
    gammas: list[Tensor] = []
    for gradients in output_gradients(ladder):
        grams = [lower_gram(gradient) for gradient in gradients]
        gammas = [a.add_(b) for a, b in zip(gammas, grams, strict=True)] if gammas else grams
    outputs = len(links[-1].matrix)
    kernel, traces = torch.zeros_like(gammas[0]), []
    for layer, signal in enumerate((ladder.inputs, *ladder.activations)):
        fan_in = signal.shape[1] if layer else 1
        term, scale = lower_gram(widened(signal), links[layer].bias_lr * fan_in), 1 / fan_in
        if layer < len(gammas):
            term, scale = term.mul_(gammas[layer]), scale * ladder.widths[layer] / outputs
        kernel.add_(term, alpha=scale)
        traces.append(term.diagonal().sum() * scale)
    return Tangent(mirrored(kernel), torch.stack(traces), ladder.activations[0].dtype)


def output_gradients(ladder: Ladder) -> Iterator[list[Float[Tensor, "rows neurons"]]]:
    """For each output f in turn, ∂f/∂hₗ of every hidden layer."""
    links = ladder.chain()
    pulls = [rung.activation.linearised(rung.preactivations) for rung in ladder.rungs]
    for readout in links[-1].weight:
        gradients = [pulls[-1](readout)]
        for link, pull in zip(links[-2:0:-1], pulls[-2::-1], strict=True):
            gradients.append(pull(link.pull(gradients[-1])))
        yield gradients[::-1]
