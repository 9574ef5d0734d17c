"""Every quantity: one function from a `Context` to its parts, and one entry in `TABLE`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from nhl_lightning.functional.alignment import alignment, debiased_alignment
from nhl_lightning.functional.centred import differences
from nhl_lightning.functional.drift import root_mean_square_
from nhl_lightning.functional.kernels import directions, unit_distance
from nhl_lightning.functional.precision import widened, widest_dtype
from nhl_lightning.functional.tangent import centre_kernel, kernel_alignment
from nhl_lightning.ladder import LadderError, WeightLayer
from nhl_lightning.quantities.context import Context, NotApplicableError, Stack
from nhl_lightning.quantities.norms import balanced_bound, lower_bound, rkhs_norm

#: Each part's name, with its value or the reason why it is left out.
Parts = Iterator[tuple[str, Tensor | str]]

_EXPLAINED = 0.9


def _by_layer(stack: Stack, values: Tensor) -> Parts:
    return zip(stack.parts, values.unbind(), strict=True)


def _against_targets(context: Context, compare: Callable[..., Tensor]) -> Parts:
    for stack in context.with_targets():
        yield from _by_layer(stack, compare(*stack.against_targets))
    unmatched = (part for stack in context.stacks if stack.targets is None for part in stack.parts)
    for part in unmatched:
        yield (
            part,
            context.targets.why_none(context.ladder, context.feature_sets[part], context.averaged),
        )


def _alignment(context: Context) -> Parts:
    return _against_targets(context, alignment)


def _alignment_debiased(context: Context) -> Parts:
    return _against_targets(context, debiased_alignment)


def _drift(context: Context) -> Parts:
    baseline, stacks = context.with_start()
    for stack in stacks:
        now = [rung.preactivations for rung in stack.rungs]
        start = [baseline.layers[part].preactivations for part in stack.parts]
        yield from _by_layer(stack, root_mean_square_(differences(now, start)))


def _kernel_change(context: Context) -> Parts:
    baseline, stacks = context.with_start()
    for stack in stacks:
        now, start = stack.centred, baseline.centred(stack.parts, stack.averaged)
        yield from _by_layer(stack, (1 - alignment(start, now, now.inner(start))).clamp_min(0))


def _feature_change(context: Context) -> Parts:
    baseline, stacks = context.with_start()
    for stack in stacks:
        start = baseline.centred(stack.parts, stack.averaged)
        yield from _by_layer(stack, unit_distance(stack.centred, start))


def _kernel_scale(context: Context) -> Parts:
    for stack in context.stacks:
        yield from _by_layer(stack, stack.centred.mean_square)


def _participation_ratio(context: Context) -> Parts:
    for stack in context.stacks:
        yield from _by_layer(stack, directions(stack.centred))


def _group_norm(context: Context) -> Parts:
    if not context.ladder.weight_layers:
        raise NotApplicableError("no weight layer has parameters")
    return ((part, context.norm(part)) for part in context.weight_layers)


def _complexity(context: Context) -> Parts:
    norms = torch.stack([context.norm(part) for part in context.chain()])
    wide = widest_dtype(norms.device)
    yield "upper", norms.prod(dtype=wide).to(norms.dtype)
    # The product of a deep network's norms passes the largest float; its logarithm does not.
    yield "log10_upper", norms.log10().sum()


def _update(context: Context) -> Parts:
    starts = context.with_start()[0].weights
    for part, now in context.weight_layers.items():
        start = starts.get(part)
        if now.is_convolution:
            yield f"own_{part}", "a convolution's inputs are not kept"
        elif now.inputs is None:
            yield f"own_{part}", "it is recurrent, or its inputs cannot be told apart by sample"
        elif start is None or start.inputs is None:
            yield f"own_{part}", "the baseline lacks the starting weights, or their inputs"
        elif (now.inputs.shape, now.link.matrix.shape) != (
            start.inputs.shape,
            start.link.matrix.shape,
        ):
            yield f"own_{part}", "the layer has another shape than in the baseline"
        else:
            own, inherited = _moves(now, start)
            yield from ((f"own_{part}", own), (f"inherited_{part}", inherited))


def _moves(now: WeightLayer, start: WeightLayer) -> tuple[Tensor, Tensor]:
    """RMS((A - A₀) u + b - b₀) and RMS(A₀ (u - u₀))."""
    assert now.inputs is not None and start.inputs is not None
    weight = start.link.weight
    inputs = widened(now.inputs).to(weight.dtype)
    biases = [0.0 if bias is None else bias for bias in (now.link.bias, start.link.bias)]
    own = linear(inputs, now.link.weight - weight) + (biases[0] - biases[1])
    return root_mean_square_(own), root_mean_square_(linear(inputs - start.inputs, weight))


def _rkhs_norm(context: Context) -> Parts:
    norms = {part: rkhs_norm(layer) for part, layer in context.chain().items()}
    yield from ((part, norm) for part, norm in norms.items() if part in context.weight_layers)
    yield "product", torch.stack(list(norms.values())).prod()


def _bracket(context: Context) -> Parts:
    context.chain()
    for part, bound in (("lower", lower_bound), ("balanced", balanced_bound)):
        try:
            yield part, bound(context.ladder)
        except LadderError as reason:
            yield part, str(reason)


def _tangent(context: Context) -> Parts:
    tangent, baseline = context.tangent, context.baseline
    parts: dict[str, Tensor | str] = {
        "alignment": "there are no targets for the rows",
        "change": "the baseline has no tangent kernel",
        "scale": tangent.kernel.diagonal().mean(),
    }
    rung = next(iter(context.ladder.rungs or context.ladder.feature_sets.values()))
    if (targets := context.targets.match(context.ladder, rung, averaged=False)) is not None:
        centred = tangent.centred
        if targets.labelled is not None:
            centred = centre_kernel(targets.of(targets.of(tangent.kernel).T), tangent.dtype)
        parts["alignment"] = kernel_alignment(centred, targets.kernel)
    if baseline is not None and baseline.tangent is not None:
        parts["change"] = (tangent.centred - baseline.tangent).square().sum() / 2
    total = torch.stack(list(tangent.traces.values())).sum()
    for part, trace in tangent.traces.items():
        if part in context.weight_layers:
            parts[f"share_{part}"] = trace / total
    for part, value in parts.items():
        yield part, value if isinstance(value, str) else value.to(tangent.dtype)


def _spectrum(context: Context) -> Parts:
    for part, (values, shares) in context.spectra.items():
        yield f"largest_{part}", values[0]
        yield f"smallest_{part}", values[-1]
        if shares is not None:
            count = (shares < _EXPLAINED).sum().to(shares.dtype) + 1
            yield f"targets_{part}", count.where(shares[0].isfinite(), torch.nan)


def _contraction(context: Context) -> Parts:
    tied = {part: rung for part, rung in context.feature_sets.items() if rung.tied}
    if not tied:
        raise NotApplicableError("no layer is a weight-tied loop")
    for part, rung in tied.items():
        unread = "the loop's state could not be told from its solver's"
        yield part, unread if rung.radii is None else rung.radii.amax()


@dataclass(frozen=True)
class Quantity:
    #: None for a panel, and for the scores, which a run takes at some of its steps.
    scalars: Callable[[Context], Parts] | None
    default: bool = True


# Kernel change comes before the others that use a Gram matrix: it decides whether one is formed.
TABLE = {
    "group_norm": Quantity(_group_norm),
    "complexity": Quantity(_complexity),
    "drift": Quantity(_drift),
    "kernel_change": Quantity(_kernel_change),
    "feature_change": Quantity(_feature_change),
    "alignment": Quantity(_alignment),
    "alignment_debiased": Quantity(_alignment_debiased),
    "kernel_scale": Quantity(_kernel_scale),
    "participation_ratio": Quantity(_participation_ratio),
    "score": Quantity(None),
    "score_held_out": Quantity(None),
    "alignment_held_out": Quantity(None),
    "kernel": Quantity(None),
    "preactivation": Quantity(None),
    "summary": Quantity(None),
    "overview": Quantity(None),
    "update": Quantity(_update, default=False),
    "rkhs_norm": Quantity(_rkhs_norm, default=False),
    "bracket": Quantity(_bracket, default=False),
    "tangent": Quantity(_tangent, default=False),
    "spectrum": Quantity(_spectrum, default=False),
    "contraction": Quantity(_contraction, default=False),
}
