"""Where a tape's hidden layers are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder import Activation, Link
from nhl_lightning.reader.axis import Axis, features
from nhl_lightning.reader.graph import Node
from nhl_lightning.reader.labels import Labels
from nhl_lightning.reader.naming import name_activation
from nhl_lightning.reader.stored import Storage


class Spot(NamedTuple):
    """A node, and which of its axes holds the neurons."""

    node: Node
    axis: Axis

    def features(self) -> Float[Tensor, "rows neurons"]:
        return features(self.node.value, self.axis)


@dataclass(frozen=True)
class Site:
    """A hidden layer: after = gain · activation(before)."""

    before: Spot
    after: Spot
    activation: Activation
    gain: float
    tied: bool = False
    #: The loop's state before and after one iteration, where they can be told.
    states: tuple[Spot, Spot] | None = None

    @property
    def rows(self) -> int:
        return self.before.node.value.numel() // self.before.axis.width


@dataclass(frozen=True)
class Cut:
    sites: list[Site]
    inputs: Tensor
    outputs: Tensor
    links: list[Link] = field(default_factory=list)
    storage: list[Storage] = field(default_factory=list)
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    shares_weights: bool = False
    pools_tokens: bool = False
    #: Whether the ops alone prove it; if not, it is tested on the values.
    rows_are_independent: bool = False

    def matrices(self) -> list[Float[Tensor, "rows columns"]]:
        """Each layer's pre-activations and activations, then a chain's inputs and outputs."""
        layers = [spot.features() for site in self.sites for spot in (site.before, site.after)]
        return [*layers, self.inputs, self.outputs] if self.links else layers


def site_at(labels: Labels, end: Node, axes: Mapping[Node, Axis | None]) -> Site | None:
    """The hidden layer whose activations are `end`, if its feature axis is known."""
    start = labels.entry.get(end, end)
    before, after = axes[start], axes[end]
    if before is None or after is None:
        return None
    return Site(Spot(start, before), Spot(end, after), *name_activation(labels, start, end))
