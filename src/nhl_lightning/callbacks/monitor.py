"""The callback: when to measure, and keeping the ranks in step."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from nhl_lightning.callbacks import paths
from nhl_lightning.callbacks import trainer as ask
from nhl_lightning.callbacks.base import Callback
from nhl_lightning.callbacks.capture import Capture
from nhl_lightning.callbacks.notices import is_out_of_memory, notify, notify_failure
from nhl_lightning.callbacks.probes import load_probe
from nhl_lightning.callbacks.report import Measurement, Reporter
from nhl_lightning.callbacks.settings import Settings
from nhl_lightning.callbacks.sharding import gathered
from nhl_lightning.callbacks.state import State
from nhl_lightning.ladder import LadderError
from nhl_lightning.panels.markdown import literal
from nhl_lightning.quantities.table import select
from nhl_lightning.reader.guard import is_sharded


class _Phase(Enum):
    """Every rank is in the same one, so all of them enter each collective."""

    SEARCHING = auto()
    FILLING = auto()
    READY = auto()
    OFF = auto()


class NHLMonitor(Callback):
    """Log, for each layer of an MLP, whether it learns features. Training is left as it is.

    Tags are `{name}_{quantity}/{part}`:

    | Quantity                                                | Parts                       |
    |---------------------------------------------------------|-----------------------------|
    | alignment, alignment_debiased, drift, kernel_change,    | layer_l                     |
    | kernel_scale, participation_ratio, group_norm           |                             |
    | complexity                                              | upper                       |
    | kernel (heat map), preactivation (histogram)            | layer_l                     |
    | summary (text), overview (figure)                       |                             |
    | on request: bracket                                     | lower, balanced             |
    | on request: tangent                                     | alignment, change, scale,   |
    |                                                         | share_layer_l               |
    | on request: spectrum                                    | largest_layer_l, layer_l,   |
    |                                                         | smallest_layer_l            |
    | on request: contraction                                 | layer_l                     |

    Args:
        probe: `(inputs, targets)` or inputs, used whole; or a Dataset or DataLoader, sampled to
            `probe_size`. None takes the first rows that reach the module in training.
        module: The dotted name of the submodule or method to watch. None takes the outermost MLP
            that `training_step` calls first.
        target: A key, an index or a function that takes the targets from a batch.
        every_n_steps: None follows the Trainer's `log_every_n_steps`.
        probe_size: The number of rows to take.
        quantities: "default", "all", or a list of names.
        p: The exponent of the group norms, from 2 to infinity.
        name: The start of every tag, and the key of the state in checkpoints.
        strict: Raise when measuring or logging fails, instead of warning.
        layers: The layer numbers to log, from 1. None logs all.
    """

    def __init__(
        self,
        probe: Any = None,
        *,
        module: str | None = None,
        target: int | str | Callable[[Any], Any] | None = None,
        every_n_steps: int | None = None,
        probe_size: int = 256,
        quantities: str | Sequence[str] = "default",
        p: float = 2.0,
        name: str = "nhl",
        strict: bool = False,
        layers: Sequence[int] | None = None,
    ) -> None:
        names = select(quantities, panels=True)
        module = "forward" if module == "" else module
        self._settings = Settings(
            module, target, every_n_steps, probe_size, names, p, name, strict, layers
        )
        if probe is not None:
            self._settings.probe = load_probe(probe, target, probe_size)
        self._state = State()
        #: The state as it was before a short fit closed the probe early; checkpoints get this one.
        self._unclosed: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None
        self._model_id: int | None = None
        self._summary = ""
        self._phase = _Phase.OFF
        self._capture: Capture | None = None
        self._kept: Measurement | None = None

    @property
    def summary(self) -> str:
        """The latest text summary, as Markdown."""
        return self._summary

    @property
    def state_key(self) -> str:
        return f"NHLMonitor[{self._settings.name}]"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or self._unclosed or self._state.saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        State.from_saved(state_dict)
        self._loaded = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._settings.module is not None:
            paths.resolve(pl_module, self._settings.module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._state = state = self._starting_state(trainer, pl_module)
        self._resumed = self._loaded is not None
        self._loaded, self._unclosed, self._model_id = None, None, id(pl_module)
        self._sharded = any(map(is_sharded, trainer.strategy.model.modules()))
        self._step: int | None = None
        self._published = False
        phase = _Phase.READY if state.full else _Phase.FILLING if state.path else _Phase.SEARCHING
        self._phase, self._path = trainer.strategy.broadcast((phase, state.path))
        if (size := ask.tensor_parallel_size(trainer)) > 1:
            self._phase = _Phase.OFF
            self._give_up(
                trainer,
                f"Tensor parallelism (size {size}) is not supported, since each rank holds only "
                "some of the neurons. Use DDP or FSDP, with `tensor_parallel_size=1`.",
            )

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stop_listening()
        if self._phase not in (_Phase.SEARCHING, _Phase.FILLING):
            return
        searching, state = self._phase is _Phase.SEARCHING, self._state
        plain = self._plain(trainer) if searching else pl_module
        # Other ranks check a named module too, so that all of them raise if it is unreadable.
        if trainer.is_global_zero or (searching and self._settings.module):
            if state.start_weights is None:
                state.start_step = ask.steps_taken(trainer)
            self._capture = Capture(self._settings, state, plain, batch, self._resumed)
            try:
                self._capture.listen(pl_module, trainer.strategy)
            except (MemoryError, RuntimeError) as error:
                self._fail(trainer, error)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._phase is _Phase.OFF:
            return
        stepped = not ask.is_accumulating(trainer)
        self._step = step = ask.steps_taken(trainer) + stepped
        self._published, self._kept = False, None
        if self._phase is not _Phase.READY and self._follow_capture(trainer):
            self._run(trainer, self._take_baseline)
        every = self._settings.every_n_steps or ask.default_interval(trainer)
        if self._phase is _Phase.READY and stepped and step % every == 0:
            self._run(trainer, lambda reporter: self._log_point(reporter, step))
        elif any(ask.reads_after_this_batch(trainer, item) for item in self._readers(trainer)):
            self._refresh(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._readers(trainer):
            self._refresh(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if ask.averages_weights(trainer) and self._phase is _Phase.READY:
            # This may be the last epoch, after which the weights are no longer the trained ones.
            self._run(trainer, self._keep)
        elif self._readers(trainer):
            self._refresh(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._step is not None and self._phase in (_Phase.FILLING, _Phase.READY):
            self._run(trainer, self._conclude)
        elif self._step is not None and self._phase is _Phase.SEARCHING:
            self._give_up(trainer, self._nothing_found([]))
        self._leave()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._loaded is not None:
            self._state, self._loaded = State.from_saved(self._loaded), None

    def _starting_state(self, trainer: Any, pl_module: Any) -> State:
        if not ask.has_trained(trainer):
            return State()
        if self._loaded is not None and self._loaded["path"] is not None:
            state = State.from_saved(self._loaded, pl_module.device)
            if trainer.is_global_zero:
                self._check_resumed(state)
            return state
        if trainer.ckpt_path is None and self._model_id == id(pl_module):
            return self._state
        state = State()
        if trainer.is_global_zero:
            text = "This run has no saved state of the monitor, so the baseline moved to the"
            notify(state, "moved", f"{text} step that it resumes at. Drift counts from there.")
        return state

    def _check_resumed(self, state: State) -> None:
        probe, module = self._settings.probe, self._settings.module
        if probe is not None and not state.full:
            state.full = True
        saved = state.inputs
        changed = probe is not None and (
            saved is None
            or saved.numel() != probe.inputs.numel()
            or not saved.flatten().equal(probe.inputs.to(saved).flatten())
        )
        if changed or module not in (None, state.path):
            text = "The checkpoint's probe and module are kept, since its baseline belongs to them."
            notify(state, "kept", f"{text} To use the new ones, give the monitor another `name`.")

    def _follow_capture(self, trainer: Any) -> bool:
        """Let rank 0 decide whether there is a module and a full probe yet, and return that."""
        capture, state, problem = self._capture, self._state, None
        self._stop_listening()
        if capture is not None:
            capture.finish()
        if trainer.is_global_zero and capture is not None:
            epoch_over = ask.is_epoch_over(trainer)
            state.full |= epoch_over and state.inputs is not None
            # A named module may be called in a later batch, and memory may come free.
            waits = self._settings.module and not capture.errors
            if capture.is_transient and not self._settings.strict:
                waits = True
                notify_failure(state, next(filter(is_out_of_memory, capture.errors)))
            if state.path is None and (epoch_over or not waits):
                problem = self._nothing_found(capture.errors)
        self._path, full, problem = trainer.strategy.broadcast((state.path, state.full, problem))
        if problem is not None:
            self._phase = _Phase.OFF
            self._give_up(trainer, problem)
        elif self._path is not None:
            self._phase = _Phase.READY if full else _Phase.FILLING
            if not trainer.is_global_zero:
                self._state = State()
        return self._phase is _Phase.READY

    def _nothing_found(self, errors: list[Exception]) -> str:
        if errors:
            cause = literal(f"{type(errors[0]).__name__}: {errors[0]}")
            return f"No MLP could be read ({cause}). Name one with `module=`, and check `probe=`."
        if module := self._settings.module:
            return f"{literal(module)} was not seen to be called with one tensor. Pass `probe=`."
        return (
            "`training_step` calls no module or method with one tensor that holds an MLP. "
            "Put the layers into one, and name it with `module=`."
        )

    def _give_up(self, trainer: Any, problem: str) -> None:
        self._state.start_weights = None
        if self._settings.strict:
            raise LadderError(problem)
        if trainer.is_global_zero and "memory" not in self._state.notices:
            notify(self._state, "off", f"{problem} Nothing is logged, and training goes on.")

    def _fail(self, trainer: Any, error: Exception) -> None:
        if self._settings.strict:
            raise error
        if trainer.is_global_zero:
            notify_failure(self._state, error)

    def _run(self, trainer: Any, job: Callable[[Reporter], Measurement]) -> None:
        """Do a job on rank 0, and give its numbers, or its failure, to every rank."""
        reporter = Reporter(self._settings, self._state, trainer, self._plain(trainer))
        numbers, failure = {}, None
        if trainer.is_global_zero:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    numbers = job(reporter).numbers
            except Exception as error:
                failure = error
        text = failure and f"NHLMonitor failed on rank 0: {failure!r}"
        numbers, text, summary = trainer.strategy.broadcast((numbers, text, reporter.summary))
        self._summary = summary or self._summary
        for tag, value in reporter.tagged(numbers).items():
            trainer.callback_metrics[tag] = torch.tensor(value)
        self._published = job != self._take_baseline
        if text:
            self._fail(trainer, failure or RuntimeError(text))

    def _take_baseline(self, reporter: Reporter) -> Measurement:
        return reporter.start()

    def _log_point(self, reporter: Reporter, step: int) -> Measurement:
        if self._state.baseline is None:
            reporter.start()
        now = reporter.measure(step)
        reporter.log(now, step)
        return now

    def _keep(self, reporter: Reporter) -> Measurement:
        self._kept = reporter.measure(self._step or 0)
        return self._kept

    def _conclude(self, reporter: Reporter) -> Measurement:
        state, step = self._state, self._step or 0
        if not state.full:
            self._unclosed, state.full = state.saved(), True
        if state.baseline is None:
            reporter.start()
        now = self._kept or reporter.measure(step)
        reporter.log(now, step, last=True)
        reporter.describe(now, step, last=True)
        return now

    def _refresh(self, trainer: Any) -> None:
        """Give callbacks that act on a tag its value now, and not that of the last logged step."""
        if self._phase in (_Phase.FILLING, _Phase.READY) and not self._published:
            self._run(trainer, lambda reporter: reporter.measure(self._step or 0))

    def _readers(self, trainer: Any) -> list[Any]:
        return ask.readers_of(trainer, f"{self._settings.name}_")

    def _plain(self, trainer: Any) -> nn.Module:
        root: nn.Module = trainer.lightning_module
        if not self._sharded:
            return root
        owner = paths.owner_of(root, self._path or self._settings.module)
        return gathered(trainer.strategy.model, owner)

    def _stop_listening(self) -> None:
        if self._capture is not None:
            self._capture.stop()
            self._capture = None

    def _leave(self) -> None:
        self._stop_listening()
        self._phase, self._kept = _Phase.OFF, None
