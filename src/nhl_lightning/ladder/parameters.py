"""Where a model stores a link."""

from dataclasses import dataclass

from torch import Tensor

#: A scale that lives in a tensor stays there, so that reading it does not sync the host.
Scale = float | Tensor


@dataclass(frozen=True, eq=False)
class ScaledParameter:
    """A tensor of the model that enters a layer multiplied by `scale`."""

    tensor: Tensor
    scale: Scale
    #: Which slice of it is used.
    part: str = ""

    def times(self, scale: Scale) -> "ScaledParameter":
        return ScaledParameter(self.tensor, self.scale * scale, self.part)


@dataclass(frozen=True)
class LayerParameters:
    """Where one link's weight and bias are stored."""

    #: None where the weight is a function of its parameters, as under weight normalisation.
    weights: tuple[ScaledParameter, ...] | None
    biases: tuple[ScaledParameter, ...]
