"""A tracker that reuses what it knows of the ops gives what a first reading gives."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from nhl_lightning import LadderError, Tracker, measure, read_ladder
from nhl_lightning.ladder.checks import settle
from nhl_lightning.probe.probe import as_probe
from nhl_lightning.reader import passes, read
from tests import networks
from tests.reader.test_checks import scaling


class Changing(nn.Module):
    """Training may change any of its attributes."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = nn.Linear(5, 9), nn.Linear(9, 7), nn.Linear(9, 7)
        self.act, self.readout = nn.LeakyReLU(0.2), nn.Linear(7, 3)
        self.scale, self.uses_spare = 0.5, False
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        h = (self.spare if self.uses_spare else self.second)(self.act(self.first(x) * self.gain))
        return self.readout(torch.tanh(h * self.scale))


def move(net):
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn_like(weight)


def assert_as_if_read_afresh(tracker, net, inputs, start, step):
    found, expected = tracker.measure(step), measure(net, inputs, baseline=start)
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture
def inspections(monkeypatch):
    calls, inspect = [], passes.plan_of
    monkeypatch.setattr(passes, "plan_of", lambda *a: calls.append(None) or inspect(*a))
    return calls


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (Changing, lambda: torch.randn(12, 5)),
        (networks.Residual, lambda: torch.randn(12, 5)),
        (networks.transformer_block, lambda: torch.randn(12, 6, 8)),
        (networks.mixer, lambda: torch.randn(12, 6, 5)),
    ],
)
def test_ops_that_repeat_are_not_inspected_again(make, inputs, inspections):
    net, inputs = make(), inputs()
    start, tracker = read_ladder(net, inputs), Tracker(net, inputs)
    for step in (1, 2):
        move(net)
        before = len(inspections)
        tracker.measure(step)
        assert len(inspections) == before
    assert_as_if_read_afresh(tracker, net, inputs, start, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "scale", 0.25),
        lambda net: net.gain.fill_(3),
        lambda net: setattr(net.act, "negative_slope", 0.6),
        lambda net: setattr(net, "act", nn.Softplus()),
        lambda net: setattr(net, "uses_spare", True),
        lambda net: setattr(net, "second", nn.Linear(9, 7, bias=False)),
        lambda net: setattr(net.second, "weight", nn.Parameter(torch.randn(9, 7).T)),
        lambda net: net.first.requires_grad_(False),
        lambda net: nn.utils.parametrizations.weight_norm(net.second),
    ],
)
def test_a_change_between_measurements_is_seen(change):
    net, inputs = Changing(), torch.randn(12, 5)
    start, tracker = read_ladder(net, inputs), Tracker(net, inputs)
    tracker.measure(1)
    move(net)
    change(net)
    assert_as_if_read_afresh(tracker, net, inputs, start, 2)


@pytest.mark.parametrize("slope", [0.0, 0.25, 1.0])
def test_a_trained_slope_is_read_each_time(slope):
    net, inputs = Changing(), torch.randn(12, 5)
    net.act = nn.PReLU(init=slope)
    start, tracker = read_ladder(net, inputs), Tracker(net, inputs)
    for step in (1, 2):
        move(net)
        assert_as_if_read_afresh(tracker, net, inputs, start, step)


@pytest.mark.parametrize("part", ["first", "act", "second", "readout"])
def test_the_self_check_still_runs(part, inspections):
    net, factor = Changing(), [1.0]
    net.get_submodule(part).register_forward_hook(lambda *call: scaling(factor[0])(*call))
    tracker = Tracker(net, torch.randn(12, 5))
    tracker.measure(1)
    before, factor[0] = len(inspections), 1.001
    with pytest.raises(LadderError, match="did not give the values"):
        tracker.measure(2)
    assert len(inspections) == before


def test_no_tensor_of_a_pass_is_kept():
    net, seen = networks.Residual(), []
    tracker = Tracker(net, torch.randn(12, 5))
    # Other ops, so that this pass is inspected and remembered.
    net.stem.register_forward_hook(lambda _, __, h: seen.append(weakref.ref(h := h * 1)) or h)
    tracker.measure(1)
    gc.collect()
    assert seen
    assert all(reference() is None for reference in seen)


def test_a_tracker_can_be_pickled_after_it_has_measured():
    tracker = Tracker(Changing(), torch.randn(12, 5))
    expected = tracker.measure(1)
    torch.testing.assert_close(pickle.loads(pickle.dumps(tracker)).measure(2), expected)


def _blocks():
    return networks.Residual([networks.transformer_block() for _ in range(3)])


def test_known_ops_are_checked_only_on_request_and_new_ones_always():
    net, probe, sizes = networks.Residual(), as_probe(torch.randn(12, 5)), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    found = []
    for verify in (False, False, True, False):
        found.append((reading := read(net, probe, verify=verify)).verified)
        settle(reading.checks)
    assert (found, sizes) == ([True, False, True, False], [12, 6, 12, 12, 6, 12])
    assert not reading.checks
    net.blocks[0].act = nn.Tanh()
    assert read(net, probe, verify=False).verified


def test_a_part_that_failed_stays_left_out_until_it_is_checked_again():
    net, probe, factor = networks.Residual(), as_probe(torch.randn(12, 5)), [1.001]
    net.stem.register_forward_hook(lambda *call: scaling(factor[0])(*call))
    for verify, failed in [(True, ["stem"]), (False, ["stem"]), (True, []), (False, [])]:
        assert list(settle(read(net, probe, verify=verify).checks).failed) == failed
        factor[0] = 1.0


@pytest.mark.parametrize("labels", [(12,), (12, 9)], ids=["means", "positions"])
@pytest.mark.parametrize("change", [None, nn.Tanh(), nn.ReLU(inplace=True)], ids=str)
def test_rows_that_are_taken_at_once_are_those_of_a_whole_tape(labels, change):
    net, x, y = _blocks(), torch.randn(12, 9, 5), torch.randint(3, labels)
    tracker = Tracker(net, x, y, probe_size=30, batch_size=5)
    tracker.measure(8)
    move(net)
    net.blocks[1].mlp[1] = change or net.blocks[1].mlp[1]
    for step in (9, 10, 11):
        found = tracker.measure(step)
        expected = Tracker(net, x, y, probe_size=30).measure(1)
        shared = [tag for tag in found if "alignment/" in tag or "scale" in tag or "norm" in tag]
        torch.testing.assert_close([found[t] for t in shared], [expected[t] for t in shared])


def test_a_known_pass_lets_each_blocks_values_go_before_the_next():
    net, seen, alive = _blocks(), [], []
    for block in net.blocks:
        block.mlp[1].register_forward_hook(lambda _, __, h: seen.append(weakref.ref(h)))
    net.head.register_forward_hook(lambda *_: alive.append(sum(r() is not None for r in seen)))
    probe = as_probe(torch.randn(2, 40, 5), rows=10)
    for _ in range(2):
        alive.clear()
        settle(read(net, probe, verify=False).checks)
    assert alive == [0]
