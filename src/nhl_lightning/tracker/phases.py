"""The three phases of a run. Each holds only what exists in it, and none is ever changed."""

from dataclasses import dataclass, field
from typing import Any

from nhl_lightning.probe.probe import Probe
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.start import Start
from nhl_lightning.tracker.subject import Training
from nhl_lightning.tracker.weights import StartingWeights


@dataclass(frozen=True)
class Watched:
    """What the first step showed."""

    #: The submodule or method of a LightningModule. None for the module that a `Tracker` is given.
    path: str | None = None
    training: Training = field(default_factory=Training)
    #: Where a batch holds the inputs and the targets, as builtins, for finding them in validation.
    layout: dict[str, Any] = field(default_factory=dict)
    #: Whether the outputs are fitted to the probe's targets.
    is_supervised: bool = True


@dataclass(frozen=True)
class Searching:
    """It is not yet known which module to watch."""

    weights: StartingWeights | None = None
    #: Why an earlier baseline is gone, if there was one.
    loss: str = "This run has no saved probe"


@dataclass(frozen=True)
class Filling:
    """The probe is being gathered, and the baseline has yet to be taken."""

    watched: Watched
    probe: Probe
    #: How many samples the probe is to get.
    wanted: int
    #: None where the model still has its starting weights.
    weights: StartingWeights | None
    held_out: HeldOut

    @property
    def is_full(self) -> bool:
        return self.probe.samples >= self.wanted


@dataclass(frozen=True)
class Measuring:
    watched: Watched
    probe: Probe
    #: None for measuring another model than the one that the run started from.
    start: Start | None
    #: Kept only until the held-out rows have come.
    weights: StartingWeights | None
    held_out: HeldOut


Phase = Searching | Filling | Measuring
