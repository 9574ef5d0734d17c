import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn

from nhl_lightning import LadderError, measure, read_ladder
from nhl_lightning.quantities import generalisation_bound, rademacher_bound
from tests.spellings import Spelled, draw

X = torch.randn(30, 4, generator=torch.Generator().manual_seed(0)).double()


def network(weights, biases, activation="F.relu"):
    return Spelled(weights, biases, "h @ W.T / m + b", activation)


def bracket(weights, biases, activation="F.relu"):
    found = measure(network(weights, biases, activation), X, quantities=["bracket", "complexity"])
    return {tag.partition("/")[2]: float(value) for tag, value in found.items()}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6), st.lists(st.integers(1, 12), min_size=2, max_size=6), st.booleans())
def test_the_order_of_the_bounds_and_rescaling(seed, sizes, dead):
    torch.manual_seed(seed)
    weights, biases = draw([4, *sizes], torch.float64)
    if dead:
        weights[0][0], biases[0][0], weights[-1][:, -1], weights[len(sizes) // 2][-1] = 0, 0, 0, 0
    found = bracket(weights, biases, "leaky")
    assert found["lower"] <= found["balanced"] * (1 + 1e-12)
    assert found["balanced"] <= found["upper"] * (1 + 1e-12)
    for layer, bias in enumerate(biases):
        factors = (3 * torch.randn_like(bias)).exp()
        weights[layer], biases[layer] = weights[layer] * factors[:, None], bias * factors
        weights[layer + 1] = weights[layer + 1] / factors
    rescaled = bracket(weights, biases, "leaky")
    assert (rescaled["lower"], rescaled["balanced"]) == pytest.approx(
        (found["lower"], found["balanced"]), rel=1e-9
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dying_neurons_leave_the_balanced_bound_finite(dtype):
    weights, _ = draw((4, 9, 8, 1), dtype)
    weights[0][0] = weights[1][:, 0] = 0
    dead = bracket(weights, [None] * 2)["balanced"]
    for power in range(10, 170, 2):
        weights[0][0] = weights[1][:, 0] = 10.0**-power
        assert bracket(weights, [None] * 2)["balanced"] == pytest.approx(dead, 1e-5)


def test_at_depth_two_the_balanced_bound_is_the_barron_cost():
    (z, a), (b,) = weights, biases = draw((4, 20, 3), torch.float64)
    barron = (a.norm(dim=0) * torch.column_stack([z, b]).norm(dim=1)).mean()
    assert bracket(weights, biases)["balanced"] == pytest.approx(float(barron), 1e-12)


def test_the_balanced_bound_is_the_least_that_an_optimizer_finds():
    weights, _ = draw((4, 6, 5, 7, 2), torch.float64)
    matrices = [w.numpy() / (w.shape[1] if layer else 1) for layer, w in enumerate(weights)]

    def log_product(logs):
        c = [np.ones(4), *np.split(np.exp(logs), [6, 11]), np.ones(2)]
        scaled = (c[i + 1][:, None] * matrix / c[i] for i, matrix in enumerate(matrices))
        return sum(np.log(np.linalg.norm(matrix)) for matrix in scaled)

    least = np.exp(minimize(log_product, np.zeros(18), tol=1e-10).fun)
    assert bracket(weights, [None] * 3)["balanced"] == pytest.approx(least, 1e-6)


def test_the_lower_bound_is_the_largest_jacobian_over_the_lipschitz_constants():
    weights, biases = draw((4, 12, 9, 3), torch.float64)
    net = network(weights, biases, "hardswish")
    largest = max(torch.autograd.functional.jacobian(net, row[None]).norm() for row in X)
    found = bracket(weights, biases, "hardswish")
    assert found["lower"] == pytest.approx(float(largest) / 1.5**2, 1e-10)
    assert "balanced" not in found


@pytest.mark.parametrize("activation", ["squared", "log sigmoid"])
def test_without_a_known_lipschitz_constant_there_is_no_bracket(activation):
    with pytest.warns(UserWarning, match="`bracket` is left out.*Lipschitz"):
        found = bracket(*draw((4, 12, 1), torch.float64), activation)
    assert set(found) == {"upper", "log10_upper"}


def test_the_generalisation_bounds():
    weights, (first, _) = draw((4, 12, 9, 1), torch.float64)
    for bias, radius in (
        (None, X.norm(dim=1).max()),
        (first, (X.square().sum(1).max() + 1).sqrt()),
    ):
        ladder = read_ladder(network(weights, [bias, None]), X)
        factor = bracket(weights, [bias, None])["balanced"] * (math.sqrt(6 * math.log(2)) + 1) / 20
        assert rademacher_bound(ladder, 400) == pytest.approx(factor * float(radius))
    gap = 2 * 3 * factor * math.sqrt(2**2 + 1) + 3 * math.sqrt(math.log(2 / 0.1) / 800)
    found = generalisation_bound(ladder, 400, loss_lipschitz=3, delta=0.1, radius=2)
    assert found == pytest.approx(gap)


@pytest.mark.parametrize("slopes", [[10], [10, 10], [3, 0.5, 20]])
def test_the_rademacher_bound_holds_for_slopes_above_one(slopes):
    layers = [(nn.LeakyReLU(slope), nn.Linear(2, 2, bias=False)) for slope in slopes]
    net = nn.Sequential(nn.Linear(1, 2, bias=False), *sum(layers, ())[:-1], nn.Linear(2, 1, False))
    for weight in net.parameters():
        nn.init.ones_(weight)
    inputs = torch.tensor([[-1.0], [-0.3], [0.5], [1.0]])
    # The class holds f and -f, so on the one row x = -1 its complexity is at least |f(-1)|.
    reached = net(inputs)[0].abs().item()
    factor = math.sqrt(2 * (len(slopes) + 1) * math.log(2)) + 1
    slack = math.prod(1 / min(1, slope) for slope in slopes)
    bound = rademacher_bound(read_ladder(net, inputs), rows=1)
    assert bound == pytest.approx(reached * factor * slack, rel=1e-5)


@pytest.mark.parametrize(
    ("sizes", "activation", "reason"),
    [
        ((4, 9, 1), "tanh", "not 1-homogeneous"),
        ((4, 9, 2), "F.relu", "2 outputs"),
        ((4, 9, 8, 1), "F.relu", "after the first has a bias"),
    ],
)
@pytest.mark.parametrize("bound", [rademacher_bound, generalisation_bound])
def test_they_are_withheld_with_the_reason(bound, sizes, activation, reason):
    with pytest.raises(LadderError, match=reason):
        bound(read_ladder(network(*draw(sizes), activation), X), 100)
