"""How fast an optimizer moves each weight layer, against the feature-learning scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from nhl_lightning.rates.layers import label
from nhl_lightning.rates.optimizers import BUILT_FOR, OPTIMIZERS, adjustment, kind_of, nominal_lr
from nhl_lightning.rates.overrides import override_notices
from nhl_lightning.rates.rules import Role, is_one_over
from nhl_lightning.reader import Reading

#: For each parameter that is trained: its optimizer, and its group there.
Groups = Mapping[Tensor, tuple[Optimizer, dict[str, Any]]]

#: A rate so low that a thousand steps do not move a layer by 1.
_STANDSTILL = 1e-3

_UNDER_ADAM = (
    "Under Adam, the effective rate is lr · scale · fan-in: about how far one step moves a "
    "layer's own outputs, eps aside. It should not depend on the width."
)
#: What the summary says of the effective rate, by kind of optimizer.
_MEANINGS = {
    "sgd": "The mean-field rate is the flow time that one SGD step covers, momentum aside. "
    "The paper gives every layer the same one.",
    "adam": _UNDER_ADAM,
    "adamw": _UNDER_ADAM,
    "muon": "Under Muon, the effective rate is its adjusted lr · scale · √(fan-in / fan-out): "
    "about how far one step moves a layer's own outputs. It should not depend on the width.",
}


@dataclass(frozen=True)
class LayerSetup:
    #: The factor on the stored weight; None where the weight is not stored plainly.
    scale: float | None = None
    #: The weight's optimizer, as a key of `OPTIMIZERS`, its rate there, and its effective rate.
    #: All None where it is not trained, or the optimizer's scaling is not known.
    optimizer: str | None = None
    lr: float | None = None
    rate: float | None = None
    divided_by_width: bool = False
    bias_scaled_away: bool = False


class RateReport(NamedTuple):
    #: By part, as in `Ladder.weight_layers`.
    layers: dict[str, LayerSetup]
    #: What the summary calls the effective rate.
    heading: str
    #: Markdown sentences for the summary, and warnings by kind.
    notes: list[str]
    notices: dict[str, str]


def rate_report(reading: Reading, groups: Groups) -> RateReport:
    """Each weight layer's effective rate, with what a user should know about them."""
    layers = {part: _setup(reading, part, groups) for part in reading.ladder.weight_layers}
    kinds = {setup.optimizer for setup in layers.values()} - {None}
    used = [groups[tensor] for tensor in reading.used if tensor in groups]
    notes = list(dict.fromkeys(text for kind, text in _MEANINGS.items() if kind in kinds))
    notes += [
        f"How {name} scales with the width is not known, so its layers get no effective rate."
        for name in sorted({type(o).__name__ for o, group in used if kind_of(o, group) is None})
    ]
    notes += [
        f"In {label(part)} the bias is scaled away: the 1/m divides it too, so it hardly acts. "
        "To keep it, write `fc(h / m)` for `fc(h) / m`."
        for part, setup in layers.items()
        if setup.bias_scaled_away
    ]
    notes += [
        f"The readout {label(part)} is tied to an embedding. Its effective rate leaves out the "
        "gain before it, into which `transfer_init_` puts the factor for the width."
        for part, stored in reading.parameters.items()
        if layers.get(part, LayerSetup()).rate
        and any(item.tensor in reading.embeddings for item in stored.weights or ())
    ]
    notices = override_notices(dict.fromkeys(optimizer for optimizer, _ in used))
    # Where the groups were overridden, that is the cause, and building them again is no fix.
    if notices.keys() <= {"dropped_decay"} and (
        text := _frozen_under_sgd(layers) or _frozen_under_adam(layers)
    ):
        notices["frozen"] = text
    return RateReport(
        layers, "Mean-field rate" if kinds == {"sgd"} else "Effective rate", notes, notices
    )


def bias_rate(reading: Reading, groups: Groups) -> float | None:
    """The β at which SGD on `mean_field_param_groups` trains the biases, and 0 if it does not.

    None under any other optimizer or groups, and where the biases share no β.
    """
    ladder, betas = reading.ladder, []
    for part, layer in ladder.weight_layers.items():
        # The groups leave alone what lies around a chain.
        if ladder.links and part in ladder.named_weights:
            continue
        setup, stored = _setup(reading, part, groups), reading.parameters[part]
        if not (stored.weights and setup.rate and setup.optimizer == "sgd"):
            return None
        if groups[stored.weights[0].tensor][1].get(BUILT_FOR) != "sgd":
            return None
        for bias in stored.biases:
            lr = nominal_lr(groups[bias.tensor][1]) if bias.tensor in groups else 0.0
            beta = lr * Role.of_bias(layer, float(bias.scale)).rate("sgd") / setup.rate
            betas.append((layer.role == "readout", beta))
    hidden = [beta for is_last, beta in betas if not is_last] or [beta for _, beta in betas]
    is_shared = all(math.isclose(beta, hidden[0], rel_tol=1e-5) for beta in hidden)
    return next(iter(hidden), 0.0) if is_shared else None


def _setup(reading: Reading, part: str, groups: Groups) -> LayerSetup:
    layer, parameters = reading.ladder.weight_layers[part], reading.parameters[part]
    if not parameters.weights:
        return LayerSetup()
    stored, fan_in = parameters.weights[0], layer.link.fan_in
    scale = float(stored.scale)
    divided = layer.role != "first" and is_one_over(scale, fan_in)
    away = divided and any(is_one_over(float(bias.scale), fan_in) for bias in parameters.biases)
    if stored.tensor not in groups or (kind := kind_of(*groups[stored.tensor])) is None:
        return LayerSetup(scale, divided_by_width=divided, bias_scaled_away=away)
    lr = nominal_lr(group := groups[stored.tensor][1])
    rate = (
        lr * adjustment(kind, group, stored.tensor) * Role.of_weight(layer, scale).flow_rate(kind)
    )
    return LayerSetup(scale, kind, lr, rate, divided, away)


def _frozen_under_sgd(layers: dict[str, LayerSetup]) -> str | None:
    """Names the layers scaled by 1/m that SGD all but leaves where they are."""
    rates = {part: s.rate for part, s in layers.items() if s.optimizer == "sgd" and s.rate}
    fastest = max(rates.values(), default=0.0)
    # One rate for all layers is the usual mistake; different ones were probably chosen.
    forgotten = len({layers[part].lr for part in rates}) == 1
    limit = max(fastest / 20, _STANDSTILL) if forgotten else fastest * _STANDSTILL
    frozen = {p: rate for p, rate in rates.items() if layers[p].divided_by_width and rate < limit}
    if not frozen:
        return None
    return (
        f"Scaled by 1/m and all but frozen under SGD, at this mean-field rate: {_listed(frozen)}. "
        "Build the optimizer from `mean_field_param_groups(module, inputs, lr)`."
    )


def _frozen_under_adam(layers: dict[str, LayerSetup]) -> str | None:
    """Names the layers at a standstill, if a 1/m or a rate of their own is the cause."""
    rates = {
        part: s.rate for part, s in layers.items() if s.optimizer in ("adam", "adamw") and s.rate
    }
    several = len({layers[part].lr for part in rates}) > 1
    far_behind = several * max(rates.values(), default=0.0) * _STANDSTILL
    frozen = {
        part: rate
        for part, rate in rates.items()
        # Rounded, since Adam's default rate is the limit itself under a 1/m.
        if round(rate, 12) < _STANDSTILL and (layers[part].divided_by_width or rate < far_behind)
    }
    if not frozen:
        return None
    kind = layers[next(iter(frozen))].optimizer or "adam"
    return (
        f"All but frozen under {OPTIMIZERS[kind]}, at this effective rate: "
        f"{_listed(frozen)}. Raise the rate, or build the optimizer from "
        f'`mean_field_param_groups(module, inputs, lr, optimizer="{kind}")`.'
    )


def _listed(rates: dict[str, float]) -> str:
    return ", ".join(f"{label(part)} ({rate:.3g})" for part, rate in rates.items())
