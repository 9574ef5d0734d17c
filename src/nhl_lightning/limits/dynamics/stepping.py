"""Carry a flow through time in Runge-Kutta steps.

Library integrators want a state of fixed length, and stall where particles slide along a kink.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nhl_lightning.limits.dynamics.flow import Flow, State, plus
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.sizes import Tolerances, can_damp
from nhl_lightning.limits.dynamics.tangents import Damping, tangent_kernel

Report = Callable[[float], None]

# The largest step × rate for a Runge-Kutta step, whose stability ends at 2.78.
_STABLE = 2.5
# How many times shorter than the floor steps may get before damping takes over.
_STRAIN = 32
# Undamped steps between two looks at the rates, for up to 128 rows × outputs.
_PATIENCE = 16
_MOST_STEPS = 200_000


class BlowUpError(FloatingPointError):
    """The numbers left the floating-point range, or no step is small enough."""

    def __init__(self, time: float, symptom: str = "its values are no longer finite") -> None:
        super().__init__(
            f"The flow blew up by time {time:.4g}: {symptom}. Scale the inputs and targets to "
            "order 1, use an activation that is finite everywhere and grows at most linearly, "
            "or ask for earlier times."
        )


@dataclass(frozen=True)
class Clock:
    """log(1 + rate · t). Gradient flow slows as it goes, so even steps on this clock suit it."""

    rate: float

    def reading(self, time: float) -> float:
        return math.log1p(self.rate * time)

    def age(self, time: float) -> float:
        """The time that one unit of the clock takes."""
        return time + 1 / self.rate


class March:
    """One trajectory, in classical fourth-order steps whose length follows a third-order estimate.

    At a kink every rule is first order and the estimate asks for ever shorter steps, so they have
    a floor, and a solve ends. Only a step that raises the loss, which the flow never does, goes
    below it.
    """

    def __init__(self, flow: Flow, clock: Clock, tolerances: Tolerances) -> None:
        self.flow, self.state, self.time = flow, flow.start, 0.0
        #: What the flow's `idle_decays` had left by a time.
        self._shares, self._since = [1.0] * len(flow.idle_decays), 0.0
        self._clock, self._limits = clock, tolerances
        self._tolerance = max(tolerances.step, 100 * torch.finfo(flow.start.dtype).eps)
        self._slope, outputs = flow.velocity(flow.start)
        loss = float(flow.problem.loss.value(outputs))
        self._lowest = loss + flow.penalty(flow.start)
        # Particles that slide along a kink make the loss jitter at any step.
        self._jitter = 2.5 * self._tolerance * abs(loss)
        #: The step that the error estimate asks for.
        self._wanted = clock.age(0) * min(self._limits.longest, self._tolerance**0.25)
        #: A ceiling on the step, after one that raised the loss.
        self._allowed = math.inf
        self._damping: Damping | None = None
        self._fastest = self._cap = 0.0
        #: The fastest rate at which the outputs were seen to relax.
        self.sharpness = 0.0
        #: How many undamped steps the work since the last look at the rates would have taken.
        self._staleness = 0.0

    @torch.inference_mode()
    def advance(self, end: float, report: Report) -> None:
        """Go on to `end`. The same ends in the same order give the same states."""
        problem = self.flow.problem
        patience = _PATIENCE * max(1.0, problem.loss.shape.numel() / 128)
        for _ in range(_MOST_STEPS):
            if self.time >= end:
                return
            if self._staleness >= patience and can_damp(problem):
                self._renew_damping()
            stable = self._stable / self._cap if self._cap else math.inf
            step = min(max(self._wanted, self._floor), stable, self._allowed)
            if self._by_euler:
                # Sliding makes the outputs jitter in proportion to the step, so let it die down.
                step = min(step, max(step / 16, (end - self.time) / 4))
            self._step(end, math.ceil((end - self.time) / step * (1 - 1e-9)))
            report(self.time)
        raise BlowUpError(self.time, f"{_MOST_STEPS:,} steps did not get further")

    @property
    def network(self) -> Network:
        """As it is now, on `span.probe`."""
        since, pairs = (
            self.time - self._since,
            zip(self._shares, self.flow.idle_decays, strict=True),
        )
        return self.flow.probe_network(self.state, [s * math.exp(-d * since) for s, d in pairs])

    @property
    def _by_euler(self) -> bool:
        """Steps this short are due to kinks, where Euler's rule gets further for the same work."""
        return self._wanted < self._limits.kinked * self._clock.age(self.time)

    @property
    def _floor(self) -> float:
        """Without damping, steps must be free to shrink until they are stable."""
        return can_damp(self.flow.problem) * self._limits.floor * self._clock.age(self.time)

    @property
    def _stable(self) -> float:
        return self._limits.sliding if self._by_euler else _STABLE

    def _step(self, end: float, remaining: int) -> None:
        """Try the first of `remaining` equal steps to `end`, and choose the next one's length."""
        step, basis = (end - self.time) / remaining, self.flow.basis
        age, floor = self._clock.age(self.time), self._floor
        state, slope, loss, excess = self._try(step)
        self._staleness += max(1.0, step * self._fastest / self._stable)
        finite = math.isfinite(loss + excess)
        if not finite and step < 1e-6 * age:
            raise BlowUpError(self.time + step)
        if not finite or (loss > self._lowest + self._jitter and step > floor / _STRAIN):
            self.flow.basis, self._allowed, self._staleness = basis, step / 2, math.inf
            return
        wanted = step * (min(2.0, max(0.3, 0.9 * excess**-0.25)) if excess else 2.0)
        # A step that was cut short says little against a longer one.
        if wanted < step or wanted > self._wanted:
            self._wanted = min(self._limits.longest * age, max(floor / _STRAIN, wanted))
        if excess > 2 and step > 1.5 * floor:
            self.flow.basis = basis
            return
        self._allowed *= 1.1
        self.state, self._slope = state, slope
        self._lowest = loss if loss > self._lowest + self._jitter else min(self._lowest, loss)
        self.time = end if remaining == 1 else self.time + step

    def _try(self, step: float) -> tuple[State, State, float, float]:
        """The next state, its velocity and its loss, and the step's error over the tolerance."""
        flow, state, slope = self.flow, self.state, self._slope
        if self._by_euler:
            for _ in range(3):
                state = plus(state, slope, step / 4)
                slope, _ = flow.velocity(state, self._damping)
            state = plus(state, slope, step / 4)
        else:
            total = slope
            for reach, weight in ((0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):
                slope, _ = flow.velocity(plus(state, slope, reach * step), self._damping)
                total = plus(total, slope, weight, reuse=total is not self._slope)
            state = plus(state, total, step / 6)
        following, outputs = flow.velocity(state, self._damping)
        share = step / 6 * self._share_of_movement(plus(slope, following, -1, reuse=True), state)
        share *= min(1.0, self._clock.reading(self.time + step) / self._limits.early) ** 4
        loss = float(flow.problem.loss.value(outputs)) + flow.penalty(state)
        return state, following, loss, share / self._tolerance

    def _share_of_movement(self, error: State, state: State) -> float:
        """The worst layer's error as a share of its movement so far.

        On a plateau the outputs hardly show the small movements that set the time of escape.
        """
        # A layer that symmetry keeps still has only rounding, in its movement and in its error.
        flow, rounding = self.flow, 100 * torch.finfo(state.dtype).eps / self._tolerance
        errors, moved = (
            torch.stack(list(map(torch.linalg.vector_norm, flow.pieces(part))))
            for part in (error, plus(state, flow.start, -1))
        )
        return float((errors / (moved + rounding * moved.max())).where(errors != 0, 0).max())

    def _renew_damping(self) -> None:
        """Slow the modes that the wanted step could not follow, if they have long settled."""
        flow, problem = self.flow, self.flow.problem
        network = flow.network(self.state)
        fields = network.forward(problem.span.inputs)
        pairs = zip(problem.weights, problem.biases, strict=True)
        theta = tangent_kernel(network, fields, [(w.rate, b.rate) for w, b in pairs])
        if not math.isfinite(theta.sum()):
            raise BlowUpError(self.time)
        # A slowed mode lags behind whatever still moves, and the error estimate cannot see that.
        age = self._clock.age(self.time)
        moving = age * self._share_of_movement(self._slope, self.state)
        settled = min(4000.0, self._tolerance**-0.5) * min(1.0, 10 * moving**0.5) / age
        # Decay pulls at a settled mode too, and a slowed one gives way by decay / cap.
        decay = sum(own.decay for own in (*problem.weights, *problem.biases))
        cap = max(settled, 0.8 * self._stable / self._wanted, decay / self._tolerance)
        damping = Damping(theta, problem.loss.curvature_root(fields.outputs), cap)
        self._fastest, self._cap, self._staleness = damping.fastest, min(cap, damping.fastest), 0.0
        self.sharpness = max(self.sharpness, damping.fastest)
        if self._damping or damping.fastest > cap:
            self._damping = damping if damping.fastest > cap else None
            self._slope, _ = flow.velocity(self.state, self._damping)
