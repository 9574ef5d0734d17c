"""The one owner of a run's state. Other files read it, and change it through its methods."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from nhl_lightning.functional.precision import moved
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.results import Results
from nhl_lightning.results.notices import Notices
from nhl_lightning.tracker import formats
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.phases import Filling, Measuring, Phase, Searching, Watched
from nhl_lightning.tracker.start import Start
from nhl_lightning.tracker.weights import StartingWeights


class Run:
    def __init__(self, name: str, speaker: str) -> None:
        self.results = Results.empty(name, speaker)
        self.phase: Phase = Searching()
        #: The last step that training is known to have reached.
        self.step = 0
        #: The last of the steps that get pictures.
        self.picture_step: int | None = None
        #: The last step at which the reader's checks were run, and passed.
        self.checked_step = 0
        #: The arguments that it was measured with, as builtins, for a resume to compare with.
        self.arguments: dict[str, Any] = {}

    @property
    def found(self) -> Filling | Measuring:
        """The phase, once there is a module to watch."""
        assert not isinstance(self.phase, Searching)
        return self.phase

    @property
    def notices(self) -> Notices:
        return self.results.notices

    # As a whole.

    def clear(self, loss: str = Searching.loss) -> None:
        self.become(Run(self.results.history.name, self.notices.speaker))
        self.phase = Searching(loss=loss)

    def copy(self, *, quiet: bool = False) -> "Run":
        """A `quiet` one keeps its notices without warning."""
        twin = copy(self)
        twin.results = self.results.copy(quiet=quiet)
        return twin

    def become(self, other: "Run", *, with_own_notices: bool = False) -> None:
        notices = self.notices if with_own_notices else other.notices
        vars(self).update(vars(other), results=replace(other.results, notices=notices))

    def has_the_start_of(self, other: "Run") -> bool:
        """As far as is known, since a run may have lost its baseline."""
        ours, theirs = (
            {d for d, p in r.pieces().items() if p.name == "start"} for r in (self, other)
        )
        return not (ours and theirs) or ours == theirs

    def take_results(self, results: Results) -> None:
        self.results = results

    def saved(self, *, with_data: bool) -> dict[str, Any]:
        """Host tensors and builtins. Without its data, it has the digests of its `pieces`."""
        own = {key: getattr(self, key) for key in formats.OWN}
        return formats.saved(self.results, self.phase, own, with_data)

    def pieces(self) -> dict[str, formats.Piece]:
        """All that it holds of the user's data, by digest."""
        return {piece.digest: piece for piece in formats.pieces(self.results, self.phase)}

    def load(self, saved: Mapping[str, Any], find: formats.Finder = lambda *_: None) -> None:
        """Replace the contents. `find` is asked for the pieces that are not here or in `saved`."""
        name, speaker = self.results.history.name, self.notices.speaker
        self.results, self.phase, own = formats.restored(saved, name, speaker, self.pieces(), find)
        vars(self).update(own)

    # From phase to phase.

    def keep_start(self, weights: StartingWeights | None) -> None:
        """The first copy marks the step of the baseline."""
        if isinstance(self.phase, Searching) and self.phase.weights is None and weights is not None:
            self.move_baseline(self.phase.loss, self.step)
        self.phase = replace(self.phase, weights=weights)

    def watch(self, watched: Watched, probe: Probe, wanted: int, held_out: HeldOut) -> None:
        """Begin a probe with some samples."""
        self.phase = Filling(watched, probe, wanted, self.phase.weights, held_out)
        self.results.history.kept.clear()

    def gather(self, batch: Batch) -> None:
        phase = self.phase
        assert isinstance(phase, Filling)
        size = max(phase.probe.batch_size, batch.call.samples)
        probe = phase.probe.extended(first_samples(batch, phase.wanted - phase.probe.samples))
        self.phase = replace(phase, probe=replace(probe, batch_size=size))
        # A fit that ended here has left points on fewer rows.
        self.results.withdraw_since_start()

    def close_probe(self) -> None:
        if isinstance(self.phase, Filling):
            self.phase = replace(self.phase, wanted=self.phase.probe.samples)

    def begin(self, start: Start | None) -> None:
        """Measure from this start. None is for another model than the run's own."""
        phase, self.picture_step = self.found, None
        waits = start is not None and not phase.held_out.is_ready
        self.phase = Measuring(
            phase.watched, phase.probe, start, phase.weights if waits else None, phase.held_out
        )

    def hold_out(self, held_out: HeldOut) -> None:
        if self.found.held_out.is_awaited and self.found.held_out.probe is not None:
            # A fit that ended before validation has left points on the sanity check's rows.
            self.results.withdraw_since_start("_held_out")
        phase = replace(self.found, held_out=held_out)
        if isinstance(phase, Measuring) and phase.weights is not None:
            waits = held_out.is_awaited or (held_out.probe is not None and not held_out.is_ready)
            phase = replace(phase, weights=phase.weights.on_host() if waits else None)
        self.phase = phase

    def restart(self, cause: str, watched: Watched, weights: StartingWeights | None) -> None:
        """Keep the rows, and take their baseline anew from the model as it is now."""
        phase = self.found
        held_out = replace(phase.held_out, errors=None)
        self.phase = Filling(watched, phase.probe, phase.probe.samples, weights, held_out)
        self.move_baseline(cause, self.step)

    def move_baseline(self, cause: str, step: int) -> None:
        self.results.begin_at(step)
        self.step, self.checked_step, self.picture_step = step, step, None
        if step:
            text = f"{cause}, so the baseline moved to step {step}. Drift counts from there."
            self.notices.give("moved", text, again=True)

    def continue_from(self, earlier: "Run") -> None:
        """Take over the history of a run that has lost its probe, and keep this one's baseline."""
        own, self.results = self.results, replace(earlier.results, setup=self.results.setup)
        self.move_baseline("The state has no probe", earlier.step)
        self.results.add(self.step, own.first, own.latest)
        self.drew_at(self.step)

    # Within a phase.

    def reach(self, step: int) -> None:
        self.step = step

    def use(self, arguments: Mapping[str, Any]) -> None:
        self.arguments = {**self.arguments, **arguments}

    def draws_at(self, step: int) -> bool:
        """Whether a step gets pictures and scores: the first, and those at doubling intervals."""
        drawn, start = self.picture_step, self.results.start_step
        return drawn is None or (drawn != step and step - start >= 2 * (drawn - start))

    def drew_at(self, step: int) -> None:
        self.picture_step = step

    def mark_checked(self) -> None:
        self.checked_step = max(self.checked_step, self.step)

    def withdraw_unchecked(self) -> None:
        if (self.results.history.last_step or 0) > (step := self.checked_step):
            self.results.withdraw(step)
            text = (
                f"The layers failed their check at step {self.step}, so the points after step "
                f"{step}, which were measured without one, are withdrawn from the history. Do not "
                "use those that the loggers still show."
            )
            self.notices.give("withdrawn", text, again=True)

    def change_probes(self, change: Callable[[Probe], Probe]) -> None:
        phase, held_out = self.found, self.found.held_out
        if held_out.probe is not None and (rows := change(held_out.probe)) is not held_out.probe:
            held_out = replace(held_out, probe=rows)
        self.phase = replace(phase, probe=change(phase.probe), held_out=held_out)

    def place_probes(self, model: Model) -> None:
        """Move them to the model, once."""

        def placed(probe: Probe) -> Probe:
            if "placed" not in probe.memo:
                modules = Modules(model)
                probe = probe.mapped(lambda b: Batch(b.call.placed(modules), b.targets))
                probe.memo["placed"] = True
            return probe

        self.change_probes(placed)

    def place_start(self, device: torch.device) -> None:
        phase = self.phase
        if isinstance(phase, Measuring) and phase.start and phase.start.device != device:
            self.phase = replace(phase, start=phase.start.mapped(lambda t: moved(t, device)))

    def release(self) -> None:
        """Move everything to the host, and let go of the model, when a stage ends."""
        self.place_start(torch.device("cpu"))
        if not isinstance(self.phase, Searching):
            self.change_probes(lambda p: p.mapped(lambda b: b.mapped(lambda t: t.cpu())))
        if (weights := self.phase.weights) is not None:
            weights = replace(weights.on_host(), snapshot=None, witness=None)
            self.phase = replace(self.phase, weights=weights)


def first_samples(batch: Batch, count: int) -> Batch:
    """Copied, since a view would keep all the rest alive."""
    if batch.call.samples <= count:
        return batch
    return batch.take(slice(count)).mapped(lambda tensor: tensor.clone())
