"""Two real gloo processes on loopback, against the numbers of one process."""

import csv
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nhl_lightning import NHLMonitor, Tracker
from tests import oracle
from tests.callbacks.ranks import HELD_OUT, PROBE, STRATEGIES
from tests.runs import MLP, Model, data, fit, loader

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def launch(folder, group, ranks):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
    }
    command = [sys.executable, "-m", "tests.callbacks.ranks", group]
    processes = [subprocess.Popen(command, cwd=folder, env=shared | own) for own in ranks]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(ranks)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each rank's."""
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, "fits", [{"LOCAL_RANK": str(rank), "WORLD_SIZE": "2"} for rank in (0, 1)])
    return [torch.load(folder / f"rank_{rank}.pt") | {"folder": folder} for rank in (0, 1)]


def alone(probe, **options):
    torch.manual_seed(0)
    return fit(Model(), NHLMonitor(probe), **options).logger


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("case", ["explicit", "captured"])
def test_the_numbers_are_those_of_one_process(results, strategy, case):
    first, second = (rank[f"{strategy} {case}"] for rank in results)
    expected = alone(PROBE if case == "explicit" else tuple(values[::2] for values in data()))
    steps = [step for step, _ in first["points"]["nhl_drift/layer_1"]]
    assert steps == (expected.steps() if case == "explicit" else [0, 6, 8, 10, 12])
    for step in steps:
        found = {tag: dict(p)[step] for tag, p in first["points"].items() if "nhl" in tag}
        oracle.assert_scalars(found, expected.at(step))
    assert not [tag for tag in second["points"] if "nhl" in tag]
    assert first["summary"] == second["summary"] != ""
    for rank in (first, second):
        oracle.assert_scalars({t: v for t, v in rank["metrics"].items() if "nhl" in t}, found)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_measuring_more_often_does_not_change_training(results, strategy):
    often, seldom = (results[0][f"{strategy} {case}"] for case in ("captured", "unwatched"))
    assert often["points"]["loss"] == seldom["points"]["loss"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("failing", [0, 1])
def test_no_rank_hangs_when_one_fails(results, strategy, failing):
    first, second = (rank[f"{strategy} fails on {failing}"] for rank in results)
    assert first["steps"] == second["steps"] == 12
    assert ["only here" in text for text in first["warnings"]] == [True] * (failing == 0)
    assert not second["warnings"]


def test_a_named_module_that_fails_on_another_rank_is_still_watched(results):
    run = results[0]["named fails on 1"]
    assert (run["points"]["nhl_drift/layer_1"][-1][0], run["warnings"]) == (12, [])


@pytest.mark.parametrize("case", ["empty on 0", "empty on 1", "clone on 0"])
def test_a_rank_that_fails_while_gathering_stays_in_step(results, case):
    first, second = (rank[f"no room for {case}"] for rank in results)
    assert first["steps"] == second["steps"] == 12
    assert (len(first["warnings"]), second["warnings"]) == (1, [])
    assert [step for step, _ in first["points"]["nhl_drift/layer_1"]] == [0, 2, 6, 8, 10, 12]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_held_out_rows_and_probe_files(results, strategy):
    unbroken, resumed = results[0][f"{strategy} resumed"]
    assert unbroken == resumed == results[1][f"{strategy} resumed"][1]
    assert resumed["warnings"] == []
    torch.manual_seed(0)
    fit(model := Model(), monitor := NHLMonitor(PROBE, held_out=HELD_OUT))
    for step in (0, 12):
        expected = monitor.history.measured("nhl_score_held_out/layer_2")[step]
        assert resumed["nhl_score_held_out/layer_2"][step] == pytest.approx(expected, abs=1e-4)
    found = Tracker.from_checkpoint(results[0]["folder"] / strategy / "epoch=0.ckpt", model)
    assert found.measure(12)["nhl_drift/layer_2"] == pytest.approx(
        resumed["nhl_drift/layer_2"][12], 1e-4
    )


def test_tensor_parallelism_is_refused(results):
    run = results[0]["tensor parallel"]
    assert ["Tensor parallelism" in text for text in run["warnings"]] == [True]
    assert (run["steps"], list(run["metrics"])) == (12, ["loss"])


@pytest.mark.parametrize("case", ["uneven", "empty"])
def test_metrics_pool_the_ranks(results, case):
    x, y = data()
    expected = {
        "CKA": oracle.cka(oracle.kernel(x), oracle.kernel(x.sin())),
        "TargetAlignment": oracle.cka(oracle.kernel(x), oracle.target_kernel(y)),
        "LayerKernel": oracle.kernel(x),
        "PreactivationDrift": (x - x.sin()).double().square().mean().sqrt(),
        "NHLComplexity": oracle.scalars(x, y, *MLP().mean_field())["nhl_complexity/upper"],
    }
    for rank in results:
        for name, value in expected.items():
            oracle.assert_close(rank[f"metrics {case}"][name], value)


def test_ddp_spawn(tmp_path):
    launch(tmp_path, "spawn", [{}])
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["nhl_drift/layer_1"]]
    assert [int(row["step"]) for row in rows] == [0, 2]
    found = {tag: float(text) for tag, text in rows[-1].items() if "nhl" in tag}
    oracle.assert_scalars(found, alone(PROBE, batches=loader(batch_size=48)).at(2))
    steps, curves, summary = torch.load("main.pt")
    assert (steps, {tag: values[-1] for tag, values in curves.items()}) == ([0, 2], found)
    assert "Verdicts at step 2" in summary
