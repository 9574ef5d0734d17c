"""See in TensorBoard whether each layer of an MLP learns features."""

from nhl_lightning.callbacks import NHLMonitor
from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.models.module import MeanFieldModule
from nhl_lightning.models.penalty import complexity_penalty
from nhl_lightning.models.rates import mean_field_param_groups
from nhl_lightning.quantities import measure
from nhl_lightning.reader import read_ladder

__all__ = [
    "Ladder",
    "LadderError",
    "MeanFieldMLP",
    "MeanFieldModule",
    "NHLMonitor",
    "complexity_penalty",
    "mean_field_param_groups",
    "measure",
    "read_ladder",
]
