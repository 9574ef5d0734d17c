"""Where the feature sets and the weight layers are on every tape with one signature.

A plan holds the orders of nodes, and no weight or feature.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Int
from torch import Tensor

from nhl_lightning.ladder import Activation, LadderError
from nhl_lightning.ladder.ladder import Frame
from nhl_lightning.ladder.link import Role
from nhl_lightning.reader.graph.axis import Axis
from nhl_lightning.reader.graph.padding import Meeting

MIXED_ROWS = "its rows depend on other samples, or cannot be told apart by sample"


def dependent(detail: str = "") -> LadderError:
    return LadderError(
        f"The model's rows depend on each other, or are random even in eval mode{detail}. Batch "
        "statistics, a graph's edges, a batch that is split or of fixed size, and dropout that "
        "ignores `training` all do this. Watch a part that treats each sample alone."
    )


class Signal(NamedTuple):
    """A node's order, and which of its axes holds the neurons."""

    at: int
    axis: Axis


#: A signal, and then the result of each affine op that follows it.
Path = tuple[Signal, ...]


@dataclass(frozen=True)
class FeatureSite:
    """after = gain · activation(before)."""

    before: Signal
    after: Signal
    activation: Activation
    gain: float = 1.0
    kind: str = "activation"
    #: Its place among a ladder's `rungs`, from 1. A model is refused if such a layer fails.
    number: int | None = None
    name: str = ""
    #: The orders of its own weight layers' ops.
    own: tuple[int, ...] = ()
    #: Whether no weight layer comes after it.
    is_output: bool = False
    tied: bool = False
    #: The loop's state before and after one iteration, where they can be told.
    states: tuple[Signal, Signal] | None = None


@dataclass(frozen=True)
class WeightSite:
    """factor · result = link(source / gain), where the factor is 1 but for a `difference`."""

    role: Role
    name: str
    #: The order of the op that multiplies by the weight.
    op: int
    #: From the source to the product's operand, and from the product to the result.
    incoming: Path = ()
    outgoing: Path = ()
    gain: float = 1.0
    is_convolution: bool = False
    #: For the readout of f in f(x) - f₀(x): the sign of f, and the path from the difference on.
    difference: tuple[float, Path] | None = None
    #: Which matrix of a recurrent call it is. Such a site has no paths.
    matrix: int | None = None
    #: Its place in a chain, from 1.
    number: int | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    """A signal's rows as a table of samples by positions. On the host."""

    positions: int
    #: The row at each place; None if the rows already lie sample by sample.
    rows: Int[Tensor, "samples positions"] | None = None
    #: The output's form, or why these positions are not the output's, as a clause.
    frame: Frame | str = "the layer has one row a sample"
    #: The output position that each feeds, counted sample by sample; -1 for none.
    feeds: Int[Tensor, "samples positions"] | None = None
    #: Each mask, with the place among its `ids` of each row; -1 for a row that it does not cover.
    covers: tuple[tuple[Meeting, Tensor], ...] = ()
    #: The named masks that go with the argument of these rows, but do not cover them.
    misses: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    #: By part, as in a `Ladder`.
    features: Mapping[str, FeatureSite]
    weights: Mapping[str, WeightSite]
    #: For the signals whose rows can be told apart by sample.
    layouts: Mapping[Signal, Layout]
    #: Why the model is not a chain, or None if it is one.
    reason: str | None
    notes: tuple[str, ...]
    unmeasured: Mapping[str, str]
    shares_weights: bool
    #: Whether the outputs have no positions, and whether they list these before the samples.
    pools: bool
    turns_outputs: bool
    #: Whether the ops alone prove that the samples are independent, and whether they say not.
    is_independent: bool
    mixes: bool
    #: Outside a chain: the order of the function f of the tangent kernel, or why there is none.
    logits: int | str
    #: The orders of the arguments and of the first output.
    ends: tuple[int, ...]
    #: By order, the constants whose values it depends on: indices, and an activation's slope.
    assumed: Mapping[int, Tensor]

    @property
    def depth(self) -> int:
        return 1 + sum(site.number is not None for site in self.features.values())


def signals(
    features: Mapping[str, FeatureSite], weights: Mapping[str, WeightSite]
) -> dict[tuple[str, str], Signal]:
    """What a ladder can take rows of, by part and use. A chain's later layers read its rungs."""
    found = {}
    for part, site in features.items():
        found[part, "after"] = site.after
        if site.before != site.after:
            found[part, "before"] = site.before
    for part, layer in weights.items():
        if layer.incoming and not layer.is_convolution and layer.number in (None, 1):
            found[part, "inputs"] = layer.incoming[0]
        if layer.number and layer.role == "readout":
            found[part, "outputs"] = layer.outgoing[-1]
    return found
