"""The parameter groups under which SGD, Adam and AdamW learn features at any width."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from nhl_lightning.functional.inputs import require_nonnegative
from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.link import WeightLayer
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.rates.layers import (
    few_samples,
    read_layers,
    require_scaled_logits,
    stored_weights,
)
from nhl_lightning.rates.scaling import OPTIMIZERS
from nhl_lightning.reader import Reading, ScaledParameter, table_scales

#: The keys under which a group remembers the optimizer and the rate that it was built for.
BUILT_FOR, BUILT_LR = "mean_field_optimizer", "mean_field_lr"


def mean_field_param_groups(
    module: Model,
    inputs: Any,
    lr: float,
    *,
    optimizer: str = "sgd",
    bias_lr: float | None = None,
    weight_decay: float = 0.0,
    vector_lr: float = 1e-3,
    eps: float = 1e-8,
) -> list[dict[str, Any]]:
    """Parameter groups that give every weight layer the effective rate `lr`, at any width.

    `inputs` is a batch to read the module on. `optimizer` is "sgd", "adam" or "adamw". One SGD step
    is then an Euler step of length `lr` of the mean-field flow, and one Adam step moves each
    layer's outputs by at most about `lr`, so 0.1 to 1 is usual under both. Start the readout with
    `mean_field_init_`, unless the model divides it by its width.

    Under Adam, embeddings and the gains of normalisations move at the ordinary rate `vector_lr`,
    and each group's `eps` shrinks with its gradient. Biases move at `bias_lr` times that rate, or
    under SGD times the weights'; the default is 1 under Adam and 0 under SGD. Every trained
    parameter decays by lr · weight_decay a step. Under SGD, what lies outside a chain comes last,
    at `lr`.

    >>> import torch
    >>> from nhl_lightning import MeanFieldMLP
    >>> groups = mean_field_param_groups(MeanFieldMLP(3, 8), torch.randn(4, 3), lr=0.5)
    >>> [group["lr"] for group in groups]
    [4.0, 32.0, 4.0, 0.0, 0.0]
    >>> mlp = nn.Sequential(nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 2))
    >>> groups = mean_field_param_groups(mlp, torch.randn(5, 4), lr=0.5, optimizer="adam")
    >>> [group["lr"] for group in groups]
    [0.125, 0.005, 0.001, 0.001]
    """
    kind = _checked_kind(optimizer, weight_decay)
    bias_lr = float(kind != "sgd") if bias_lr is None else bias_lr
    require_nonnegative(
        lr=lr, bias_lr=bias_lr, weight_decay=weight_decay, vector_lr=vector_lr, eps=eps
    )
    rule = _Rule(kind, lr, bias_lr, weight_decay, vector_lr, eps)
    reading, modules = read_layers(module, inputs), Modules(module)
    only_chain = kind == "sgd" and bool(reading.ladder.links)
    steps = _by_tensor(_layer_steps(reading, rule, only_chain), exact=bool(reading.ladder.links))
    parameters = (p for owner in modules.all for p in owner.parameters(recurse=False))
    others = [p for p in dict.fromkeys(parameters) if p not in steps]
    if only_chain:
        rest = [rule.group(others, _Step(lr, 1.0))] if others else []
    else:
        scales = table_scales(module, few_samples(inputs)) if any(map(_is_matrix, others)) else {}
        _warn_of_unread([p for p in others if _is_matrix(p) and p not in scales], modules)
        rest = [rule.group([p], rule.vector(scales.get(p) or 1.0, _width(p))) for p in others]
    return [*(rule.group([tensor], step) for tensor, step in steps.items()), *rest]


class _Step(NamedTuple):
    lr: float
    #: The order of the stored tensor's gradient, by which Adam's eps is multiplied.
    gradient: float


@dataclass(frozen=True)
class _Rule:
    """The options of `mean_field_param_groups`, and what they mean for one tensor."""

    kind: str
    lr: float
    bias_lr: float
    weight_decay: float
    vector_lr: float
    eps: float

    def weight(self, scale: float, layer: WeightLayer) -> _Step:
        # An entry's gradient is its input, of order 1, times the output's, of order 1/neurons.
        gradient = abs(scale) / layer.bias_rate
        if self.kind == "sgd":
            return _Step(self.lr * (layer.rate / scale**2), gradient)
        return _Step(self.lr / (abs(scale) * layer.link.fan_in), gradient)

    def vector(self, scale: float, neurons: int, factor: float = 1.0) -> _Step:
        """For a tensor of which each neuron uses one entry at a time."""
        if self.kind == "sgd":
            return _Step(self.lr * (factor * neurons / scale**2), abs(scale) / neurons)
        return _Step(factor * self.vector_lr / abs(scale), abs(scale) / neurons)

    def group(self, parameters: list[Any], step: _Step) -> dict[str, Any]:
        decay = self.weight_decay * (self.lr / step.lr) if step.lr else 0.0
        group = {"params": parameters, "lr": step.lr, "weight_decay": decay}
        if self.kind != "sgd":
            group["eps"] = self.eps * step.gradient
        return group | {BUILT_FOR: self.kind, BUILT_LR: float(step.lr)}


def _checked_kind(optimizer: object, weight_decay: float) -> str:
    kind = optimizer.lower() if isinstance(optimizer, str) else None
    if kind not in OPTIMIZERS:
        raise ValueError(f'`optimizer` is {optimizer!r}. Pass the name "sgd", "adam" or "adamw".')
    if kind == "adam" and weight_decay:
        raise ValueError(
            f"`weight_decay` is {weight_decay}, but Adam adds its decay to the gradient, which it "
            'would swamp in a wide layer. Pass `optimizer="adamw"`, and use AdamW.'
        )
    return kind


def _layer_steps(
    reading: Reading, rule: _Rule, only_chain: bool
) -> Iterator[tuple[ScaledParameter, _Step]]:
    """Every weight layer's weights, and then their biases."""
    named = reading.ladder.named_weights
    layers = {
        k: v for k, v in reading.ladder.weight_layers.items() if not only_chain or k not in named
    }
    for part, layer in layers.items():
        for stored in filter(_is_parameter, stored_weights(reading, part)):
            if stored.tensor in reading.embeddings and not only_chain:
                # At the embedding's rate, the 1/m alone makes the readout's independent of m.
                require_scaled_logits(layer, stored)
            else:
                yield stored, rule.weight(_scale(stored), layer)
    for part, layer in layers.items():
        for stored in filter(_is_parameter, reading.parameters[part].biases):
            yield stored, rule.vector(_scale(stored), layer.bias_rate, rule.bias_lr)


def _by_tensor(uses: Iterator[tuple[ScaledParameter, _Step]], exact: bool) -> dict[Tensor, _Step]:
    steps: dict[Tensor, _Step] = {}
    for stored, step in uses:
        earlier = steps.setdefault(stored.tensor, step)
        if stored.part and not exact:
            # Attention keeps q, k and v in one tensor, whose slices may differ in size.
            steps[stored.tensor] = min(earlier, step)
        elif not math.isclose(earlier.lr, step.lr):
            raise _no_one_rate(stored)
    return steps


def _is_parameter(stored: ScaledParameter) -> bool:
    return stored.tensor.requires_grad or isinstance(stored.tensor, nn.Parameter)


def _scale(stored: ScaledParameter) -> float:
    if not 0 < abs(scale := float(stored.scale)) < math.inf:
        raise _no_one_rate(stored)
    return scale


def _no_one_rate(stored: ScaledParameter) -> LadderError:
    return LadderError(
        f"A parameter of shape {tuple(stored.tensor.shape)} is scaled by 0, or serves "
        "layers that need different rates. Give each layer its own, with a nonzero scale."
    )


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.requires_grad and sum(size > 1 for size in tensor.shape) > 1


def _width(tensor: Tensor) -> int:
    """The neurons that a gain or a table serves: its last axis that has several entries."""
    return next((size for size in reversed(tensor.shape) if size > 1), 1)


def _warn_of_unread(matrices: list[nn.Parameter], modules: Modules) -> None:
    if matrices:
        names = ", ".join(f"`{modules.tensors[matrix]}`" for matrix in matrices)
        warnings.warn(
            f"mean_field_param_groups: no dense layer, convolution or embedding uses {names} on "
            "these inputs, so each gets an embedding's rate, which is too high for a wide layer. "
            "Pass inputs that reach it, set its group's rate yourself, or freeze it.",
            stacklevel=3,
        )
