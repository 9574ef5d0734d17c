"""Start the readout at the size at which the layers before it learn features."""

import math
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.modules import Model
from nhl_lightning.rates.layers import label, read_layers, require_scaled_logits, stored_weights
from nhl_lightning.reader import Reading


def mean_field_init_(module: Model, inputs: Any) -> None:
    """Rescale the stored readout in place, so that its effective weights have RMS 1/fan_in.

    PyTorch starts it at order 1/√fan_in, where the logits grow with the width as soon as the
    features move. `inputs` is a batch to read the module on. Call this once on a new model, and not
    after loading trained weights. All other parameters, and a readout of zeros, stay as they are.

    >>> from torch import nn
    >>> mlp = nn.Sequential(nn.Linear(3, 100), nn.ReLU(), nn.Linear(100, 2))
    >>> mean_field_init_(mlp, torch.randn(4, 3))
    >>> round(mlp[2].weight.square().mean().sqrt().item(), 6)
    0.01
    """
    reading = read_layers(module, inputs)
    layers = reading.ladder.weight_layers
    readouts = [part for part, layer in layers.items() if layer.role == "readout"]
    if not readouts:
        raise LadderError(
            "The model has no readout: no weight layer gives its output without an activation. "
            "Pass the module that returns the logits."
        )
    # All are found before any is applied, so that a refusal leaves the model as it was.
    factors = {tensor: f for part in readouts for tensor, f in _factors(reading, part).items()}
    with torch.no_grad():
        for tensor, factor in factors.items():
            tensor.mul_(factor)


def _factors(reading: Reading, part: str) -> dict[Tensor, float]:
    layer, weights = reading.ladder.weight_layers[part], stored_weights(reading, part)
    if tied := [stored for stored in weights if stored.tensor in reading.embeddings]:
        require_scaled_logits(layer, tied[0])
        return {}
    tensors = {stored.tensor for stored in weights}
    for other, hidden in reading.ladder.weight_layers.items():
        shared = any(item.tensor in tensors for item in reading.parameters[other].weights or ())
        if shared and hidden.role != "readout":
            raise LadderError(
                f"The readout shares its weight with {label(other)}, so it cannot be rescaled by "
                f"itself. Put a factor 1/m on the outputs, as in `outputs / {layer.link.fan_in}`."
            )
    size = float(layer.link.weight.detach().square().mean().sqrt()) * layer.link.fan_in
    if not math.isfinite(size):
        raise ValueError("The readout's weights are not finite. Initialise the model first.")
    return dict.fromkeys(tensors, 1 / size) if size else {}
