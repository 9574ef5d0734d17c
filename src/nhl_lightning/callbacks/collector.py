"""Listen to the first training steps, until there is a module to watch and its probe is full."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from nhl_lightning._compat import trainer as ask
from nhl_lightning.callbacks.step_wrapper import StepWrapper
from nhl_lightning.capture import doubts
from nhl_lightning.capture.batches import Path, chosen_targets
from nhl_lightning.capture.choice import FEWEST_SAMPLES, Choice, is_out_of_memory
from nhl_lightning.capture.gathering import gather
from nhl_lightning.capture.settings import Settings
from nhl_lightning.capture.step import Step
from nhl_lightning.capture.transfer import Transfer
from nhl_lightning.probe.guard import undisturbed
from nhl_lightning.probe.snapshot import Snapshot
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.arguments import WrongArgumentError
from nhl_lightning.tracker.phases import Filling, Searching
from nhl_lightning.tracker.run import Run
from nhl_lightning.tracker.subject import Subject, groups_of, held_weights, named_parameters

#: From this step on, a default probe with enough samples does not hold a logged step up.
_EARLIEST_CLOSE = 8
#: How many samples `validate` and `test` run at once, at most, where no fit has shown a batch.
_BATCH_SIZE = 32


class ProbeCollector:
    """Its methods enter no collective. A `whole` subject is the model, or its gathered stand-in."""

    def __init__(self, settings: Settings, run: Run, trainer: Trainer) -> None:
        self._settings, self._run = settings, run
        self._trainer, self._model = trainer, trainer.lightning_module
        self._was_resumed = self._has_seen_a_batch = not isinstance(run.phase, Searching)
        self._step: Step | None = None
        self._wrapper: StepWrapper | None = None
        self._is_first_pass = False
        #: Where the watched call's inputs are computed: the weights that were not being trained.
        self._idle: list[str] = []

    def listen(self, batch: Any, whole: Subject) -> None:
        run, trainer = self._run, self._trainer
        chosen = self._chosen_targets(batch)
        if not trainer.is_global_zero:
            return
        path = self._settings.module if isinstance(run.phase, Searching) else run.found.watched.path
        if isinstance(run.phase, Searching) and run.phase.weights is None:
            run.reach(ask.steps_taken(trainer))
            run.keep_start(replace(whole, path=path).weights_now())
            self._is_first_pass = True
        self._step = Step(self._model, path, self._held(), batch, chosen)
        self._wrapper = StepWrapper(trainer, "training_step", self._step.recorder)

    def before_backward(self, loss: Tensor) -> None:
        if self._is_first_pass and (weights := self._run.phase.weights) is not None:
            owner = paths.owner_of(self._model, self._settings.module)
            self._run.keep_start(weights.after_the_first_pass(self._model, owner))
        self._is_first_pass = False
        if self._step is not None:
            self._step.add_loss(loss)

    def after_backward(self) -> None:
        if self._step is not None:
            self._step.note_gradients()

    def stop(self) -> None:
        wrapper, self._wrapper, self._is_first_pass = self._wrapper, None, False
        if wrapper is not None:
            wrapper.remove()

    def learn(self, whole: Subject, is_logged: bool) -> str | None:
        """From the step that has just ended. Returns why nothing can be watched, if so."""
        run, step, self._step = self._run, self._step, None
        choice, is_last = self._choice(whole), ask.is_epoch_over(self._trainer)
        try:
            if step is not None:
                self._use(step, choice)
        finally:
            if is_last or (is_logged and self._has_enough()):
                run.close_probe()
        if not isinstance(run.phase, Searching) or step is None:
            return None
        for error in filter(is_out_of_memory, choice.errors.values()):
            raise error
        # A named module may be called in a later batch, and a first step may train nothing.
        waits = not choice.errors and (self._settings.module or not step.trained)
        return (
            None if waits and not is_last else nothing_found(self._settings.module, choice.errors)
        )

    def choose_without_step(self, whole: Subject, tensors: Mapping[Path, Tensor]) -> None:
        """With no loss to go by, only a model that leaves no choice can be watched."""
        plain = whole.holder
        parts = [name for name, child in plain.named_children() if list(child.parameters())]
        only = "forward" if paths.has_forward(plain) else parts[0] if len(parts) == 1 else None
        if path := self._settings.module or only:
            self._choice(whole).without_step(path, tensors, _BATCH_SIZE)

    def check_front(self) -> None:
        """A backbone that is unfrozen later makes the probe of its head stale."""
        if self._idle and (path := self._run.found.watched.path):
            held, named = self._held(), named_parameters(self._model)
            late = [name for name in self._idle if named.get(name) in held]
            self._run.notices.give_all(doubts.about_front(path, late, "may lie"))

    def _has_enough(self) -> bool:
        run = self._run
        if self._settings.probe_size is not None or not isinstance(run.phase, Filling):
            return False
        steps = run.step - run.results.start_step
        return steps >= _EARLIEST_CLOSE and run.phase.probe.samples >= FEWEST_SAMPLES

    def _use(self, step: Step, choice: Choice) -> None:
        run, start = self._run, self._run.phase.weights
        for error in step.recorder.errors:
            raise error
        step.note_gradients()
        if isinstance(run.phase, Filling):
            gather(self._settings, run, step, self._was_resumed)
        if not isinstance(run.phase, Searching) or start is None:
            return
        if not choice.subject.is_stand_in:
            step.note_changes(start.values)
        try:
            example = choice.after(step)
        except WrongArgumentError:
            # It could not be seen before the first step, but it leaves the model as it was.
            start.write_into(choice.subject.holder)
            raise
        if isinstance(run.phase, Searching):
            return
        run.use(self._settings.arguments)
        if example is not None and example.first_source is None:
            held, owner = self._held(), paths.owner_of(self._model, run.found.watched.path)
            idle = (name for name, p in named_parameters(self._model).items() if p not in held)
            self._idle = [name for name in idle if not paths.is_within(name, owner)]

    def _held(self) -> set[Tensor]:
        weights = list(self._model.parameters())
        return held_weights(groups_of(self._trainer.optimizers), weights)

    def _choice(self, whole: Subject) -> Choice:
        transfer: Transfer | None = self._transferred
        has_hooks = self._settings.probe or self._settings.held_out
        has_hooks = has_hooks and ask.has_transfer_hooks(self._trainer)
        return Choice(self._settings, self._run, whole, transfer if has_hooks else None)

    def _transferred(self, batch: Any) -> Any:
        data = Snapshot.of_all_behind(getattr(self._trainer, "datamodule", None))
        with left_alone(self._trainer), data.revisited():
            return ask.transferred(self._trainer, batch)

    def _chosen_targets(self, batch: Any) -> Tensor | None:
        is_first, self._has_seen_a_batch = not self._has_seen_a_batch, True
        if self._settings.probe is not None:
            return None
        try:
            return picked_targets(self._settings, self._trainer, batch)
        except (TypeError, ValueError) as error:
            if is_first:
                raise WrongArgumentError(str(error)) from error
            # A later batch may just have no labels.
            return None


def picked_targets(settings: Settings, trainer: Trainer, batch: Any) -> Tensor | None:
    """What `target=` picks. A function may call any part of the model."""
    if not callable(settings.target):
        return None if settings.target is None else chosen_targets(batch, settings.target)
    with left_alone(trainer):
        return chosen_targets(batch, settings.target)


@contextmanager
def left_alone(trainer: Trainer) -> Iterator[None]:
    model = trainer.lightning_module
    with undisturbed(list(model.modules()), [trainer.strategy.root_device]), paths.muted(model):
        yield


def nothing_found(module: str | None, errors: dict[str, Exception]) -> str:
    for path, error in errors.items():
        cause = literal(f"{type(error).__name__}: {error}")
        fix = "Name another with `module=`, or check `probe=`."
        return f"{literal(path)} could not be read ({cause}). {fix}"
    if module:
        return f"{literal(module)} was not seen to be called. Pass `probe=`."
    return (
        "`training_step` calls no module or method with a hidden layer whose weights the loss "
        "trains and an optimizer holds. Put the layers into one, and name it with `module=`."
    )
