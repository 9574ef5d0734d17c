"""From a module or a ladder to tagged scalars."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nhl_lightning.functional.inputs import Array, as_tensor
from nhl_lightning.functional.precision import full_precision, moved
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.checks import Check, settle
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import as_probe
from nhl_lightning.quantities.arguments import as_request, check_same_inputs, check_targets
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.quantities.context import Context, NotApplicableError
from nhl_lightning.quantities.request import Layers, Request
from nhl_lightning.quantities.table import TABLE
from nhl_lightning.quantities.targets import Targets, unlabelled
from nhl_lightning.quantities.undefined import about_targets, doubts
from nhl_lightning.reader import read


class Scalars(NamedTuple):
    #: By "quantity/part".
    values: dict[str, Tensor]
    #: Why a quantity, or a "quantity/part", is absent.
    left_out: dict[str, str]

    def tagged(self, prefix: str) -> dict[str, Tensor]:
        # Stacking makes ordinary tensors of them, which a caller may change in place.
        ordinary = torch.stack(list(self.values.values())).unbind() if self.values else ()
        return {f"{prefix}_{tag}": value for tag, value in zip(self.values, ordinary, strict=True)}


def measure(
    module: Model,
    inputs: Any,
    targets: Array | None = None,
    *,
    baseline: Ladder | None = None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
    layers: Layers = None,
    mask: str | None = None,
    bias_lr: float | None = None,
) -> dict[str, Tensor]:
    """The monitor's scalars for any callable, by tag, on the model's device.

    `inputs` is one array, a tuple of arguments or a dict of keywords. `baseline` is an earlier
    `read_ladder` of the same inputs, and adds the quantities that compare with a start. `layers`
    lists the numbers, names or patterns to report. A quantity that does not apply is absent, with
    a warning if it was asked for by name, and an undefined value is NaN, with a warning that
    names the cause.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> list(measure(mlp, torch.randn(6, 3), torch.arange(6) % 2, quantities=["alignment"]))
    ['nhl_alignment/layer_1']
    """
    request = as_request(quantities, p, layers, bias_lr, panels=False)
    reading = read(module, as_probe(inputs, mask=mask), request.extras, finds_samples=True)
    if targets is not None:
        targets = reading.call.samples_first(as_tensor(targets, "targets"))
    for doubt in reading.doubts.values():
        warnings.warn(doubt, stacklevel=2)
    context, scalars = _measured(reading.ladder, reading.checks, targets, baseline, request)
    _warn_of_nan(context, scalars)
    return scalars.tagged("nhl")


def measure_ladder(
    ladder: Ladder,
    targets: Array | None = None,
    *,
    baseline: Ladder | None = None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
    layers: Layers = None,
    name: str = "nhl",
    bias_lr: float | None = None,
) -> dict[str, Tensor]:
    """`measure` for a ladder that is already there, such as the solver's."""
    request = as_request(quantities, p, layers, bias_lr, panels=False)
    return _measured(ladder, [], targets, baseline, request)[1].tagged(name)


# Most ops here are small, and inference mode spares each one autograd's bookkeeping.
@torch.inference_mode()
@full_precision()
def compute(context: Context) -> Scalars:
    """Every number that the package reports about a ladder comes from here."""
    if context.baseline is not None:
        context.baseline.require_same_layers(context.ladder)
    scalars = Scalars({}, {})
    # Layers of one shape are measured together, but are listed as the forward pass has them.
    order = {part: index for index, part in enumerate(context.feature_sets)}
    for name in context.request.quantities:
        if (function := TABLE[name].scalars) is None:
            continue
        try:
            found = list(function(context))
        except NotApplicableError as reason:
            scalars.left_out[name] = str(reason)
            continue
        if all(part in order for part, _ in found):
            found.sort(key=lambda item: order[item[0]])
        parts = {f"{name}/{part}": value for part, value in found}
        reasons = {tag: value for tag, value in parts.items() if isinstance(value, str)}
        if len(reasons) == len(parts):
            nothing = "no layer that is reported, and is in the baseline if it needs one, has it"
            scalars.left_out[name] = next(iter(reasons.values()), nothing)
        else:
            scalars.left_out.update(reasons)
            scalars.values.update({tag: v for tag, v in parts.items() if isinstance(v, Tensor)})
    return scalars


def _measured(
    ladder: Ladder,
    checks: list[Check],
    targets: Array | None,
    baseline: Ladder | None,
    request: Request,
) -> tuple[Context, Scalars]:
    request.check_layers(ladder)
    given, flags, start = None, [], None
    if targets is not None:
        given = as_tensor(targets, "targets").detach()
        checks, flags = [*checks, *check_targets(given, ladder)], [unlabelled(given).any()]
    if baseline is not None:
        checks = [*checks, check_same_inputs(ladder, baseline)]
        if ladder.masks != baseline.masks:
            raise ValueError(
                f"`baseline` was read with the masks {list(baseline.masks)}, but these inputs with "
                f"{list(ladder.masks)}. Pass the same `mask` to both."
            )
    ignores, failed = settle(checks, flags)
    if baseline is not None:
        start = Baseline.of(baseline, request).mapped(lambda tensor: moved(tensor, ladder.device))
    labels = Targets([(len(ladder.probe), given)], complete=not any(ignores))
    scalars = compute(context := Context(ladder.without(failed), request, labels, start))
    for name in sorted(request.by_name & scalars.left_out.keys()):
        warnings.warn(f"`{name}` is left out: {scalars.left_out[name]}.", stacklevel=3)
    for part, reason in failed.items():
        warnings.warn(f"`{part}` is left out: {reason}.", stacklevel=3)
    return context, scalars


def _warn_of_nan(context: Context, scalars: Scalars) -> None:
    numbers = dict(zip(scalars.values, settle([], [*scalars.values.values()]).numbers, strict=True))
    if not (tags := [f"`nhl_{tag}`" for tag, number in numbers.items() if math.isnan(number)]):
        return
    causes = list(doubts(context, numbers).values())
    if context.targets and context.request.wants_targets:
        causes += (about_targets(context) or ())[:1]
    others = f" and {len(tags) - 1} more are" if len(tags) > 1 else " is"
    cause = " ".join(causes) or "The baseline's layer is constant, or the rows are too few."
    warnings.warn(f"{tags[0]}{others} NaN. {cause}", stacklevel=3)
