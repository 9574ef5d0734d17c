"""Test a plan against the recorded values."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.checks import Check, check_finite
from nhl_lightning.ladder.link import times
from nhl_lightning.probe.probe import not_finite_error
from nhl_lightning.reader.graph.axis import Axis, permutation
from nhl_lightning.reader.layers.naming import PER_NEURON
from nhl_lightning.reader.layers.plan import MIXED_ROWS, FeatureSite, Plan, WeightSite, dependent
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.tape import Tape
from nhl_lightning.reader.values.links import Folded, Links
from nhl_lightning.reader.values.sampling import by_sample, rows_at

_ROWS, _NEURONS, _TRIAL_SAMPLES = 16, 32, 8
_TOLERANCE, _TRIAL_TOLERANCE = 1e-5, 1e-4
# A solver that stops on the whole batch's residual stops elsewhere on a part of it.
_SOLVER_TOLERANCE = 5e-2
# A kernel that takes only half precision may round otherwise on fewer rows.
_HALF_TOLERANCE = 2e-2


def check_inputs(plan: Plan, tape: Tape) -> list[Check]:
    """Fails on NaN or inf in the probe if it reaches a layer: a model may fill missing cells."""
    given = [node.value for node in tape.arguments if node.dtype.is_floating_point and node.size]
    first = {s.incoming[0].at for s in plan.weights.values() if s.role == "first" and s.incoming}
    error = not_finite_error("inputs")
    if not given or (first == {tape.arguments[0].order} and len(given) == 1):
        return [check_finite(values, error) for values in given]
    last = max(site.before.at for site in plan.features.values())
    reached = [tape.nodes[at].value for at in {last, *first}]

    def fails(*ends: float) -> bool:
        ranges = list(zip(ends[::2], ends[1::2], strict=True))
        # Zeros and -inf make a mask that is added to attention scores.
        bad = [not all(map(math.isfinite, pair)) and pair != (-math.inf, 0) for pair in ranges]
        return any(bad[: len(given)]) and any(bad[len(given) :])

    ends = [end for values in (*given, *reached) for end in torch.aminmax(values.detach())]
    return [Check(ends, fails, error)]


@torch.inference_mode()
def check_layers(plan: Plan, nodes: Sequence[Node], links: Links) -> list[Check]:
    """Every link and activation, since a zero readout would hide a fault from the output."""
    acting = {p: site for p, site in plan.features.items() if site.activation is not PER_NEURON}
    checks = [_check_activation(p, s, nodes) for p, s in acting.items() if s.before != s.after]
    wired = {part: site for part, site in plan.weights.items() if site.matrix is None}
    return checks + [_check_link(part, site, links[part], nodes) for part, site in wired.items()]


def few_of(samples: int) -> slice:
    """From the middle, since a recurrence along the rows would leave the first ones alone."""
    count = max(1, min(_TRIAL_SAMPLES, samples // 2))
    return slice((samples - count + 1) // 2, (samples + count + 1) // 2)


def check_samples(plan: Plan, tape: Tape, alone: Plan, trial: Tape) -> Iterator[Check]:
    """The samples of `few_of`, run alone, must give what they gave among the others."""
    if plan.depth != alone.depth:
        raise dependent()
    is_solved = tape.branches and any(site.tied for site in plan.features.values())
    tolerance = _HALF_TOLERANCE if tape.is_rounded else _TRIAL_TOLERANCE
    tolerance = _SOLVER_TOLERANCE if is_solved else tolerance
    chosen = few_of(tape.arguments[0].shape[0])
    for part, site in plan.features.items():
        twin, scalars = alone.features.get(part), []
        if twin and site.before in plan.layouts and twin.before in alone.layouts:
            ours, theirs = (
                by_sample(t.nodes[s.before.at].value.detach(), s.before.axis, p.layouts[s.before])
                for p, t, s in ((plan, tape, site), (alone, trial, twin))
            )
            # Packing pads only as far as the longest of the samples that it is given.
            ours = ours[chosen, : theirs.shape[1] if site.kind == "recurrent state" else None]
            if ours.shape == theirs.shape:
                scalars = [torch.dist(theirs, ours), vector_norm(ours)]

        def fails(distance: float = 1, norm: float = 0) -> bool:
            # NaN passes: a diverged model is still read rightly.
            return distance > tolerance * norm

        yield Check(scalars, fails, dependent(), None if site.number else part, MIXED_ROWS)


def _sample(size: int, most: int) -> slice:
    return slice(0, size, -(-size // most))


def _sampled(values: Tensor, axis: Axis) -> Tensor:
    """Evenly spaced rows."""
    return rows_at(values, axis, _sample(values.numel() // axis.width, _ROWS))


def _laid_as(values: Tensor, steps: Sequence[Node], *, backward: bool = False) -> Tensor:
    """After the permutations among some elementwise ops, or with them undone."""
    for node in steps[::-1] if backward else steps:
        if (order := permutation(node)) and backward:
            values = values.reshape(node.shape).movedim(list(range(len(order))), order)
        elif order:
            values = values.reshape(node.parents[0].shape).permute(order)
    return values


def _check_activation(part: str, site: FeatureSite, nodes: Sequence[Node]) -> Check:
    steps = [nodes[site.after.at]]
    while steps[0].order > site.before.at:
        steps.insert(0, next(parent for parent in steps[0].parents if parent.varies))
    before = _sampled(_laid_as(steps[0].value, steps[1:]), site.after.axis)
    after = times(_sampled(steps[-1].value, site.after.axis), 1 / site.gain)
    size = after.numel()

    def fails(distance: float, norm: float) -> bool:
        # Absolute as well: far in the tails, two spellings of one function differ by rounding.
        return distance > _TOLERANCE * (norm + math.sqrt(size))

    scalars = torch.dist(site.activation(before.to(after.device)), after), vector_norm(after)
    return Check(scalars, fails, *_mismatch("activation function", part, site.number))


def _check_link(part: str, site: WeightSite, folded: Folded, nodes: Sequence[Node]) -> Check:
    op, link, uses = nodes[site.op], folded.link, 1
    source, result = ([nodes[at] for at, _ in path] for path in (site.incoming, site.outgoing))
    before = _laid_as(source[0].value, source[1:])
    after = _laid_as(result[-1].value, result[1:], backward=True)
    if site.is_convolution:
        # On one sample. A patch holds each value of the input once for each entry of the kernel.
        shape, weight = op.args[1].shape, link.weight
        kernels, uses = weight.reshape(shape), math.prod(shape[2:])
        if op.argument("transposed"):
            kernels = weight.reshape(shape[1], shape[0], *shape[2:]).transpose(0, 1)
        before = times(before.reshape(source[-1].shape)[:1].to(weight), 1 / site.gain)
        found = torch.convolution(before, kernels, link.bias, *op.args[3:9])
        after = after.reshape(op.shape)[:1].to(found)
    else:
        neurons = _sample(len(link.matrix), _NEURONS)
        after = _sampled(after, site.outgoing[0].axis).to(link.matrix.device)
        after = times(after, folded.factor)[:, neurons]
        before = times(_sampled(before, site.incoming[-1].axis).to(after), 1 / site.gain)
        weight = link.weight_rows(neurons).to(after.dtype)
        found = linear(before, weight)
        found = found if link.bias is None else found + link.bias[neurons]
    spread = math.sqrt(uses / weight.shape[1])

    def fails(distance: float, after: float, before: float, weight: float) -> bool:
        # Rounding follows the size of the terms, not of their sum, which may cancel to nothing.
        return distance > _TOLERANCE * (after + weight * before * spread)

    scalars = torch.dist(found, after), *map(vector_norm, (after, before, weight))
    return Check(scalars, fails, *_mismatch("weight and bias", part, site.number))


def _mismatch(what: str, part: str, number: int | None) -> tuple[LadderError, str | None]:
    error = LadderError(
        f"The {what} of {part.replace('layer_', 'layer ')}, as read, did not give the values that "
        "the model computed. Code outside torch may change its tensors. Watch a part of it."
    )
    return error, None if number else part
