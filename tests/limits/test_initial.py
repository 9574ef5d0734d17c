import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import kernels as benchmark
from nhl_lightning import MeanFieldMLP
from nhl_lightning.functional import layer_kernel
from nhl_lightning.limits import equilibrium_kernel, is_positive_definite, nngp_kernels

REFERENCE = json.loads(Path(__file__).with_name("initial_kernels.json").read_text())
X = torch.tensor(REFERENCE["x"], dtype=torch.float64)


def cases(kind):
    chosen = [case for case in REFERENCE["cases"] if case["kind"] == kind]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["activation"])


def mlp(inputs, **changes):
    settings = {"depth": 3, "activation": "tanh", "weight_std": 1.4, "bias_std": 0.3}
    return nngp_kernels(inputs, **settings | changes)


@cases("mlp")
def test_mlp_kernels_match_the_reference(case):
    kernels = nngp_kernels(
        X,
        depth=case["hidden_layers"] + 1,
        activation=case["activation"],
        weight_std=case["sigma_w"],
        bias_std=case["sigma_b"],
    )
    np.testing.assert_allclose(kernels, case["layer_kernels"], rtol=0, atol=1e-9)


@cases("equilibrium")
@pytest.mark.parametrize(("depth", "key"), [(2, "sigma_2"), (3, "sigma_3"), (None, "sigma_star")])
def test_equilibrium_kernels_match_the_reference(case, depth, key):
    kernel = equilibrium_kernel(
        X,
        activation=case["activation"],
        weight_std=case["sigma_w"],
        input_std=case["sigma_u"],
        depth=depth,
    )
    np.testing.assert_allclose(kernel, case[key], rtol=0, atol=1e-9)


def test_deviations_for_each_layer_give_a_mean_field_network_s_kernels():
    width, samples = 300, []
    for _ in range(60):
        network = MeanFieldMLP(3, width, activation="tanh", bias_std=0.5).double()
        (z, w, _), (first_bias, second_bias) = network.weights, network.biases
        first = torch.tanh(X @ z.T + first_bias)
        second = torch.tanh(first @ w.T / width + second_bias / 10)
        samples.append(torch.stack([layer_kernel(first), layer_kernel(second)]).detach())
    samples = torch.stack(samples)
    limit = mlp(X, weight_std=[3**0.5, width**-0.5], bias_std=np.array([0.5, 0.05]))
    assert ((samples.mean(0) - limit).abs() < 4 * samples.std(0) / len(samples) ** 0.5).all()


def test_the_readout_s_deviation_may_be_given():
    assert torch.equal(mlp(X, weight_std=[1.0, 2.0, 7.0]), mlp(X, weight_std=(1.0, 2.0)))


@pytest.mark.parametrize(
    ("activation", "weight_std"),
    [("relu", 1.2), ("gelu", 1.2), ("erf", 3.0), ("tanh", 2.0), ("sigmoid", 2.0), ("cos", 1.0)],
)
def test_the_fixed_point_is_the_limit_of_depth_on_awkward_rows(activation, weight_std):
    row, other = torch.randn(2, 5, dtype=torch.float64)
    inputs = torch.stack([row, row, -row, 2 * row, 0 * row, other])
    settings = {"activation": activation, "weight_std": weight_std, "input_std": 0.7}
    kernel = equilibrium_kernel(inputs, **settings)
    deep = equilibrium_kernel(inputs, depth=150, **settings)
    torch.testing.assert_close(kernel, deep, rtol=0, atol=1e-8)
    torch.testing.assert_close(kernel[0], kernel[1], rtol=0, atol=1e-11)
    if activation in ("erf", "tanh"):
        torch.testing.assert_close(kernel[0], -kernel[2], rtol=0, atol=1e-11)
        assert not kernel[4].any()


def test_equal_rows_stay_equal_where_depth_separates_all_others():
    inputs = torch.randn(3, 5, dtype=torch.float64)[[0, 0, 1]]
    last = mlp(inputs, depth=200, activation="erf", weight_std=4.0, bias_std=0.0)[-1]
    assert abs(last[0, 1] / last[0, 0] - 1) < 1e-12
    assert abs(last[0, 2]) < 1e-6


@pytest.mark.parametrize("scale", [1e-40, 1.0, 1e40])
@pytest.mark.parametrize("weight_std", [0.0, 0.6, 1.414])
def test_relu_variances_sum_a_geometric_series(scale, weight_std):
    kernel = equilibrium_kernel(scale * X, activation="relu", weight_std=weight_std)
    ratio = weight_std**2 / 2
    expected = (scale * X).square().mean(1) * ratio / (1 - ratio)
    torch.testing.assert_close(kernel.diagonal(), expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("activation", "weight_std"),
    [
        ("relu", math.sqrt(2)),
        ("relu", 1.4143),
        ("relu", 100.0),
        ("identity", 1.0),
        ("gelu", 1.5),
        ("silu", 1.5),
        ("squared_relu", 1.0),
        (torch.exp, 1.0),
    ],
)
def test_no_fixed_point_is_refused(activation, weight_std):
    with pytest.raises(ValueError, match="no fixed point"):
        equilibrium_kernel(X, activation=activation, weight_std=weight_std)


def test_short_rows_find_the_lesser_of_two_fixed_points():
    settings = {"activation": "gelu", "weight_std": 1.6}
    deep = equilibrium_kernel(X / 10, depth=300, **settings)
    torch.testing.assert_close(equilibrium_kernel(X / 10, **settings), deep, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("activation", "factor", "expected"),
    [
        ("relu", -1, True),
        ("relu", 2, False),
        ("tanh", -1, False),
        ("erf", -1, False),
        ("tanh", 2, True),
        ("gelu", -1, True),
        ("gelu", 1, False),
        ("tanh", 0, False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_positive_definiteness(activation, factor, expected, dtype):
    rows = torch.randn(4, 6, dtype=dtype)
    inputs = torch.cat([rows, factor * rows[:1]])
    kernel = equilibrium_kernel(inputs, activation=activation, weight_std=0.6)
    assert is_positive_definite(kernel) is expected


def test_positive_definiteness_ignores_the_rows_norms():
    assert is_positive_definite(np.diag([1e-30, 1.0, 1e30]))
    assert not is_positive_definite(np.array([[1.0, 2.0], [2.0, 1.0]]))


def test_other_forms_of_input_give_the_same_kernels():
    pixels = torch.randint(0, 4, (5, 2, 3))
    expected = mlp(pixels.flatten(1).double())
    assert torch.equal(mlp(pixels.double().numpy(), activation="Tanh"), expected)
    assert torch.equal(mlp(pixels.double().requires_grad_(), activation=torch.nn.Tanh()), expected)
    with torch.autocast("cpu"):
        for inputs in (pixels, pixels.float(), pixels.bfloat16()):
            assert torch.equal(mlp(inputs), expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "tanh", "hardtanh"])
def test_kernels_stay_on_the_device(activation):
    settings = {"activation": activation, "weight_std": 0.6}
    expected = equilibrium_kernel(X, **settings).cuda()
    torch.testing.assert_close(equilibrium_kernel(X.cuda(), **settings), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": 1}, "`depth` is 1"),
        ({"depth": 2.5}, "`depth` is 2.5"),
        ({"weight_std": -1.0}, "`weight_std` is -1.0"),
        ({"bias_std": [0.1, math.nan]}, "`bias_std` is nan"),
        ({"bias_std": [0.1] * 4}, "2 hidden layers"),
        ({"activation": "rleu"}, "Unknown activation"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mlp(X, **changes)


def test_values_out_of_range_are_refused():
    with pytest.raises(ValueError, match="`inputs` holds NaN"):
        mlp(X / 0)
    with pytest.raises(OverflowError, match="float64"):
        mlp(1e30 * X.float(), activation="relu")
    with pytest.raises(OverflowError, match="fewer layers"):
        mlp(X, activation="relu", weight_std=1e6, depth=40)


def test_the_benchmark_runs_and_its_tanh_kernel_is_accurate(capsys):
    benchmark.main(["--rows", "80", "--repeats", "1"])
    assert float(capsys.readouterr().out.split()[-1]) < 1e-8


def test_too_many_rows_are_refused_before_any_kernel_is_formed():
    rows, options = torch.ones(10**6, 1), {"activation": "relu", "weight_std": 1.0}
    with pytest.raises(MemoryError, match="1000000 rows"):
        nngp_kernels(rows, depth=2, bias_std=0.0, **options)
    with pytest.raises(MemoryError, match="raise `memory_limit`"):
        equilibrium_kernel(rows[:100], memory_limit=1e5, **options)
