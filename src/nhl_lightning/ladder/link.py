"""One weight layer, as the model computes it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import widened


@dataclass(frozen=True, eq=False)
class Link:
    """The map u ↦ A u + b, with A = scale · diag(row_scale) · matrix · diag(column_scale).

    The factors stay apart so that `matrix` can be the model's own tensor and not a copy.
    """

    matrix: Float[Tensor, "fan_out fan_in"]
    bias: Float[Tensor, " fan_out"] | None = None
    scale: float = 1.0
    row_scale: Float[Tensor, " fan_out"] | None = None
    column_scale: Float[Tensor, " fan_in"] | None = None
    #: The bias's rate relative to the weights', which weights its term in the tangent kernel.
    bias_lr: float = 0.0

    @property
    def fan_in(self) -> int:
        return self.matrix.shape[1]

    @property
    def weight(self) -> Float[Tensor, "fan_out fan_in"]:
        """The effective weight A, as a new tensor."""
        scaled = widened(self.matrix) * self.scale
        return _times(_times(scaled, self.column_scale).T, self.row_scale).T

    @cached_property
    def row_norms(self) -> Float[Tensor, " fan_out"]:
        """The norm of each row of A."""
        norms = torch.linalg.vector_norm(_times(widened(self.matrix), self.column_scale), dim=1)
        return _times(
            norms if self.row_scale is None else norms * self.row_scale.abs(), abs(self.scale)
        )

    def only(self, outputs: slice) -> "Link":
        """The map to some of the outputs."""
        bias, rows = (None if t is None else t[outputs] for t in (self.bias, self.row_scale))
        return Link(self.matrix[outputs], bias, self.scale, rows, self.column_scale)

    def push(self, inputs: Float[Tensor, "rows fan_in"]) -> Float[Tensor, "rows fan_out"]:
        """A u for each row, without the bias."""
        product = self._product(_times(inputs, self.column_scale), self.matrix.T)
        return _times(product, self.row_scale)

    def pull(self, gradients: Float[Tensor, "rows fan_out"]) -> Float[Tensor, "rows fan_in"]:
        """Aᵀ g for each row."""
        product = self._product(_times(gradients, self.row_scale), self.matrix)
        return _times(product, self.column_scale)

    def _product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        # `alpha` applies the scale without another pass over the result.
        return torch.addmm(
            rows.new_zeros(()), rows, matrix.to(rows.dtype), beta=0, alpha=self.scale
        )


def _times(values: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None or (isinstance(factor, float) and factor == 1):
        return values
    return values * factor
