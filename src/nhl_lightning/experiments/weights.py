"""How a matrix's rate, start and measured steps scale with the size of its model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.experiments.power_law import PowerLaw, fit_power_law
from nhl_lightning.experiments.survey import Matrix

LEAST_WIDTHS = 3
#: Half-way between mean-field scaling's exponent, 0, and NTK scaling's, -1/2.
THRESHOLD = 0.25

ByRun = Float[Tensor, "widths seeds"]
Run = TypeVar("Run")


@dataclass(frozen=True, eq=False)
class WeightScaling:
    """One weight layer or table in every run of a sweep. What was not measured is NaN."""

    #: Its number or name in the table, and its role: "first", "middle", "readout" or "other".
    label: str
    role: str
    widths: tuple[int, ...]
    #: By width and seed. None where it is not stored as one parameter, or no rule is known.
    runs: Sequence[Sequence[Matrix | None]]
    #: The exponent of its own plus its inherited change, early in training.
    update_exponent: float = math.nan
    #: Whether its weights stayed exactly as they were, in every run.
    frozen: bool = False
    #: The exponent that its steps really have, where that refutes its effective rate's.
    measured: float | None = None

    @property
    def stored(self) -> Matrix | None:
        """In the widest run."""
        return self.runs[-1][0]

    @property
    def idle(self) -> bool:
        """Whether its weight starts at rate 0 or in no optimizer. Its bias may still move."""
        return self.stored is not None and (self.stored.lr is None or self.rate[-1, 0].item() == 0)

    @cached_property
    def rate(self) -> ByRun:
        """Its effective rate, as the monitor's summary gives it."""
        return self._of(lambda m: m.lr and m.lr * m.role.flow_rate(m.optimizer or ""))

    @cached_property
    def expected(self) -> float:
        """The exponent that its effective rate gives its steps."""
        return self._fit(lambda m: m.lr and m.lr * m.role.rate(m.optimizer or "")).exponent

    @cached_property
    def steps(self) -> tuple[PowerLaw, PowerLaw]:
        """The most that its first step, and all its steps, did move its outputs."""
        return (
            self._fit(lambda m: m.first_change * m.role.scale * m.role.fan_in),
            self._fit(lambda m: m.change * m.role.scale * m.role.fan_in),
        )

    @property
    def rate_exponent(self) -> float:
        """The power of the width by which to multiply its rate."""
        if self.measured is not None:
            return math.nan if side(self.measured) else 0.0
        return round(-self.expected, 6) + 0.0

    @cached_property
    def start_surplus(self) -> float:
        """The power of the width by which its weights start larger than the rules say."""
        widens = self._fit(lambda m: m.role.fan_out).exponent > THRESHOLD
        return self._fit(lambda m: m.role.scale and m.start / m.role.start(widens)).exponent

    @property
    def start_excess(self) -> float:
        """The same to the nearest half where that is a fault, and else 0."""
        # Branches that start at 1/√depth, as GPT-2's do, add up to a stream of a fixed size.
        ends_branch = self.stored is not None and self.stored.ends_branch
        allowed = self._fit(lambda m: m.role.depth).exponent / 2 if ends_branch else 0.0
        return (
            round(2 * self.start_surplus) / 2 if self.start_surplus > THRESHOLD + allowed else 0.0
        )

    @property
    def too_fast(self) -> bool:
        return self.rate_exponent < -THRESHOLD

    @property
    def too_slow(self) -> bool:
        return self.rate_exponent > THRESHOLD

    @property
    def has_right_rate(self) -> bool:
        return abs(self.rate_exponent) <= THRESHOLD

    @property
    def is_level(self) -> bool:
        """Whether its measured steps do not depend on the width."""
        return all(abs(fit.exponent) <= THRESHOLD for fit in self.steps)

    def _of(self, pick: Callable[[Matrix], float | None]) -> ByRun:
        return by_run(self.runs, lambda matrix: None if matrix is None else pick(matrix))

    def _fit(self, pick: Callable[[Matrix], float | None]) -> PowerLaw:
        return fit_usable(self.widths, self._of(pick))


def checked(layers: Sequence[WeightScaling]) -> list[WeightScaling]:
    """With `measured` set where a layer's steps are not what its effective rate says."""
    stored = [layer for layer in layers if layer.stored is not None]
    starts = [layer.start_surplus for layer in stored if abs(layer.start_surplus) > THRESHOLD]
    zeros = [layer for layer in stored if math.isnan(layer.start_surplus)]
    # Under SGD a step follows the size of the other layers, which their starts or steps decide.
    sizes = [*starts, *(layer.expected for layer in zeros)]
    slack = -math.inf if zeros else -sum(map(abs, starts)), sum(s for s in sizes if s > THRESHOLD)
    # Muon gives its steps their size whatever the gradient, and their entries do not show it.
    known = [x for x in stored if x.stored and x.stored.optimizer not in (None, "muon")]
    refuted = [layer for layer in known if _is_refuted(layer, *slack)]
    if any(abs(layer.steps[1].exponent) <= THRESHOLD for layer in refuted):
        # This network makes its own gradients, so a rate that looks wrong must now show it.
        refuted += [x for x in known if side(x.expected) and _departs(x, 0.0, 0.0, noise=0.0)]
    return [replace(x, measured=x.steps[1].exponent) if x in refuted else x for x in layers]


def _is_refuted(layer: WeightScaling, low: float, high: float) -> bool:
    if side(layer.steps[1].exponent) == side(layer.expected):
        return False
    if layer.is_level and (layer.too_fast or not high):
        return True
    # Where outputs start too large, the loss's own gradient may grow by any amount.
    high = math.inf if high and not layer.too_slow else high
    return _departs(layer, low, high, _noise(layer))


def _departs(layer: WeightScaling, low: float, high: float, noise: float) -> bool:
    """Whether the first step and the whole run both leave the range that the rate allows."""
    kind = None if layer.stored is None else layer.stored.optimizer
    low, high = (low, high) if kind == "sgd" else (0.0, 0.0)
    gaps, margin = [fit.exponent - layer.expected for fit in layer.steps], THRESHOLD + noise
    return all(gap > high + margin for gap in gaps) or all(gap < low - margin for gap in gaps)


def _noise(layer: WeightScaling) -> float:
    """Two standard errors, and no less than the luck of a narrow network's start may bring."""
    narrowest = layer.runs[0][0]
    neurons = 1 if narrowest is None else max(narrowest.role.fan_in, narrowest.role.fan_out)
    luck = (
        3 / math.sqrt(neurons * len(layer.runs[0])) / math.log(layer.widths[-1] / layer.widths[0])
    )
    return max(luck, *(2 * fit.standard_error for fit in layer.steps))


def side(exponent: float) -> int:
    """Whether something shrinks, stays or grows: -1, 0 or 1."""
    return (exponent > THRESHOLD) - (exponent < -THRESHOLD)


def by_run(runs: Sequence[Sequence[Run]], pick: Callable[[Run], float | None]) -> ByRun:
    values = [[math.nan if (value := pick(run)) is None else value for run in row] for row in runs]
    return torch.tensor(values, dtype=torch.float64)


def fit_usable(widths: tuple[int, ...], values: ByRun) -> PowerLaw:
    """The fit over the widths at which every run has a positive value, if there are enough."""
    usable = ((values > 0) & (values < math.inf)).all(1)
    sizes = [width for width, keep in zip(widths, usable, strict=True) if keep]
    return fit_power_law(sizes, values[usable]) if len(sizes) >= LEAST_WIDTHS else PowerLaw()
