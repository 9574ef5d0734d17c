"""From a module or a ladder to tagged scalars."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nhl_lightning.functional.inputs import Array, as_tensor
from nhl_lightning.functional.norms import check_p
from nhl_lightning.functional.precision import full_precision
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.ladder import Layer
from nhl_lightning.quantities.arguments import (
    check_layers,
    check_same_inputs,
    check_targets,
    matched_targets,
    require_same_layers,
    shapes_of,
)
from nhl_lightning.quantities.context import Baseline, Context, NotApplicableError
from nhl_lightning.quantities.table import TABLE, select
from nhl_lightning.quantities.tangent import tangent_of
from nhl_lightning.reader.checks import Check, settle
from nhl_lightning.reader.guard import Model
from nhl_lightning.reader.read import read

# So that measuring many times against one ladder computes its kernels once.
_BASELINES: WeakKeyDictionary[Ladder, dict[Hashable, Baseline]] = WeakKeyDictionary()


class Scalars(NamedTuple):
    #: By "quantity/part".
    values: dict[str, Tensor]
    #: Why a quantity, or a "quantity/part", is absent.
    left_out: dict[str, str]


def measure(
    module: Model,
    inputs: Array,
    targets: Array | None = None,
    *,
    baseline: Ladder | None = None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
    layers: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """The monitor's scalars for any callable of one tensor, by tag, on the model's device.

    `baseline` is an earlier `read_ladder` of the same inputs, and adds drift and kernel change.
    `layers` lists the layer numbers to report. A quantity that does not apply is absent, and an
    undefined value is NaN.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> list(measure(mlp, torch.randn(6, 3), torch.arange(6) % 2, quantities=["alignment"]))
    ['nhl_alignment/layer_1']
    """
    names = select(quantities, panels=False)
    check_p(p)
    reading = read(module, inputs, loops="contraction" in names)
    return _measured(reading.ladder, reading.checks, targets, baseline, names, p, layers, "nhl")


def measure_ladder(
    ladder: Ladder,
    targets: Array | None = None,
    *,
    baseline: Ladder | None = None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
    layers: Sequence[int] | None = None,
    name: str = "nhl",
) -> dict[str, Tensor]:
    """`measure` for a ladder that is already there, such as the solver's."""
    check_p(p)
    return _measured(
        ladder, [], targets, baseline, select(quantities, panels=False), p, layers, name
    )


# Most ops here are small, and inference mode spares each one autograd's bookkeeping.
@torch.inference_mode()
@full_precision()
def compute(context: Context, names: Sequence[str]) -> Scalars:
    scalars = Scalars({}, {})
    for name in names:
        function = TABLE[name].scalars
        try:
            for part, value in function(context) if function else ():
                if isinstance(value, str):
                    scalars.left_out[f"{name}/{part}"] = value
                else:
                    scalars.values[f"{name}/{part}"] = value
        except NotApplicableError as reason:
            scalars.left_out[name] = str(reason)
    return scalars


@torch.no_grad()
@full_precision()
def baseline_of(ladder: Ladder, names: Sequence[str], layers: Sequence[int] | None) -> Baseline:
    wanted = "tangent" in names and ladder.links and not ladder.shares_weights
    chosen: dict[int, Layer] = dict(Context(ladder, layers=layers).rungs())
    return Baseline(shapes_of(ladder), chosen, tangent_of(ladder).centred if wanted else None)


def _measured(
    ladder: Ladder,
    checks: list[Check],
    targets: Array | None,
    baseline: Ladder | None,
    names: Sequence[str],
    p: float,
    layers: Sequence[int] | None,
    prefix: str,
) -> dict[str, Tensor]:
    check_layers(layers, ladder.depth)
    given = None if targets is None else matched_targets(as_tensor(targets, "targets"), ladder)
    context = Context(ladder, given, p=p, layers=layers)
    if baseline is not None:
        checks = [*checks, check_same_inputs(ladder, baseline)]
        known = _BASELINES.setdefault(baseline, {})
        if (key := ("tangent" in names, None if layers is None else tuple(layers))) not in known:
            known[key] = baseline_of(baseline, names, layers)
        context.baseline = known[key]
        require_same_layers(ladder, context.baseline)
    values = _settled(context, names, checks)
    # Stacking makes ordinary tensors of them, which a caller may change in place.
    ordinary = torch.stack(list(values.values())).unbind() if values else ()
    return {f"{prefix}_{tag}": value for tag, value in zip(values, ordinary, strict=True)}


def _settled(context: Context, names: Sequence[str], checks: list[Check]) -> dict[str, Tensor]:
    """Compute and check. The targets' kernel is reused while a baseline meets the same targets."""
    targets, baseline = context.targets, context.baseline
    if targets is None or baseline is None:
        return _checked(context, names, checks)
    if (last := baseline.targets) is not None and _form(last) == _form(targets):
        # Asking first whether they are the same would cost a second transfer to the host.
        hopeful = replace(context, target_kernels=dict(baseline.target_kernels))
        differ = (targets != last).any().to(context.ladder.probe.device)
        values = compute(hopeful, names).values
        if not any(settle(checks, [differ])):
            baseline.target_kernels = hopeful.target_kernels
            return values
    values = _checked(context, names, checks)
    baseline.targets, baseline.target_kernels = targets.clone(), context.target_kernels
    return values


def _checked(context: Context, names: Sequence[str], checks: list[Check]) -> dict[str, Tensor]:
    values = compute(context, names).values
    settle([*checks, *check_targets(context)])
    return values


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device
