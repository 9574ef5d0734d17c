"""The callback: its arguments, its hooks, and which state a fit starts from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from nhl_lightning._compat.trainer import Callback
from nhl_lightning.callbacks.boundary import Boundary
from nhl_lightning.callbacks.session import Session
from nhl_lightning.callbacks.settings import Settings, check_target
from nhl_lightning.callbacks.store import Store
from nhl_lightning.capture.choice import DEFAULT_ROWS, Wishes
from nhl_lightning.capture.given import GivenProbe
from nhl_lightning.panels.summary import summary
from nhl_lightning.probe.guard import untracked
from nhl_lightning.quantities.arguments import as_request
from nhl_lightning.results import History, Notice, Results
from nhl_lightning.results.verdicts import verdicts_of
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.arguments import check_probe_size
from nhl_lightning.tracker.checkpoints import state_key
from nhl_lightning.tracker.state import State


class NHLMonitor(Callback):
    """Log, for each layer of a network, whether it learns features. Training is left as it is.

    Tags are `{name}_{quantity}/{part}`, where a layer's part is `layer_l` or its dotted name:

    | Quantity                             | Parts                                             |
    |--------------------------------------|---------------------------------------------------|
    | feature_change, kernel_change, drift | each layer                                        |
    | alignment, alignment_debiased        | each layer                                        |
    | kernel_scale, participation_ratio    | each layer                                        |
    | group_norm                           | each layer                                        |
    | kernel, preactivation (pictures)     | each layer                                        |
    | complexity                           | upper, log10_upper                                |
    | summary (text)                       | none                                              |
    | overview (pictures)                  | figure, layers                                    |
    | on request: update                   | own_ and inherited_ a layer                       |
    | on request: rkhs_norm                | each layer, product                               |
    | on request: bracket                  | lower, balanced                                   |
    | on request: tangent                  | alignment, change, scale, share_ a layer          |
    | on request: spectrum                 | each layer; largest_, smallest_, targets_ a layer |
    | on request: contraction              | each weight-tied layer                            |

    Args:
        probe: A batch such as `(inputs, targets)`, or inputs alone, used whole; or a Dataset or
            DataLoader, sampled to `probe_size`. None takes the module's first calls in training.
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
        save_probe: False keeps the probe's rows and all starting values out of checkpoints.
        bias_lr: The rate at which the tangent kernel counts trainable biases. None stands for 1.
    """

    def __init__(
        self,
        probe: Any = None,
        *,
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
        save_probe: bool = True,
        bias_lr: float | None = None,
    ) -> None:
        request = as_request(quantities, p, layers, bias_lr, panels=True)
        check_probe_size(probe_size)
        check_target(target)
        size = probe_size and int(probe_size)
        given = None if probe is None else GivenProbe.of(probe, target, size or DEFAULT_ROWS)
        module = "forward" if module == "" else module
        wishes = Wishes(request, module, target is not None, given, size, mask)
        self._settings = Settings(wishes, target, every_n_steps, name, strict, save_probe)
        self._store = Store(self._settings)
        self._boundary: Boundary | None = None
        self._session: Session | None = None

    @property
    def results(self) -> Results:
        return self._store.state.results

    @property
    def history(self) -> History:
        """Every scalar at every logged step."""
        return self.results.history

    @property
    def summary(self) -> str:
        """What is watched, the verdicts and the main numbers, as Markdown."""
        return summary(self.results)

    @property
    def verdicts(self) -> dict[str, str]:
        """One for each layer at the last logged step, such as {"layer_1": "learning features"}."""
        return verdicts_of(self.results)

    @property
    def notices(self) -> list[Notice]:
        """The warnings given so far, each with a `kind` and a `text`."""
        return list(self.results.notices)

    @property
    def state_key(self) -> str:
        return state_key(self._settings.name)

    def state_dict(self) -> dict[str, Any]:
        return self._store.saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._store.load(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.wishes.module is not None:
            paths.resolve(pl_module, self._settings.wishes.module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, self._store.for_fit)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session and self._session.is_listening:
            self._guarded(lambda session: session.before_batch(batch))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._session and self._session.is_listening:
            self._guarded(lambda session: session.watcher.before_backward(loss))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session and self._session.is_listening:
            self._guarded(lambda session: session.watcher.after_backward())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        session, boundary = self._session, self._boundary
        if session and boundary and not boundary.is_off and boundary.guard(session.count_batch):
            self._guarded(Session.after_batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_test_start(trainer, pl_module)
        else:
            self._guarded(Session.refresh)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer, self._store.for_evaluation)
        self._guarded(Session.evaluate)
        self._close(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guarded(Session.after_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._guarded(Session.conclude)
        self._close(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # No collective here: the other ranks may not have raised.
        self._close(None)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._store.after_stage(stage)

    def _open(self, trainer: Trainer, state_for: Callable[[Trainer], State]) -> None:
        self._boundary = boundary = Boundary(trainer, lambda: self.results, self._settings.strict)
        with untracked():
            self._session = boundary.guard(
                lambda: Session(self._settings, state_for(trainer), trainer, boundary)
            )

    def _guarded(self, hook: Callable[[Session], None]) -> None:
        if self._session and self._boundary and not self._boundary.is_off:
            with untracked():
                self._boundary.guard(partial(hook, self._session))

    def _close(self, trainer: Trainer | None) -> None:
        session, boundary, self._session, self._boundary = self._session, self._boundary, None, None
        if session and boundary:
            with untracked():
                boundary.guard(partial(self._finish, session, trainer))

    def _finish(self, session: Session, trainer: Trainer | None) -> None:
        session.release()
        if trainer is not None:
            session.finish()
            self._store.after_run(trainer, session.unclosed)
