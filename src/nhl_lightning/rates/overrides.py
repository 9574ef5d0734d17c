"""Notice when parameter groups no longer have the rates that they were built for."""

import math
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from nhl_lightning.rates.optimizers import (
    BUILT_FOR,
    BUILT_LR,
    NO_DECAY,
    OPTIMIZERS,
    TRANSFERRED_LR,
    family_of,
    kind_of,
    nominal_lr,
)

#: How far the ratio of two groups' rates may shrink before they count as flattened.
_SLACK = 2.0


def override_notices(optimizers: Iterable[Optimizer]) -> dict[str, str]:
    """Warnings by kind."""
    notices = {}
    for optimizer in optimizers:
        groups = [g for g in optimizer.param_groups if any(p.requires_grad for p in g["params"])]
        if text := next(filter(None, (_mismatch(optimizer, group) for group in groups)), None):
            notices["wrong_optimizer"] = text
        elif text := _dropped_decay(optimizer, groups):
            notices["dropped_decay"] = text
        if text := _flattening(groups):
            notices["flattened_rates"] = text
    return notices


def _mismatch(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    built, kind = group.get(BUILT_FOR), kind_of(optimizer, group) or family_of(optimizer)
    if built is None or built == kind:
        return None
    made, used = OPTIMIZERS[built], OPTIMIZERS.get(kind or "", type(optimizer).__name__)
    start = f"The parameter groups were made for {made}, but {used} got them"
    if kind is None:
        return f"{start}. Their rates are wrong unless it steps as {made} does. Use {made}."
    if kind == "muon":
        return (
            f"{start}, so their rates are wrong. Use {made}, or give Muon the model's own "
            "parameters and scale it with `transfer_rates_`."
        )
    # Without decay, Adam and AdamW are the same.
    if "sgd" not in (built, kind) and not group["weight_decay"]:
        return None
    wrong = "rates are" if "sgd" in (built, kind) else "weight decay is"
    return (
        f'{start}, so their {wrong} wrong. Use {made}, or pass `optimizer="{kind}"` to '
        "`mean_field_param_groups`."
    )


def _dropped_decay(optimizer: Optimizer, groups: list[dict[str, Any]]) -> str | None:
    dropped = [group for group in groups if group.get(NO_DECAY) and not group["weight_decay"]]
    if not dropped or not (decay := optimizer.defaults.get("weight_decay")):
        return None
    start = f"{type(optimizer).__name__}'s own `weight_decay` of {decay:g} is not applied"
    if dropped[0][BUILT_FOR] == "sgd":
        return (
            f"{start}: unscaled, at these rates, it would wreck the run. Pass `weight_decay=` to "
            "`mean_field_param_groups` instead, which scales it for each group."
        )
    return (
        f"{start}, since the parameter groups were made for Adam without decay. Pass "
        '`optimizer="adamw"` to `mean_field_param_groups`, and use AdamW.'
    )


def _flattening(groups: list[dict[str, Any]]) -> str | None:
    if averaged := [group for group in groups if "swa_lr" in group]:
        before = [float(_built_lr(group) or group["lr"]) for group in averaged]
        if _is_flatter([float(group["swa_lr"]) for group in averaged], before):
            return (
                "Weight averaging flattens the parameter groups' rates, which undoes their scaling "
                "with the width. Give `swa_lrs` a list, with one rate for each group."
            )
    built = [group for group in groups if _built_lr(group) is not None]
    before = [_built_lr(group) for group in built]
    now = [float(group["lr"]) for group in built]
    if _is_flatter(now, before) or _is_flatter(list(map(nominal_lr, built)), before):
        return (
            "A scheduler has flattened the parameter groups' rates, which undoes their scaling "
            "with the model's size. Use one that multiplies each rate, such as `LambdaLR`, with "
            "no floor, or give it a list, as in "
            '`max_lr=[group["lr"] for group in optimizer.param_groups]`.'
        )
    return None


def _built_lr(group: dict[str, Any]) -> Any:
    return group.get(BUILT_LR, group.get(TRANSFERRED_LR))


def _is_flatter(now: list[float], before: list[float]) -> bool:
    """Whether rates have come closer together, among the groups that move."""
    moving = [(new, old) for new, old in zip(now, before, strict=True) if new and old]
    if not moving:
        return False
    new, old = zip(*moving, strict=True)
    if len(set(now)) == 1 and not math.isclose(min(before), max(before)):
        return True
    return bool(max(new) / min(new) * _SLACK < max(old) / min(old))
