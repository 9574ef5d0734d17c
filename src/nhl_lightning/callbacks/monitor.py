"""The callback: its arguments, its hooks, and which state a fit starts from."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from nhl_lightning.callbacks import paths
from nhl_lightning.callbacks.base import Callback
from nhl_lightning.callbacks.notices import notify
from nhl_lightning.callbacks.probes import load_probe
from nhl_lightning.callbacks.session import Session
from nhl_lightning.callbacks.settings import Settings
from nhl_lightning.callbacks.state import State
from nhl_lightning.callbacks.trainer import has_trained
from nhl_lightning.quantities.table import select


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
        #: A checkpoint's state, until a fit takes it up.
        self._loaded: dict[str, Any] | None = None
        #: What checkpoints get after a fit that ended while the probe was filling.
        self._unclosed: dict[str, Any] | None = None
        self._session: Session | None = None
        self._model_id: int | None = None
        self._summary = ""

    @property
    def summary(self) -> str:
        """The latest text summary, as Markdown."""
        return (self._session and self._session.summary) or self._summary

    @property
    def state_key(self) -> str:
        return f"NHLMonitor[{self._settings.name}]"

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or self._unclosed or self._state.saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        State.from_saved(state_dict)
        self._loaded = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._settings.module is not None:
            paths.resolve(pl_module, self._settings.module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state = self._starting_state(trainer, pl_module)
        self._loaded, self._unclosed, self._model_id = None, None, id(pl_module)
        self._session = Session(self._settings, self._state, trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.before_batch(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.refresh()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.after_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.conclude()
        self._close_session()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close_session()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Testing the best checkpoint must not rewind a run that a second fit may go on with.
        if self._loaded is not None and (stage == "fit" or self._state.path is None):
            self._state, self._unclosed = State.from_saved(self._loaded), None
        self._loaded = None

    def _close_session(self) -> None:
        if session := self._session:
            session.stop_listening()
            self._summary, self._unclosed, self._session = self.summary, session.unclosed, None

    def _starting_state(self, trainer: Trainer, pl_module: LightningModule) -> State:
        if not has_trained(trainer):
            return State()
        if self._loaded is not None and self._loaded["path"] is not None:
            state = State.from_saved(self._loaded, pl_module.device)
            if trainer.is_global_zero:
                self._check_resumed(state)
            return state
        if trainer.ckpt_path is None and self._model_id == id(pl_module):
            return State.from_saved(self._state.saved(), pl_module.device)
        state = State()
        if trainer.is_global_zero:
            text = "This run has no saved state of the monitor, so the baseline moved to the"
            notify(state, "moved", f"{text} step that it resumes at. Drift counts from there.")
        return state

    def _check_resumed(self, state: State) -> None:
        probe, saved = self._settings.probe, state.inputs
        # A probe that was still filling has no source of rows any more.
        state.full |= probe is not None and saved is not None
        same = (
            probe is None
            or saved is None
            or saved.flatten().equal(probe.inputs.to(saved).flatten())
        )
        if not same or self._settings.module not in (None, state.path):
            text = "The checkpoint's probe and module are kept, since its baseline belongs to them."
            notify(state, "kept", f"{text} To use the new ones, give the monitor another `name`.")
