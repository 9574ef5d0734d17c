"""One solve, which can recompute its states and estimate its error when asked."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import full_precision
from nhl_lightning.limits.dynamics.accuracy import Gaps, largest_gaps, relative
from nhl_lightning.limits.dynamics.flow import Flow
from nhl_lightning.limits.dynamics.momentum import Descent
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.particles import starting_network
from nhl_lightning.limits.dynamics.passes import Progress, run_pass
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.sizes import check_counts, pilot_counts, tolerances
from nhl_lightning.limits.dynamics.start import starting_rate
from nhl_lightning.limits.dynamics.stepping import Clock, March
from nhl_lightning.limits.recording import Recorder

_CHECKS = 2


class Run:
    """Holds the curves and three networks: the first, the last and the latest one asked for."""

    def __init__(self, problem: Problem, counts: Sequence[int], seed: int) -> None:
        self.problem, self.counts, self.seed = problem, tuple(counts), seed
        self.start = starting_network(problem, counts, seed)
        self._clock = Clock(starting_rate(problem, self.start))
        self._progress, march = Progress(self._clock), self._march(self.start)
        recorder = Recorder(problem, self.start)
        self.curves = run_pass(march, self._progress, "solving", recorder.record)
        self.numbers, self.sharpness, self._last = recorder.numbers, march.sharpness, march.network
        self._replay: March | None = None

    def roughness(self) -> Float[Tensor, " times"]:
        """A cheap guess at the relative error, from a solve with about three times as much."""
        start = starting_network(
            self.problem, pilot_counts(self.problem, self.counts), self.seed + 1
        )
        pilot = run_pass(self._march(start, slack=3), self._progress, "checking")
        return relative(largest_gaps(self.curves, pilot), self.curves, self.problem) / 2.5

    @cached_property
    @full_precision()
    @torch.no_grad()
    def errors(self) -> Gaps:
        """The RMS distance from solves with other particles and tighter tolerances."""
        progress, counts, gaps = Progress(self._clock), check_counts(self.problem, self.counts), []
        for number in range(1, _CHECKS + 1):
            start = starting_network(self.problem, counts, self.seed + number)
            label = f"error check {number} of {_CHECKS}"
            check = run_pass(self._march(start, slack=1 / 3), progress, label)
            gaps.append(largest_gaps(self.curves, check))
        return torch.stack(gaps).square().mean(0).sqrt()

    @full_precision()
    @torch.no_grad()
    def network(self, index: int) -> Network:
        """The network on `span.probe` that gave the curves, since the steps are the solve's."""
        times = self.problem.times
        wanted = times[index]
        if wanted in (0, times[-1]):
            return self._last if wanted else self.start
        # Taken out while it moves, so that an interrupted replay is not resumed.
        march, self._replay = self._replay, None
        if march is None or march.time > wanted:
            march = self._march(self.start)
        with Progress(self._clock).bar("replaying", wanted) as report:
            for later in times[: index + 1]:
                march.advance(later, report)
        self._replay = march
        return march.network

    def _march(self, start: Network, slack: float = 1.0) -> March:
        allowed = tolerances(self.problem, self.counts, slack)
        kind = March if self.problem.sgd is None else Descent
        return kind(Flow(self.problem, start, allowed.basis), self._clock, allowed)
