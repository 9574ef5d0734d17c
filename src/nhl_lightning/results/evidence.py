"""What the verdicts and the causes rest on, as of the last step that was scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

#: Added to the explained and the unexplained share, so that 0 → 0.01 and 0.97 → 1 are no gain.
_FLOORS = 0.03, 0.1
#: A claim needs the odds to change by this factor, and the score by this many standard errors.
FACTOR, _SIGMAS = 1.4, 2.5
#: A layer whose feature change is below this is *still*.
STILL_BELOW = 0.2


@dataclass(frozen=True)
class Scores:
    """A layer's score on one set of rows, and the standard error of the difference."""

    start: float
    now: float
    noise: float

    @property
    def rise(self) -> float:
        return self.now - self.start

    def gain(self, sigmas: float = 0) -> float:
        """The factor by which the odds grew, if the score were so many standard errors higher."""
        return _odds(self.now + sigmas * self.noise) / _odds(self.start)

    def rose(self, factor: float = FACTOR) -> bool:
        return self.gain() >= factor and self.rise >= _SIGMAS * self.noise

    def fell(self) -> bool:
        return self.gain() <= 1 / FACTOR and -self.rise >= _SIGMAS * self.noise

    def __str__(self) -> str:
        return f"{self.start:.2f} → {self.now:.2f}"


def _odds(score: float) -> float:
    score = min(max(score, 0.0), 1.0)
    return (score + _FLOORS[0]) / (1 - score + _FLOORS[1])


@dataclass
class LayerEvidence:
    #: The feature change; NaN where the features are constant.
    change: float
    has_diverged: bool = False
    is_frozen: bool = False
    training: Scores | None = None
    held_out: Scores | None = None
    #: Whether a row is a mean over positions, which may hide what the network uses.
    is_averaged: bool = False
    #: The share of its units that are dead or saturated, at the start and now.
    stuck: tuple[float, float] = (0.0, 0.0)
    #: Where it has collapsed: its number of directions, at the start and now.
    collapse: tuple[float, float] | None = None

    @property
    def is_still(self) -> bool:
        return self.change < STILL_BELOW


@dataclass
class Evidence:
    step: int = 0
    #: By part, in the order of the forward pass.
    layers: dict[str, LayerEvidence] = field(default_factory=dict)
    #: Why there are no held-out scores, and how to get them, as sentences.
    no_held_out: str = ""
    #: How the outputs have collapsed, as a clause.
    outputs_collapse: str = ""
    #: By name: the weight matrices under half their starting norm, with the ratio.
    shrunk: dict[str, float] = field(default_factory=dict)
    #: The weight matrices that get gradients, are in no optimizer and have not moved.
    untrained: list[str] = field(default_factory=list)

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Evidence":
        def layer(row: dict[str, Any]) -> LayerEvidence:
            scores: dict[str, Any] = {
                key: row[key] and Scores(**row[key]) for key in ("training", "held_out")
            }
            return LayerEvidence(**row | scores)

        layers = {part: layer(row) for part, row in saved["layers"].items()}
        return cls(**{**saved, "layers": layers})
