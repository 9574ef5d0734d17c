"""Watch a hand-written mean-field MLP learn scikit-learn's digits."""

import shlex
import subprocess
import sys
from contextlib import suppress

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, mean_field_param_groups

WIDTH = 512
HELD_OUT = 360


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, WIDTH)
        self.fc2 = nn.Linear(WIDTH, WIDTH, bias=False)
        self.fc3 = nn.Linear(WIDTH, 10, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu(self.fc1(x))
        h = F.relu(self.fc2(h) / WIDTH)
        return self.fc3(h) / WIDTH


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = MLP()

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = (self.net(x) - F.one_hot(y, 10)).square().sum(1).mean() / 2
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        x, y = batch
        self.log("val_accuracy", (self.net(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(mean_field_param_groups(self.net, torch.ones(2, 64), lr=0.5))


def load() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def train(
    digits: tuple[np.ndarray, np.ndarray] | None = None, **trainer_options: object
) -> tuple[Classifier, NHLMonitor]:
    L.seed_everything(0)
    pixels, labels = digits or load()
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    x = x - x[HELD_OUT:].mean(0)
    loader = DataLoader(TensorDataset(x[HELD_OUT:], y[HELD_OUT:]), batch_size=64, shuffle=True)
    validation = DataLoader(TensorDataset(x[:HELD_OUT], y[:HELD_OUT]), batch_size=HELD_OUT)

    model, monitor = Classifier(), NHLMonitor()
    trainer = L.Trainer(
        max_epochs=30,
        devices=1,
        callbacks=[monitor],
        logger=TensorBoardLogger("logs", name="digits", default_hp_metric=False),
        log_every_n_steps=10,
        enable_checkpointing=False,
        **trainer_options,
    )
    trainer.fit(model, loader, validation)

    accuracy = trainer.callback_metrics["val_accuracy"]
    print(f"\n{monitor.summary}\n\nHeld-out accuracy: {accuracy:.1%}\n")
    return model, monitor


def serve() -> None:
    """Start TensorBoard if a person is watching, and otherwise say how to."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", "logs", "--host", "localhost"]
    if sys.stdout.isatty():
        with suppress(KeyboardInterrupt):
            subprocess.run(command, check=False)
    else:
        print(f"To see the panels: {shlex.join(command)}")


if __name__ == "__main__":
    train()
    serve()
