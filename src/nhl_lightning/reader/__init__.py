"""Read a `Ladder` out of an unmodified module, by recording the ops of one forward pass."""

from nhl_lightning.reader.read import read_ladder

__all__ = ["read_ladder"]
