"""The one data model: a network's layers on a fixed set of inputs."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.ladder.activations import Activation
from nhl_lightning.ladder.link import Link, Role, WeightLayer


class LadderError(ValueError):
    """The `ValueError` for a model that cannot be read, or that lacks what a result assumes."""


class Frame(NamedTuple):
    """One sample's part of a model's output."""

    shape: tuple[int, ...]
    #: The axes that list its positions. The others list classes or the like.
    dims: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.dims)

    @property
    def size(self) -> int:
        """The number of positions."""
        return math.prod(self.grid)


@dataclass(frozen=True, eq=False)
class Positions:
    """Where a layer's rows come from and go to, if each sample has several tokens or pixels."""

    #: The (samples, positions of each) of every run of samples with equally many positions.
    runs: tuple[tuple[int, int], ...]
    #: For each row, its place among all positions, counted sample by sample. On the host.
    index: Int[Tensor, " rows"]
    #: Likewise, the place of the output's position that it feeds; -1 if it feeds none.
    feeds: Int[Tensor, " rows"]
    #: The output's form in each run, or why the rows feed no positions of it, as a clause.
    frames: tuple[Frame, ...] | str
    #: The arguments that told the padding.
    masks: tuple[str, ...] = ()

    @cached_property
    def key(self) -> Hashable:
        """Equal for rows that have the same targets."""
        return self.runs, self.frames, self.feeds.numpy().tobytes()


@dataclass(frozen=True, eq=False)
class Layer:
    """A feature set's values on the probe."""

    preactivations: Float[Tensor, "rows neurons"]
    activations: Float[Tensor, "rows neurons"]
    #: Where rows are positions: each sample's activations, averaged over its unpadded ones.
    means: Float[Tensor, "samples neurons"] | None = field(default=None, kw_only=True)

    @property
    def width(self) -> int:
        return self.activations.shape[1]

    def features(self, averaged: bool) -> Float[Tensor, "rows neurons"]:
        """What its kernel is made of."""
        return self.means if averaged and self.means is not None else self.activations


@dataclass(frozen=True, eq=False)
class Rung(Layer):
    """A feature set: one layer's values on the probe, and how they came about.

    Its `preactivations` and `activations` are each (rows, neurons), and its `activation` is the
    `Activation` that leads from the first to the second.
    """

    activation: Activation
    #: The most positions that a sample has: more than one for tokens and pixels.
    tokens: int = 1
    #: Whether this is the last iterate of a weight-tied loop.
    tied: bool = False
    #: The spectral radius of that loop's Jacobian on each row, where it was asked for.
    radii: Float[Tensor, " rows"] | None = None
    #: The dotted name of the module that computes it, where that is known.
    name: str = ""
    #: "activation", "residual stream", "gated product" or "recurrent state".
    kind: str = "activation"
    #: Its place in the forward pass, among the ladder's feature sets.
    order: int = 0
    #: The parts of its own weight layers. Empty stands for the link with its number.
    own_weights: tuple[str, ...] = ()
    positions: Positions | None = None
    #: Whether no weight layer comes after it.
    is_output: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Ladder:
    """A network's feature sets on a probe, and its weight layers.

    Each has a *part*, the end of its tags: `layer_2` for those with a number, else a dotted name.
    `rungs` are the numbered feature sets, and `links` the numbered weight layers of a chain.
    """

    #: What the model was called with; of several tensors, the first.
    probe: Tensor
    #: What the first weight layer sees: after a convolutional front, before any normalisation.
    inputs: Tensor
    #: What a chain's readout gives, before a softmax or the like; else the model's first output.
    outputs: Tensor
    #: One for each numbered hidden layer.
    rungs: tuple[Rung, ...]
    #: One for each weight layer of a chain. Empty where the model is not one.
    links: tuple[Link, ...] = ()
    #: Why the model is not a chain, or None if it is one.
    reason: str | None = None
    #: What a reader of the numbers should know about how the model was read.
    notes: tuple[str, ...] = ()
    #: Whether one stored weight serves several links.
    shares_weights: bool = False
    #: Whether the outputs have no positions, so that any targets are for whole samples.
    pools_tokens: bool = True
    named_rungs: Mapping[str, Rung] = field(default_factory=dict)
    named_weights: Mapping[str, WeightLayer] = field(default_factory=dict)
    #: By name, why a trained weight or a feature set gets no numbers.
    unmeasured: Mapping[str, str] = field(default_factory=dict)
    #: Why the named weight layers have no gradients, as a clause.
    no_gradients: str | None = None
    #: Every tensor that the model was called with.
    arguments: tuple[Tensor, ...] = ()

    @cached_property
    def feature_sets(self) -> dict[str, Rung]:
        """Each numbered or named `Rung` by its part, in the order of the forward pass."""
        numbered = {numbered_part(n): rung for n, rung in enumerate(self.rungs, 1)}
        found = [*numbered.items(), *self.named_rungs.items()]
        return dict(sorted(found, key=lambda item: item[1].order))

    @cached_property
    def weight_layers(self) -> dict[str, WeightLayer]:
        """Each `WeightLayer` by its part: first the named ones, and then a chain's."""
        roles: list[Role] = ["first", "middle", "readout"]
        roles[1:2] *= len(self.links) - 2
        chain = map(WeightLayer, self.links, roles, (self.inputs, *self.activations))
        return {**self.named_weights, **{numbered_part(n): w for n, w in enumerate(chain, 1)}}

    @property
    def masks(self) -> tuple[str, ...]:
        """The arguments that told which positions are padding."""
        placed = (rung.positions for rung in self.feature_sets.values() if rung.positions)
        return tuple(dict.fromkeys(name for positions in placed for name in positions.masks))

    @property
    def device(self) -> torch.device:
        return next(iter(self.feature_sets.values())).activations.device

    def without(self, reasons: Mapping[str, str]) -> "Ladder":
        """Leave out some named parts, which are then listed with these reasons."""
        if not reasons:
            return self
        if self.feature_sets.keys() <= reasons.keys():
            part = next(iter(self.feature_sets))
            raise LadderError(f"No layer can be measured. As for `{part}`, {reasons[part]}.")
        return replace(
            self,
            named_rungs={k: v for k, v in self.named_rungs.items() if k not in reasons},
            named_weights={k: v for k, v in self.named_weights.items() if k not in reasons},
            unmeasured={**self.unmeasured, **reasons},
            no_gradients=self.no_gradients or "a layer failed its check",
        )

    @property
    def depth(self) -> int:
        """The number of numbered hidden layers plus one, L. A chain has that many weight layers."""
        return len(self.rungs) + 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of neurons in each numbered hidden layer."""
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
        """A chain's weights in the mean-field coordinates (z, W₁, ..., a), each (out, in).

        Any other model raises `LadderError`.
        """
        first, *later = self.chain()
        return (first.weight, *(link.weight * link.fan_in for link in later))

    @property
    def biases(self) -> tuple[Tensor | None, ...]:
        """Each hidden layer's effective bias, or None. Only a chain has them, as with `weights`."""
        return tuple(link.bias for link in self.chain()[:-1])

    def chain(self) -> tuple[Link, ...]:
        """The links; raises `LadderError`, with the reason, where there are none."""
        if not self.links:
            raise LadderError(f"This needs a plain chain of layers, but {self.reason}.")
        return self.links

    def __repr__(self) -> str:
        layers = [f"{rung.width} {rung.activation.name}" for rung in self.rungs]
        listed = ", ".join([*layers, *self.named_rungs])
        return f"Ladder(rows={len(self.probe)}, layers=[{listed}], reason={self.reason!r})"


def numbered_part(number: int) -> str:
    return f"layer_{number}"


@lru_cache(maxsize=4096)
def number_of(part: str) -> int | None:
    """The inverse of `numbered_part`; None for a named part."""
    return int(found[1]) if (found := re.fullmatch(r"layer_(\d+)", part)) else None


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
