"""The callback: its arguments, its hooks, and which run a stage goes on with."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from nhl_lightning._compat import trainer as ask
from nhl_lightning._compat.trainer import Callback
from nhl_lightning.callbacks.boundary import Boundary
from nhl_lightning.callbacks.lineage import Lineage
from nhl_lightning.callbacks.spawn import SpawnFile
from nhl_lightning.callbacks.stage import Stage
from nhl_lightning.callbacks.validation import HeldOutCollector
from nhl_lightning.capture.batches import tensors_of
from nhl_lightning.capture.given import GivenProbe
from nhl_lightning.capture.settings import DEFAULT_ROWS, Settings, check_target
from nhl_lightning.functional.score import HELD_OUT_SAMPLES
from nhl_lightning.probe.guard import untracked
from nhl_lightning.quantities.arguments import as_request
from nhl_lightning.results import Results
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker import paths, resuming
from nhl_lightning.tracker.arguments import check_kernels, check_probe_size
from nhl_lightning.tracker.checkpoints import state_key
from nhl_lightning.tracker.front import Front
from nhl_lightning.tracker.phases import Measuring, Searching
from nhl_lightning.tracker.probe_files import ProbeFiles, folders_to_search
from nhl_lightning.tracker.run import Run


class NHLMonitor(Front, Callback):
    """Log, for each layer of a network, whether it learns features. Training is left as it is.

    Tags are `{name}_{quantity}/{part}`, where a layer's part is `layer_l` or its dotted name. The
    picture of the verdicts is `{name}/verdicts`.

    | Quantity                             | Parts                                             |
    |--------------------------------------|---------------------------------------------------|
    | feature_change, kernel_change, drift | each layer                                        |
    | alignment, alignment_debiased        | each layer                                        |
    | kernel_scale, participation_ratio    | each layer                                        |
    | group_norm                           | each layer                                        |
    | score, score_held_out                | each layer, at the steps that get pictures        |
    | alignment_held_out                   | each layer, at the steps that get pictures        |
    | kernel, preactivation (pictures)     | each layer                                        |
    | complexity                           | upper, log10_upper                                |
    | summary (text)                       | none                                              |
    | overview (picture)                   | figure                                            |
    | on request: update                   | own_ and inherited_ a layer                       |
    | on request: rkhs_norm                | each layer, product                               |
    | on request: bracket                  | lower, balanced                                   |
    | on request: tangent                  | alignment, change, scale, share_ a layer          |
    | on request: spectrum                 | each layer; largest_, smallest_, targets_ a layer |
    | on request: contraction              | each weight-tied layer                            |

    Args:
        probe: A batch such as `(inputs, targets)`, or inputs alone, used whole; or a Dataset or
            DataLoader, sampled to `probe_size`. None takes the module's first calls in training.
        held_out: Rows that training does not see, in any form that `probe` takes. None takes them
            from the first validation pass, and False does without.
        module: The dotted name of the submodule or method to watch. None takes the outermost call
            that the loss trains.
        target: A key, an index or a function that takes the targets from a batch. None takes
            those that the loss is given.
        every_n_steps: None follows the Trainer's `log_every_n_steps`.
        probe_size: The number of rows to take. None takes 256, and all of a given batch's.
        quantities: "default", "all", or a list of names.
        p: The exponent of the group norms, from 2 to infinity.
        name: The start of every tag, and the key of the state in checkpoints.
        strict: Raise when measuring or logging fails, instead of warning.
        layers: The numbers, names or glob patterns of the layers to log. None logs all.
        mask: The argument that marks the unpadded positions, if its name is not a usual one.
        save_probe: Where the rows and the starting values go. None writes them into files beside
            the checkpoints, True into each checkpoint, and False nowhere.
        bias_lr: The rate at which the tangent kernel counts trainable biases. None takes that of
            mean-field SGD groups, and else 1.
        keep_kernels: Keep each layer's kernel at the steps that get pictures, in the history.
    """

    def __init__(
        self,
        probe: Any = None,
        *,
        held_out: Any = None,
        module: str | None = None,
        target: int | str | Callable[[Any], Any] | None = None,
        every_n_steps: int | None = None,
        probe_size: int | None = None,
        quantities: str | Sequence[str] = "default",
        p: float = 2.0,
        name: str = "nhl",
        strict: bool = False,
        layers: Sequence[int | str] | None = None,
        mask: str | None = None,
        save_probe: bool | None = None,
        bias_lr: float | None = None,
        keep_kernels: bool = False,
    ) -> None:
        request = as_request(quantities, p, layers, bias_lr, panels=True)
        request = replace(request, keeps_kernels=bool(keep_kernels))
        check_probe_size(probe_size)
        check_target(target)
        size = probe_size and int(probe_size)
        if probe is not None:
            probe = GivenProbe.of(probe, "probe", target, size or DEFAULT_ROWS)
        else:
            check_kernels(request, [size or DEFAULT_ROWS])
        if not isinstance(held_out, bool | None):
            # More than are needed, since repeated rows and the probe's own are dropped.
            held_out = GivenProbe.of(held_out, "held_out", target, 2 * HELD_OUT_SAMPLES)
        self._settings = Settings(
            request=request,
            name=name,
            module="forward" if module == "" else module,
            target=target,
            probe=probe,
            held_out=None if held_out is True else held_out,
            probe_size=size,
            mask=mask,
            every_n_steps=every_n_steps,
            strict=strict,
            save_probe=save_probe,
        )
        self._own_run, self._spawn_file = Run(str(name), "NHLMonitor"), SpawnFile()
        #: The model that the run belongs to. None for a run that has just been loaded.
        self._lineage: Lineage | None = None
        #: During `validate` and `test`: the fit's run, and its model.
        self._aside: tuple[Run, Lineage] | None = None
        self._files, self._folders = ProbeFiles(), list[str]()
        self._trainer: Trainer | None = None
        self._boundary: Boundary | None = None
        self._stage: Stage | None = None
        self._listener: HeldOutCollector | None = None
        self._is_in_batch = self._was_loaded = False
        #: The first batch of `validate` or `test`, with which a given probe is compared.
        self._example: Any = None

    @property
    def results(self) -> Results:
        return self.run.results

    @property
    def state_key(self) -> str:
        return state_key(self._settings.name)

    def state_dict(self) -> dict[str, Any]:
        return self._saved(self.run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer is not None and not trainer.is_global_zero:
            # Only rank 0 measures, and the files may be on its node alone.
            state_dict = {**state_dict, "pieces": {}}
        checkpoint = None if trainer is None else trainer.ckpt_path
        folders = folders_to_search(checkpoint, state_dict.get("folders", []))
        self.run.load(state_dict, partial(self._files.find, folders))
        self._lineage, self._was_loaded = None, True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_in_batch and self._guarded(lambda _: ask.has_processed_the_batch(trainer)):
            # A callback that comes before this one is saving at the end of a batch.
            self.on_train_batch_end(trainer, pl_module, None, None, 0)
        run = (not self._is_in_batch and self._guarded(Stage.concluded_copy)) or self.run
        if trainer.is_global_zero and self._settings.save_probe is None:
            self._write_files(run, ask.checkpoint_folders(trainer))
        checkpoint["callbacks"][self.state_key] = self._saved(run)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run, self._trainer = self.run, trainer
        self._boundary = Boundary(trainer, lambda: self.results, self._settings.strict)
        if stage == "fit":
            return
        if self._lineage is not None and self._lineage.is_fitted:
            self._aside = run.copy(), self._lineage
        elif isinstance(run.phase, Measuring) and run.phase.start is None:
            run.clear()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.module is not None:
            paths.resolve(pl_module, self._settings.module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sanity_check, self._listener = self._listener, None
        self._open(trainer, partial(self._choose_run_to_fit, trainer), sanity_check)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._is_in_batch = True
        if self._was_loaded:
            self._was_loaded = False
            self._guarded(Stage.share_status)
        if self._stage and self._stage.is_listening:
            self._guarded(lambda stage: stage.before_batch(batch))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._stage and self._stage.is_listening:
            self._guarded(lambda stage: stage.collector.before_backward(loss))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stage and self._stage.is_listening:
            self._guarded(lambda stage: stage.collector.after_backward())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        was_in_batch, self._is_in_batch = self._is_in_batch, False
        stage, boundary = self._stage, self._boundary
        if not (was_in_batch and stage and boundary) or boundary.is_off:
            return
        if boundary.guard(stage.count_batch):
            self._guarded(Stage.after_batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = self._settings
        if not trainer.sanity_checking:
            self._listener = self._guarded(Stage.before_validation)
        elif (
            trainer.is_global_zero and settings.held_out is None and settings.request.wants_held_out
        ):
            self._listener = HeldOutCollector(settings, trainer, None)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.state.fn == "validate":
            self.on_test_batch_start(trainer, pl_module, batch, batch_idx)
        elif self._listener is not None:
            self._listening(lambda listener: listener.before_batch(batch, dataloader_idx))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._listener is not None:
            self._listening(HeldOutCollector.after_batch)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            listener, self._listener = self._listener, None
            self._guarded(lambda stage: stage.after_validation(listener))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_test_end(trainer, pl_module)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._example is None and self._settings.probe is not None:
            self._example = {path: t.clone() for path, t in tensors_of(batch).items()}

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        example, self._example = self._example or {}, None
        self._open(trainer, partial(self._choose_run_to_evaluate, pl_module))
        self._guarded(lambda stage: stage.evaluate(example))
        self._close(finishes=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_in_batch = False
        self._guarded(Stage.after_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guarded(Stage.conclude)
        self._close(finishes=True)
        if trainer.is_global_zero and (text := self.diagnosis):
            logger = logging.getLogger(ask.package_of(trainer))
            logger.info("NHLMonitor %s:\n%s", literal(self._settings.name), text)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # No collective here: the other ranks may not have raised.
        self._close(finishes=False)
        self.teardown(trainer, pl_module, str(trainer.state.fn and trainer.state.fn.value))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run, aside = self.run, self._aside
        self._trainer = self._boundary = self._listener = self._aside = self._example = None
        if aside is None:
            self._lineage = Lineage.of(pl_module, is_fitted=stage == "fit")
        else:
            is_foreign = self._lineage is None and not run.has_the_start_of(aside[0])
            run.become(aside[0], with_own_notices=self._lineage is not None)
            # The model keeps the checkpoint's weights, and no id is negative.
            self._lineage = replace(aside[1], model_id=-1) if is_foreign else aside[1]
        if trainer.is_global_zero and ask.runs_in_a_child_process(trainer):
            lineage = self._lineage.samples, self._lineage.is_fitted
            self._spawn_file.send({"run": run.saved(with_data=True), "lineage": lineage})

    @property
    def run(self) -> Run:
        """The whole state, for other parts of the package."""
        # During a stage, the file can only be one that another rank is writing.
        if self._trainer is None and (sent := self._spawn_file.receive()) is not None:
            self._own_run.load(sent["run"])
            self._lineage = Lineage(None, *sent["lineage"])
        return self._own_run

    def _saved(self, run: Run) -> dict[str, Any]:
        form = run.saved(with_data=bool(self._settings.save_probe))
        return form | {"folders": list(self._folders)}

    def _write_files(self, run: Run, folders: list[str]) -> None:
        self._folders = folders
        try:
            for folder in folders:
                self._files.write(run.pieces().values(), folder)
        except Exception as error:
            if self._settings.strict:
                raise
            text = f"The probe files could not be written ({literal(repr(error))})."
            self.run.notices.give("probe_files", f"{text} A resume will move the baseline.")

    def _choose_run_to_fit(self, trainer: Trainer) -> None:
        """A resume or a second fit of one model counts on, and a new Trainer starts afresh."""
        run, settings, lineage = self.run, self._settings, self._lineage
        is_own = lineage is None or (
            trainer.ckpt_path is None and lineage.goes_on_in(trainer.lightning_module)
        )
        has_no_start = isinstance(run.phase, Measuring) and run.phase.start is None
        if not ask.has_trained(trainer) or not is_own or has_no_start:
            run.clear()
        if isinstance(run.phase, Searching):
            run.keep_start(None)
            return
        # A given probe has no source of further rows, and a fit's points must keep theirs.
        if settings.probe is not None or lineage is not None:
            run.close_probe()
        if resuming.picks_other_targets(run, settings.arguments):
            run.close_probe()
            run.hold_out(replace(run.found.held_out, is_awaited=False))
        if lineage is None and trainer.is_global_zero:
            resuming.compare(run, settings.arguments)

    def _choose_run_to_evaluate(self, model: LightningModule) -> None:
        """It has a baseline only if that is known to be this model's."""
        run, lineage = self.run, self._lineage
        is_other = lineage is not None and not lineage.goes_on_in(model)
        if is_other and not isinstance(run.phase, Searching):
            run.begin(None)

    def _open(
        self,
        trainer: Trainer,
        choose_run: Callable[[], None],
        sanity_check: HeldOutCollector | None = None,
    ) -> None:
        self._boundary = boundary = Boundary(trainer, lambda: self.results, self._settings.strict)

        def opened() -> Stage:
            choose_run()
            return Stage(self._settings, self.run, trainer, boundary, sanity_check)

        with untracked():
            self._stage, self._was_loaded = boundary.guard(opened), False

    def _guarded(self, hook: Callable[[Stage], Any]) -> Any:
        if not (self._stage and self._boundary) or self._boundary.is_off:
            return None
        with untracked():
            return self._boundary.guard(partial(hook, self._stage))

    def _listening(self, hook: Callable[[HeldOutCollector], None]) -> None:
        if self._listener and self._boundary:
            with untracked():
                self._boundary.guard(partial(hook, self._listener))

    def _close(self, *, finishes: bool) -> None:
        self._listening(HeldOutCollector.stop)
        stage, self._stage, self._is_in_batch = self._stage, None, False
        if stage and self._boundary:
            with untracked():
                self._boundary.guard(stage.release)
                self._boundary.guard(stage.finish if finishes else lambda: None)
