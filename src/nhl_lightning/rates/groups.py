"""The parameter groups under which SGD, Adam and AdamW learn features at any width."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from nhl_lightning.functional.inputs import require_nonnegative
from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.parameters import ScaledParameter
from nhl_lightning.probe.modules import Model, Modules, is_matrix
from nhl_lightning.rates.layers import (
    few_samples,
    read_layers,
    require_scaled_logits,
    stored_weights,
)
from nhl_lightning.rates.layout import plain_roles
from nhl_lightning.rates.optimizers import BUILT_FOR, BUILT_LR, NO_DECAY
from nhl_lightning.rates.rules import Role
from nhl_lightning.rates.uses import read_uses
from nhl_lightning.reader import Reading


def mean_field_param_groups(
    module: Model,
    inputs: Any,
    lr: float,
    *,
    optimizer: str = "sgd",
    bias_lr: float | None = None,
    weight_decay: float | None = None,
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
    parameter decays by lr · weight_decay a step. Without `weight_decay`, AdamW's own applies,
    unscaled; SGD's and Adam's do not. Under SGD, what lies outside a chain comes last, at `lr`.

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
        lr=lr, bias_lr=bias_lr, weight_decay=weight_decay or 0, vector_lr=vector_lr, eps=eps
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
        rest = [rule.group([p], step) for p, step in _other_steps(module, inputs, others, rule)]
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
    weight_decay: float | None
    vector_lr: float
    eps: float

    def weight(self, role: Role) -> _Step:
        return _Step(self.lr / role.flow_rate(self.kind), role.gradient)

    def vector(self, role: Role, factor: float = 1.0) -> _Step:
        """For a tensor of which each neuron uses one entry at a time."""
        lr = self.lr if self.kind == "sgd" else self.vector_lr
        return _Step(factor * lr / role.rate(self.kind), role.gradient)

    def group(self, parameters: list[Any], step: _Step) -> dict[str, Any]:
        group = {"params": parameters, "lr": step.lr}
        if self.weight_decay is not None:
            group["weight_decay"] = self.weight_decay * (self.lr / step.lr) if step.lr else 0.0
        elif self.kind != "adamw":
            # Added to the gradient as it is, the optimizer's own decay would wreck a wide layer.
            group |= {"weight_decay": 0.0, NO_DECAY: True}
        if self.kind != "sgd":
            group["eps"] = self.eps * step.gradient
        return group | {BUILT_FOR: self.kind, BUILT_LR: float(step.lr)}


def _checked_kind(optimizer: object, weight_decay: float | None) -> str:
    kind = optimizer.lower() if isinstance(optimizer, str) else None
    if kind is None or kind not in ("sgd", "adam", "adamw"):
        raise ValueError(
            f'`optimizer` is {optimizer!r}. Pass the name "sgd", "adam" or "adamw". '
            "For Muon, use `transfer_rates_`."
        )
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
                yield stored, rule.weight(Role.of_weight(layer, _scale(stored)))
    for part, layer in layers.items():
        for stored in filter(_is_parameter, reading.parameters[part].biases):
            yield stored, rule.vector(Role.of_bias(layer, _scale(stored)), rule.bias_lr)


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


def _other_steps(
    module: Model, inputs: Any, parameters: list[nn.Parameter], rule: _Rule
) -> list[tuple[Tensor, _Step]]:
    """Embeddings, gains, and the matrices that are in no weight layer, such as routed experts."""
    matrices = [p for p in parameters if p.requires_grad and is_matrix(p)]
    roles = dict(plain_roles(read_uses(module, few_samples(inputs)))) if matrices else {}
    roles = {tensor: role for tensor, role in roles.items() if role.scale}
    if unread := [matrix for matrix in matrices if matrix not in roles]:
        names = Modules(module).tensors
        warnings.warn(
            "mean_field_param_groups: no weight layer or embedding uses "
            f"{', '.join(f'`{names[matrix]}`' for matrix in unread)} on these inputs, so each gets "
            "an embedding's rate, which is too high for a wide layer. "
            "Pass inputs that reach it, set its group's rate yourself, or freeze it.",
            stacklevel=3,
        )
    found = ((p, roles.get(p, Role.of_table(p))) for p in parameters)
    return [(p, rule.weight(role) if role.fan_in > 1 else rule.vector(role)) for p, role in found]
