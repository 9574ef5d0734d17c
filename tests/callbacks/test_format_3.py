"""Never write these files again: they stand for what users have stored."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, Tracker
from nhl_lightning.cli import main
from nhl_lightning.functional import score
from tests import oracle
from tests.callbacks.test_checkpoints import FIXTURES
from tests.runs import MLP, Resumable, Validated, data, trainer

PROBE, NEW = [values[:36] for values in data()], data(96, seed=2)
#: The probe is full at step 5, and validation first runs at step 6.
NAMES = ["filling", "waiting", "full", "inside"]


@pytest.fixture
def stored():
    return Path(shutil.copytree(FIXTURES / "format_3", "stored"))


def first_weights():
    model, old = Validated(), torch.load(FIXTURES / "format_1_filling.ckpt")
    model.load_state_dict(old["callbacks"]["NHLMonitor[nhl]"]["start_weights"])
    return model.net


def assert_measures(history, step, net):
    first = first_weights()
    expected = oracle.scalars(*PROBE, *net.mean_field(), first.mean_field())
    oracle.assert_scalars({tag: history.measured(tag)[step] for tag in expected}, expected)
    for at, own in ((0, first), (step, net)):
        found = history.measured("nhl_score_held_out/layer_1")[at]
        assert found == pytest.approx(score(own.fc1(NEW[0]).relu(), NEW[1]).item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Be aware that when using")
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_resumes(stored, name):
    monitor = NHLMonitor(probe_size=36, quantities="all", keep_kernels=True, strict=True)
    model, rows = Validated(), DataLoader(TensorDataset(*NEW), 32)
    resumed = trainer(monitor, max_steps=12, log_every_n_steps=1)
    resumed.fit(model, Resumable(), rows, ckpt_path=stored / f"{name}.ckpt")
    assert_measures(monitor.history, 12, model.net)
    assert monitor.history.steps == [0, *range(5, 13)]


@pytest.mark.parametrize("name", ["full", "inside"])
def test_a_checkpoint_opens_whole(stored, name):
    path = stored / f"{name}.ckpt"
    if name == "inside":
        path = shutil.copy(path, "alone.ckpt")
    model = Validated.load_from_checkpoint(path)
    tracker = Tracker.from_checkpoint(path, model)
    assert_measures(tracker.history, 8, model.net)
    tracker.measure(64)
    assert_measures(tracker.history, 64, model.net)
    kernel = oracle.kernel(first_weights().fc1(PROBE[0]).relu().detach())
    assert tracker.history.kernels("layer_1")[0].numpy() == pytest.approx(kernel, abs=1e-4)
    main(["report", str(path), "--out", "out"])
    assert "Watching `net`" in Path("out/summary.md").read_text()


def test_a_trackers_state(stored):
    saved, net = torch.load(stored / "tracker.pt"), MLP()
    net.load_state_dict(saved["net"])
    tracker = Tracker(net, *PROBE, quantities="all")
    tracker.load_state_dict(saved["tracker"])
    tracker.measure(16)
    for step in (8, 16):
        assert_measures(tracker.history, step, net)
