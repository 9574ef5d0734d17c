"""See in TensorBoard whether each layer of an MLP learns features."""

from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.models.mlp import MeanFieldMLP

__all__ = ["Ladder", "LadderError", "MeanFieldMLP"]
