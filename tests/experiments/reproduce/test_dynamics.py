"""The reproductions of the training dynamics."""

import copy

import pytest
import torch
from scipy.stats import wasserstein_distance

from nhl_lightning import MeanFieldMLP
from nhl_lightning.experiments.reproduce import relu_training
from nhl_lightning.experiments.reproduce.convergence import sliced_distance
from nhl_lightning.experiments.reproduce.linear import descend
from nhl_lightning.experiments.reproduce.registry import reproduce
from nhl_lightning.experiments.reproduce.relu import SETTINGS, strongest_frequency
from tests.experiments.reproduce.quick import assert_borne_out, quick


@pytest.mark.slow
def test_linear():
    record = quick("linear", "--seeds", "1")
    assert_borne_out(record)
    assert record["settings"]["seeds"] == 1


@pytest.mark.slow
def test_finite_networks_converge_with_slope_near_minus_one_half():
    record = quick("convergence")
    assert_borne_out(record)
    slopes = [slope for depth in record["numbers"].values() for slope in depth["slopes"].values()]
    assert slopes == pytest.approx([-0.5] * 13, abs=0.2)


@pytest.mark.slow
def test_relu():
    """Only what holds for any seed: whether the kernel turns periodic does not."""
    record = quick("relu", "--seeds", "2")
    numbers = record["numbers"]
    lazy = numbers["controls"]["centred, no rate multipliers"]
    for name in ("as printed", "centred"):
        errors, drift = (torch.tensor(numbers[name][t]) for t in ("train_mse", "nhl_drift/layer_2"))
        assert errors.shape == drift.shape == (2, len(numbers[name]["times"]))
        assert (errors[:, -1] < errors[:, 0]).all()
        assert (drift[:, -1] > 10 * torch.tensor(lazy["nhl_drift/layer_2"])[:, -1]).all()
    learned = [claim for claim in record["claims"] if "has learned" in claim["statement"]]
    assert [claim["control"]["held"] for claim in learned] == [False, False]
    assert learned[0]["criterion"] == learned[1]["criterion"]


@pytest.mark.parametrize(("multiplied", "rates"), [(True, [8, 64, 8]), (False, [1, 1, 1])])
def test_the_written_out_relu_descent_is_plain_sgd(multiplied, rates):
    network, inputs, targets = MeanFieldMLP(2, 8).double(), *torch.randn(5, 3).double().split(2, 1)
    moved = copy.deepcopy(network)
    relu_training.descend(moved, inputs, targets, 0.05, 20, multiplied)
    pairs = zip(network.weights, rates, strict=True)
    optimizer = torch.optim.SGD([{"params": [w], "lr": 0.05 * rate} for w, rate in pairs])
    for _ in range(20):
        optimizer.zero_grad()
        ((network(inputs) - targets).square().mean() / 2).backward()
        optimizer.step()
    torch.testing.assert_close(moved.state_dict(), network.state_dict())


@pytest.mark.parametrize(
    ("name", "seeds", "message"), [("relu", 0, "`seeds` is 0"), ("figure2", 1, "one of: linear")]
)
def test_wrong_arguments_are_refused(name, seeds, message):
    with pytest.raises(ValueError, match=message):
        reproduce(name, quick=True, seeds=seeds)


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


def test_the_distance_between_laws_is_scipys_along_each_direction():
    few, many = torch.randn(2, 3, 8), 1 + torch.randn(2, 3, 32)
    directions = torch.linalg.qr(torch.randn(3, 3)).Q
    along = ((directions @ values).flatten(0, 1) for values in (few, many))
    expected = torch.tensor([*map(wasserstein_distance, *along)]).mean()
    assert sliced_distance(few, many, directions) == pytest.approx(float(expected))


def test_the_strongest_frequency_ignores_the_mean():
    x = SETTINGS[1].grid
    assert strongest_frequency(torch.cat([9 + x.cos(), 2 * (3 * x + 1).sin()], dim=1)) == 3
