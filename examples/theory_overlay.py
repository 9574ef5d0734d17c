"""Train three widths, and lay the infinite-width curves over them in TensorBoard."""

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from nhl_lightning import MeanFieldMLP, MeanFieldModule, NHLMonitor, log_solution, solve_nhl

WIDTHS, LR, STEPS, EVERY = (16, 128, 1024), 0.05, 400, 10


def run_logger(label: str) -> TensorBoardLogger:
    return TensorBoardLogger("logs/overlay", name=label, default_hp_metric=False)


def main() -> None:
    inputs = torch.linspace(-1.5, 1.5, 12)[:, None]
    targets = inputs / 2 + (2.5 * inputs).sin() / 2 + 0.2

    for width in WIDTHS:
        L.seed_everything(0, verbose=False)
        trainer = L.Trainer(
            max_epochs=1,
            devices=1,
            callbacks=[NHLMonitor(probe=(inputs, targets))],
            logger=run_logger(f"width_{width}"),
            log_every_n_steps=EVERY,
            limit_val_batches=0,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        # The flow is the limit of full-batch descent, so every batch is the whole data set.
        batches = DataLoader([(inputs, targets)] * STEPS, batch_size=None)
        trainer.fit(MeanFieldModule(MeanFieldMLP(1, width, activation="tanh"), lr=LR), batches)

    times = [LR * step for step in range(0, STEPS + 1, EVERY)]
    solution = solve_nhl(inputs, targets, times, activation="tanh")
    log_solution(run_logger("infinite_width"), solution, lr=LR)

    print(f"\n{solution}, with an estimated error of {solution.error:.1e}")
    print("To see the curves: tensorboard --logdir logs/overlay")


if __name__ == "__main__":
    main()
