"""Name the cause of numbers that are undefined, or that mean little."""

import math
from collections.abc import Callable, Mapping

from nhl_lightning.functional.centred import Centred
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.probe.probe import not_finite
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.targets import RowTargets

#: A probe with a larger share of one class probably comes from data that is sorted.
_LOPSIDED = 0.98
#: These may pass the largest float in a healthy deep network, or be -inf behind a zero readout.
_PRODUCTS = ("complexity/upper", "complexity/log10_upper", "bracket/balanced", "rkhs_norm/product")


def doubts(
    context: Context,
    numbers: Mapping[str, float],
    when: str = "",
    quoted: Callable[[str], str] = "`{}`".format,
) -> dict[str, str]:
    """By kind, the cause of any NaN or inf: divergence, overflow, or a layer that does not vary."""
    odd = [v for tag, v in numbers.items() if not math.isfinite(v) and tag not in _PRODUCTS]
    if not odd:
        return {}
    links = [layer.link for layer in context.ladder.weight_layers.values()]
    tensors = [t for link in links for t in (link.matrix, link.bias) if t is not None]
    tensors += [t for r in context.feature_sets.values() for t in (r.preactivations, r.activations)]
    if any(map(not_finite, tensors)):
        text = f"The weights or activations are not finite (NaN or inf){when}"
        return {"diverged": f"{text}: the run has diverged. Lower the learning rate."}
    if any(map(math.isinf, odd)):
        text = f"Some values are so large{when} that their squares overflow"
        fix = "Unless the run is blowing up, rescale the inputs or train in float64."
        return {"overflow": f"{text}, so some numbers are inf. {fix}"}
    for part, rung in context.feature_sets.items():
        if not (centred := Centred(rung.features(context.averaged))).varies:
            where = f"Layer {number_of(part) or quoted(part)}{when}"
            if centred.features.any():
                cause = f"{where} varies less across the probe than its rounding error"
                fix = "Deep mean-field layers start so; `precision='64-true'` resolves them."
            else:
                cause = f"{where} is dead: it is constant on every row of the probe"
                fix = "Check its initialisation and the learning rate."
            return {"constant": f"{cause}, so its CKA values are undefined (NaN). {fix}"}
    return {}


def about_targets(context: Context) -> tuple[str, str] | None:
    """Why the targets give no alignment, or one that means little; and what a run can do."""
    if (found := row_targets(context)) is None:
        last = list(context.ladder.feature_sets.values())[-1]
        return (
            "No layer can be paired with the targets, so alignment is left out. As for the last, "
            f"{context.targets.why_none(context.ladder, last, context.averaged)}.",
            "Pass one target a sample, or one for each position of the outputs, with `target=` or "
            "in `probe=`.",
        )
    if not_finite(values := found.values):
        return (
            "The targets are not finite, or are several columns of integers: alignment is NaN.",
            "Pass `target=` a function that gives one column of classes, or finite floats.",
        )
    most = int(values.cpu().unique(dim=0, return_counts=True)[1].max())
    fix = "If the data is sorted, shuffle it; or pass `probe=` rows with different targets."
    if most == len(values):
        return "The probe's targets are constant (one class), so alignment is undefined (NaN).", fix
    if most > _LOPSIDED * len(values):
        text = f"The probe's targets are all but constant (one class on {most} of {len(values)}"
        return f"{text} rows), so alignment rests on the few others.", fix
    if len(values) < 4 and context.request.wants("alignment_debiased"):
        text = f"Only {len(values)} rows have a target, and the debiased alignment needs 4."
        return text, "It is NaN; use a larger probe."
    return None


def row_targets(context: Context) -> RowTargets | None:
    """Those of the last layer that has any."""
    rungs = reversed(context.ladder.feature_sets.values())
    return next(
        filter(None, (context.targets.match(context.ladder, r, context.averaged) for r in rungs)),
        None,
    )
