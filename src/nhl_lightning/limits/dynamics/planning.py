"""Choose the time steps on a small pilot network, where trial and error is cheap."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from nhl_lightning.limits.dynamics.flow import Flow, State
from nhl_lightning.limits.dynamics.passes import Curves, Progress, observe, relative_gap
from nhl_lightning.limits.dynamics.sizes import can_cap
from nhl_lightning.limits.dynamics.stepping import (
    AdaptiveSteps,
    BlowUpError,
    Clock,
    FixedSteps,
    Leg,
    Report,
    Stepper,
)

#: The relative error past which a solution is called rough.
ROUGH = 0.1
# Lengths of a leg on the clock.
_LONGEST = 0.6
_EULER = 0.125

#: A leg, the state after it, and the relative distance from the state after half as many steps.
_Tried = tuple[Leg, State, float]


@dataclass(frozen=True)
class Plan:
    stepper: Stepper
    pilot: Flow
    #: The pilot at the last time.
    ending: Curves
    #: When the errors of the steps, which are limited in number, add up to `ROUGH`.
    rough_from: float = math.inf
    #: Whether the steps reached that limit.
    strained: bool = False


def plan_steps(pilot: Flow, clock: Clock, particles: int, progress: Progress) -> Plan:
    """Steps whose error adds little to that of `particles` particles, which falls like 1 / count.

    They are adaptive where the answer is exact or rates cannot be capped, and otherwise fixed.
    """
    problem, end = pilot.problem, pilot.problem.times[-1]
    with progress.bar("pilot", end) as report:
        if can_cap(problem) and not problem.linear:
            return _March(pilot, clock, particles).plan(report)
        settled = 4000.0 if can_cap(problem) else math.inf
        rough = AdaptiveSteps(1e-3, settled / 20)
        last = rough.advance(pilot, pilot.start, 0.0, end, report) if end else pilot.start
    stepper = AdaptiveSteps(1e-9 if problem.linear else 0.5 / particles, settled)
    return Plan(stepper, pilot, observe(pilot, last, end))


class _March:
    """Legs of two Runge-Kutta steps, each as long as its agreement with one step allows.

    Where those would be very short, kinks or capped rates have made every rule first order, and
    Euler steps get further for the same work. Their number is limited, so that a solve ends.
    """

    def __init__(self, pilot: Flow, clock: Clock, particles: int) -> None:
        self._pilot, self._clock, self._tolerance = pilot, clock, 4 / particles
        self._most_pairs = max(particles, 1024) // 10
        self._pairs, self._length = self._most_pairs // 4, _LONGEST
        # Such legs take half the work of the densest Euler steps.
        self._shortest = 8 * _EULER / self._most_pairs
        self._state, self._now = pilot.start, 0.0

    def plan(self, report: Report) -> Plan:
        legs, total, rough_from = [], 0.0, math.inf
        while self._now < self._pilot.problem.times[-1]:
            leg, self._state, gap = self._runge_kutta() or self._euler()
            legs.append(leg)
            total += gap * (gap > self._tolerance)
            rough_from = min(rough_from, leg.start if total > ROUGH else math.inf)
            self._now = leg.end
            report(self._now)
        ending = observe(self._pilot, self._state, self._now)
        strained = any(leg.steps == 2 * self._most_pairs for leg in legs)
        return Plan(FixedSteps(tuple(legs)), self._pilot, ending, rough_from, strained)

    def _runge_kutta(self) -> _Tried | None:
        while True:
            length, gap = self._length, math.inf
            # A step that is too long may overflow where shorter ones do not.
            with suppress(BlowUpError):
                _, _, gap = tried = self._try(length, 2, "rk4")
            excess = gap / self._allowed(length)
            factor = min(2.0, max(0.25, 0.9 / excess ** (1 / 3))) if excess else 2.0
            self._length = min(_LONGEST, max(self._shortest, length * factor))
            if excess <= 1:
                return tried
            if length <= self._shortest:
                return None

    def _euler(self) -> _Tried:
        while True:
            pairs = self._pairs
            _, _, gap = tried = self._try(_EULER, 2 * pairs, "euler")
            excess = gap / self._allowed(_EULER)
            self._pairs = min(self._most_pairs, max(pairs // 2, 2, math.ceil(1.5 * excess * pairs)))
            if excess <= 2 or pairs == self._most_pairs:
                return tried

    def _allowed(self, length: float) -> float:
        return self._tolerance * math.sqrt(length / _LONGEST)

    def _try(self, length: float, steps: int, method: str) -> _Tried:
        pilot, problem = self._pilot, self._pilot.problem
        end = min(problem.times[-1], self._clock.after(self._now, length))
        leg = Leg(self._now, end, steps, method)
        coarse, fine = (
            FixedSteps((part,), guarded=False).advance(
                pilot, self._state, leg.start, end, lambda _: None
            )
            for part in (leg._replace(steps=steps // 2), leg)
        )
        seen = relative_gap(observe(pilot, coarse, end), observe(pilot, fine, end), problem)
        # The earliest movements are soon outgrown, and their errors with them.
        unseen = _unseen_gap(pilot, coarse, fine) * min(1.0, self._clock.reading(end) / 2)
        return leg, fine, max(seen, unseen / 4)


def _unseen_gap(flow: Flow, coarse: State, fine: State) -> float:
    """The worst layer's error as a share of its movement so far.

    On a plateau the outputs hardly show the small movements that set the time of escape.
    """
    norm, rounding = torch.linalg.vector_norm, 1e4 * torch.finfo(fine.dtype).eps
    layers = zip(*(flow.split(part)[0] for part in (coarse, fine, flow.start)), strict=True)
    shares = [norm(a - b) / (norm(b - start) + rounding * norm(start)) for a, b, start in layers]
    return float(torch.stack(shares).nan_to_num(0.0).max())
