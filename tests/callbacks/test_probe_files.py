"""The user's data stays out of checkpoints, in files beside them."""

import shutil
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from nhl_lightning import NHLMonitor, Tracker
from nhl_lightning._compat.dispatch import pytree
from nhl_lightning.cli import main
from tests.steps import Checked, Scripted, X, Y, batches, classify, curves, mlp, run

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when")


def every_step(folder="run"):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def files(folder="run", piece="*"):
    return sorted(Path(folder).glob(f"nhl-training-data-{piece}-*"))


def tensors_in(path):
    leaves = pytree.tree_leaves(torch.load(path, weights_only=True))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def monitor(**options):
    return NHLMonitor(quantities="all", keep_kernels=True, **options)


def test_no_checkpoint_holds_a_byte_of_the_rows_or_of_the_starting_values():
    run(Checked(), batches(), monitor(), every_step())
    secrets = [t for path in files() for t in tensors_in(path) if t.nbytes >= 32]
    start = Checked().net
    for values in (X, Y, start[0](X), start[0].weight):
        assert any(t.shape == values.shape and t.allclose(values) for t in secrets)
    assert files(piece="held-out") and files(piece="kernels")
    checkpoints = sorted(Path("run").glob("*.ckpt"))
    assert len(checkpoints) == 8
    for content in map(Path.read_bytes, checkpoints):
        for values in (tensor.flatten()[-8:] for tensor in secrets):
            assert len(values.unique()) < 3 or values.numpy().tobytes() not in content


def test_files_are_written_once_and_only_with_a_checkpoint():
    run(Scripted(), batches(), NHLMonitor())
    run(Scripted(), batches(), NHLMonitor(save_probe=False), every_step("none"))
    run(Scripted(), batches(), NHLMonitor(save_probe=True), every_step("inside"))
    assert not list(Path().rglob("nhl-training-data*"))
    run(Scripted(), batches(size=64), NHLMonitor(), every_step(), max_epochs=3)
    stamps = {path: path.stat().st_mtime_ns for path in files()}
    assert [len(files(piece=piece)) for piece in ("rows", "start", "*")] == [1, 1, 2]
    run(
        Scripted(),
        batches(size=64),
        NHLMonitor(),
        every_step(),
        resume="run/step=2.ckpt",
        max_epochs=5,
    )
    assert {path: path.stat().st_mtime_ns for path in files()} == stamps


@pytest.mark.parametrize("moved", ["the folder", "the checkpoint"])
def test_a_resume_finds_them_beside_the_checkpoint_or_where_they_were_written(moved):
    run(Checked(), batches(), unbroken := monitor(), every_step())
    if moved == "the folder":
        shutil.move("run", "copy")
    else:
        Path("copy").mkdir()
        shutil.move("run/step=4.ckpt", "copy")
    done = run(Checked(), batches(), resumed := monitor(), resume="copy/step=4.ckpt")
    assert (curves(resumed), done.notices) == (curves(unbroken), {})
    for step, kernel in unbroken.history.kernels("layer_2").items():
        assert resumed.history.kernels("layer_2")[step].equal(kernel)


def test_two_runs_share_a_folder_on_other_storage(tmp_path):
    folder, models = f"memory://{tmp_path.name}", [Scripted(), Scripted()]
    results = [
        run(model, batches(rows=rows), NHLMonitor(), ModelCheckpoint(folder, f"run_{rows}"))
        for model, rows in zip(models, (64, 32), strict=True)
    ]
    for model, rows, done in zip(models, (64, 32), results, strict=True):
        tracker = Tracker.from_checkpoint(f"{folder}/run_{rows}.ckpt", model)
        assert done.has("drift/layer_2", float(tracker.measure(9)["nhl_drift/layer_2"]))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(X[0].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:200]),
        lambda path: torch.save({"inputs": -X, "targets": Y, "sampling": {}}, path),
    ],
    ids=["missing", "one bit", "cut short", "foreign"],
)
def test_a_bad_file_costs_only_the_baseline(harm):
    model = Scripted()
    run(model, batches(), first := NHLMonitor(), ModelCheckpoint("run", "last"), max_epochs=1)
    harm(*files(piece="rows"))
    with pytest.raises(ValueError, match="probe files are missing or damaged"):
        Tracker.from_checkpoint("run/last.ckpt", model)
    start = model.net[0](X)
    done = run(model, batches(), second := NHLMonitor(), resume="run/last.ckpt")
    assert list(done.notices) == ["moved"] and "step 4" in done.notices["moved"]
    assert second.history["nhl_drift/layer_1"][:2] == first.history["nhl_drift/layer_1"]
    assert done.has(
        "drift/layer_1", float((model.net[0](X) - start).detach().square().mean().sqrt())
    )


def test_a_damaged_file_is_written_again_and_lost_kernels_cost_no_baseline():
    run(Scripted(), batches(), monitor(), saver := ModelCheckpoint("run"), max_epochs=1)
    flip_a_bit(*files(piece="rows"))
    run(Scripted(), batches(), monitor(), ModelCheckpoint("run"), max_epochs=1)
    files(piece="kernels")[0].unlink()
    done = run(Scripted(), batches(), monitor(), resume=saver.best_model_path)
    assert list(done.notices) == ["kernels"]


def test_a_folder_that_cannot_be_written_gets_a_notice(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.mv", full, raising=False)
    done = run(Scripted(), batches(), monitor := NHLMonitor())
    with pytest.warns(UserWarning, match="could not be written"):
        monitor.on_save_checkpoint(done.trainer, None, {"callbacks": {}})
    assert not list(Path().rglob("nhl-training-data*"))


def test_a_checkpoint_cannot_send_the_search_to_other_storage(tmp_path):
    saver = ModelCheckpoint(f"memory://{tmp_path.name}", "last")
    done = run(model := Scripted(), batches(), NHLMonitor(), saver)
    done.trainer.save_checkpoint("local.ckpt")
    with pytest.raises(ValueError, match="probe files are missing"):
        Tracker.from_checkpoint("local.ckpt", model)


class Pair(NamedTuple):
    gain: float


@dataclass(frozen=True)
class Options:
    gain: float


class Optioned(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layers, self.read = mlp(8, 12, 3), read

    def forward(self, x, options):
        return self.layers(x * self.read(options))


@pytest.mark.parametrize(
    ("options", "read"),
    [
        (np.float32(2), float),
        (deque([2.0]), lambda options: options.copy().popleft()),
        ({np.int64(0): 2.0}, lambda options: options[0]),
        (OrderedDict(gain=np.float64(2)), lambda options: options["gain"]),
        (defaultdict(lambda: 2.0), lambda options: options["gain"]),
        (Pair(2.0), lambda options: isinstance(options, Pair) and options.gain),
        (Options(2.0), lambda options: isinstance(options, Options) and options.gain),
        ((1, [2.0, None, "a", torch.float32]), lambda options: options[1][0]),
    ],
)
@pytest.mark.parametrize("given", [False, True])
def test_any_arguments_load_safely_and_resume(options, read, given):
    def parts():
        step = lambda m, batch: F.cross_entropy(m.net(batch[0], options), batch[1])  # noqa: E731
        probe = ((X, options), Y) if given else None
        named = NHLMonitor(probe, name=np.str_("nhl"), save_probe=True)
        return Scripted(step, net=lambda: Optioned(read)), batches(), named

    run(*parts(), max_epochs=1).trainer.save_checkpoint("first.ckpt")
    torch.load("first.ckpt", weights_only=True)
    done = run(*parts(), resume="first.ckpt")
    assert (done.numbers, done.notices) == (pytest.approx(run(*parts()).numbers, 1e-4), {})


def test_an_argument_that_no_file_can_hold_costs_only_the_baseline():
    def parts():
        step = lambda m, batch: F.cross_entropy(m.net(batch[0], 1.0), batch[1])  # noqa: E731
        probe = ((X, Namespace()), Y)
        return Scripted(step, net=lambda: Optioned(bool)), batches(), NHLMonitor(probe)

    run(*parts(), max_epochs=1).trainer.save_checkpoint("first.ckpt")
    assert list(run(*parts(), resume="first.ckpt").notices) == ["moved"]


@pytest.mark.parametrize("inside", ["meta.pt", "checkpoint/mp_rank_00_model_states.pt"])
def test_a_sharded_checkpoint_is_a_folder(inside):
    done = run(model := Scripted(), batches(), NHLMonitor(), ModelCheckpoint("run", "whole"))
    (target := Path("run/sharded.ckpt", inside)).parent.mkdir(parents=True)
    Path("run/whole.ckpt").rename(target)
    shutil.move("run", "copy")
    for path in ("copy/sharded.ckpt", "copy"):
        found = Tracker.from_checkpoint(path, model).measure(9)
        assert done.has("drift/layer_1", float(found["nhl_drift/layer_1"]))


def test_a_report_takes_a_runs_folder_and_everyday_hyperparameters(capsys):
    model = Scripted(classify)
    model.hparams.update(data=Path("data"), options=Namespace(rate=np.float32(1)))
    model.hparams.update(counts=defaultdict(int, a=1))
    run(
        model,
        batches(),
        monitor := NHLMonitor(keep_kernels=True),
        every_step("run/checkpoints"),
        max_steps=10,
    )
    main(["report", "run", "--out", "out"])
    assert capsys.readouterr().out.startswith(monitor.diagnosis) and monitor.diagnosis
    assert Path("out/history.csv").read_text().splitlines()[-1].startswith("10,")
    assert Path("out/kernels.png").exists()
    shutil.copytree("run/checkpoints", "run/other")
    with pytest.raises(SystemExit):
        main(["report", "run", "--out", "out"])
    assert "several runs" in capsys.readouterr().err
