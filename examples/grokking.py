"""Watch a network memorise its training set, and only much later find the rule.

The task is the parity of three bits among forty. Weight decay slowly removes the large random
start from which the network memorises.
"""

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nhl_lightning import NHLMonitor

BITS, ROWS, WIDTH = 40, 1024, 128


class Parity(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(BITS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        self.net = nn.Sequential(*layers, nn.Linear(WIDTH, 2))
        self.net[0].weight.data *= 6

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.parameters(), lr=1e-2, weight_decay=0.5)


class Narrator(L.Callback):
    """Prints the last hidden layer's verdict whenever it changes."""

    def __init__(self, monitor: NHLMonitor) -> None:
        self.monitor, self.words = monitor, []

    def on_validation_end(self, trainer: L.Trainer, _: L.LightningModule) -> None:
        word = self.monitor.verdicts.get("layer_2")
        if word and [word] != self.words[-1:]:
            self.words.append(word)
            accuracy = trainer.callback_metrics["val_accuracy"]
            print(f"Step {trainer.global_step}: {word}, at {accuracy:.0%} on held-out rows")


def whole_batch(rows: int, repeats: int = 1) -> DataLoader:
    bits = torch.randint(2, (rows, BITS))
    return DataLoader([(2.0 * bits - 1, bits[:, :3].sum(1) % 2)] * repeats, batch_size=None)


def main(seed: int = 0) -> list[str]:
    torch.manual_seed(seed)
    narrator = Narrator(monitor := NHLMonitor())
    trainer = L.Trainer(
        max_steps=1200,
        devices=1,
        callbacks=[monitor, narrator],
        logger=TensorBoardLogger("logs", name="grokking", default_hp_metric=False),
        log_every_n_steps=25,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Parity(), whole_batch(ROWS, repeats=25), whole_batch(512))
    return narrator.words


if __name__ == "__main__":
    main()
