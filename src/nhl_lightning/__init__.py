"""See in TensorBoard whether each layer of a network learns features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.limits import NHLSolution, infinite_width, solve_nhl
from nhl_lightning.panels import compare, log_solution
from nhl_lightning.quantities import measure
from nhl_lightning.rates import (
    mean_field_init_,
    mean_field_param_groups,
    transfer_init_,
    transfer_rates_,
)
from nhl_lightning.reader import read_ladder
from nhl_lightning.results import History, NHLWarning
from nhl_lightning.tracker import Tracker

if TYPE_CHECKING:
    from nhl_lightning.callbacks import NHLMonitor
    from nhl_lightning.experiments import WidthSweep, width_sweep
    from nhl_lightning.models import MeanFieldMLP, MeanFieldModule, complexity_penalty

__all__ = [
    "History",
    "Ladder",
    "LadderError",
    "MeanFieldMLP",
    "MeanFieldModule",
    "NHLMonitor",
    "NHLSolution",
    "NHLWarning",
    "Tracker",
    "WidthSweep",
    "compare",
    "complexity_penalty",
    "infinite_width",
    "log_solution",
    "mean_field_init_",
    "mean_field_param_groups",
    "measure",
    "read_ladder",
    "solve_nhl",
    "transfer_init_",
    "transfer_rates_",
    "width_sweep",
]

# These parts import Lightning, which takes seconds and which a plain loop does not need.
_ON_DEMAND = {
    "callbacks": ("NHLMonitor",),
    "experiments": ("WidthSweep", "width_sweep"),
    "models": ("MeanFieldMLP", "MeanFieldModule", "complexity_penalty"),
}


def __getattr__(name: str) -> Any:
    for part, names in _ON_DEMAND.items():
        if name == part or name in names:
            module = import_module(f"{__name__}.{part}")
            return module if name == part else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
