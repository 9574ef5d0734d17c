"""The width sweep, and the papers' figures."""

from nhl_lightning.experiments.sweep import WidthSweep, width_sweep

__all__ = ["WidthSweep", "width_sweep"]
