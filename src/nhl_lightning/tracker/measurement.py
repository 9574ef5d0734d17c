"""One measurement: a reading in, its numbers on the host out, in one transfer."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.functional.alignment import chance_alignment
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.checks import judged, stacked
from nhl_lightning.probe.probe import not_finite
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.measure import Scalars, compute
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.reader import Reading
from nhl_lightning.results.results import Latest
from nhl_lightning.results.sketches import Sketch
from nhl_lightning.tracker.sketching import sketches
from nhl_lightning.tracker.start import checksum


@dataclass(frozen=True)
class Measurement:
    reading: Reading
    context: Context
    scalars: Scalars
    #: By "quantity/part".
    numbers: dict[str, float]
    latest: Latest
    #: By part, if it was known in advance that the step gets pictures.
    sketches: dict[str, Sketch] | None
    #: The layers on the held-out rows, where those were read.
    held_out: Context | None = None


def measured(
    reading: Reading,
    request: Request,
    targets: Targets,
    baseline: Baseline | None,
    unmoved: dict[str, Tensor] | None,
    memo: dict[Hashable, Any] | None = None,
) -> Measurement:
    """`unmoved` has the starting `checksum` of the weight layers that may not have moved.

    With the `memo` that `sketches` takes, those come to the host in the same transfer.
    """
    ladder = reading.ladder
    context = Context(ladder, request, targets, baseline)
    scalars = compute(context)
    groups = scalars.values, _chance(context, scalars), _unchanged(ladder, unmoved or {})
    pending = stacked(reading.checks, [value for group in groups for value in group.values()])
    drawn, (fetched,) = (None, [pending]) if memo is None else sketches(context, memo, pending)
    values, failed = judged(reading.checks, fetched.tolist())
    if failed:
        checked = replace(reading, ladder=ladder.without(failed), checks=[])
        return measured(checked, request, targets, baseline, unmoved, memo)
    rest = iter(values)
    numbers, chance, unchanged = ({key: next(rest) for key in group} for group in groups)
    latest = Latest(chance, {**scalars.left_out, **ladder.unmeasured, **_without_start(context)})
    if unmoved is not None:
        latest.unmoved = [part for part, same in unchanged.items() if same]
    if not all(map(math.isfinite, numbers.values())):
        rungs = context.feature_sets.items()
        latest.not_finite = [
            p for p, r in rungs if any(map(not_finite, (r.preactivations, r.activations)))
        ]
    return Measurement(reading, context, scalars, numbers, latest, drawn)


def _unchanged(ladder: Ladder, starts: dict[str, Tensor]) -> dict[str, Tensor]:
    layers = ladder.weight_layers
    sums = {part: checksum(layers[part].link) for part in starts if part in layers}
    alike = ((part, now, starts[part]) for part, now in sums.items())
    # Older checkpoints have the first column alone.
    return {p: (a[:, : b.shape[1]] == b).all() for p, a, b in alike if len(a) == len(b)}


@torch.inference_mode()
def _chance(context: Context, scalars: Scalars) -> dict[str, Tensor]:
    if not context.request.wants("summary") or "alignment" in scalars.left_out:
        return {}
    stacks = context.with_targets() if context.request.wants("alignment") else []
    levels = ((stack.parts, chance_alignment(*stack.against_targets[:2])) for stack in stacks)
    return {part: v for parts, values in levels for part, v in zip(parts, values, strict=True)}


def _without_start(context: Context) -> dict[str, str]:
    if context.baseline is None or not context.request.wants("drift"):
        return {}
    parts = (part for stack in context.stacks if not stack.has_start for part in stack.parts)
    return {f"drift/{part}": "the baseline does not hold this layer" for part in parts}
