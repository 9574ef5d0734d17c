import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nhl_lightning import MeanFieldMLP, mean_field_param_groups, solve_nhl
from nhl_lightning.limits.dynamics import passes
from tests.limits.flows import CASES, LOSSES, curve, double, literal_flow, small, solve_case

slow = pytest.mark.slow


def test_the_linear_reference():
    solution = solve_case("linear_depth3")
    assert_close(solution.outputs[..., 0], double(CASES["linear_depth3"]["f"]), rtol=0, atol=1e-6)
    assert solution.error < 1e-6


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("tanh_depth2", 1e-2),
        ("tanh_depth3", 1e-2),
        pytest.param("tanh_depth4_trained_bias", 1e-2, marks=slow),
        pytest.param("relu_depth3", 3e-2, marks=slow),
    ],
)
def test_the_nonlinear_references_and_their_error_estimates(name, tolerance):
    solution, case = solve_case(name), CASES[name]
    outputs = (solution.outputs[..., 0] - double(case["f"])).abs().max()
    error = max(outputs, (solution.kernels - double(case["kernels"])).abs().max())
    assert error < tolerance
    assert error / 3 < solution.error < 3 * error


def problem(loss, rows=9):
    inputs = torch.randn(rows, 2, dtype=torch.float64)
    targets = {
        "mse": torch.stack([inputs[:, 0].sin() + 1, inputs.prod(1), inputs[:, 1]], dim=1),
        "logistic": (inputs[:, 0] > -0.5).long(),
        "cross_entropy": (inputs[:, 0] > -0.5).long() + (inputs[:, 1] > 0.5).long(),
    }
    return inputs, targets[loss]


@pytest.mark.parametrize(
    ("loss", "depth", "bias_lr", "rows"),
    [
        ("mse", 2, 0.5, 9),
        ("mse", 5, 2.0, 9),
        ("logistic", 3, 0.0, 9),
        ("cross_entropy", 4, 1.0, 9),
        ("cross_entropy", 3, 0.0, 180),  # Too many rows × outputs for fixed steps.
    ],
)
@pytest.mark.filterwarnings("ignore:The solution is rough")
def test_the_particles_follow_gradient_flow(loss, depth, bias_lr, rows):
    (inputs, targets), times = problem(loss, rows), [2.0, 8.0]
    counts = [512, *[32] * (depth - 2)]

    def activation(h):
        return torch.tanh(h) + 0.3 * torch.sin(h)

    options = {"depth": depth, "activation": activation, "bias_lr": bias_lr, "particles": counts}
    solution = solve_nhl(inputs, targets, times, loss=loss, bias_std=0.7, **options)
    start = solution.baseline
    expected = literal_flow(
        start.weights, start.biases, activation, loss, inputs, targets, times, bias_lr
    )
    assert expected[-1].abs().max() > 0.3
    assert_close(solution.outputs, expected, rtol=0, atol=5e-3)
    losses = torch.stack([LOSSES[loss](outputs, targets) for outputs in solution.outputs])
    assert_close(solution.loss, losses)


@slow
def test_a_wide_classifier_follows_the_solution():
    inputs, labels = problem("cross_entropy")
    options = {"activation": "gelu", "bias_std": 0.5}
    solution = solve_nhl(inputs, labels, [5.0], loss="cross_entropy", bias_lr=1, **options)
    network = MeanFieldMLP(2, 1024, out_features=3, **options).double()
    optimizer = torch.optim.SGD(mean_field_param_groups(network, inputs, 0.05, bias_lr=1))
    for _ in range(100):
        optimizer.zero_grad()
        LOSSES["cross_entropy"](network(inputs), labels).backward()
        optimizer.step()
    # Three times the 1/√m of a sample mean.
    assert (network(inputs) - solution.outputs[0]).norm() < 0.1 * solution.outputs[0].norm()


@slow
def test_a_stiff_relu_flow_ends_stable_and_admits_its_error():
    """The paper's second experiment, where plain Euler steps must stay under 0.01."""
    inputs = 2 * math.pi * torch.rand(20, 1)
    with pytest.warns(RuntimeWarning, match="rough by time"):
        solution = solve_nhl(inputs, (2 * inputs).sin(), range(0, 401, 100), particles=128)
    assert (solution.loss.diff() < 0).all()
    assert solution.loss[-1] < solution.loss[0] / 4


def test_long_times_cost_little_once_the_fit_has_converged():
    inputs, targets = curve(3)
    assert_close(small(inputs, targets, [1e6]).outputs[0], targets, rtol=0, atol=1e-6)


def test_tiny_targets_keep_their_relative_accuracy():
    inputs, targets = curve()
    tiny, tinier = (small(inputs, scale * targets).outputs / scale for scale in (1e-5, 1e-8))
    assert tiny[-1].abs().max() > 0.3
    assert_close(tiny, tinier, rtol=0, atol=1e-2)


def test_ordinary_forms_give_one_result():
    inputs, targets = (part.float() for part in curve())
    expected = small(inputs, targets)
    assert expected.outputs.dtype == torch.float64
    for arguments, options in [
        ((inputs[:, 0].numpy(), targets[:, 0].tolist(), np.array([0, 1, 3])), {}),
        ((inputs.clone().requires_grad_(), targets), {"activation": "TANH", "loss": "MSE"}),
        ((inputs, targets), {"activation": torch.nn.Tanh(), "probe": (inputs[:, 0], targets)}),
    ]:
        assert torch.equal(small(*arguments, **options).outputs, expected.outputs)
    assert torch.equal(small(inputs, targets, 3).outputs[0], small(inputs, targets, [3]).outputs[0])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(small(inputs, targets).kernels, expected.kernels)


def test_labels_in_any_form_give_one_result():
    inputs, labels = curve()[0], torch.tensor([0, 0, 1, 1, 1, 0, 1])
    for loss, forms in [
        ("logistic", [labels.bool(), 2.0 * labels - 1]),
        ("cross_entropy", [labels[:, None].float(), torch.eye(2)[labels]]),
    ]:
        expected = small(inputs, labels, loss=loss).outputs
        for form in forms:
            assert torch.equal(small(inputs, form, loss=loss).outputs, expected)


def test_the_seed_is_the_only_randomness():
    state = torch.get_rng_state()
    first, other = small(), small(seed=1)
    assert 0 < (first.kernels - other.kernels).abs().max() < 3 * first.error
    assert torch.equal(torch.get_rng_state(), state)


def test_only_long_solves_show_progress(capsys, monkeypatch):
    monkeypatch.setattr(passes, "QUIET_SECONDS", 1e6)
    small()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(passes, "QUIET_SECONDS", 0.0)
    small()
    assert "solve_nhl, solving" in capsys.readouterr().err


X, Y = curve()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {"bias_std": 0, "activation": "relu"}, "kink at 0.*bias_std > 0"),
        ((), {"bias_std": 0, "activation": "leaky_relu", "bias_lr": 1}, "kink at 0"),
        ((), {"bias_std": 0, "activation": "cos"}, "flat at 0"),
        ((), {"bias_std": 0, "depth": 4}, "no signal crosses"),
        ((), {"bias_std": 0, "depth": 4, "activation": "identity"}, "no signal crosses"),
        ((X, (Y - Y.mean()).float()), {"depth": 4}, "centred targets"),
        ((X[:6], torch.arange(6) % 3), {"depth": 4, "loss": "cross_entropy"}, "balanced classes"),
        ((X, 0 * Y), {}, "never leaves f = 0"),
        ((X, X.square()), {"bias_std": 0, "depth": 2}, "odd activation"),
        ((X, Y, [2, 1]), {}, "sorted"),
        ((X, Y, [-1, 1]), {}, "non-negative"),
        ((X, Y, [1, math.nan]), {}, "finite"),
        ((X, Y, []), {}, "one list of times"),
        ((X.where(X < 1, math.nan), Y), {}, "`inputs` has NaN.*row 5"),
        ((X, Y / X), {}, "`targets` has NaN or infinity"),
        ((), {"probe": [math.inf]}, "`probe` has NaN"),
        ((), {"probe": torch.ones(3, 2)}, "2 features"),
        ((X, Y[1:]), {}, "7 rows but `targets` has 6"),
        ((X, torch.arange(7)), {}, "stand for classes"),
        ((X, torch.arange(7)), {"loss": "logistic"}, "run from 0 to 6"),
        ((), {"loss": "cross_entropy"}, "whole class numbers"),
        ((X, torch.ones(7, 2)), {"loss": "cross_entropy"}, "sum to"),
        ((), {"loss": "hinge"}, "Unknown loss"),
        ((), {"depth": 1}, "`depth` is 1"),
        ((), {"bias_lr": -1}, "`bias_lr` is -1"),
        ((), {"particles": [64]}, "each of the 2 hidden layers"),
        ((), {"particles": 4}, "at least"),
        ((), {"activation": torch.nn.PReLU()}, "has parameters"),
        ((), {"activation": torch.nn.Softmax(-1)}, "each value alone"),
    ],
)
def test_refusals_name_their_cause(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        small(*arguments, **options)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_set_ups_that_need_no_biases_are_solved(activation):
    solution = small(bias_std=0, activation=activation, depth=3 + (activation == "sigmoid"))
    assert solution.loss[-1] < 0.8 * solution.loss[0]
    assert set(solution.baseline.biases) == {None}


@pytest.mark.parametrize(
    ("targets", "activation"),
    [(Y, torch.sqrt), (1e200 * Y, "relu"), (30 * Y, lambda h: (25 - h.square()).sqrt() * h)],
    ids=["undefined", "overflowing", "leaving its domain"],
)
def test_a_blow_up_raises(targets, activation):
    with pytest.raises(FloatingPointError, match=r"bl[oe]ws? up"):
        small(X, targets, [50], activation=activation)


@pytest.mark.parametrize(
    "options", [{"particles": 2**16}, {"probe": torch.zeros(10**5)}, {"memory_limit": 1e4}]
)
def test_a_request_past_the_memory_limit_is_refused(options):
    with pytest.raises(MemoryError, match="GB, over the memory limit"):
        small(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["tanh", "identity"])
def test_cuda_agrees_with_the_cpu(activation):
    here, there = small(activation=activation), small(X.cuda(), activation=activation)
    assert there.outputs.is_cuda
    assert there.outputs.dtype == torch.float64
    assert_close(there.kernels.cpu(), here.kernels, rtol=0, atol=1e-6)
    assert_close(there.two_time_kernels()[1].cpu(), here.two_time_kernels()[1], rtol=0, atol=1e-6)
    assert there.error == pytest.approx(here.error, abs=1e-6)
