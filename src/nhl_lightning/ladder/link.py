"""One weight layer, as the model computes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import moved, widened


@dataclass(frozen=True, eq=False)
class Link:
    """The map u ↦ A u + b of one weight layer, with its effective `weight` A and its `bias` b.

    A = scale · diag(row_scale) · matrix · diag(column_scale). The factors stay apart so that
    `matrix` can be the model's own tensor and not a copy.
    """

    matrix: Float[Tensor, "fan_out fan_in"]
    bias: Float[Tensor, " fan_out"] | None = None
    scale: float = 1.0
    row_scale: Float[Tensor, " fan_out"] | None = None
    column_scale: Float[Tensor, " fan_in"] | None = None
    #: The bias's rate relative to the weights', which weights its term in the tangent kernel.
    bias_lr: float = 0.0
    #: The dotted name of the module that stores it, where that is known.
    name: str = ""

    @property
    def fan_in(self) -> int:
        return self.matrix.shape[1]

    @property
    def weight(self) -> Float[Tensor, "fan_out fan_in"]:
        """The effective weight A, as a new tensor."""
        return self.weight_rows(slice(None))

    @property
    def row_norms(self) -> Float[Tensor, " fan_out"]:
        """The norm of each row of A."""
        return times(self.unscaled_row_norms, abs(self.scale))

    @cached_property
    def unscaled_row_norms(self) -> Float[Tensor, " fan_out"]:
        """Without the factor `scale`."""
        norms = torch.linalg.vector_norm(times(widened(self.matrix), self.column_scale), dim=1)
        return times(norms, None if self.row_scale is None else self.row_scale.abs())

    def weight_rows(self, outputs: slice) -> Float[Tensor, "outputs fan_in"]:
        """Some rows of A, as a new tensor."""
        scaled = times(widened(self.matrix[outputs]) * self.scale, self.column_scale)
        return scaled if self.row_scale is None else scaled * self.row_scale[outputs, None]

    def copied(self) -> "Link":
        """A link that no longer follows the model."""
        bias = None if self.bias is None else self.bias.detach().clone()
        return Link(self.weight.detach(), bias, bias_lr=self.bias_lr, name=self.name)

    def to(self, device: torch.device) -> "Link":
        if self.matrix.device == device:
            return self
        tensors = {
            k: v for k, v in vars(self).items() if isinstance(v, Tensor) and "norms" not in k
        }
        return replace(self, **{key: moved(value, device) for key, value in tensors.items()})  # type: ignore[arg-type]

    def pull(self, gradients: Float[Tensor, "rows fan_out"]) -> Float[Tensor, "rows fan_in"]:
        """Aᵀ g for each row."""
        rows = times(gradients, self.row_scale)
        # `alpha` applies the scale without another pass over the result.
        product = torch.addmm(
            rows.new_zeros(()), rows, self.matrix.to(rows.dtype), beta=0, alpha=self.scale
        )
        return times(product, self.column_scale)


#: Whether a weight layer reads the model's input, gives its output, or lies between.
Role = Literal["first", "middle", "readout"]


@dataclass(frozen=True, eq=False)
class WeightLayer:
    """A `link` in its place in a network. A convolution's link maps one patch.

    Its `role` is "first", "middle" or "readout".
    """

    link: Link
    role: Role
    #: What it reads on the probe's rows, where that was kept.
    inputs: Float[Tensor, "rows fan_in"] | None = None
    #: ∂f/∂h of each output f, outside a chain and where they were asked for.
    gradients: Float[Tensor, "rows outputs fan_out"] | None = None
    is_convolution: bool = False

    @property
    def rate(self) -> float:
        """The rate of A for each unit of mean-field flow time."""
        return self.bias_rate / (1 if self.role == "first" else self.link.fan_in)

    @property
    def bias_rate(self) -> int:
        return 1 if self.role == "readout" else len(self.link.matrix)


def times(values: Tensor, factor: Tensor | float | None) -> Tensor:
    """The product, with no op where there is nothing to multiply by."""
    if factor is None or (isinstance(factor, float) and factor == 1):
        return values
    return values * factor
