import csv
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from nhl_lightning import (
    MeanFieldMLP,
    NHLSolution,
    infinite_width,
    log_solution,
    mean_field_param_groups,
)
from tests.limits.flows import curve, small


def logged(solution, **options):
    logger = CSVLogger("logs")
    log_solution(logger, solution, **options)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [{tag: float(v) for tag, v in row.items() if v} for row in csv.DictReader(file)]
    return {int(row.pop("step")): row for row in rows}


def test_each_step_gets_its_nearest_time():
    solution = small(*curve(), [0, 0.01, 0.26, 0.31, 3])
    rows = logged(solution, lr=0.1, name="x")
    assert list(rows) == [0, 3, 30]
    for step, index in ((0, 0), (3, 3), (30, 4)):
        assert rows[step]["train_loss"] == pytest.approx(solution.loss[index])
        scale = solution.kernels[index, 1].diagonal().mean()
        assert rows[step]["x_kernel_scale/layer_2"] == pytest.approx(scale)


def test_what_is_not_comparable_is_left_out():
    rows = logged(small(activation="relu", particles=128), lr=0.5, quantities="all")
    assert all(math.isfinite(value) for row in rows.values() for value in row.values())
    assert "nhl_alignment/layer_2" in rows[6].keys() - rows[0].keys()
    kept = {"group_norm/layer_1", "group_norm/layer_3", "kernel_change/layer_1", "bracket/lower"}
    gone = {"group_norm/layer_2", "kernel_change/layer_2", "complexity/upper", "bracket/balanced"}
    assert {tag.removeprefix("nhl_") for tag in rows[6]} & (kept | gone) == kept


def test_a_shallow_network_keeps_its_bound_and_drift_counts_from_time_zero():
    rows = logged(small(*curve(), [2, 3], depth=2, particles=512), lr=1)
    assert rows[2]["nhl_complexity/upper"] > 0
    assert rows[2]["nhl_drift/layer_1"] > 0.05


def test_refusals_name_their_cause():
    solution = small()
    with pytest.raises(ValueError, match="`lr` is 0"):
        logged(solution, lr=0)
    with pytest.raises(TypeError, match="Lightning logger"):
        log_solution("logs", solution, lr=1)


def test_a_solution_of_own_steps_is_logged_without_another_pass(monkeypatch):
    net, (inputs, targets) = MeanFieldMLP(1, 64, activation="tanh"), curve()
    optimizer = torch.optim.SGD(mean_field_param_groups(net, inputs, 0.1))
    options = {"optimizer": optimizer, "steps": [0, 4, 30], "loss": "mse", "particles": 64}
    solution = infinite_width(net, inputs, targets, **options)
    replayed = solution.to_history(quantities="all")
    monkeypatch.delattr(NHLSolution, "ladder")
    rows = logged(solution)
    assert list(rows) == [0, 4, 30]
    assert rows[30].keys() == {*solution.history, "train_loss"}
    for tag in solution.history:
        assert rows[4][tag] == pytest.approx(replayed[tag][1]), tag
    with pytest.raises(ValueError, match="Pass the runs' mean-field `lr`"):
        logged(small())
