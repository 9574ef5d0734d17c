"""Arguments that do not simply list their samples first, in `measure` and in a fit."""

import copy
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from nhl_lightning import NHLMonitor, Tracker, measure
from tests.networks import Net
from tests.reader.test_rows import WIDTH, assert_alignments, layer, tanhs

BATCH = 8


@dataclass
class Inputs:
    values: torch.Tensor
    scale: float


class Learner(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        *inputs, labels = batch
        return F.cross_entropy(self.net(*inputs).flatten(0, -2), labels.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def everywhere(net, make, samples=4 * BATCH):
    """The numbers of a fit, a tracker and `measure`. `make` gives some rows' (*inputs, labels)."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    monitor = NHLMonitor(probe_size=8192, strict=True)
    trainer = L.Trainer(
        max_epochs=1, accelerator="cpu", callbacks=[monitor], enable_checkpointing=False, **quiet
    )
    trainer.fit(Learner(net), DataLoader(range(samples), BATCH, collate_fn=make))
    yield trainer.callback_metrics, slice(None)
    *inputs, labels = make(slice(BATCH))
    yield measure(net, tuple(inputs), labels), slice(BATCH)
    yield Tracker(net, tuple(inputs), labels, batch_size=3).measure(1), slice(BATCH)


@pytest.mark.parametrize(("length", "outputs"), [(5, "each"), (8, "each"), (8, "flat"), (8, "one")])
def test_positions_first(length, outputs):
    def forward(s, x):
        logits = s.head(s.block(x))
        return {"each": logits, "flat": logits.flatten(0, 1), "one": logits.mean(0)}[outputs]

    block = nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, nn.Tanh())
    net, x = Net(forward, block=block, head=nn.Linear(WIDTH, 3)), torch.randn(length, 32, WIDTH)
    y = torch.randint(3, (1 if outputs == "one" else length, 32))
    for found, rows in everywhere(net, lambda i: (x[:, i], y[:, i].squeeze(0))):
        features = tanhs(net, x[:, rows])[0]
        features = features.mean(0, keepdim=True) if outputs == "one" else features
        assert_alignments({k: v for k, v in found.items() if "layer_" in k}, (features, y[:, rows]))


def test_outputs_with_their_positions_first_and_as_many_of_them_as_samples():
    layers = {"first": layer(), "head": nn.Linear(WIDTH, 3)}
    net = Net(lambda s, x: s.head(s.first(x).cumsum(1)).transpose(0, 1), **layers)
    x, y = torch.randn(32, BATCH, WIDTH), torch.randint(3, (32, BATCH))
    found, _ = next(everywhere(net, lambda i: (x[i], y[i].T)))
    assert_alignments(found, (tanhs(net, x)[0], y))


def test_a_shared_table_as_long_as_the_batch():
    layers = {"first": layer(), "head": nn.Linear(WIDTH, 3)}
    net = Net(lambda s, x, table: s.head(s.first(x + table).mean(1)), **layers)
    x, table, y = torch.randn(32, BATCH, WIDTH), torch.randn(BATCH, WIDTH), torch.arange(32) % 3
    for found, rows in everywhere(net, lambda i: (x[i], table, y[i])):
        assert_alignments(found, (tanhs(net, x[rows], table)[0].mean(1), y[rows]))


def test_a_dataclass():
    def forward(s, inputs):
        assert type(inputs) is Inputs
        return s.head(s.first(inputs.values * inputs.scale))

    net = Net(forward, first=layer(), head=nn.Linear(WIDTH, 3))
    x, y = torch.randn(32, WIDTH), torch.arange(32) % 3
    for found, rows in everywhere(net, lambda i: (Inputs(x[i], 2.0), y[i])):
        assert_alignments(found, (copy.deepcopy(net.first)(2 * x[rows]), y[rows]))
