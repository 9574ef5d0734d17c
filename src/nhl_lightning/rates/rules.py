"""The one table of rules: how far a step moves a parameter's layer, and how it should start.

| Under | Effective rate at lr = 1           |
|-------|------------------------------------|
| Adam  | scale · fan_in                     |
| SGD   | scale² · fan_in / (fan_out · depth) |
| Muon  | scale · √(fan_in / fan_out)        |

A network scales well if no effective rate depends on its size. The groups, the two calls of a
transfer, the monitor's summary and the sweep all read this table.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from nhl_lightning.ladder.link import WeightLayer


@dataclass(frozen=True)
class Role:
    """What one parameter does in a network."""

    #: The entries that a neuron adds up: 1 for an embedding, a gain or a bias.
    fan_in: int
    #: The neurons that share the gradient of the loss. A readout's count as 1.
    fan_out: int
    #: The constant that the forward pass puts on it, over any that the theory wants there.
    scale: float = 1.0
    #: How many times as many blocks like its own there are as in the model that was tuned.
    depth: float = 1.0
    #: Whether it reads the model's input.
    is_first: bool = False

    @classmethod
    def of_weight(cls, layer: WeightLayer, scale: float) -> "Role":
        return cls(layer.link.fan_in, layer.bias_rate, abs(scale), is_first=layer.role == "first")

    @classmethod
    def of_bias(cls, layer: WeightLayer, scale: float) -> "Role":
        return cls(1, layer.bias_rate, abs(scale))

    @classmethod
    def of_table(cls, table: Tensor, scale: float = 1.0) -> "Role":
        """Each neuron uses one entry at a time, however many rows there are."""
        return cls(1, next((size for size in reversed(table.shape) if size > 1), 1), abs(scale))

    @property
    def gradient(self) -> float:
        """The order of an entry's gradient, which Adam's eps must follow."""
        return self.scale / (self.fan_out * self.depth)

    def rate(self, kind: str) -> float:
        """The effective rate at lr = 1."""
        if kind == "muon":
            return self.scale * math.sqrt(self.fan_in / self.fan_out)
        # Adam moves each entry by about lr, and SGD by its gradient, in step with its input.
        return self.scale * self.fan_in * (self.gradient if kind == "sgd" else 1.0)

    def flow_rate(self, kind: str) -> float:
        """The same, but under SGD in the paper's flow time, which does not count the inputs."""
        return self.rate(kind) / (self.fan_in if kind == "sgd" and self.is_first else 1)

    def start(self, widens: bool) -> float:
        """The order of its entries at the start. `widens` is whether its fan-out grows."""
        return 1 / (self.scale * (math.sqrt(self.fan_in) if widens else self.fan_in))


def is_one_over(scale: float, width: int) -> bool:
    """Whether a scale is nearer to 1/m than to 1/√m."""
    return 0 < abs(scale) < width**-0.75 and width > 1
