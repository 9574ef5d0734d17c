"""A whole fit with the default monitor, against the same fit without it.

Two fits, one after the other, differ by several percent on a shared machine, which would drown the
monitor's share. So each has a process of its own, and they take turns of `TURN` steps.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.harness import now
from benchmarks.workload import batch, mlp
from nhl_lightning import NHLMonitor, mean_field_param_groups
from nhl_lightning.tracker.saved_probes import checksum

#: A divisor of Lightning's logging interval. A turn starts with the step that may be measured, so
#: that TensorBoard's writer thread does that step's work within the turn.
TURN = 10


class Fit(NamedTuple):
    #: The wall clock's, in this fit's turns.
    seconds: float
    in_hooks: float
    weights: object


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, groups: list[dict]) -> None:
        super().__init__()
        self.net, self.groups = net, groups

    def training_step(self, rows: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(rows[0]), rows[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, rows: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(rows[0]), rows[1]))

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.groups)


class Turns(L.Callback):
    """Runs only while it has the turn, and adds up that time."""

    def __init__(self, pipe: Connection, device: torch.device) -> None:
        self._pipe, self._device = pipe, device
        self.seconds, self._since = 0.0, 0.0

    def wait(self) -> None:
        self._pipe.send(None)
        self._pipe.recv()
        self._since = now(self._device)

    def stop(self) -> None:
        self.seconds += now(self._device) - self._since

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if (trainer.global_step + 1) % TURN == 0:
            self.stop()
            self.wait()


class Clocked(NHLMonitor):
    """Adds up the time inside every hook that the monitor has."""

    seconds = 0.0
    device: torch.device


def _clocked(hook: Callable[..., None]) -> Callable[..., None]:
    @wraps(hook)
    def timed(self: Clocked, *arguments: Any, **keywords: Any) -> None:
        start = now(self.device)
        hook(self, *arguments, **keywords)
        self.seconds += now(self.device) - start

    return timed


for _name, _hook in vars(NHLMonitor).items():
    if _name.startswith("on_"):
        setattr(Clocked, _name, _clocked(_hook))


def whole_fit(
    width: int, steps: int, device: torch.device, *, validates: bool = False, control: bool = False
) -> None:
    """`control` leaves the monitor out of both fits, to show the method's noise."""
    fits = [(width, steps, device, validates, on) for on in (False, not control)]
    bare, watched = _in_turns(fits)
    if bare.weights != watched.weights:
        raise SystemExit("The monitored fit ended on other weights.")
    kind = "control" if control else "validated fit" if validates else "fit"
    title = f"{kind} of {steps} steps, width {width} / no monitor"
    added, hooks = watched.seconds / bare.seconds - 1, watched.in_hooks / bare.seconds
    times = f"{watched.seconds:8.1f} / {bare.seconds:7.1f} s    {hooks:.2%} in the hooks"
    print(f"{title:<58}{added:>10.2%} added{times}", flush=True)


def _in_turns(fits: list[tuple[Any, ...]]) -> list[Fit]:
    context, pipes = get_context("spawn"), []
    with ExitStack() as stack:
        for settings in fits:
            ours, theirs = context.Pipe()
            process = context.Process(target=_fit, args=(theirs, *settings))
            process.start()
            stack.callback(process.join)
            pipes.append(stack.enter_context(ours))
            theirs.close()
        results = [pipe.recv() for pipe in pipes]
        while None in results:
            for index, pipe in enumerate(pipes):
                pipe.send(None)
                results[index] = pipe.recv()
        return results


def _fit(
    pipe: Connection, width: int, steps: int, device: torch.device, validates: bool, watched: bool
) -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    net, batches = mlp(width).to(device), [batch(256, device) for _ in range(100)]
    model = Classifier(net, mean_field_param_groups(net, batches[0][0], 0.02))
    held_out = DataLoader([batch(256, device) for _ in range(4)], batch_size=None)
    turns, monitor = Turns(pipe, device), Clocked(strict=True)
    monitor.device = device
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator=device.type,
            devices=1,
            max_steps=steps,
            callbacks=[turns, *[monitor] * watched],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        turns.wait()
        trainer.fit(model, DataLoader(batches, batch_size=None), held_out if validates else None)
        turns.stop()
    pipe.send(Fit(turns.seconds, monitor.seconds, checksum(list(net.parameters()))))
