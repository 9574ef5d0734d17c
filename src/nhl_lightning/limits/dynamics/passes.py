"""One pass of a flow over the requested times, keeping measurements and not states."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.functional.kernels import layer_kernel
from nhl_lightning.limits.dynamics.flow import Flow, State
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.stepping import BlowUpError, Clock, Report, Stepper

QUIET_SECONDS = 2.0

#: The largest absolute difference at each time, in outputs, kernels and loss.
Gaps = Float[Tensor, "3 times"]


class Curves(NamedTuple):
    outputs: Float[Tensor, "times probe outputs"]
    kernels: Float[Tensor, "times layers probe probe"]
    loss: Float[Tensor, " times"]


class Progress:
    """Bars for the passes of one solve, which appear once the solve has run for a while."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._began = clock, time.monotonic()

    @contextmanager
    def bar(self, label: str, end: float) -> Iterator[Report]:
        with tqdm(
            desc=f"solve_nhl, {label}",
            total=self._clock.reading(end),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=max(0.0, QUIET_SECONDS - (time.monotonic() - self._began)),
            leave=False,
        ) as bar:

            def report(now: float) -> None:
                # Just short of the end: tqdm warns when rounding takes it past its total.
                bar.update((1 - 1e-9) * self._clock.reading(now) - bar.n)

            yield report


def run_pass(flow: Flow, stepper: Stepper, progress: Progress, label: str) -> tuple[Curves, State]:
    """The curves at each requested time, and the last state."""
    times, state, now = flow.problem.times, flow.start, 0.0
    curves = Curves(*(x.new_empty(len(times), *x.shape[1:]) for x in observe(flow, state, now)))
    with progress.bar(label, times[-1]) as report:
        for index, later in enumerate(times):
            if later > now:
                state, now = stepper.advance(flow, state, now, later, report), later
            for curve, value in zip(curves, observe(flow, state, now), strict=True):
                curve[index] = value[0]
    return curves, state


def observe(flow: Flow, state: State, now: float) -> Curves:
    """Curves of one time."""
    problem = flow.problem
    _, activations, outputs = flow.forward(state, problem.probe)
    kernels = torch.stack([layer_kernel(features) for features in activations])
    loss = problem.loss.value(flow.forward(state, problem.inputs)[2])
    if not math.isfinite(outputs.sum() + kernels.sum() + loss):
        raise BlowUpError(now)
    return Curves(outputs[None], kernels[None], loss[None])


def largest_gaps(a: Curves, b: Curves) -> Gaps:
    return torch.stack([(x - y).abs_().view(len(x), -1).amax(1) for x, y in zip(a, b, strict=True)])


def relative_gap(a: Curves, b: Curves, problem: Problem) -> float:
    """The largest gap, as a share of the size of what it is a gap in."""
    sizes = [
        b.outputs.abs().max().maximum(problem.first_residuals.abs().max()),
        b.kernels.max(),
        problem.loss.value(torch.zeros_like(problem.loss.targets)),
    ]
    return float((largest_gaps(a, b).amax(1) / torch.stack(sizes)).nan_to_num(0.0).max())
