"""Training steps of any shape, and literal values to compare the monitor's with."""

import warnings
from dataclasses import dataclass
from itertools import pairwise

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from nhl_lightning import NHLWarning
from tests import oracle
from tests.runs import trainer

ROWS = 64
X = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
IDS = torch.randint(1, 20, (ROWS, 4), generator=torch.Generator().manual_seed(2))


def mlp(*sizes):
    return nn.Sequential(
        *[m for i, o in pairwise(sizes) for m in (nn.Linear(i, o), nn.Tanh())][:-1]
    )


def classify(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1])


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


class Scripted(L.LightningModule):
    """`step(model, batch)` gives the loss, and `parts` build the submodules from a fixed seed."""

    def __init__(self, step=classify, optimizer=adam, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.optimizer = step, optimizer
        for name, build in (parts or {"net": lambda: mlp(8, 12, 10, 3)}).items():
            setattr(self, name, build())

    def training_step(self, batch, index):
        return self.step(self, batch)

    def configure_optimizers(self):
        return self.optimizer(self)


def batches(make=lambda i: (X[i], Y[i]), rows=ROWS, size=16):
    return DataLoader(range(rows), batch_size=size, collate_fn=lambda i: make(torch.tensor(i)))


@dataclass
class Run:
    trainer: L.Trainer
    numbers: dict
    #: The notices' texts, by kind.
    notices: dict

    def has(self, tag, value):
        return self.numbers[f"nhl_{tag}"] == pytest.approx(value, rel=1e-3, abs=1e-6)


def run(model, loader, *callbacks, resume=None, **options):
    fitting = trainer(*callbacks, **{"log_every_n_steps": 4} | options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NHLWarning)
        fitting.fit(model, loader, ckpt_path=resume)
    notices = {w.message.kind: str(w.message) for w in caught if w.category is NHLWarning}
    return Run(fitting, {t: float(v) for t, v in fitting.callback_metrics.items()}, notices)


def trains_alike(make_model, loader, monitor):
    """Whether the final weights are the same, bit for bit, with and without the monitor."""
    run(plain := make_model(), loader)
    run(watched := make_model(), loader, monitor)
    return all(map(torch.equal, plain.parameters(), watched.parameters()))


def rms(values):
    return float(values.detach().double().square().mean().sqrt())


def alignment(features, targets):
    return oracle.cka(oracle.kernel(features), oracle.target_kernel(targets))


#: Held-out rows of the same task.
NEW = torch.randn(96, 8, generator=torch.Generator().manual_seed(3))
NEW_Y = NEW[:, :3].argmax(1)


class Checked(Scripted):
    """It validates with its training step, on `held_out`: by default, the new rows."""

    def __init__(self, *arguments, held_out=None, **parts):
        super().__init__(*arguments, **parts)
        self.held_out = held_out or batches(lambda i: (NEW[i], NEW_Y[i]), rows=96, size=32)

    def validation_step(self, batch, index, dataloader_idx=0):
        self.step(self, batch)

    test_step = validation_step

    def val_dataloader(self):
        return self.held_out


def curves(monitor):
    """Each tag's values by step, as text, in which NaN equals NaN."""
    return {tag: repr(monitor.history.measured(tag)) for tag in monitor.history}
