"""Every quantity: one function from a `Context` to its parts, and one entry in `TABLE`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from nhl_lightning.functional.alignment import alignment, debiased_alignment
from nhl_lightning.functional.drift import root_mean_square
from nhl_lightning.functional.kernels import directions
from nhl_lightning.functional.tangent import kernel_alignment
from nhl_lightning.ladder import LadderError
from nhl_lightning.quantities.context import Context, NotApplicableError, Stack
from nhl_lightning.quantities.norms import balanced_bound, lower_bound

#: Each part's name, with its value or the reason why it is left out.
Parts = Iterator[tuple[str, Tensor | str]]


def _by_layer(stack: Stack, values: Tensor) -> Parts:
    return zip((f"layer_{layer}" for layer in stack.layers), values.unbind(), strict=True)


def _alignment(context: Context) -> Parts:
    for targets, stack in context.with_targets():
        yield from _by_layer(stack, alignment(targets, stack.centred, stack.target_inner))


def _alignment_debiased(context: Context) -> Parts:
    for targets, stack in context.with_targets():
        yield from _by_layer(stack, debiased_alignment(targets, stack.centred, stack.target_inner))


def _drift(context: Context) -> Parts:
    baseline, stacks = context.with_start()
    for stack in stacks:
        for layer, now in zip(stack.layers, stack.rungs, strict=True):
            start = baseline.layers[layer].preactivations
            yield f"layer_{layer}", root_mean_square(now.preactivations - start)


def _kernel_change(context: Context) -> Parts:
    baseline, stacks = context.with_start()
    for stack in stacks:
        now, start = stack.centred, baseline.centred(stack.layers)
        yield from _by_layer(stack, (1 - alignment(start, now, now.inner(start))).clamp_min(0))


def _kernel_scale(context: Context) -> Parts:
    for stack in context.stacks:
        yield from _by_layer(stack, stack.centred.mean_square)


def _participation_ratio(context: Context) -> Parts:
    for stack in context.stacks:
        yield from _by_layer(stack, directions(stack.centred))


def _group_norm(context: Context) -> Parts:
    for layer, norm in enumerate(context.norms.unbind(), 1):
        if context.chosen(layer):
            yield f"layer_{layer}", norm


def _complexity(context: Context) -> Parts:
    yield "upper", context.norms.prod()


def _bracket(context: Context) -> Parts:
    context.links()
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
    if (targets := context.target_kernel(context.ladder.rungs[0])) is not None:
        parts["alignment"] = kernel_alignment(tangent.centred, targets)
    if baseline is not None and baseline.tangent is not None:
        parts["change"] = (tangent.centred - baseline.tangent).square().sum() / 2
    for layer, share in enumerate(tangent.traces / tangent.traces.sum(), 1):
        if context.chosen(layer):
            parts[f"share_layer_{layer}"] = share
    for part, value in parts.items():
        yield part, value if isinstance(value, str) else value.to(tangent.dtype)


def _spectrum(context: Context) -> Parts:
    for layer, rung in context.rungs():
        values = context.spectrum(rung)
        yield f"largest_layer_{layer}", values[0]
        yield f"smallest_layer_{layer}", values[-1]


def _contraction(context: Context) -> Parts:
    tied = [(layer, rung) for layer, rung in context.rungs() if rung.tied]
    if not tied:
        raise NotApplicableError("no layer is a weight-tied loop")
    for layer, rung in tied:
        unread = "the loop's state could not be told from its solver's"
        yield f"layer_{layer}", unread if rung.radii is None else rung.radii.amax()


@dataclass(frozen=True)
class Quantity:
    #: None for a panel with no scalars.
    scalars: Callable[[Context], Parts] | None
    default: bool = True


# Kernel change comes before the others that use a Gram matrix: it decides whether one is formed.
TABLE = {
    "group_norm": Quantity(_group_norm),
    "complexity": Quantity(_complexity),
    "drift": Quantity(_drift),
    "kernel_change": Quantity(_kernel_change),
    "alignment": Quantity(_alignment),
    "alignment_debiased": Quantity(_alignment_debiased),
    "kernel_scale": Quantity(_kernel_scale),
    "participation_ratio": Quantity(_participation_ratio),
    "kernel": Quantity(None),
    "preactivation": Quantity(None),
    "summary": Quantity(None),
    "overview": Quantity(None),
    "bracket": Quantity(_bracket, default=False),
    "tangent": Quantity(_tangent, default=False),
    "spectrum": Quantity(_spectrum, default=False),
    "contraction": Quantity(_contraction, default=False),
}


def select(quantities: str | Sequence[str], *, panels: bool) -> tuple[str, ...]:
    """The names that `quantities` stands for, in the table's order."""
    valid = [name for name, quantity in TABLE.items() if panels or quantity.scalars]
    groups = {"default": [name for name in valid if TABLE[name].default], "all": valid}
    wanted: set[str] = set()
    for given in [quantities] if isinstance(quantities, str) else quantities:
        name = str(given).lower()
        if name not in valid and name not in groups:
            kind = "is a panel, which only NHLMonitor draws" if name in TABLE else "is unknown"
            raise ValueError(
                f"The quantity {given!r} {kind}. "
                f'Pass "default", "all" or a list from: {", ".join(sorted(valid))}.'
            )
        wanted.update(groups.get(name, [name]))
    if not wanted:
        raise ValueError(f"`quantities` is empty. Pass some of: {', '.join(sorted(valid))}.")
    return tuple(name for name in valid if name in wanted)
