"""One fit: when to measure, and keeping the ranks in step."""

import traceback
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from nhl_lightning.callbacks import paths
from nhl_lightning.callbacks import trainer as ask
from nhl_lightning.callbacks.capture import Capture
from nhl_lightning.callbacks.notices import notify, notify_failure
from nhl_lightning.callbacks.report import Measurement, Reporter
from nhl_lightning.callbacks.settings import Settings
from nhl_lightning.callbacks.sharding import gathered
from nhl_lightning.callbacks.state import State
from nhl_lightning.ladder import LadderError
from nhl_lightning.panels.markdown import literal
from nhl_lightning.reader.guard import is_sharded


class _Phase(Enum):
    """Every rank is in the same one, so all of them enter each collective."""

    SEARCHING = auto()
    FILLING = auto()
    READY = auto()
    OFF = auto()


class Session:
    """Every rank has one. Only rank 0's `state` counts."""

    def __init__(self, settings: Settings, state: State, trainer: Trainer) -> None:
        self._settings, self._state, self._trainer = settings, state, trainer
        self.summary = ""
        #: The state as it was before a short fit closed the probe early.
        self.unclosed: dict[str, Any] | None = None
        self._wrapped = trainer.strategy.model or trainer.lightning_module
        self._sharded = any(map(is_sharded, self._wrapped.modules()))
        self._resumed = state.inputs is not None
        self._readers = ask.readers_of(trainer, f"{settings.name}_")
        self._capture: Capture | None = None
        #: The steps taken, once a batch has ended.
        self._step: int | None = None
        #: Whether `callback_metrics` describes the present weights.
        self._published = False
        self._kept: Measurement | None = None
        self._agree(problem=ask.unsupported_strategy(trainer))

    def before_batch(self, batch: Any) -> None:
        self.stop_listening()
        searching, leads = self._phase is _Phase.SEARCHING, self._trainer.is_global_zero
        if not (searching or self._phase is _Phase.FILLING):
            return
        model, state = self._trainer.lightning_module, self._state
        plain = self._plain() if searching else model
        # Other ranks check a named module too, so that all of them raise if it is unreadable.
        if leads or (searching and self._settings.module):
            if state.start_weights is None:
                state.start_step = ask.steps_taken(self._trainer)
            self._capture = Capture(self._settings, state, plain, batch, self._resumed, leads)
            try:
                self._capture.listen(model, self._trainer.strategy)
            except (MemoryError, RuntimeError) as error:
                self._fail(error)

    def after_batch(self) -> None:
        trainer, stepped = self._trainer, not ask.is_accumulating(self._trainer)
        self._step = step = ask.steps_taken(trainer) + stepped
        if self._phase in (_Phase.SEARCHING, _Phase.FILLING):
            self._follow_capture()
            if self._is_ready:
                self._run(Reporter.start)
        self._published, self._kept = False, None
        every = self._settings.every_n_steps or ask.default_interval(trainer)
        if self._is_ready and stepped and step % every == 0:
            self._run(lambda reporter: reporter.log(reporter.measure(step), step))
        elif any(ask.reads_after_this_batch(trainer, reader) for reader in self._readers):
            self.refresh()

    def after_epoch(self) -> None:
        if self._is_ready and ask.averages_weights(self._trainer):
            # This may be the last epoch, after which the weights are no longer the trained ones.
            self._kept = self._run(lambda reporter: reporter.measure(self._step or 0))
        self.refresh()

    def refresh(self) -> None:
        """Give callbacks that act on a tag its value now, and not that of the last logged step."""
        if self._readers and not self._published and self._phase in (_Phase.FILLING, _Phase.READY):
            self._run(lambda reporter: reporter.measure(self._step or 0))

    def conclude(self) -> None:
        if self._step is not None and self._phase is _Phase.SEARCHING:
            self._agree(problem=_nothing_found(self._settings, []))
        elif self._step is not None and self._phase is not _Phase.OFF:
            self._run(self._last_point)

    def stop_listening(self) -> None:
        if self._capture is not None:
            self._capture.stop()
            self._capture = None

    @property
    def _is_ready(self) -> bool:
        return self._phase is _Phase.READY

    def _last_point(self, reporter: Reporter) -> Measurement:
        state, step = self._state, self._step or 0
        if not state.full:
            self.unclosed, state.full = state.saved(), True
        now = reporter.log(self._kept or reporter.measure(step), step, last=True)
        reporter.describe(now, step, last=True)
        return now

    def _follow_capture(self) -> None:
        capture, state, problem = self._capture, self._state, None
        self.stop_listening()
        if capture is not None:
            capture.finish()
        if capture is not None and self._trainer.is_global_zero:
            epoch_over = ask.is_epoch_over(self._trainer)
            state.full |= epoch_over and state.inputs is not None
            # A named module may be called in a later batch, and memory may come free.
            waits = bool(self._settings.module) and not capture.errors
            if capture.memory_error is not None and not self._settings.strict:
                waits = True
                notify_failure(state, capture.memory_error)
            if state.path is None and (epoch_over or not waits):
                problem = _nothing_found(self._settings, capture.errors)
        self._agree(problem)

    def _agree(self, problem: str | None) -> None:
        """Take the phase from rank 0: whether there is a module, a full probe, or a problem."""
        state = self._state
        self._path, full, problem = self._trainer.strategy.broadcast(
            (state.path, state.full, problem)
        )
        self._phase = _Phase.READY if full else _Phase.FILLING if self._path else _Phase.SEARCHING
        if problem is not None or (self._path and not self._trainer.is_global_zero):
            state.start_weights = None
        if problem is not None:
            self._phase = _Phase.OFF
            if self._settings.strict:
                raise LadderError(problem)
            if self._trainer.is_global_zero and "memory" not in state.notices:
                notify(state, "off", f"{problem} Nothing is logged, and training goes on.")

    def _run(self, job: Callable[[Reporter], Measurement]) -> Measurement | None:
        """Do a job on rank 0, and give its numbers, or its failure, to every rank."""
        trainer, result, failure = self._trainer, None, None
        reporter = Reporter(self._settings, self._state, trainer, self._plain())
        if trainer.is_global_zero:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    result = job(reporter)
            except Exception as error:
                failure = error
        numbers, text, summary = trainer.strategy.broadcast(
            (result.numbers if result else {}, failure and repr(failure), reporter.summary)
        )
        self.summary, self._published = summary or self.summary, True
        # In one call, since each look at `callback_metrics` makes Lightning gather its own.
        tensors = {tag: torch.tensor(value) for tag, value in numbers.items()}
        trainer.callback_metrics.update(reporter.tagged(tensors))
        if text:
            self._fail(failure or RuntimeError(f"NHLMonitor failed on rank 0: {text}"))
        return result

    def _fail(self, error: Exception) -> None:
        if self._settings.strict:
            raise error
        if self._trainer.is_global_zero:
            notify_failure(self._state, error)
        # The traceback holds the failed measurement's tensors, which training may need room for.
        traceback.clear_frames(error.__traceback__)

    def _plain(self) -> nn.Module:
        model = self._trainer.lightning_module
        if not self._sharded:
            return model
        return gathered(self._wrapped, paths.owner_of(model, self._path or self._settings.module))


def _nothing_found(settings: Settings, errors: list[Exception]) -> str:
    if errors:
        cause = literal(f"{type(errors[0]).__name__}: {errors[0]}")
        return f"No MLP could be read ({cause}). Name one with `module=`, and check `probe=`."
    if settings.module:
        return (
            f"{literal(settings.module)} was not seen to be called with one tensor. Pass `probe=`."
        )
    return (
        "`training_step` calls no module or method with one tensor that holds an MLP. "
        "Put the layers into one, and name it with `module=`."
    )
