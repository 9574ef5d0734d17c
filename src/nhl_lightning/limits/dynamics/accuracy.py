"""Estimate a solution's error by solving again."""

import torch

from nhl_lightning.limits.dynamics.flow import Flow
from nhl_lightning.limits.dynamics.passes import Curves, Gaps, Progress, largest_gaps, run_pass
from nhl_lightning.limits.dynamics.planning import Plan
from nhl_lightning.limits.dynamics.sizes import check_counts

_CHECKS = 3
# Halving the steps shows half the error of a first-order rule, and nearly all of a higher one's.
_ERROR_PER_GAP = 1.4


def estimate_error(flow: Flow, curves: Curves, plan: Plan, progress: Progress) -> Gaps:
    """The errors of the particles and of the steps, added in quadrature."""
    planned, _ = run_pass(plan.pilot, plan.stepper, progress, "checking the steps")
    finer, _ = run_pass(plan.pilot, plan.stepper.finer(), progress, "checking the steps")
    steps = _ERROR_PER_GAP * largest_gaps(planned, finer)
    del planned, finer
    return steps if flow.problem.linear else steps.hypot(_scatter(flow, curves, plan, progress))


def _scatter(flow: Flow, curves: Curves, plan: Plan, progress: Progress) -> Gaps:
    """The distance from the mean of solves with other particles.

    That mean is more accurate than the solution, so the distance follows the error that this
    solution has, which the spread between the other solves would not.
    """
    mean = Curves(*map(torch.zeros_like, curves))
    for number in range(1, _CHECKS + 1):
        check = Flow(flow.problem, check_counts(flow.problem, flow.counts), flow.seed + number)
        found, _ = run_pass(check, plan.stepper, progress, f"error check {number} of {_CHECKS}")
        for total, curve in zip(mean, found, strict=True):
            total.add_(curve, alpha=1 / _CHECKS)
    return largest_gaps(curves, mean)
