"""The one data model: a network's layers on a fixed set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.ladder.activations import Activation
from nhl_lightning.ladder.link import Link


class LadderError(ValueError):
    """A model cannot be read as a ladder, or lacks what a result assumes."""


@dataclass(frozen=True, eq=False)
class Layer:
    """A hidden layer's values on the probe."""

    preactivations: Float[Tensor, "rows neurons"]
    activations: Float[Tensor, "rows neurons"]

    @property
    def width(self) -> int:
        return self.activations.shape[1]


@dataclass(frozen=True, eq=False)
class Rung(Layer):
    """A hidden layer: its values, and how they came about."""

    activation: Activation
    #: Rows for each input of the probe: more than one where rows are tokens.
    tokens: int = 1
    #: Whether this is the last iterate of a weight-tied loop.
    tied: bool = False
    #: The spectral radius of that loop's Jacobian on each row, where it was asked for.
    radii: Float[Tensor, " rows"] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Ladder:
    """A network's hidden layers on a probe and, where it is a chain, its weight layers."""

    #: What the model was called with.
    probe: Tensor
    #: What the first weight layer sees: after a convolutional front, before any normalisation.
    inputs: Tensor
    #: What the readout gives, before a softmax or the like.
    outputs: Tensor
    rungs: tuple[Rung, ...]
    #: Empty where the model is not a chain.
    links: tuple[Link, ...] = ()
    #: Why there are no links.
    reason: str | None = None
    #: What a reader of the numbers should know about how the model was read.
    notes: tuple[str, ...] = ()
    #: Whether one stored weight serves several links.
    shares_weights: bool = False
    #: Whether the outputs are for whole inputs, although some rows are tokens.
    pools_tokens: bool = False

    @property
    def depth(self) -> int:
        """The number of weight layers, L."""
        return len(self.rungs) + 1

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(rung.width for rung in self.rungs)

    @property
    def preactivations(self) -> tuple[Tensor, ...]:
        """hₗ for each hidden layer, as (rows, neurons)."""
        return tuple(rung.preactivations for rung in self.rungs)

    @property
    def activations(self) -> tuple[Tensor, ...]:
        """σ(hₗ) for each hidden layer, as (rows, neurons)."""
        return tuple(rung.activations for rung in self.rungs)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The mean-field coordinates (z, W₁, ..., a), each (out, in)."""
        first, *later = self.chain()
        return (first.weight, *(link.weight * link.fan_in for link in later))

    @property
    def biases(self) -> tuple[Tensor | None, ...]:
        """The effective bias of each hidden layer."""
        return tuple(link.bias for link in self.chain()[:-1])

    def chain(self) -> tuple[Link, ...]:
        """The links; raises `LadderError`, with the reason, where there are none."""
        if not self.links:
            raise LadderError(f"This needs a plain chain of layers, but {self.reason}.")
        return self.links

    def __repr__(self) -> str:
        layers = ", ".join(f"{rung.width} {rung.activation.name}" for rung in self.rungs)
        return f"Ladder(rows={len(self.probe)}, layers=[{layers}], reason={self.reason!r})"


def mean_field_ladder(
    inputs: Float[Tensor, "rows features"],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: Activation,
    *,
    bias_lr: float = 0.0,
) -> Ladder:
    """The ladder of mean-field weights (z, W₁, ..., a), with one bias for each hidden layer."""
    before, after, outputs = mean_field_forward(inputs, weights, biases, activation)
    scales = [1.0, *(1 / weight.shape[1] for weight in weights[1:])]
    rates = [*[bias_lr] * len(biases), 0.0]
    links = tuple(
        Link(weight, bias, scale, bias_lr=rate)
        for weight, bias, scale, rate in zip(weights, [*biases, None], scales, rates, strict=True)
    )
    rungs = tuple(Rung(h, u, activation) for h, u in zip(before, after, strict=True))
    return Ladder(inputs, inputs, outputs, rungs, links)
