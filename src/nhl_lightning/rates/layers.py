"""Read where a model stores its weight layers, for which a few samples are enough."""

from typing import Any

from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.checks import settle
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.ladder.link import WeightLayer
from nhl_lightning.ladder.parameters import ScaledParameter
from nhl_lightning.probe.call import Call, as_call
from nhl_lightning.probe.modules import Model
from nhl_lightning.rates.rules import is_one_over
from nhl_lightning.reader import Reading, read

_SAMPLES = 16


def few_samples(inputs: Any) -> Call:
    return as_call(inputs, "inputs", most=None)[:_SAMPLES]


def read_layers(module: Model, inputs: Any, *, differentiable: bool = False) -> Reading:
    """A reading without the layers that failed their checks."""
    reading = read(module, few_samples(inputs), differentiable=differentiable)
    reading.ladder = reading.ladder.without(settle(reading.checks).failed)
    return reading


def label(part: str) -> str:
    """What a sentence calls a layer."""
    return f"`{part}`" if number_of(part) is None else f"layer {number_of(part)}"


def stored_weights(reading: Reading, part: str) -> tuple[ScaledParameter, ...]:
    """The tensors of which a layer's weight is a multiple."""
    if (weights := reading.parameters[part].weights) is None:
        raise LadderError(
            f"The weight of {label(part)} is a nonlinear function of its parameters, as under "
            "weight normalisation or with a low-rank branch, so its scaling is not known. "
            "Store it plainly."
        )
    return weights


def require_scaled_logits(layer: WeightLayer, tied: ScaledParameter) -> None:
    """A layer that shares its weight with an embedding can be scaled only in the forward pass."""
    if not is_one_over(float(tied.scale), layer.link.fan_in):
        raise LadderError(
            f"The readout `{layer.link.name}` is tied to an embedding, whose size and rate must "
            "not shrink with the width. Tune a small model with your own optimizer, and carry that "
            "run over with `transfer_init_` and `transfer_rates_`; or untie the two."
        )
