"""Find out why a mean-field MLP learns no features, and fix it."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, mean_field_param_groups, width_sweep

HELD_OUT, RATE, WIDTHS = 360, 0.5, (32, 128, 512)


class Classifier(L.LightningModule):
    """Later layers average over their inputs, and plain SGD gives every layer the same rate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, width)
        self.fc2 = nn.Linear(width, width, bias=False)
        self.fc3 = nn.Linear(width, 10, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu(self.fc1(x))
        h = F.relu(self.fc2(h) / self.fc2.in_features)
        return self.fc3(h) / self.fc3.in_features

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=RATE)


class FixedClassifier(Classifier):
    """The same network, with each layer's rate scaled to its width."""

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(mean_field_param_groups(self, torch.ones(2, 64), lr=RATE))


def examine(name: str, make: type[Classifier], loader: DataLoader, held_out: TensorDataset) -> None:
    """Train at one width under the monitor, then sweep the width."""
    model, (x, y) = make(256), held_out.tensors
    trainer = L.Trainer(
        max_steps=200,
        devices=1,
        callbacks=[NHLMonitor(held_out=(x, y))],
        logger=L.pytorch.loggers.TensorBoardLogger("logs", name=name, default_hp_metric=False),
        log_every_n_steps=20,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    print(f"\n{name}: held-out accuracy {(model(x).argmax(1) == y).float().mean():.1%}")
    for tag, value in trainer.callback_metrics.items():
        if tag.startswith(("nhl_drift/", "nhl_alignment/")):
            print(f"  {tag}: {value:.3g}")

    sweep = width_sweep(make, WIDTHS, loader, steps=50)
    print(sweep)
    sweep.plot().savefig(f"logs/{name}/sweep.png")


def main() -> None:
    L.seed_everything(0)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    x = x - x[HELD_OUT:].mean(0)
    loader = DataLoader(TensorDataset(x[HELD_OUT:], y[HELD_OUT:]), batch_size=64, shuffle=True)
    held_out = TensorDataset(x[:HELD_OUT], y[:HELD_OUT])
    examine("before", Classifier, loader, held_out)
    examine("after", FixedClassifier, loader, held_out)
    print("\nTo compare the two runs: tensorboard --logdir logs")


if __name__ == "__main__":
    main()
