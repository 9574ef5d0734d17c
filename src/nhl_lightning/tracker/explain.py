"""Name the cause of numbers that are absent, undefined or misleading."""

import math

from nhl_lightning.functional.centred import Centred
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.probe.probe import not_finite
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.targets import RowTargets
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.notices import Notices
from nhl_lightning.tracker.measurement import Measurement

#: A probe with a larger share of one class probably comes from data that is sorted.
_LOPSIDED = 0.98
#: These may pass the largest float in a healthy deep network, or be -inf behind a zero readout.
_PRODUCTS = ("complexity/upper", "complexity/log10_upper", "bracket/balanced", "rkhs_norm/product")


def explain_undefined(notices: Notices, now: Measurement, step: int) -> None:
    """Name the cause of any NaN or inf: divergence, overflow, or a layer that does not vary."""
    odd = [v for tag, v in now.numbers.items() if not math.isfinite(v) and tag not in _PRODUCTS]
    if not odd or "diverged" in notices:
        return
    links = [layer.link for layer in now.context.ladder.weight_layers.values()]
    weights = [t for link in links for t in (link.matrix, link.bias) if t is not None]
    if now.latest.not_finite or any(map(not_finite, weights)):
        text = f"The weights or activations are not finite (NaN or inf) at step {step}"
        notices.give("diverged", f"{text}: the run has diverged. Lower the learning rate.")
    elif any(map(math.isinf, odd)):
        text = f"At step {step} some values are so large that their squares overflow"
        fix = "Unless the run is blowing up, rescale the inputs or train in float64."
        notices.give("overflow", f"{text}, so some numbers are inf. {fix}")
    elif "constant" not in notices:
        _explain_constant(notices, now.context, step)


def _explain_constant(notices: Notices, context: Context, step: int) -> None:
    for part, rung in context.feature_sets.items():
        if not (centred := Centred(rung.features(context.averaged))).varies:
            where = f"Layer {number_of(part) or literal(part)} at step {step}"
            if centred.features.any():
                cause = f"{where} varies less across the probe than its rounding error"
                fix = "Deep mean-field layers start so; `precision='64-true'` resolves them."
            else:
                cause = f"{where} is dead: it is constant on every row of the probe"
                fix = "Check its initialisation and the learning rate."
            notices.give("constant", f"{cause}, so its CKA values are undefined (NaN). {fix}")


def explain_targets(notices: Notices, context: Context) -> None:
    """Say why the probe's targets give no alignment, or one that means little."""
    if names := ", ".join(map(literal, context.reordered)):
        text = f"The model reorders its positions after {names}, so those rows cannot be matched"
        text += " to the targets and get no alignment. What needs no targets is still measured."
        notices.give("reordered", text)
    found = row_targets(context)
    if found is None:
        if context.reordered:
            return
        text = "The targets are not one a sample or one a position, vary in shape, or are all"
        text += " ignored, so alignment is left out."
        fix = "Pass targets of one of those shapes, with `target=` or in `probe=`."
    elif not_finite(values := found.values):
        text = "The targets are not finite, or are several columns of integers: alignment is NaN."
        fix = "Pass `target=` a function that gives one column of classes, or finite floats."
    else:
        most = int(values.cpu().unique(dim=0, return_counts=True)[1].max())
        fix = "If the data is sorted, shuffle it; or pass `probe=` rows with different targets."
        if most == len(values):
            text = "The probe's targets are constant (one class), so alignment is undefined (NaN)."
        elif most > _LOPSIDED * len(values):
            text = f"The probe's targets are all but constant (one class on {most} of {len(values)}"
            text += " rows), so alignment rests on the few others."
        elif len(values) < 4 and context.request.wants("alignment_debiased"):
            text = f"Only {len(values)} rows have a target, and the debiased alignment needs 4."
            fix = "It is NaN; use a larger probe."
        else:
            return
    notices.give("targets", f"{text} {fix}")


def explain_absent(notices: Notices, now: Measurement) -> None:
    """For the quantities that were asked for by name, but for those that only lack targets."""
    left_out = now.scalars.left_out
    for name in sorted(now.context.request.by_name & left_out.keys()):
        if not (name.startswith("alignment") and "targets" in notices):
            notices.give(f"absent {name}", f"`{name}` is left out: {left_out[name]}.")


def row_targets(context: Context) -> RowTargets | None:
    """Those of the last layer that has any."""
    ladder, rungs = context.ladder, reversed(context.ladder.feature_sets.values())
    return next(
        filter(None, (context.targets.match(ladder, r, context.averaged) for r in rungs)), None
    )
