"""The reference mean-field network."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral

import torch
from jaxtyping import Float
from torch import Tensor, nn

from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.functional.inputs import require_nonnegative
from nhl_lightning.ladder.activations import Pointwise, as_activation


class MeanFieldMLP(nn.Module):
    """h₁ = z x + b₁, hₗ₊₁ = Wₗ σ(hₗ) / mₗ + bₗ₊₁, f = a σ(h_{L-1}) / m_{L-1}.

    `weights` holds (z, W₁, ..., a), which start N(0, 1). `biases` holds the hidden layers', which
    start N(0, bias_std²). `depth` counts weight layers, and `width` is one number or one for each
    hidden layer. Train it with `MeanFieldModule` or `mean_field_param_groups`.

    >>> MeanFieldMLP(5, [16, 8], out_features=2)(torch.zeros(3, 5)).shape
    torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        width: int | Sequence[int],
        *,
        depth: int = 3,
        out_features: int = 1,
        activation: str | Pointwise = "relu",
        bias_std: float = 1.0,
    ) -> None:
        super().__init__()
        if depth < 2:
            raise ValueError(f"`depth` is {depth}, which leaves no hidden layer. Pass at least 2.")
        widths = list(width) if isinstance(width, Iterable) else [width] * (depth - 1)
        if len(widths) != depth - 1:
            raise ValueError(
                f"`width` lists {len(widths)} hidden layers but `depth={depth}` has {depth - 1}. "
                f"Pass depth={len(widths) + 1}."
            )
        sizes = [in_features, *widths, out_features]
        if not all(isinstance(size, Integral) and size >= 1 for size in sizes):
            raise ValueError(f"The layer sizes are {sizes}. Pass whole numbers of at least 1.")
        require_nonnegative(bias_std=bias_std)
        self.in_features = in_features
        # A module stays a submodule, so that its parameters train and move with the network.
        self.activation: Pointwise = (
            activation if isinstance(activation, nn.Module) else as_activation(activation)
        )
        self.weights = nn.ParameterList(
            torch.randn(fan_out, fan_in) for fan_in, fan_out in pairwise(sizes)
        )
        self.biases = nn.ParameterList(bias_std * torch.randn(size) for size in widths)

    def forward(self, inputs: Float[Tensor, "... features"]) -> Float[Tensor, "... outputs"]:
        return mean_field_forward(inputs, list(self.weights), list(self.biases), self.activation)[2]
