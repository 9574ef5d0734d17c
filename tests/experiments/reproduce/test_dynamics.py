"""The reproductions of the training dynamics."""

import copy
import json
from pathlib import Path

import pytest
import torch

from nhl_lightning import MeanFieldMLP
from nhl_lightning.cli import main
from nhl_lightning.experiments.reproduce.linear import descend
from nhl_lightning.experiments.reproduce.relu import SETTINGS, strongest_frequency


def quick(name):
    state = torch.get_rng_state()
    main(["reproduce", name, "--quick"])
    assert torch.equal(torch.get_rng_state(), state)
    assert Path(f"results/{name}.png").stat().st_size > 10_000
    return json.loads(Path(f"results/{name}.json").read_text())


@pytest.mark.slow
def test_linear():
    assert [claim["held"] for claim in quick("linear")["claims"]] == [True, True]


@pytest.mark.slow
def test_finite_networks_converge_with_slope_near_minus_one_half():
    numbers = quick("convergence")["numbers"]
    slopes = [slope for depth in numbers.values() for slope in depth["slopes"].values()]
    assert slopes == pytest.approx([-0.5] * 7, abs=0.2)


@pytest.mark.slow
def test_relu():
    record = quick("relu")
    centred = record["numbers"]["centred"]
    first, second = (torch.tensor(centred[f"nhl_alignment/layer_{n}"]) for n in (1, 2))
    assert (second[:, -1] > 2 * second[:, 0].maximum(first[:, -1])).all()
    for name in ("as printed", "centred"):
        errors = torch.tensor(record["numbers"][name]["train_mse"])
        assert errors.shape[1] == len(record["numbers"]["times"])
        assert (errors[:, -1] < errors[:, 0]).all()


def test_the_rank_one_descent_is_plain_sgd():
    network = MeanFieldMLP(3, 8, activation="identity", bias_std=0).double()
    inputs, truth = torch.randn(5, 3).double(), torch.randn(3).double()
    path = descend(copy.deepcopy(network), inputs, truth, 0.05, 20)
    rates = zip(network.weights, [8, 8 * 8, 8], strict=True)
    optimizer = torch.optim.SGD([{"params": [w], "lr": 0.05 * rate} for w, rate in rates])
    for coefficients in path:
        torch.testing.assert_close(network(torch.eye(3).double())[:, 0], coefficients)
        optimizer.zero_grad()
        ((network(inputs)[:, 0] - inputs @ truth).square().mean() / 2).backward()
        optimizer.step()


def test_the_strongest_frequency_ignores_the_mean():
    x = SETTINGS[1].grid
    assert strongest_frequency(torch.cat([9 + x.cos(), 2 * (3 * x + 1).sin()], dim=1)) == 3
