"""Take held-out rows from a Trainer's own validation pass, and never from its loader."""

import math
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from nhl_lightning.callbacks.collector import picked_targets
from nhl_lightning.callbacks.step_wrapper import StepWrapper
from nhl_lightning.capture.settings import Settings
from nhl_lightning.capture.step import Step
from nhl_lightning.capture.validation import held_out_batch
from nhl_lightning.functional.score import HELD_OUT_SAMPLES
from nhl_lightning.tracker import held_out
from nhl_lightning.tracker.held_out import HeldOut, HeldOutSample
from nhl_lightning.tracker.phases import Filling, Measuring


class HeldOutCollector:
    """For one pass, on rank 0. The sanity check's comes before the watched module is known."""

    def __init__(
        self, settings: Settings, trainer: Trainer, phase: Filling | Measuring | None
    ) -> None:
        self._settings, self._trainer, self._phase = settings, trainer, phase
        self._open: tuple[int, Step, StepWrapper] | None = None
        #: Until there is a phase to sample them for: the first steps, with their loaders' indices.
        self._steps: list[tuple[int, Step]] = []
        self._samples: dict[int, HeldOutSample] = {}

    def before_batch(self, batch: Any, loader: int) -> None:
        self.stop()
        if sum(step.batch_size for _, step in self._steps) >= 2 * HELD_OUT_SAMPLES:
            return
        chosen, trainer = None, self._trainer
        with suppress(TypeError, ValueError):
            chosen = picked_targets(self._settings, trainer, batch)
        path = self._settings.module if self._phase is None else self._phase.watched.path
        step = Step(trainer.lightning_module, path, (), batch, chosen)
        self._open = loader, step, StepWrapper(trainer, "validation_step", step.recorder)

    def after_batch(self) -> None:
        if self._open is not None:
            self._steps.append(self._open[:2])
        self.stop()
        if self._phase is not None:
            self._sample(self._phase)

    def stop(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            opened[2].remove()

    def rows(self, phase: Filling | Measuring) -> HeldOut:
        """From the first loader that gives any."""
        self._sample(phase)
        ranks, batches = self._trainer.world_size, self._trainer.num_training_batches
        size = batches * phase.probe.batch_size * ranks if math.isfinite(batches) else 0
        found = [sample.held_out(size, ranks) for _, sample in sorted(self._samples.items())]
        usable = (rows for rows in found if rows.probe is not None)
        is_made = phase.watched.layout.get("targets") is None and self._settings.target is None
        none = HeldOut(reason=held_out.NOT_IN_THE_BATCH if is_made else held_out.UNUSABLE)
        return next(usable, found[0] if found else none)

    def _sample(self, phase: Filling | Measuring) -> None:
        watched, like, steps, self._steps = (
            phase.watched,
            phase.probe.batches[0].call,
            self._steps,
            [],
        )
        has_target = self._settings.target is not None
        for loader, step in steps if watched.layout else ():
            batch = held_out_batch(step, watched.path or "", watched.layout, like, has_target)
            if batch is not None:
                if loader not in self._samples:
                    self._samples[loader] = HeldOutSample(phase.probe)
                self._samples[loader].add(batch)
