"""Two ways to carry a flow from one time to the next, both through torchdiffeq."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nhl_lightning.limits.dynamics.flow import Flow, State

Report = Callable[[float], None]

# The largest step × rate that each method is given. Their stability ends at 2.78 and 2.
_STABLE = {"rk4": 2.0, "euler": 1.0}
# Euler steps between checks of the loss, and how often their length may be halved.
_PIECE, _HALVINGS = 16, 3
_MOST_ADAPTIVE_STEPS = 100_000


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

    def after(self, time: float, length: float) -> float:
        """The time at which the clock reads `length` more."""
        return time + (time + 1 / self.rate) * math.expm1(length)


class Leg(NamedTuple):
    """Equal steps of one of torchdiffeq's fixed-step methods."""

    start: float
    end: float
    steps: int
    method: str


@dataclass(frozen=True)
class FixedSteps:
    """Steps chosen beforehand. Kinks do not stall them, and capped rates keep them stable."""

    legs: tuple[Leg, ...]
    #: Whether Euler steps that raise the loss are repeated shorter. Trials of a step are not.
    guarded: bool = True

    def finer(self) -> "FixedSteps":
        return FixedSteps(tuple(leg._replace(steps=2 * leg.steps) for leg in self.legs))

    def advance(self, flow: Flow, state: State, start: float, end: float, report: Report) -> State:
        for leg in self.legs:
            early, late = max(start, leg.start), min(end, leg.end)
            if early < late:
                cover = _downhill if self.guarded and leg.method == "euler" else _along
                state = cover(leg, flow, state, early, late)
                if not math.isfinite(state.sum()):
                    raise BlowUpError(late)
                report(late)
        return state


def _downhill(
    leg: Leg, flow: Flow, state: State, early: float, late: float, halvings: int = _HALVINGS
) -> State:
    """`_along` in short pieces, each repeated with shorter steps if it raised the loss.

    The true flow never does. The cap cannot prevent it when many particles cross a kink at once.
    """
    piece = _PIECE * (leg.end - leg.start) / leg.steps
    pieces = math.ceil((late - early) / piece * (1 - 1e-9))
    edges = [*(early + piece * number for number in range(pieces)), late]
    # Particles that slide along a kink make the loss jitter at any step.
    jitter = 2e-3 * flow.loss(flow.start)
    lowest = flow.loss(state)
    for start, end in pairwise(edges):
        reached = _along(leg, flow, state, start, end)
        loss = flow.loss(reached)
        if halvings and not loss <= lowest + jitter:
            finer = leg._replace(steps=2 * leg.steps)
            reached = _downhill(finer, flow, state, start, end, halvings - 1)
            lowest = loss = flow.loss(reached)
        state, lowest = reached, min(lowest, loss)
    return state


def _along(leg: Leg, flow: Flow, state: State, early: float, late: float) -> State:
    """Cover part of a leg, in steps no longer than its own."""
    from torchdiffeq import odeint

    step = (leg.end - leg.start) / leg.steps
    cap = _STABLE[leg.method] / step
    points = torch.linspace(
        0,
        late - early,
        1 + math.ceil((late - early) / step * (1 - 1e-9)),
        dtype=state.dtype,
        device=state.device,
    )
    states: Tensor = odeint(
        lambda _, now: flow.velocity(now, cap),
        state,
        points[[0, -1]],
        method=leg.method,
        options={"grid_constructor": lambda *_: points},
    )
    return states[1]


@dataclass(frozen=True)
class AdaptiveSteps:
    """Dormand-Prince steps to a relative `tolerance`, with rates capped at `settled` / t."""

    tolerance: float
    settled: float

    def finer(self) -> "AdaptiveSteps":
        return AdaptiveSteps(self.tolerance / 10, 2 * self.settled)

    def advance(self, flow: Flow, state: State, start: float, end: float, report: Report) -> State:
        from torchdiffeq import odeint

        sizes = [part.numel() for group in flow.split(state) for part in group]
        tolerance = max(self.tolerance, 100 * torch.finfo(state.dtype).eps)
        size = min(1.0, float(flow.problem.first_residuals.abs().max()))

        def worst_layer(errors: State) -> Tensor:
            return torch.stack([part.square().mean() for part in errors.split(sizes)]).max().sqrt()

        # Integrating the displacement keeps the tolerance relative to what training changed.
        moved: State = odeint(
            _Displacement(flow, self.settled, report),
            state - flow.start,
            state.new_tensor([start, end]),
            method="dopri5",
            rtol=tolerance,
            atol=tolerance * size / 10,
            options={"norm": worst_layer, "dtype": state.dtype},
        )[1]
        return flow.start + moved


class _Displacement:
    """The vector field of `AdaptiveSteps`, with the callback that torchdiffeq makes each step."""

    def __init__(self, flow: Flow, settled: float, report: Report) -> None:
        self._flow, self._settled, self._report = flow, settled, report
        self._steps = 0

    def __call__(self, time: Tensor, moved: State) -> State:
        cap = self._settled / float(time) if time > 0 else math.inf
        return self._flow.velocity(self._flow.start + moved, cap)

    def callback_step(self, time: Tensor, moved: State, step: Tensor) -> None:
        self._steps += 1
        if not (time + step > time and moved.sum().isfinite()):
            raise BlowUpError(float(time))
        if self._steps > _MOST_ADAPTIVE_STEPS:
            raise BlowUpError(float(time), f"{_MOST_ADAPTIVE_STEPS:,} steps did not get further")
        self._report(float(time))


Stepper = FixedSteps | AdaptiveSteps
