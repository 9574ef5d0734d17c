"""When to measure: the probe, saved state and ranks."""

from nhl_lightning.callbacks.monitor import NHLMonitor

__all__ = ["NHLMonitor"]
