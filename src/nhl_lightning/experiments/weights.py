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
    """With `measured` set where a layer's steps are not what its effective rate says.

    Under SGD, a step also follows the size of the other layers' starts, so those explain a gap.
    """
    surpluses = [layer.start_surplus for layer in layers if layer.stored is not None]
    above = sum(surplus for surplus in surpluses if surplus > THRESHOLD)
    # A start of zeros has no exponent, and holds the first gradients back entirely.
    below = sum(math.inf if math.isnan(s) else abs(s) * (abs(s) > THRESHOLD) for s in surpluses)
    return [
        replace(layer, measured=layer.steps[1].exponent)
        if _is_refuted(layer, below, above)
        else layer
        for layer in layers
    ]


def _is_refuted(layer: WeightScaling, below: float, above: float) -> bool:
    kind = None if layer.stored is None else layer.stored.optimizer
    # Muon gives its steps their size whatever the gradient, and their entries do not show it.
    if kind in (None, "muon") or side(layer.steps[1].exponent) == side(layer.expected):
        return False
    low, high = (-below, above) if kind == "sgd" else (0.0, 0.0)
    if layer.is_level and (layer.too_fast or not high):
        return True
    # Where outputs start too large, the loss's own gradient grows by an amount that is not known.
    high = math.inf if high and not layer.is_level else high
    gaps = [
        (fit.exponent - layer.expected, THRESHOLD + 2 * fit.standard_error) for fit in layer.steps
    ]
    return all(gap > high + noise for gap, noise in gaps) or all(
        gap < low - noise for gap, noise in gaps
    )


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
