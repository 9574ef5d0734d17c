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
from nhl_lightning.experiments.weights import Stored
from nhl_lightning.probe.modules import Modules
from nhl_lightning.rates.optimizers import kind_of
from nhl_lightning.results import Results
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.subject import groups_of, named_parameters

# A loss this many times its start has diverged, even if dead neurons bring it back.
_DIVERGED = 1e4


@dataclass(frozen=True)
class Trial:
    results: Results
    #: The dotted name of the module or method that was measured.
    watched: str
    diverged: bool
    #: By a weight layer's name, where the LightningModule keeps its trained weight.
    stored: dict[str, Stored]


def run_trial(
    model: Any, data: Any, monitor: NHLMonitor, steps: int, options: Mapping[str, Any]
) -> Trial:
    """Train for `steps` steps, or until the loss diverges."""
    counter, guard = _StepCounter(), _Guard()
    trainer = _trainer(model, [counter, guard, monitor], steps, options)
    trainer.fit(model, data)
    if counter.steps < steps and not guard.diverged:
        raise ValueError(
            f"Training ended after {counter.steps} of {steps} steps. "
            "Pass a dataloader with at least one batch, and no early stopping."
        )
    path = monitor.state_dict()["path"]
    stored = _stored(model, Modules(paths.resolve(model, path)), trainer.optimizers)
    diverged = guard.diverged or bool(monitor.results.latest.not_finite)
    return Trial(monitor.results, path, diverged, stored)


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


def _stored(model: nn.Module, watched: Modules, optimizers: list[Any]) -> dict[str, Stored]:
    groups = groups_of(optimizers)
    tables = {m.weight for m in watched.all if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    found: dict[str, Stored] = {}
    for name, parameter in named_parameters(model).items():
        if parameter in groups and parameter in watched.tensors:
            optimizer, group = groups[parameter]
            kind, decays = kind_of(optimizer, group), bool(group.get("weight_decay"))
            found[watched.layer_name([parameter])] = Stored(name, kind, decays, parameter in tables)
    return found
