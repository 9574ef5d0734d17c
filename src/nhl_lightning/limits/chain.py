"""Read from an untrained model and its optimizer how each layer starts and moves."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from nhl_lightning.functional.precision import widened
from nhl_lightning.ladder import LadderError, WeightLayer
from nhl_lightning.ladder.activations import Activation
from nhl_lightning.ladder.parameters import ScaledParameter
from nhl_lightning.limits.dynamics.problem import SGD, Coordinates
from nhl_lightning.rates.optimizers import kind_of
from nhl_lightning.rates.rules import Role, is_one_over
from nhl_lightning.reader import Reading

#: How many standard errors a sample may be from what independent draws would give.
_CHANCE = 5.0
#: The distance between two distribution functions that the limit hardly feels.
_ALIKE = 0.03
_GROUPS = "`torch.optim.SGD(mean_field_param_groups(module, inputs, lr))`"


class Chain(NamedTuple):
    """With rates and decays for each unit of flow time."""

    weights: tuple[Coordinates, ...]
    biases: tuple[Coordinates, ...]
    first_outputs: Tensor
    activation: Activation
    sgd: SGD
    #: Where each weight is stored.
    stored: tuple[ScaledParameter, ...]


def chain_of(reading: Reading, optimizer: Optimizer) -> Chain:
    """Raises `LadderError` with the mismatch, for a run that does not tend to the flow."""
    ladder, groups = reading.ladder, _sgd_groups(optimizer)
    parts = list(ladder.weight_layers)[-len(ladder.chain()) :]
    if ladder.shares_weights:
        raise LadderError("One weight serves several layers. Give each layer its own.")
    weights, biases, stored, own = [], [], [], set()
    for number, part in enumerate(parts, 1):
        layer = ladder.weight_layers[part]
        weight, terms = _stored(reading, part, number)
        per_lr = Role.of_weight(layer, float(weight.scale)).flow_rate("sgd")
        weights.append(_moving(_weight_start(layer, number), groups.get(weight.tensor), per_lr))
        bias = _bias_start(layer, number)
        for term in (term for term in terms if term.tensor in groups):
            bias = _moving(bias, groups[term.tensor], float(term.scale) ** 2 / layer.bias_rate)
        biases.append(bias)
        stored.append(weight)
        own |= {weight.tensor, *(term.tensor for term in terms)}
    if others := [tensor for tensor in reading.used if tensor in groups and tensor not in own]:
        raise LadderError(
            f"A trained parameter of shape {tuple(others[0].shape)} is no weight or bias of the "
            "chain, and the flow has no other. Freeze it."
        )
    lr = _fastest(weights, ladder.widths)
    readout = ladder.links[-1]
    outputs = readout.bias if biases[-1].std else None
    return Chain(
        tuple(replace(c, rate=c.rate / lr, decay=c.decay / lr) for c in weights),
        tuple(replace(c, rate=c.rate / lr, decay=c.decay / lr) for c in biases),
        ladder.outputs.new_zeros(len(readout.matrix)) if outputs is None else outputs,
        _one_activation([rung.activation for rung in ladder.rungs]),
        SGD(lr, *_one_momentum([groups[tensor] for tensor in own if tensor in groups])),
        tuple(stored),
    )


def _sgd_groups(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """The group of each parameter that it moves."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`optimizer` is a {type(optimizer).__name__}. Pass the model's own SGD.")
    for group in optimizer.param_groups:
        if kind_of(optimizer, group) != "sgd":
            raise LadderError(
                f"The optimizer is {type(optimizer).__name__}, whose limit is not the gradient "
                f"flow. Train with {_GROUPS}."
            )
        if "initial_lr" in group:
            raise LadderError(
                "A scheduler changes the optimizer's rates, but the flow's are constant. Train "
                "without one."
            )
        if group["maximize"] or group["momentum"] >= 1:
            raise LadderError(
                "This SGD does not descend. Drop `maximize`; keep `momentum` below 1."
            )
    pairs = ((tensor, group) for group in optimizer.param_groups for tensor in group["params"])
    return {tensor: group for tensor, group in pairs if tensor.requires_grad and group["lr"]}


def _one_momentum(groups: list[dict[str, Any]]) -> tuple[float, float, bool]:
    first, *others = {(own["momentum"], own["dampening"], own["nesterov"]) for own in groups}
    if others:
        raise LadderError("The optimizer's groups differ in their momentum. Give all the same.")
    return first


def _moving(start: Coordinates, group: dict[str, Any] | None, rate_per_lr: float) -> Coordinates:
    """With the rate and the decay of one step, in which momentum repeats each gradient."""
    if group is None:
        return start
    momentum = group["momentum"]
    lr = float(group["lr"]) * ((1 - group["dampening"]) / (1 - momentum) if momentum else 1)
    return replace(start, rate=lr * rate_per_lr, decay=lr * group["weight_decay"])


def _stored(
    reading: Reading, part: str, number: int
) -> tuple[ScaledParameter, tuple[ScaledParameter, ...]]:
    """A layer's weight and the terms of its bias, if it computes with plain multiples of them."""
    link, found = reading.ladder.weight_layers[part].link, reading.parameters[part]
    weights, biases = found.weights or (), found.biases
    if len(weights) != 1 or not _is_multiple(link.weight, weights[0]):
        raise LadderError(
            f"The weight of layer {number} is not one stored tensor times a number, as under a "
            "normalisation or a mask. Store it plainly, and normalise the inputs beforehand."
        )
    trained = [term for term in biases if term.tensor.requires_grad]
    if link.bias is not None and not (
        len(trained) <= 1
        and all(term.tensor.numel() == len(link.bias) for term in trained)
        and _is_sum(link.bias, biases)
    ):
        raise LadderError(
            f"The bias of layer {number} is not one stored vector times a number. Give the layer "
            "one bias or none, and shift the inputs before the model."
        )
    return weights[0], biases


def _is_multiple(weight: Tensor, stored: ScaledParameter) -> bool:
    size = abs(float(stored.scale)) * _rms(stored.tensor)
    return weight.numel() == stored.tensor.numel() and math.isclose(
        _rms(weight), size, rel_tol=1e-3
    )


def _is_sum(bias: Tensor, terms: tuple[ScaledParameter, ...]) -> bool:
    total = sum(float(term.scale) * widened(term.tensor).flatten() for term in terms)
    return _rms(bias - total) <= 1e-3 * _rms(bias)


def _weight_start(layer: WeightLayer, number: int) -> Coordinates:
    link, name = layer.link, f"The weights of layer {number}"
    weight, width = link.weight, link.fan_in
    if layer.role == "first":
        return _law(weight, name, centred=True)
    size = _rms(weight)
    assert layer.inputs is not None
    # Independent terms add up to √width times their size, and those of a trained layer to more.
    typical = size * _rms(layer.inputs) * math.sqrt(width)
    if _rms(layer.inputs.to(weight) @ weight.T) > _CHANCE * typical:
        raise LadderError(
            f"{name} do not look like a random start with mean 0. Pass the model before training."
        )
    if size and not is_one_over(size, width):
        fix = " `mean_field_init_` does that." * (layer.role == "readout")
        raise LadderError(
            f"{name} start with RMS {size:.2g}, which is nearer to 1/√width than to 1/width = "
            f"{1 / width:.2g}, and such a start has another limit. Start them at "
            f"`nn.init.normal_(weight, std=1 / {width})`, or divide the layer by its width.{fix}"
        )
    return _law(weight * width, name, centred=True) if layer.role == "readout" else Coordinates()


def _bias_start(layer: WeightLayer, number: int) -> Coordinates:
    """PyTorch starts a later layer's bias below 1/√width, which vanishes in the limit."""
    bias = layer.link.bias
    if bias is None or (layer.role != "first" and _rms(bias) < layer.link.fan_in**-0.5):
        return Coordinates()
    if layer.role == "readout":
        return Coordinates(std=_rms(bias))
    return _law(bias, f"The biases of layer {number}", centred=False)


def _law(values: Tensor, name: str, *, centred: bool) -> Coordinates:
    """The normal or uniform law that the values are independent draws of."""
    sample = values.detach().flatten().cpu().double().sort().values
    count, mean, spread = len(sample), float(sample.mean()), float(sample.std(correction=0))
    # A mean that chance explains is 0.
    mean = 0.0 if centred or abs(mean) * math.sqrt(count) <= 3.5 * spread else mean
    if not (std := _rms(sample - mean)) > 1e-7 * abs(mean):
        return Coordinates(mean=mean)
    sample = (sample - mean) / std
    # By likelihood, with odds of 20 to 1 on the normal law, which few draws cannot overturn.
    advantage = math.sqrt(2 * math.pi * math.e) / (2 * float(sample.abs().max()))
    uniform = count * math.log(advantage) > 3
    below = (0.5 + sample / 12**0.5).clamp(0, 1) if uniform else torch.special.ndtr(sample)
    ranks = (torch.arange(count, device=sample.device) + 0.5) / count
    if float((below - ranks).abs().max()) > _ALIKE + _CHANCE / (2 * math.sqrt(count)):
        raise LadderError(
            f"{name} do not start as normal or uniform draws{' with mean 0' * centred}. Start them "
            "with `nn.init.normal_`, and pass the model before training."
        )
    return Coordinates(std, mean, uniform)


def _fastest(weights: list[Coordinates], widths: tuple[int, ...]) -> float:
    """The largest mean-field rate."""
    if not (fastest := max(weight.rate for weight in weights)):
        raise LadderError(f"The optimizer moves none of this model's weights. Pass {_GROUPS}.")
    for number, (weight, width) in enumerate(zip(weights[1:-1], widths, strict=False), 2):
        if not weight.rate or is_one_over(weight.rate / fastest, width):
            raise LadderError(
                f"Layer {number} is all but frozen, at the mean-field rate {weight.rate:.2g} "
                f"against {fastest:.2g}, and in the limit no signal passes such a layer. Train "
                f"with {_GROUPS}."
            )
    return fastest


def _one_activation(activations: list[Activation]) -> Activation:
    points = torch.linspace(-4.1, 3.9, 17, dtype=torch.float64, device="cpu")
    first = activations[0]
    for number, other in enumerate(activations[1:], 2):
        if other is not first and not torch.allclose(other(points), first(points)):
            raise LadderError(
                f"Layer {number} has another activation ({other.name}) than layer 1 "
                f"({first.name}), but the flow has one. Use the same in every layer."
            )
    return first


def _rms(values: Tensor) -> float:
    return float(widened(values.detach()).square().mean().sqrt())
