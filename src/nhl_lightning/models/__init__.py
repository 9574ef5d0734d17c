"""Reference networks, and the paper's constructions."""

from nhl_lightning.models.constructions import deepen, narrow
from nhl_lightning.models.equilibrium import EquilibriumNetwork
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.models.module import MeanFieldModule
from nhl_lightning.models.penalty import complexity_penalty

__all__ = [
    "EquilibriumNetwork",
    "MeanFieldMLP",
    "MeanFieldModule",
    "complexity_penalty",
    "deepen",
    "narrow",
]
