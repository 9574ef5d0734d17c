"""Small Lightning runs, and reading back what they logged."""

import copy
import warnings
from collections import defaultdict
from contextlib import contextmanager

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from tensorboard.backend.event_processing import event_accumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests import oracle


class MLP(nn.Module):
    """As a researcher writes it."""

    def __init__(self, widths=(12, 9)):
        super().__init__()
        self.widths = widths
        self.fc1, self.fc2 = nn.Linear(5, widths[0]), nn.Linear(*widths)
        self.fc3 = nn.Linear(widths[1], 3)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        h = F.relu(self.fc1(x))
        h = F.relu(self.fc2(h) / self.widths[0])
        return self.fc3(h) / self.widths[1]

    def mean_field(self):
        weights = [
            fc.weight.detach().cpu().double().clone() for fc in (self.fc1, self.fc2, self.fc3)
        ]
        b1, b2 = (fc.bias.detach().cpu().double().clone() for fc in (self.fc1, self.fc2))
        return weights, [b1, b2 / self.widths[0]]


class Steps:
    """A LightningModule's methods, for either of Lightning's packages. It has no `forward`."""

    def __init__(self, net=None):
        super().__init__()
        self.net = MLP() if net is None else net

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


class Model(Steps, L.LightningModule):
    pass


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def data(rows=48, seed=1):
    x = torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def loader(rows=48, batch_size=8, **options):
    return DataLoader(TensorDataset(*data(rows)), batch_size=batch_size, **options)


class Resumable:
    """Batches, by default the six of `loader()`, from where a checkpoint left off."""

    def __init__(self, batches=None):
        self.batches, self.position = batches or list(loader()), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Memory(Logger):
    """Keeps each tag's (step, value) pairs, in the order in which they came."""

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.points = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.points[tag].append((step, value))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def steps(self, tag="nhl_drift/layer_1"):
        return [step for step, _ in self.points.get(tag, [])]

    def at(self, step, prefix="nhl_"):
        found = {tag: dict(points) for tag, points in self.points.items() if tag.startswith(prefix)}
        return {tag: points[step] for tag, points in found.items()}


def trainer(*callbacks, package=L, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": Memory(),
        "log_every_n_steps": 2,
        "max_epochs": -1 if "max_steps" in options else 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(model, *callbacks, batches=None, ckpt_path=None, **options):
    """Returns the Trainer."""
    run = trainer(*callbacks, **options)
    run.fit(model, loader() if batches is None else batches, ckpt_path=ckpt_path)
    return run


class Weights(L.Callback):
    """The mean-field weights of `net` before training and after each batch."""

    def __init__(self):
        self.after = []

    def on_train_start(self, trainer, pl_module):
        self.after.append(pl_module.net.mean_field())

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.after.append(pl_module.net.mean_field())

    def expected(self, probe, batches, **options):
        return oracle.scalars(*probe, *self.after[batches], start=self.after[0], **options)


def assert_start_and_end(model, run_it, probe, tolerance=1e-4):
    """`run_it(model)` fits and returns the Trainer; both ends must match the oracle."""
    start = copy.deepcopy(model.net).mean_field()
    logger = run_it(model).logger
    for step, now in ((0, start), (logger.steps()[-1], model.net.mean_field())):
        oracle.assert_scalars(logger.at(step), oracle.scalars(*probe, *now, start), tolerance)
    return logger


@contextmanager
def notices():
    """The monitor's warnings, listed once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "NHLMonitor")
        yield texts
    texts += [str(warning.message) for warning in caught]


def events(folder):
    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(folder), everything).Reload()
