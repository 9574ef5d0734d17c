"""A whole fit with the default monitor, against the same fit without it."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.harness import now, require_same
from benchmarks.workload import batch, mlp
from nhl_lightning import NHLMonitor, mean_field_param_groups


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, groups: list[dict]) -> None:
        super().__init__()
        self.net, self.groups = net, groups

    def training_step(self, rows: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(rows[0]), rows[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.groups)


class Clocked(NHLMonitor):
    """Adds up the time in the monitor's hooks, and what it adds to the step that it listens to.

    Two whole fits differ by several percent on their own, which would drown the monitor's share.
    """

    def __init__(self, **options) -> None:
        super().__init__(**options)
        self._in_hooks, self._since = 0.0, 0.0
        self._steps: list[float] = []

    @property
    def seconds(self) -> float:
        return self._in_hooks + max(0.0, self._steps[0] - median(self._steps))

    @contextmanager
    def _clock(self, device: torch.device) -> Iterator[None]:
        start = now(device)
        yield
        self._since = now(device)
        self._in_hooks += self._since - start

    def on_train_batch_start(self, trainer: L.Trainer, model: L.LightningModule, *rest) -> None:
        with self._clock(model.device):
            super().on_train_batch_start(trainer, model, *rest)

    def on_train_batch_end(self, trainer: L.Trainer, model: L.LightningModule, *rest) -> None:
        self._steps.append(now(model.device) - self._since)
        with self._clock(model.device):
            super().on_train_batch_end(trainer, model, *rest)

    def on_train_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        with self._clock(model.device):
            super().on_train_end(trainer, model)


def whole_fit(width: int, steps: int, device: torch.device) -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    batches = [batch(256, device) for _ in range(100)]
    nets, monitor = [net := mlp(width).to(device), copy.deepcopy(net)], Clocked(strict=True)
    bare = _fit(nets[0], batches, steps, [])
    monitored = _fit(nets[1], batches, steps, [monitor])
    for without, watched in zip(*(net.parameters() for net in nets), strict=True):
        require_same("The monitored fit", watched, without, tolerance=0)
    title = f"fit of {steps} steps, width {width} / no monitor"
    added = monitor.seconds / (monitored - monitor.seconds)
    times = f"{monitored:8.1f} / {bare:7.1f} s, {monitor.seconds:.1f} s in the monitor"
    print(f"{title:<58}{added:>10.1%} added{times}", flush=True)


def _fit(net: nn.Module, batches: list, steps: int, callbacks: list[L.Callback]) -> float:
    device = batches[0][0].device
    model = Classifier(net, mean_field_param_groups(net, batches[0][0], 0.02))
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=device.type,
            devices=1,
            max_steps=steps,
            callbacks=callbacks,
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = now(device)
        trainer.fit(model, DataLoader(batches, batch_size=None))
        return now(device) - start
