"""Train an equilibrium network on scikit-learn's digits, and watch its fixed point learn."""

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor
from nhl_lightning.functional import layer_kernel
from nhl_lightning.limits import equilibrium_kernel
from nhl_lightning.models import EquilibriumNetwork

WIDTH, WEIGHT_STD = 256, 0.6


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = EquilibriumNetwork(64, WIDTH, out_features=10, weight_std=WEIGHT_STD)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.SGD:
        # Training pushes the contraction towards 1, where the loop stops converging. Decay resists.
        return torch.optim.SGD(self.parameters(), lr=0.2, weight_decay=1e-2)


@torch.no_grad()
def distance_from_limit(network: EquilibriumNetwork, x: Tensor) -> float:
    """How far the state's kernel is from that of an untrained network of infinite width."""
    limit = equilibrium_kernel(x, activation="tanh", weight_std=WEIGHT_STD) / WEIGHT_STD**2
    return float((layer_kernel(network.hidden_state(x)) - limit).norm() / limit.norm())


def main() -> None:
    L.seed_everything(0)
    parts = train_test_split(*load_digits(return_X_y=True), test_size=360)
    x, held_x, y, held_y = map(torch.tensor, parts)
    x, held_x = (((pixels - x.mean(0)) / 8).float() for pixels in (x, held_x))

    model = Classifier()
    start = distance_from_limit(model.net, held_x)
    quantities = ["alignment", "drift", "kernel", "contraction", "summary"]
    monitor = NHLMonitor(probe=(held_x, held_y), quantities=quantities)
    trainer = L.Trainer(
        max_epochs=10,
        devices=1,
        callbacks=[monitor],
        logger=TensorBoardLogger("logs", name="equilibrium", default_hp_metric=False),
        log_every_n_steps=23,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True))

    end = distance_from_limit(model.net, held_x)
    accuracy = (model.net(held_x).argmax(1) == held_y).float().mean()
    print(f"\n{monitor.summary}\n")
    print(
        f"Distance from the infinite-width kernel: {start:.2f} at the start, {end:.2f} at the end"
    )
    print(f"Held-out accuracy: {accuracy:.1%}")
    print("To see the panels: tensorboard --logdir logs")


if __name__ == "__main__":
    main()
