"""One pass of a flow over the requested times, keeping measurements and not states."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.functional.kernels import layer_kernel
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.stepping import BlowUpError, Clock, March, Report

QUIET_SECONDS = 2.0


class Curves(NamedTuple):
    outputs: Float[Tensor, "times probe outputs"]
    kernels: Float[Tensor, "times layers probe probe"]
    loss: Float[Tensor, " times"]


class Progress:
    """Bars for the passes of one solve, which appear on a terminal once it has run for a while."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._began = clock, time.monotonic()

    @contextmanager
    def bar(self, label: str, end: float) -> Iterator[Report]:
        with tqdm(
            desc=f"Infinite width, {label}",
            total=self._clock.reading(end),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=max(0.0, QUIET_SECONDS - (time.monotonic() - self._began)),
            leave=False,
            disable=None,
        ) as bar:

            def report(now: float) -> None:
                # Just short of the end: tqdm warns when rounding takes it past its total.
                bar.update((1 - 1e-9) * self._clock.reading(now) - bar.n)

            yield report


def run_pass(
    march: March, progress: Progress, label: str, watch: Callable[[Network], object] | None = None
) -> Curves:
    """Take a new march through each requested time, at which `watch` sees its network."""
    times = march.flow.problem.times
    curves = Curves(*(x.new_empty(len(times), *x.shape) for x in _observe(march)))
    with progress.bar(label, times[-1]) as report:
        for index, later in enumerate(times):
            march.advance(later, report)
            for curve, value in zip(curves, _observe(march), strict=True):
                curve[index] = value
            if watch is not None:
                watch(march.network)
    return curves


def _observe(march: March) -> tuple[Tensor, Tensor, Tensor]:
    """One time's entry of each of the `Curves`."""
    flow, problem = march.flow, march.flow.problem
    seen = march.network.forward(problem.span.probe)
    kernels = torch.stack([layer_kernel(features) for features in seen.after])
    loss = problem.loss.value(flow.network(march.state).forward(problem.span.inputs).outputs)
    if not math.isfinite(seen.outputs.sum() + kernels.sum() + loss):
        raise BlowUpError(march.time)
    return seen.outputs, kernels, loss
