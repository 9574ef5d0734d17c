"""A whole fit with the default monitor, against the same fit without it."""

import copy
import logging
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.harness import now, require_same
from benchmarks.workload import batch, mlp
from nhl_lightning import NHLMonitor, mean_field_param_groups

_STEPS_A_TURN = 5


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


class Turns(L.Callback):
    """Runs one of two fits at a time, a few steps each, and counts only its own turns."""

    def __init__(self, mine: Semaphore, theirs: Semaphore, device: torch.device) -> None:
        self.mine, self.theirs, self.device, self.seconds = mine, theirs, device, 0.0

    def begin(self) -> None:
        self.mine.acquire()
        self.seconds -= now(self.device)

    def end(self) -> None:
        self.seconds += now(self.device)
        self.theirs.release()

    def on_train_batch_start(self, trainer: L.Trainer, *_: object) -> None:
        if trainer.global_step % _STEPS_A_TURN == 0:
            self.end()
            self.begin()


def whole_fit(width: int, steps: int, device: torch.device) -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    batches = [batch(256, device) for _ in range(100)]
    nets = [net := mlp(width).to(device), copy.deepcopy(net)]
    tokens = Semaphore(1), Semaphore(0)
    turns = Turns(*tokens, device), Turns(*tokens[::-1], device)
    models = [Classifier(net, mean_field_param_groups(net, batches[0][0], 0.02)) for net in nets]

    def fit(model: Classifier, turn: Turns, monitors: list[NHLMonitor]) -> None:
        turn.begin()
        try:
            with tempfile.TemporaryDirectory() as folder:
                L.Trainer(
                    accelerator=device.type,
                    devices=1,
                    max_steps=steps,
                    callbacks=[turn, *monitors],
                    logger=TensorBoardLogger(folder),
                    enable_checkpointing=False,
                    enable_progress_bar=False,
                    enable_model_summary=False,
                ).fit(model, DataLoader(batches, batch_size=None))
        finally:
            turn.end()
            # So that the other fit never waits for one that has stopped.
            turn.theirs.release(steps)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, models, turns, [[], [NHLMonitor(strict=True)]]))
    for without, watched in zip(*(net.parameters() for net in nets), strict=True):
        require_same("The monitored fit", watched, without, tolerance=0)
    bare, monitored = (turn.seconds for turn in turns)
    title, added = f"fit of {steps} steps, width {width} / no monitor", monitored / bare - 1
    print(f"{title:<58}{added:>10.1%} added{monitored:8.1f} / {bare:7.1f} s", flush=True)
