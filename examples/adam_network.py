"""Find out why a wider MLP needs another Adam rate, and make one rate serve every width."""

from pathlib import Path

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import transfer_init_, transfer_rates_, width_sweep

RATE, WIDTHS = 0.02, (32, 128, 512)
INPUTS = torch.ones(2, 64)


class Classifier(L.LightningModule):
    """PyTorch's defaults, with a rate that was tuned at width 32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), lr=RATE)


torch.manual_seed(0)
BASE = Classifier(32)


class Transferred(Classifier):
    """The same network, with the two calls that its sweep prints."""

    def configure_optimizers(self) -> torch.optim.Adam:
        optimizer = super().configure_optimizers()
        transfer_rates_(optimizer, self, INPUTS, base=BASE)
        return optimizer


def transferred(width: int) -> Transferred:
    model = Transferred(width)
    transfer_init_(model, INPUTS, base=BASE)
    return model


def final_loss(model: Classifier, loader: DataLoader) -> float:
    trainer = L.Trainer(
        max_steps=60,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    with torch.no_grad():
        return float(model.training_step(loader.dataset[:], 0))


def main() -> None:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset((pixels - pixels.mean(0)).float() / 16, labels)
    loader = DataLoader(digits, batch_size=64, shuffle=True, drop_last=True)
    Path("logs").mkdir(exist_ok=True)
    for name, make, steps in (("before", Classifier, 5), ("after", transferred, 60)):
        L.seed_everything(0)
        losses = (f"{final_loss(make(m), loader):.3f} at width {m}" for m in (32, 1024))
        print(f"\n{name}: loss {', '.join(losses)}")
        sweep = width_sweep(make, WIDTHS, loader, steps=steps)
        print(sweep)
        sweep.plot().savefig(f"logs/adam_{name}.png")


if __name__ == "__main__":
    main()
