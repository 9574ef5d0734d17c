"""A recorded tensor, read as rows of neurons."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from nhl_lightning.reader.graph.axis import Axis, features
from nhl_lightning.reader.record.nodes import Node


class Signal(NamedTuple):
    """A node, and which of its axes holds the neurons."""

    node: Node
    axis: Axis

    @property
    def rows(self) -> int:
        return self.node.value.numel() // self.axis.width

    def on(self, nodes: Sequence[Node]) -> "Signal":
        """The same place on another tape."""
        return Signal(nodes[self.node.order], self.axis)

    def features(self) -> Float[Tensor, "rows neurons"]:
        value = self.node.value
        return features(value.detach() if value.requires_grad else value, self.axis)

    def grid(self, samples: int) -> tuple[int, ...]:
        """The shape of a sample's pixels, if they come after its channels."""
        shape = self.node.shape
        is_image = self.axis.later > 1 and shape[:2] == (samples, self.axis.width)
        return tuple(shape[2:]) if is_image else ()

    def by_sample(self, samples: int, by_position: bool = False) -> Float[Tensor, "samples p m"]:
        """`by_position` says that the model lists every sample's first position first."""
        width, later = self.axis
        if by_position:
            return self.features().reshape(-1, samples, width).transpose(0, 1)
        if later * samples == self.rows:
            # Channels before pixels, as a view.
            return self.node.value.detach().reshape(samples, width, later).mT
        return self.features().reshape(samples, -1, width)
