"""One solve, which can recompute its states and estimate its error when asked."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

from nhl_lightning.functional.precision import full_precision
from nhl_lightning.limits.dynamics.accuracy import estimate_error
from nhl_lightning.limits.dynamics.flow import Flow, State
from nhl_lightning.limits.dynamics.passes import Gaps, Progress, observe, relative_gap, run_pass
from nhl_lightning.limits.dynamics.planning import ROUGH, plan_steps
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.sizes import thinned
from nhl_lightning.limits.dynamics.start import starting_rate
from nhl_lightning.limits.dynamics.stepping import Clock


class Run:
    """Holds the curves and three states: the first, the last and the latest one asked for."""

    def __init__(self, problem: Problem, counts: Sequence[int], seed: int, *, thin: bool) -> None:
        """`thin` allows fewer particles where the steps are what limits speed and accuracy."""
        pilot, end = Flow(problem, thinned(problem, counts, 4), seed), problem.times[-1]
        self._clock = Clock(starting_rate(pilot))
        progress = Progress(self._clock)
        self._plan = plan = plan_steps(pilot, self._clock, max(counts), progress)
        if thin and plan.strained:
            counts = thinned(problem, counts, 2)
        self.flow = Flow(problem, counts, seed)
        self.curves, last = run_pass(self.flow, plan.stepper, progress, "solving")
        self._last, self._latest = last.clone(), (0.0, self.flow.start)
        # A quarter of the particles have at least twice the error.
        guess = relative_gap(plan.ending, observe(self.flow, last, end), problem) / 2
        #: From when the solution looks rough, on the evidence that came free.
        self.rough_from = min(plan.rough_from, end if guess > ROUGH else math.inf)

    @cached_property
    @full_precision()
    @torch.no_grad()
    def errors(self) -> Gaps:
        return estimate_error(self.flow, self.curves, self._plan, Progress(self._clock))

    @full_precision()
    @torch.no_grad()
    def state(self, index: int) -> State:
        """The steps are those of the solve, so the state is the one that gave the curves."""
        times = self.flow.problem.times
        wanted = times[index]
        if wanted in (0, times[-1]):
            return self._last if wanted else self.flow.start
        now, state = self._latest if self._latest[0] <= wanted else (0.0, self.flow.start)
        with Progress(self._clock).bar("replaying", wanted) as report:
            for later in [time for time in times if now < time <= wanted]:
                state, now = self._plan.stepper.advance(self.flow, state, now, later, report), later
        self._latest = (now, state)
        return state
