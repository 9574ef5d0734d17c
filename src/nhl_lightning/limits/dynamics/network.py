"""A network of particles, whose first middle matrix may be kept as two factors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

from nhl_lightning.ladder.activations import Activation


class Fields(NamedTuple):
    """A forward pass. The lists have an entry for each hidden layer, as (rows, particles)."""

    before: list[Tensor]
    after: list[Tensor]
    #: What each weight matrix multiplies: the inputs, then `after` or its coordinates in the basis.
    reads: list[Tensor]
    outputs: Float[Tensor, "rows outputs"]


class Network(NamedTuple):
    """A mean-field network. With a `basis`, W₁ is `weights[1] @ basis`."""

    #: (z, W₁, ..., a), each as (out, in).
    weights: Sequence[Tensor]
    #: The hidden layers', and then the outputs'.
    biases: Sequence[Tensor]
    activation: Activation
    #: What each hidden layer's sum is divided by. It counts particles that are left out, too.
    widths: Sequence[int]
    #: Orthonormal rows.
    basis: Float[Tensor, "rank particles"] | None = None
    #: The spread of z outside the span of the rows.
    unseen: float = 1.0

    def forward(self, inputs: Float[Tensor, "rows features"]) -> Fields:
        before, after, reads, fan_in = [], [], [inputs], 1
        for weight, bias, width in zip(self.weights, self.biases, self.widths, strict=False):
            before.append(torch.addmm(bias, reads[-1], weight.T, alpha=1 / fan_in))
            after.append(self.activation(before[-1]))
            basis = self.basis if len(after) == 1 else None
            reads.append(after[-1] if basis is None else linear(after[-1], basis))
            fan_in = width
        outputs = torch.addmm(self.biases[-1], reads[-1], self.weights[-1].T, alpha=1 / fan_in)
        return Fields(before, after, reads, outputs)

    def pull_back(
        self, signal: Float[Tensor, "... rows outputs"], fields: Fields
    ) -> list[Float[Tensor, "... rows particles"]]:
        """mₗ ∂(signal · f)/∂hₗ for each hidden layer: the paper's Q σ'(H)."""
        pulled: list[Tensor] = []
        for layer in range(len(self.widths), 0, -1):
            above = torch.matmul(pulled[-1] if pulled else signal, self.weights[layer])
            if pulled:
                above /= self.widths[layer]
            if layer == 1 and self.basis is not None:
                above = above.matmul(self.basis)
            before = fields.before[layer - 1]
            if signal.ndim == 2:
                pulled.append(self.activation.linearised(before)(above))
            else:
                pulled.append(above * self.activation.derivative(before))
        return pulled[::-1]

    def sensitivities(self, fields: Fields) -> list[Float[Tensor, "rows outputs particles"]]:
        """`pull_back` for each output in turn."""
        each = fields.outputs.new_ones(fields.outputs.shape[1]).diag()[:, None]
        return [part.transpose(0, 1) for part in self.pull_back(each, fields)]
