"""Score a measurement's layers on both sets of rows, and gather the evidence for their verdicts."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from nhl_lightning.functional.alignment import alignment
from nhl_lightning.functional.kernels import directions
from nhl_lightning.functional.precision import full_precision, moved
from nhl_lightning.functional.score import (
    FEWEST_ROWS,
    SCORED_ROWS,
    row_errors,
    scored_targets,
)
from nhl_lightning.quantities.context import Context, Stack
from nhl_lightning.rates.optimizers import could_halve
from nhl_lightning.results import Results
from nhl_lightning.results.evidence import Evidence, LayerEvidence, Scores
from nhl_lightning.results.verdicts import motion
from nhl_lightning.tracker import symptoms
from nhl_lightning.tracker.measurement import Measurement
from nhl_lightning.tracker.phases import Measuring
from nhl_lightning.tracker.start import Start
from nhl_lightning.tracker.subject import Subject

_NO_TARGETS = "To find out, say where the targets are, with `target=` or in the probe."
_TOO_FEW = f"To find out, a score needs {FEWEST_ROWS} held-out rows, with classes that repeat."
_NOT_ASKED = 'To find out, add "score" and "score_held_out" to `quantities`.'

_Key = TypeVar("_Key", bound=Hashable)


@torch.no_grad()
@full_precision()
def judged(
    now: Measurement, step: int, phase: Measuring, subject: Subject, results: Results
) -> tuple[dict[str, float], Evidence]:
    """The scores by "quantity/part", and the evidence."""
    context, start, request = now.context, phase.start, now.context.request
    errors = _errors(context, phase.probe.memo) if request.wants("score") else {}
    numbers = _scores("score", errors)
    others: dict[str, Tensor] = {}
    if now.held_out is not None and phase.held_out.probe is not None:
        others, more = on_held_out_rows(now.held_out, phase.held_out.probe.memo)
        numbers |= more
    evidence = Evidence(step, motion(results, now.numbers, now.latest))
    if not others:
        reason = _TOO_FEW if now.held_out is not None else phase.held_out.reason
        reason = reason if request.wants("score_held_out") else _NOT_ASKED
        evidence.no_held_out = reason if any(s.targets for s in context.stacks) else _NO_TARGETS
    if start is None or step <= results.start_step:
        return numbers, evidence
    if errors.keys() & start.baseline.layers.keys() - start.errors.keys():
        start.errors.update(_errors(context, phase.probe.memo, start))
    for part, layer in evidence.layers.items():
        layer.training = _paired(start.errors.get(part), errors.get(part))
        layer.held_out = _paired((phase.held_out.errors or {}).get(part), others.get(part))
        layer.is_averaged = context.averaged and context.feature_sets[part].means is not None
    _add_symptoms(evidence.layers, context, start)
    if not phase.watched.is_supervised:
        spread = symptoms.spread(context.ladder.outputs)
        evidence.outputs_collapse = symptoms.outputs_collapse(start.spread, spread)
    return numbers, _with_weights(evidence, subject, start)


@torch.no_grad()
@full_precision()
def on_held_out_rows(
    context: Context, memo: dict[Any, Any]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Each layer's row errors by part, and the numbers by "quantity/part"."""
    wants = context.request.wants
    errors = _errors(context, memo) if wants("score_held_out") else {}
    stacks = [s for s in context.stacks if s.targets is not None and wants("alignment_held_out")]
    found = {
        f"alignment_held_out/{part}": value
        for stack in stacks
        for part, value in zip(stack.parts, alignment(*stack.against_targets), strict=True)
    }
    numbers = {tag: float(value) for tag, value in _on_host(found).items()}
    return errors, _scores("score_held_out", errors) | numbers


def _errors(
    context: Context, memo: dict[Any, Any], start: Start | None = None
) -> dict[str, Tensor]:
    """On the host. Of the baseline's features if there is a `start`, and else of the context's."""

    def each(stack: Stack) -> Iterator[tuple[str, Tensor]]:
        assert stack.targets is not None
        values = stack.targets.values
        rows = slice(None, None, math.ceil(len(values) / SCORED_ROWS))
        if (key := ("scored", stack.targets)) not in memo:
            columns = scored_targets(values[rows])
            is_scored = len(columns) >= FEWEST_ROWS and bool(columns.isfinite().all())
            memo[key] = columns[:, (columns != 0).any(0)] if is_scored else None
        for part, features in zip(stack.parts, stack.features, strict=True):
            if start is not None:
                features = start.baseline.layers[part].features(stack.averaged)
            if memo[key] is not None:
                yield part, row_errors(stack.targets.of(features)[rows], memo[key])

    stacks = (s for s in context.stacks if s.targets is not None and (s.has_start or not start))
    return _on_host({part: errors for stack in stacks for part, errors in each(stack)})


def _on_host(tensors: dict[_Key, Tensor]) -> dict[_Key, Tensor]:
    """In one transfer."""
    if not tensors:
        return {}
    device, sizes = next(iter(tensors.values())).device, [t.numel() for t in tensors.values()]
    joined = torch.cat([moved(tensor, device).flatten() for tensor in tensors.values()]).cpu()
    return dict(zip(tensors, joined.split(sizes), strict=True))


def _scores(quantity: str, errors: dict[str, Tensor]) -> dict[str, float]:
    return {f"{quantity}/{part}": _score(values) for part, values in errors.items()}


def _score(errors: Tensor) -> float:
    return float((1 - errors.mean()).clamp_min(0))


def _paired(start: Tensor | None, now: Tensor | None) -> Scores | None:
    if start is None or now is None or start.shape != now.shape:
        return None
    noise = float((start - now).std()) / math.sqrt(len(now))
    return None if math.isnan(noise) else Scores(_score(start), _score(now), noise)


def _add_symptoms(layers: dict[str, LayerEvidence], context: Context, start: Start) -> None:
    """Stuck units and collapse."""
    signs = {}
    for stack in (stack for stack in context.stacks if stack.has_start):
        kernels = start.baseline.centred(stack.parts, stack.averaged), stack.centred
        needed = stack.centred.unit.new_zeros(())
        if stack.targets is not None:
            needed = stack.targets.kernel.trace.square() / stack.targets.kernel.energy
        ends = map(directions, kernels)
        for part, rung, *counts in zip(stack.parts, stack.rungs, *ends, strict=True):
            values = start.baseline.layers[part].preactivations, rung.preactivations
            name = rung.activation.name if rung.kind == "activation" else ""
            shares = (symptoms.stuck_share(h, name) for h in values)
            signs[part] = torch.stack([sign.float() for sign in (*shares, *counts, needed)])
    for part, found in _on_host({p: v for p, v in signs.items() if p in layers}).items():
        stuck_before, stuck_now, before, now, several = found.tolist()
        layers[part].stuck = stuck_before, stuck_now
        # Constant features have no directions at all, which is NaN.
        is_down = not now >= symptoms.ONE_DIRECTION and not layers[part].has_diverged
        if is_down and before >= symptoms.SEVERAL_DIRECTIONS <= several:
            features = context.feature_sets[part].features(context.averaged)
            if not symptoms.has_only_outliers(features):
                layers[part].collapse = before, 0.0 if math.isnan(now) else now


def _with_weights(evidence: Evidence, subject: Subject, start: Start) -> Evidence:
    """Add the matrices that have shrunk, and those that nothing trains."""
    matrices = {name: m for name, m in subject.matrices().items() if name in start.matrices}
    sizes = dict(zip(matrices, symptoms.sizes(matrices.values()), strict=True))
    norms = {name: (start.matrices[name][0], size[0]) for name, size in sizes.items()}
    unmoved = {name for name, size in sizes.items() if size == start.matrices[name]}
    unheld = subject.unheld() if unmoved else set()
    shrunk = {name: now / before for name, (before, now) in norms.items() if now < before / 2}
    if subject.groups and 2 * len(shrunk) < len(matrices):
        # Gradients alone shrink a matrix that is of no use, whereas a penalty shrinks most.
        groups = {name: subject.groups.get(matrices[name]) for name in shrunk}
        shrunk = {n: shrunk[n] for n, g in groups.items() if g and could_halve(*g, evidence.step)}
    return replace(
        evidence,
        shrunk=shrunk,
        untrained=[name for name, m in matrices.items() if name in unmoved and m in unheld],
    )
