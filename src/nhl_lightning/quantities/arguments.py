"""Check that layers, targets and a baseline fit a ladder."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from nhl_lightning.ladder import Ladder
from nhl_lightning.quantities.context import Baseline, Context
from nhl_lightning.reader.checks import Check, check_finite
from nhl_lightning.reader.probe import not_finite_error


def shapes_of(ladder: Ladder) -> list[list[int]]:
    return [list(rung.activations.shape) for rung in ladder.rungs]


def check_layers(layers: Sequence[int] | None, depth: int | None = None) -> None:
    """Raise unless `layers` is None or lists layer numbers, from 1 to `depth` if that is known."""
    if layers is None:
        return
    listed = list(layers) if hasattr(layers, "__iter__") else []
    if not listed or not all(isinstance(n, Integral) and 1 <= n <= (depth or n) for n in listed):
        span = f"from 1 to {depth}" if depth else "counted from 1"
        raise ValueError(f"`layers` is {layers!r}. Pass a list of layer numbers {span}.")


def check_targets(context: Context) -> list[Check]:
    """Fails on NaN, on inf, and on several columns of integers that are not indicators."""
    targets = context.row_targets(context.ladder.rungs[-1])
    if context.targets is None or targets is None or not targets.is_floating_point():
        return []
    error = not_finite_error("targets")
    if not context.targets.is_floating_point():
        error = ValueError(
            f"`targets` has {targets.shape[1]} columns of integers that are not all 0 or 1. "
            "Pass one column of classes, or floats for regression."
        )
    return [check_finite(targets.to(context.ladder.activations[0]), error)]


def require_same_layers(ladder: Ladder, baseline: Baseline) -> None:
    if shapes_of(ladder) != baseline.shapes:
        raise ValueError(
            f"The hidden layers have [rows, width] {shapes_of(ladder)} but those of `baseline` "
            f"have {baseline.shapes}. Take the baseline from the same model and inputs."
        )


def matched_targets(targets: Tensor, ladder: Ladder) -> Tensor:
    rows = len(targets) if targets.ndim else 0
    if rows not in {len(ladder.probe) * rung.tokens for rung in ladder.rungs} | {len(ladder.probe)}:
        raise ValueError(
            f"`inputs` has {len(ladder.probe)} rows but `targets` has {rows}. "
            "Pass both from the same batch."
        )
    return targets.detach()


def check_same_inputs(ladder: Ladder, baseline: Ladder) -> Check:
    if not isinstance(baseline, Ladder):
        raise TypeError(
            f"`baseline` is a {type(baseline).__name__}. Pass an earlier `read_ladder` result."
        )
    error = ValueError(
        f"`baseline` was read on other inputs: shape {tuple(baseline.probe.shape)} there and "
        f"{tuple(ladder.probe.shape)} here. Measure on the very inputs that it was read on."
    )
    if baseline.probe.shape != ladder.probe.shape:
        raise error
    if (there := baseline.probe.device) != ladder.probe.device:
        raise ValueError(f"`baseline` is on {there} but the model is not. Read it on one device.")
    return Check([(baseline.probe.to(ladder.probe) != ladder.probe).any()], bool, error)
