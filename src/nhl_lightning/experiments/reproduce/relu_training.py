"""One run of the paper's second experiment, through Lightning with the monitor."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning.callbacks import NHLMonitor
from nhl_lightning.experiments.quiet import quiet
from nhl_lightning.experiments.reproduce import seeded
from nhl_lightning.ladder import Ladder
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.models.module import MeanFieldModule
from nhl_lightning.reader import read_ladder

ROWS, GRID, POINTS = 20, 200, 50


@dataclass(frozen=True)
class Setting:
    name: str
    #: The left end of the inputs' interval, which is 2π long.
    low: float
    rate: float

    @property
    def grid(self) -> Tensor:
        """Whole periods, without the right end, so that a Fourier transform applies."""
        return self.low + 2 * math.pi * torch.arange(GRID)[:, None] / GRID


@dataclass(frozen=True)
class Training:
    inputs: Tensor
    #: By tag, at `POINTS` + 1 evenly spaced times.
    curves: dict[str, Tensor]
    #: On the training rows.
    before: Ladder
    after: Ladder
    #: After training, on the grid.
    on_grid: Ladder


def target(inputs: Tensor) -> Tensor:
    return (2 * inputs).sin()


def train(setting: Setting, width: int, duration: float, seed: int) -> Training:
    """A seed gives the same network and the same points, shifted, in either setting."""
    every, grid = round(duration / setting.rate / POINTS), setting.grid
    with seeded(seed), quiet():
        # A deprecation inside Lightning, which would be repeated for every seed.
        warnings.filterwarnings("ignore", ".*LeafSpec")
        inputs = setting.low + 2 * math.pi * torch.rand(ROWS, 1)
        network = MeanFieldMLP(1, width)
        before, logger = read_ladder(network, inputs), _Memory()
        monitor = NHLMonitor(
            (grid, target(grid)),
            every_n_steps=every,
            quantities=["alignment", "drift"],
            strict=True,
        )
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=logger,
            log_every_n_steps=every,
            callbacks=[monitor, _Errors({"train_mse": inputs, "test_mse": grid}, every)],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            limit_val_batches=0,
        )
        # One long epoch of full batches: starting an epoch costs more than a step.
        batches = inputs.expand(every * POINTS, -1, -1)
        loader = DataLoader(TensorDataset(batches, target(batches)), batch_size=None)
        trainer.fit(MeanFieldModule(network, lr=setting.rate), loader)
    curves = {tag: torch.tensor(list(values.values())) for tag, values in logger.values.items()}
    return Training(
        inputs, curves, before, read_ladder(network, inputs), read_ladder(network, grid)
    )


class _Errors(Callback):
    """Log the mean squared error on each set of inputs, at the monitor's steps."""

    def __init__(self, sets: Mapping[str, Tensor], every: int) -> None:
        self._sets, self._every = sets, every

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_batch_end(trainer, pl_module)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step % self._every == 0:
            errors = {
                tag: (pl_module(x) - target(x)).square().mean() for tag, x in self._sets.items()
            }
            trainer.logger.log_metrics(errors, trainer.global_step)


class _Memory(Logger):
    """Keeps the monitor's scalars and the errors, by tag and step."""

    name, version = "memory", 0

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, dict[int | None, float]] = defaultdict(dict)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for tag, value in metrics.items():
            if tag.startswith("nhl_") or tag.endswith("_mse"):
                self.values[tag][step] = float(value)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The reproduction records its own settings."""
