"""Lay the infinite-width curves over a run's, by logging them under the monitor's tags."""

from collections.abc import Sequence
from typing import Any

from nhl_lightning.limits.solution import NHLSolution


def log_solution(
    logger: Any,
    solution: NHLSolution,
    *,
    lr: float | None = None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
    name: str = "nhl",
) -> None:
    """Write a solution's history to a Lightning logger, as a run of its own.

    The options are those of `NHLSolution.to_history`. A solution of `solve_nhl` needs `lr`, the
    mean-field rate of the runs to compare with. The loss is logged as `train_loss`.
    """
    if not callable(getattr(logger, "log_metrics", None)):
        raise TypeError(
            f"`logger` is a {type(logger).__name__}. Pass a Lightning logger, such as "
            "TensorBoardLogger('logs', name='limit'), and then the solution."
        )
    if lr is None and solution.lr is None:
        raise ValueError("This solution has times and no steps. Pass the runs' mean-field `lr`.")
    history = solution.to_history(lr=lr, quantities=quantities, p=p, name=name)
    for step, index in solution.indices(lr).items():
        numbers = {f"{name}_{tag}": value for tag, value in history.point(step).items()}
        logger.log_metrics({**numbers, "train_loss": float(solution.loss[index])}, step=step)
    logger.finalize("success")
