"""What to solve, and the arguments of `solve_nhl` that state it, checked and on one device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from nhl_lightning.functional.inputs import (
    Array,
    as_rows,
    as_tensor,
    require_nonnegative,
    require_same_rows,
)
from nhl_lightning.functional.precision import widest_dtype
from nhl_lightning.ladder.activations import Activation, Pointwise, as_activation
from nhl_lightning.limits.dynamics.losses import Loss, as_loss
from nhl_lightning.limits.dynamics.span import Span, span_of

Times: TypeAlias = Array | Sequence[float] | float
Probe: TypeAlias = Array | tuple[Array, Array]


@dataclass(frozen=True)
class Coordinates:
    """How the mean-field coordinates of one weight or bias start, and how fast they move."""

    std: float = 0.0
    mean: float = 0.0
    #: Otherwise they are normal.
    uniform: bool = False
    #: For each unit of flow time: the factor on the gradient, and the share that decays.
    rate: float = 0.0
    decay: float = 0.0

    @property
    def is_centred_normal(self) -> bool:
        return not (self.uniform or self.mean)

    @property
    def starts_at_zero(self) -> bool:
        return not (self.std or self.mean)


class SGD(NamedTuple):
    """The optimizer of the runs that the flow stands for."""

    #: The flow time of one step, once the momentum has built up.
    lr: float
    momentum: float
    dampening: float
    nesterov: bool


@dataclass(frozen=True, eq=False)
class Problem:
    """What to solve, and where to look at the solution."""

    inputs: Float[Tensor, "rows features"]
    loss: Loss
    times: tuple[float, ...]
    activation: Activation
    #: One of each for every weight layer. The middle weights start at 0, whatever their spread.
    weights: tuple[Coordinates, ...]
    biases: tuple[Coordinates, ...]
    #: The start of the output bias.
    first_outputs: Float[Tensor, " outputs"]
    probe: Float[Tensor, "probe features"]
    #: As given, since integers mean classes to the alignment.
    probe_targets: Tensor | None
    held_out: Float[Tensor, "held_out features"] | None = None
    held_out_targets: Tensor | None = None
    sgd: SGD | None = field(default=None, kw_only=True)

    @cached_property
    def span(self) -> Span:
        held_out = self.probe[:0] if self.held_out is None else self.held_out
        return span_of(self.inputs, self.probe, held_out)

    @property
    def depth(self) -> int:
        return len(self.weights)

    @property
    def out_features(self) -> int:
        return self.loss.shape[1]

    @property
    def linear(self) -> bool:
        return self.activation.name == "identity"

    @property
    def first_residuals(self) -> Float[Tensor, "rows outputs"]:
        """ζ at the start, where the limit's outputs are their bias."""
        return self.loss.residuals(self.first_outputs.expand(self.loss.shape))


def read_problem(
    inputs: Array,
    targets: Array,
    times: Times,
    *,
    depth: int,
    activation: str | Pointwise,
    bias_std: float,
    bias_lr: float,
    probe: Probe | None,
    loss: str,
    memory_limit: float,
) -> Problem:
    """Copy the data, so that later edits by the caller cannot change a replay."""
    if not isinstance(depth, Integral) or depth < 2:
        raise ValueError(f"`depth` is {depth!r}. Pass a whole number of weight layers, at least 2.")
    require_nonnegative(bias_std=bias_std, bias_lr=bias_lr)
    device = as_tensor(inputs, "inputs").device
    rows, values = finite_rows(inputs, "inputs", device), finite_rows(targets, "targets", device)
    require_same_rows(inputs=rows, targets=values)
    integers = not as_tensor(targets, "targets").is_floating_point()
    named = as_loss(loss, values, integers=integers, memory_limit=memory_limit)
    hidden = Coordinates(float(bias_std), rate=float(bias_lr))
    return Problem(
        rows,
        named,
        _read_times(times),
        _read_activation(activation, rows),
        (Coordinates(1.0, rate=1.0),) * int(depth),
        (*[hidden] * (int(depth) - 1), Coordinates()),
        rows.new_zeros(named.shape[1]),
        *read_probe((rows, targets) if probe is None else probe, rows, "probe"),
    )


def finite_rows(values: Array, name: str, device: torch.device) -> Tensor:
    rows = as_rows(values, name).detach().to(device, widest_dtype(device), copy=True)
    if len(bad := (~rows.isfinite()).any(1).nonzero()):
        raise ValueError(
            f"`{name}` has NaN or infinity in {len(bad)} of {len(rows)} rows, first in row "
            f"{int(bad[0])}. Drop or fill those rows."
        )
    return rows


def _read_times(times: Any) -> tuple[float, ...]:
    given = as_tensor(times, "times").detach().cpu().double()
    if given.numel() == 0 or given.squeeze().ndim > 1:
        raise ValueError(f"`times` has shape {tuple(given.shape)}. Pass one list of times.")
    values = given.flatten().tolist()
    for index, time in enumerate(values):
        if not 0 <= time < math.inf:
            raise ValueError(f"`times[{index}]` is {time}. Pass finite, non-negative times.")
        if index and time <= values[index - 1]:
            raise ValueError(
                f"`times[{index}]` is {time:g}, after {values[index - 1]:g}. Pass the times "
                "sorted in increasing order, without repeats."
            )
    return tuple(values)


def _read_activation(activation: str | Pointwise, like: Tensor) -> Activation:
    if isinstance(activation, nn.Module) and list(activation.parameters()):
        raise ValueError(
            f"`activation` is {activation}, which has parameters that the solver would not "
            "train. Pass a fixed function."
        )
    function = as_activation(activation)
    points = torch.linspace(0.1, 2.9, 12).to(like).view(3, 4)
    whole, part = function(points), function(points[1:, 2:])
    if whole.shape != points.shape or not whole[1:, 2:].allclose(part, equal_nan=True):
        raise ValueError(
            f"`activation` is {activation!r}, whose value at one neuron depends on the others or "
            "on chance. Pass a function that acts on each value alone."
        )
    return function


def paired(probe: Any) -> tuple[Any, Any]:
    """Inputs, or (inputs, targets), as the two; None stands for no targets."""
    is_pair = isinstance(probe, tuple | list) and len(probe) == 2
    return tuple(probe) if is_pair and isinstance(probe[0], Tensor | np.ndarray) else (probe, None)


def read_probe(probe: Any, inputs: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
    given, targets = paired(probe)
    rows = finite_rows(given, name, inputs.device)
    if rows.shape[1] != inputs.shape[1]:
        raise ValueError(
            f"`{name}` has {rows.shape[1]} features but `inputs` has {inputs.shape[1]}. Pass it "
            f"as (rows, {inputs.shape[1]})."
        )
    if targets is None:
        return rows, None
    values = finite_rows(targets, f"{name} targets", inputs.device)
    require_same_rows(**{name: rows, "targets": values})
    return rows, values if as_tensor(targets, "targets").is_floating_point() else values.long()
