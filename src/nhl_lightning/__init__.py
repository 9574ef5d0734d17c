"""See in TensorBoard whether each layer of an MLP learns features."""

from nhl_lightning.callbacks import NHLMonitor
from nhl_lightning.experiments import WidthSweep, width_sweep
from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.limits import NHLSolution, solve_nhl
from nhl_lightning.models import (
    MeanFieldMLP,
    MeanFieldModule,
    complexity_penalty,
    mean_field_param_groups,
)
from nhl_lightning.panels import log_solution
from nhl_lightning.quantities import measure
from nhl_lightning.reader import read_ladder

__all__ = [
    "Ladder",
    "LadderError",
    "MeanFieldMLP",
    "MeanFieldModule",
    "NHLMonitor",
    "NHLSolution",
    "WidthSweep",
    "complexity_penalty",
    "log_solution",
    "mean_field_param_groups",
    "measure",
    "read_ladder",
    "solve_nhl",
    "width_sweep",
]
