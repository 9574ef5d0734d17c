"""`measure` and `read_ladder`, also on models that use the CPU too."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nhl_lightning import MeanFieldMLP, Tracker, measure, read_ladder
from tests import networks, oracle
from tests.runs import MLP, data


def test_ladders_and_values_stay_on_the_device(second_device):
    (x, y), net = data(), MLP()
    expected = oracle.scalars(x, y, *net.mean_field(), net.mean_field())
    ladder = read_ladder(net.to(second_device), x.numpy())
    found = measure(net, x, y, baseline=ladder)
    assert {t.device for t in (*ladder.activations, *found.values())} == {second_device}
    oracle.assert_scalars(found, expected)


def test_tf32_reaches_no_value(second_device, restored_precision):
    net, (x, y) = MeanFieldMLP(5, 512, depth=5).to(second_device), data(256)
    exact, outputs = measure(net, x, y), net(x.to(second_device))
    torch.set_float32_matmul_precision("high")
    if torch.equal(net(x.to(second_device)), outputs):
        assert second_device.type == "cuda"
        pytest.skip("this card has no TF32")
    found = measure(net, x, y)
    assert {tag: float(v) for tag, v in found.items()} == {t: float(v) for t, v in exact.items()}
    expected = oracle.scalars(x, y, list(net.weights), list(net.biases))
    for layer in range(1, 5):
        tag = f"nhl_alignment/layer_{layer}"
        assert abs(float(found[tag]) - expected[tag]) < 1e-3


def test_a_convolution_in_front_is_not_rounded(second_device):
    front, (x, _) = nn.Conv1d(64, 64, 3), data()
    net = nn.Sequential(front, nn.Flatten(), nn.Linear(64 * 3, 12), nn.ReLU(), nn.Linear(12, 3))
    x = torch.randn(len(x), 64, 5)
    expected = copy.deepcopy(net).double()(x.double())
    oracle.assert_close(read_ladder(net.to(second_device), x).outputs, expected)


class CPUOutputs(MLP):
    def forward(self, x):
        return super().forward(x).cpu()


class Split(MLP):
    """Each layer runs where its weights are."""

    def forward(self, x):
        h = F.relu(self.fc1(x.to(self.fc1.weight.device)))
        h = F.relu(self.fc2(h.to(self.fc2.weight.device)) / self.widths[0])
        return self.fc3(h.to(self.fc3.weight.device)) / self.widths[1]


class BroadcastAndSum(MLP):
    def forward(self, x):
        h = F.relu(self.fc1(x))
        scale = torch.tensor(1 / self.widths[0])
        h = F.relu((h[:, None] * self.fc2.weight * scale).sum(2) + self.fc2.bias * scale)
        return self.fc3(h) / self.widths[1]


@pytest.mark.parametrize(
    ("kind", "placed"),
    [
        (CPUOutputs, "fc1 fc2 fc3"),
        (Split, "fc1"),
        (Split, "fc2 fc3"),
        (BroadcastAndSum, "fc1 fc2 fc3"),
    ],
)
def test_a_model_that_uses_both_devices(second_device, kind, placed):
    net, (x, y) = kind(), data()
    start = net.mean_field()
    for name in placed.split():
        getattr(net, name).to(second_device)
    baseline = read_ladder(net, x)
    for parameter in net.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    expected = oracle.scalars(x, y, *net.mean_field(), start)
    oracle.assert_scalars(measure(net, x, y, baseline=baseline), expected)


def _recurrent(kind):
    layers = {"rnn": kind(5, 7, 2, batch_first=True), "head": nn.Linear(7, 3)}
    return networks.Net(lambda s, x: s.head(s.rnn(x)[0][:, -1]), **layers)


def _normed():
    norm = nn.RMSNorm(5)
    norm.weight.data.uniform_(1, 3)
    return nn.Sequential(norm, nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))


def _attending():
    block = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    return networks.Residual([block, networks.Block(8, 11, "rms")], pools=True)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (_normed, torch.float32),
        (partial(_recurrent, nn.GRU), torch.float32),
        (partial(_recurrent, nn.LSTM), torch.float32),
        (_attending, torch.float32),
        (_attending, torch.float16),
        (_normed, torch.bfloat16),
    ],
    ids=["RMSNorm", "GRU", "LSTM", "attention", "attention in float16", "RMSNorm in bfloat16"],
)
def test_a_model_has_the_cpus_tags_and_numbers(second_device, make, dtype):
    net, x, y = make().to(dtype), torch.randn(24, 4, 5).to(dtype), torch.arange(24) % 3
    expected = {tag: float(value) for tag, value in measure(net, x, y).items()}
    oracle.assert_scalars(measure(net.to(second_device), x, y), expected)


def test_padding_and_moved_rows_on_the_device(second_device):
    net, (ids, mask), order = networks.Text(), networks.text(), torch.randperm(7)
    model = networks.Net(lambda s, x: s.net(x, x != 0)[:, order.to(x.device)], net=net)
    expected = {tag: float(value) for tag, value in measure(model, ids * mask, ids % 3).items()}
    tracker = Tracker(model.to(second_device), ids * mask, ids % 3, batch_size=4)
    for step in (4, 5):
        found = tracker.measure(step)
        oracle.assert_scalars({tag: found[tag] for tag in expected}, expected)
