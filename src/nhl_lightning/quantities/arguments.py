"""Check that quantities, targets and a baseline fit a ladder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nhl_lightning.functional.precision import moved
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.checks import Check, check_finite
from nhl_lightning.probe.probe import not_finite_error
from nhl_lightning.quantities.request import Layers, Request, checked_layers
from nhl_lightning.quantities.table import TABLE
from nhl_lightning.quantities.tangent import check_bias_lr
from nhl_lightning.quantities.targets import Targets, unlabelled


def as_request(
    quantities: str | Sequence[str],
    p: float = 2.0,
    layers: Layers = None,
    bias_lr: float | None = None,
    *,
    panels: bool,
) -> Request:
    """`panels` allows the quantities that are pictures or text."""
    valid = [name for name, quantity in TABLE.items() if panels or quantity.scalars]
    groups = {"default": [name for name in valid if TABLE[name].default], "all": valid}
    names = set()
    for given in [quantities] if isinstance(quantities, str) else quantities:
        names.add(name := str(given).lower())
        if name not in valid and name not in groups:
            kind = "belongs to a run, so use a `Tracker` for it" if name in TABLE else "is unknown"
            raise ValueError(
                f"The quantity {given!r} {kind}. "
                f'Pass "default", "all" or a list from: {", ".join(sorted(valid))}.'
            )
    if not names:
        raise ValueError(f"`quantities` is empty. Pass some of: {', '.join(sorted(valid))}.")
    check_bias_lr(bias_lr)
    wanted = {member for name in names for member in groups.get(name, [name])}
    chosen = tuple(name for name in valid if name in wanted)
    return Request(chosen, frozenset(names - groups.keys()), p, checked_layers(layers), bias_lr)


def check_targets(targets: Tensor, ladder: Ladder) -> list[Check]:
    """Fails on NaN, on inf, and on several columns of integers that are not indicators."""
    samples, rows = len(ladder.probe), len(targets) if targets.ndim else 0
    placed = [rung.positions.frames for rung in ladder.feature_sets.values() if rung.positions]
    if rows not in {samples, *(samples * f[0].size for f in placed if not isinstance(f, str))}:
        raise ValueError(
            f"`inputs` has {samples} rows but `targets` has {rows}. Pass both from the same batch."
        )
    if targets.is_floating_point():
        return [check_finite(moved(targets, ladder.device), not_finite_error("targets"))]
    rung = list(ladder.feature_sets.values())[-1]
    whole = Targets([(samples, targets)], complete=True)
    found = whole.match(ladder, rung, whole.averages(ladder)) if targets.ndim > 1 else None
    if found is None or not found.values.is_floating_point():
        return []
    error = ValueError(
        f"`targets` has {found.values.shape[1]} columns of integers that are not all 0 or 1. "
        "Pass one column of classes, or floats for regression."
    )
    ignores = unlabelled(targets).any().to(ladder.device)
    return [Check([found.values.isnan().any() & ~ignores], bool, error)]


def check_same_inputs(ladder: Ladder, other: Ladder, name: str = "baseline") -> Check:
    if not isinstance(other, Ladder):
        raise TypeError(f"`{name}` is a {type(other).__name__}. Pass a `read_ladder` result.")
    ours, theirs = (item.arguments or (item.probe,) for item in (ladder, other))
    error = ValueError(
        f"`{name}` was read on other inputs: shape {tuple(other.probe.shape)} there and "
        f"{tuple(ladder.probe.shape)} here. Use the very inputs that it was read on."
    )
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        raise error
    differences = [_differ(*pair).to(ladder.device) for pair in zip(ours, theirs, strict=True)]
    return Check([torch.stack(differences).any()], bool, error)


def _differ(a: Tensor, b: Tensor) -> Tensor:
    """In the narrower of their types. A missing cell equals a missing cell."""
    a, b = sorted((a, b), key=Tensor.element_size)
    b = b.to(a)
    return ((a != b) & ((a == a) | (b == b))).any()
