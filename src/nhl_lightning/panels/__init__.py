"""Pictures and text, and writing them to loggers."""

from nhl_lightning.panels.comparison import plot_cka_matrix
from nhl_lightning.panels.runs import compare
from nhl_lightning.panels.theory import log_solution

__all__ = ["compare", "log_solution", "plot_cka_matrix"]
