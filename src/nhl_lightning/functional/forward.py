"""The mean-field network's forward pass."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor


def mean_field_forward(
    inputs: Float[Tensor, "... features"],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: Callable[[Tensor], Tensor],
) -> tuple[list[Tensor], list[Tensor], Float[Tensor, "... outputs"]]:
    """h₁ = z x + b₁, hₗ₊₁ = Wₗ σ(hₗ) / mₗ + bₗ₊₁, f = a σ(h_{L-1}) / m_{L-1}.

    `weights` is (z, W₁, ..., a), each (out, in); `biases` has one entry for each hidden layer.
    Returns the pre-activations, the activations and the outputs.
    """
    preactivations: list[Tensor] = []
    activations: list[Tensor] = []
    signal = inputs
    for weight, bias in zip(weights[:-1], biases, strict=True):
        preactivations.append(torch.nn.functional.linear(signal, weight, bias))
        activations.append(activation(preactivations[-1]))
        signal = activations[-1] / len(weight)
    return preactivations, activations, torch.nn.functional.linear(signal, weights[-1])
