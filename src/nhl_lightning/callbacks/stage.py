"""One fit, validation or test of a Trainer: when to measure."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from nhl_lightning._compat import trainer as ask
from nhl_lightning._compat.modules import is_sharded
from nhl_lightning.callbacks.boundary import Boundary
from nhl_lightning.callbacks.collector import ProbeCollector, nothing_found
from nhl_lightning.callbacks.consumers import Consumers
from nhl_lightning.callbacks.sharding import gathered
from nhl_lightning.callbacks.validation import HeldOutCollector
from nhl_lightning.capture import doubts
from nhl_lightning.capture.batches import Path
from nhl_lightning.capture.settings import Settings
from nhl_lightning.panels.writer import Writer
from nhl_lightning.results import Results
from nhl_lightning.tracker import held_out, paths
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.measurement import Measurement
from nhl_lightning.tracker.measurer import Measurer
from nhl_lightning.tracker.phases import Filling, Measuring, Searching
from nhl_lightning.tracker.run import Run
from nhl_lightning.tracker.subject import Subject, groups_of, named_parameters
from nhl_lightning.tracker.weights import StartingWeights

_MOST_SAVED_BYTES = 50e6
#: Larger starting weights are not kept until the first validation pass.
_MOST_WAITING_BYTES = 2e9

Numbers = dict[str, float]


class _Status(NamedTuple):
    """What decides whether a rank enters a collective, and so is the same on all."""

    path: str | None
    is_full: bool
    awaits_held_out: bool


class Stage:
    """Every rank has one, and only rank 0's run counts."""

    def __init__(
        self,
        settings: Settings,
        run: Run,
        trainer: Trainer,
        boundary: Boundary,
        sanity_check: HeldOutCollector | None = None,
    ) -> None:
        self._settings, self._run, self._sanity_check = settings, run, sanity_check
        self._trainer, self._boundary = trainer, boundary
        self._consumers = Consumers(trainer, settings.name)
        boundary.expect([*self._consumers.tags, *run.results.history])
        self.collector = ProbeCollector(settings, run, trainer)
        self._writer = Writer(trainer.loggers, settings.strict)
        self._model = trainer.lightning_module
        self._wrapped = trainer.strategy.model or self._model
        self._is_sharded = any(map(is_sharded, self._wrapped.modules()))
        self._averages = bool(ask.callbacks_named(trainer, "WeightAveraging"))
        self._every = settings.every_n_steps or ask.default_interval(trainer)
        #: The epoch of the last batch, and whether that ended a step that is logged.
        self._epoch: int | None = None
        self._is_due = False
        #: Whether `callback_metrics` describes the present weights.
        self._is_published = False
        #: The trained weights' measurement, or a copy of them, where an average may replace them.
        self._trained: Measurement | None = None
        self._before_validation: StartingWeights | None = None
        self.share_status()
        if refusal := _unsupported(trainer):
            boundary.give_up(refusal)

    @property
    def is_listening(self) -> bool:
        return not self._status.is_full

    def share_status(self) -> None:
        self._share(lambda: None)

    def before_batch(self, batch: Any) -> None:
        self.collector.stop()
        self.collector.listen(batch, self._whole(gathers=not self._status.path))

    def count_batch(self) -> bool:
        """Whether `after_batch` has anything to do. It runs at every step, so it only counts."""
        trainer = self._trainer
        self.collector.stop()
        if ask.runs_on_averaged_weights(trainer):
            return False
        stepped = not ask.is_accumulating(trainer)
        self._run.reach(step := ask.steps_taken(trainer) + stepped)
        self._is_due = stepped and step % self._every == 0
        self._epoch, self._is_published, self._trained = trainer.current_epoch, False, None
        return self._is_due or not self._status.is_full or bool(self._consumers.tags)

    def after_batch(self) -> None:
        if not self._status.is_full:
            self._follow_step()
        if self._status.is_full and self._is_due:
            self._publish(self._log)
            self._is_published = not self._consumers.need_scores
        if self._consumers.look_after_this_batch():
            self.refresh()

    def before_validation(self) -> HeldOutCollector | None:
        """Returns what is to listen to this pass, if anything is."""
        self.refresh()
        if not self._status.awaits_held_out:
            return None
        if self._consumers.need_held_out:
            # Callbacks may put averaged weights in place until after the rows have come.
            self._measure(lambda m: setattr(self, "_before_validation", m.subject.weights_now()))
        is_mine = self._trainer.is_global_zero
        return HeldOutCollector(self._settings, self._trainer, self._run.found) if is_mine else None

    def after_validation(self, collector: HeldOutCollector | None) -> None:
        if not self._status.awaits_held_out:
            return
        weights, self._before_validation = self._before_validation, None

        def take(measurer: Measurer) -> Numbers:
            assert collector is not None
            measurer.hold_out(collector.rows(self._run.found))
            with weights.swapped_into(measurer.subject.holder) if weights else nullcontext():
                return self._fresh(measurer) if weights else {}

        (self._publish if self._consumers.need_held_out else self._measure)(take)

    def after_epoch(self) -> None:
        if self._status.is_full and self._averages and self._trained is None:
            # This may be the last epoch, after which the weights are no longer the trained ones.
            self._measure(self._keep_trained)
        self.refresh()

    def refresh(self) -> None:
        """Give callbacks that act on a tag its value now, and not that of the last logged step."""
        if self._consumers.tags and not self._is_published and self._status.path:
            self._publish(self._fresh)
        elif self._consumers.tags and not self._status.path:
            self._boundary.publish({})

    def concluded_copy(self) -> Run | None:
        """For a checkpoint that is saved after the fit's last step: the run with its last point."""
        trainer = self._trainer
        if not (
            self._status.path and self._epoch == trainer.current_epoch and ask.is_ending(trainer)
        ):
            return None
        twin = self._run.copy(quiet=True)
        self._measure(lambda m: self._last_point(replace(m, run=twin, writer=Writer([]))))
        return twin

    def conclude(self) -> None:
        if self._epoch is not None and self._status.path is not None:
            self._publish(self._last_point)
        elif self._epoch is not None and not self._boundary.has_failed:
            self._boundary.give_up(nothing_found(self._settings.module, {}))

    def evaluate(self, tensors: Mapping[Path, Tensor]) -> None:
        """For `validate` and `test`: measure once. `tensors` are those of the first batch."""
        has_probe = self._settings.probe is not None
        if self._status.path is None and has_probe:
            whole = self._whole(gathers=True)
            self._share(lambda: self.collector.choose_without_step(whole, tensors))
        if self._status.path is not None:
            self._publish(self._evaluate)
            return
        cause = "has no probe. Pass `probe=`, run `fit` first, or pass a `ckpt_path` with one"
        if has_probe:
            cause = "could not tell which module takes the probe. Name it with `module=`"
        self._boundary.notify("evaluation", f"Nothing is measured: the monitor {cause}.")

    def release(self) -> None:
        self.collector.stop()
        self._run.release()

    def finish(self) -> None:
        """Flush the loggers, and give every rank the results."""
        results, trainer = self._run.results, self._trainer

        def flushed() -> dict[str, Any] | None:
            self._writer.flush(results.notices)
            return results.saved() if trainer.world_size > 1 else None

        if (saved := self._share(flushed)) is not None and not trainer.is_global_zero:
            self._run.take_results(Results.from_saved(saved, results.history.name, "NHLMonitor"))

    def _follow_step(self) -> None:
        whole = self._whole(gathers=not self._status.path)

        def learn() -> str | None:
            was_searching = isinstance(self._run.phase, Searching)
            problem = self.collector.learn(whole, self._is_due)
            if was_searching and isinstance(self._run.phase, Filling):
                self._expect_held_out(self._run.phase)
            return problem

        if (problem := self._share(learn)) is not None:
            self._run.keep_start(None)
            self._boundary.give_up(problem)
        elif self._status.is_full:
            self._publish(self._start)
            self._is_published = False

    def _expect_held_out(self, phase: Filling) -> None:
        settings, sanity_check, self._sanity_check = self._settings, self._sanity_check, None
        if settings.held_out is False or not settings.request.wants_held_out:
            self._run.hold_out(HeldOut(reason=held_out.SWITCHED_OFF))
        elif settings.held_out is None and not self._trainer.enable_validation:
            self._run.hold_out(HeldOut(reason=held_out.NO_VALIDATION))
        elif settings.held_out is None:
            rows = None if sanity_check is None else sanity_check.rows(phase).probe
            waits = phase.weights is None or phase.weights.bytes <= _MOST_WAITING_BYTES
            reason = held_out.NOT_YET if waits else held_out.NO_START
            self._run.hold_out(HeldOut(rows, is_awaited=waits, reason=reason))

    def _start(self, measurer: Measurer) -> Numbers:
        numbers, run = measurer.start().numbers, self._run
        phase = run.phase
        assert isinstance(phase, Measuring) and phase.start is not None
        readouts = [row.fan_out for row in run.results.setup.weights if row.role == "readout"]
        if self._settings.probe is None and self._settings.request.wants_targets:
            is_classifier = len(readouts) == 1 and phase.watched.layout.get("has_logits")
            run.notices.give_all(
                doubts.about_classes(phase.probe, readouts[0]) if is_classifier else {}
            )
        saves = self._settings.save_probe and ask.callbacks_named(self._trainer, "Checkpoint")
        if saves and (size := phase.probe.bytes + phase.start.bytes) > _MOST_SAVED_BYTES:
            run.notices.give(
                "large_probe",
                f"The probe and its starting values add {size / 1e6:.0f} MB to each checkpoint. "
                "Lower `probe_size`, choose fewer `layers`, or leave `save_probe` at None.",
            )
        return numbers

    def _log(self, measurer: Measurer) -> Numbers:
        if isinstance(self._run.phase, Filling):
            self._start(measurer)
        self.collector.check_front()
        self._run.results.timed(*self._boundary.seconds)
        return measurer.log()

    def _fresh(self, measurer: Measurer) -> Numbers:
        """On the rows that the run has so far, without recording."""
        phase, needs = self._run.found, self._consumers
        if isinstance(phase, Filling) or (needs.need_held_out and phase.held_out.is_awaited):
            measurer = measurer.settled(quiet=True)
        now = measurer.measure(held_out=needs.need_held_out)
        return now.numbers | (measurer.scores(now) if needs.need_scores else {})

    def _keep_trained(self, measurer: Measurer) -> None:
        self._trained = measurer.measure(held_out=True, thorough=True)
        measurer.check_rates(self._trained.reading)

    def _last_point(self, measurer: Measurer) -> Numbers:
        results = measurer.run.results
        if self._averages:
            which = "the weights that the fit left, which may be their average"
            which = "the trained weights, and not their average" if self._trained else which
            results.describe(last_weights=f"The last point describes {which}.")
        self.collector.check_front()
        results.timed(*self._boundary.seconds)
        return measurer.conclude(self._trained)

    def _evaluate(self, measurer: Measurer) -> Numbers:
        run = self._run
        if run.phase.weights is None and isinstance(run.phase, Filling):
            run.begin(None)
        has_history = bool(len(run.results.history))
        measurer = measurer.settled(quiet=True) if run.phase.weights is not None else measurer
        now = measurer.measure(held_out=True, thorough=True)
        if not has_history and measurer.run is run:
            return measurer.record(now, last=True)
        # The history stays that of the fit.
        numbers = now.numbers | measurer.scores(now)
        self._writer.scalars(self._settings.name, numbers, run.step, run.notices)
        return numbers

    def _publish(self, job: Callable[[Measurer], Numbers]) -> None:
        """Give a job's numbers, or its failure, to every rank's `callback_metrics`."""
        self._is_published = True
        numbers = self._measure(job)
        self._boundary.publish({f"{self._settings.name}_{t}": v for t, v in numbers.items()})

    def _measure(self, job: Callable[[Measurer], Any]) -> Any:
        """Do a job on rank 0."""
        whole = self._whole(gathers=True)

        def work() -> Any:
            watched = self._run.found.watched
            subject = replace(whole, path=watched.path, training=watched.training)
            return job(Measurer(self._run, self._settings.request, subject, self._writer))

        return self._share(work)

    def _share(self, job: Callable[[], Any]) -> Any:
        result, status, error = self._boundary.shared(job, self._status_now)
        self._status = _Status(*status)
        if error is not None:
            raise error
        return result

    def _status_now(self) -> tuple[str | None, bool, bool]:
        if isinstance(phase := self._run.phase, Searching):
            return None, False, False
        is_full = isinstance(phase, Measuring) or phase.is_full
        return phase.watched.path, is_full, phase.held_out.is_awaited

    def _whole(self, *, gathers: bool) -> Subject:
        groups = groups_of(self._trainer.optimizers)
        if not (self._is_sharded and gathers):
            return Subject(self._model, groups=groups)
        owner = paths.owner_of(self._model, self._status.path or self._settings.module)
        plain = gathered(self._trainer, self._wrapped, owner)
        # By name, since the stand-in has parameters of its own.
        real, own = named_parameters(self._model), named_parameters(plain)
        groups = {own[n]: groups[p] for n, p in real.items() if p in groups and n in own}
        return Subject(plain, groups=groups, is_stand_in=True)


def _unsupported(trainer: Trainer) -> str:
    if (size := ask.tensor_parallel_size(trainer)) > 1:
        return (
            f"Tensor parallelism (size {size}) is not supported, since each rank holds only some "
            "of the neurons. Use DDP, or FSDP with `tensor_parallel_size=1`."
        )
    if ask.uses_zero_3(trainer):
        return (
            "DeepSpeed's ZeRO-3 is not supported, since each rank holds only a part of the "
            "weights. Use stage 2, or FSDP."
        )
    return ""
