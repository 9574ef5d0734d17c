"""One short fit of a width sweep, under the monitor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor, nn

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning._compat.trainer import Callback
from nhl_lightning.callbacks import NHLMonitor
from nhl_lightning.experiments.survey import Motion, Survey
from nhl_lightning.rates.layout import Layout, read_layout
from nhl_lightning.results import Results
from nhl_lightning.tracker import paths

# A loss this many times its start has diverged, even if dead neurons bring it back.
_DIVERGED = 1e4


@dataclass(frozen=True)
class Trial:
    results: Results
    #: The dotted name of the module or method that was measured.
    watched: str
    diverged: bool
    survey: Survey


def run_trial(
    model: Any,
    data: Any,
    monitor: NHLMonitor,
    steps: int,
    options: Mapping[str, Any],
    base: Layout | None,
) -> tuple[Trial, Layout]:
    """Train for `steps` steps, or until the loss diverges. `base` is the smallest model's."""
    counter, guard, motion = _StepCounter(), _Guard(), Motion()
    trainer = _trainer(model, [counter, guard, motion, monitor], steps, options)
    trainer.fit(model, data)
    if counter.steps < steps and not guard.diverged:
        raise ValueError(
            f"Training ended after {counter.steps} of {steps} steps. "
            "Pass a dataloader with at least one batch, and no early stopping."
        )
    path = monitor.state_dict()["path"]
    diverged = guard.diverged or bool(monitor.results.latest.not_finite)
    motion.rewind(model)
    with paths.muted(model):
        layout = read_layout(paths.resolve(model, path), monitor.run.found.probe.chunks[0])
    survey = motion.survey(model, layout, base or layout)
    return Trial(monitor.results, path, diverged, survey), layout


class _StepCounter(Callback):
    """Counts the batches that update the model, where Lightning counts each optimizer's step."""

    def __init__(self) -> None:
        self.steps = self._counted = 0

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if taken := trainer.global_step - self._counted:
            self.steps, self._counted = self.steps + 1, trainer.global_step
            trainer.fit_loop.epoch_loop.max_steps += taken - 1


class _Guard(Callback):
    """Stops a run that diverges, and refuses data that would make every run look as if it did."""

    def __init__(self) -> None:
        self.diverged = False
        self._ceiling: float | None = None
        #: Whether the model has coped with NaN or inf in a batch, as one that masks them does.
        self._copes = False

    def on_train_batch_end(
        self, trainer: Any, module: nn.Module, outputs: Any, batch: Any, index: int
    ) -> None:
        reported = outputs.get("loss") if isinstance(outputs, Mapping) else None
        loss = 0.0 if reported is None else abs(float(reported.mean()))
        if not (self._copes or _is_finite(batch)):
            self._copes = math.isfinite(loss) and _is_finite(list(module.parameters()))
            if not self._copes:
                raise ValueError(
                    f"Batch {index} of the data holds NaN or inf, which reached the loss or the "
                    "weights. That says nothing about the width: remove or fill those values."
                )
        if self._ceiling is None and reported is not None:
            if math.isnan(loss):
                raise ValueError(
                    "The first loss is NaN, so no learning rate is to blame. "
                    "Check the data, the loss and the starting weights."
                )
            self._ceiling = _DIVERGED * max(loss, 1.0)
        if not loss < (self._ceiling or math.inf):
            self.diverged = trainer.should_stop = True


def _is_finite(nested: Any) -> bool:
    leaves = pytree.tree_leaves(dict(nested) if isinstance(nested, Mapping) else nested)
    dense = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return all(tensor.isfinite().all() for tensor in dense)


def _trainer(model: Any, callbacks: list[Any], steps: int, options: Mapping[str, Any]) -> Any:
    for package in (lightning.pytorch, pytorch_lightning):
        if isinstance(model, package.LightningModule):
            break
    else:
        raise TypeError(
            f"`make_module` returned a {type(model).__name__}. Return a LightningModule, "
            "for example `MeanFieldModule(network, lr=...)`."
        )
    settings = {
        "devices": 1,
        "logger": package.loggers.logger.DummyLogger(),
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "limit_val_batches": 0,
        **options,
        "callbacks": [*options.get("callbacks", ()), *callbacks],
    }
    return package.Trainer(max_steps=steps, **{"max_epochs": steps} | settings)
