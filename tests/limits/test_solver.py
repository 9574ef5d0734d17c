import io
import math
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nhl_lightning import MeanFieldMLP, mean_field_param_groups, solve_nhl
from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.ladder.activations import as_activation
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


def gaps(solution, name):
    """The largest errors of the outputs and of the kernels, at each of the solution's times."""
    times = len(solution.times)
    return [
        (found - double(CASES[name][key][:times])).abs().flatten(1).amax(1)
        for found, key in ((solution.outputs, "f"), (solution.kernels, "kernels"))
    ]


@pytest.mark.parametrize(
    ("name", "outputs", "kernels"),
    [
        ("gauss10", 0.006, 0.05),
        pytest.param("digits10", 0.06, 0.25, marks=slow),
        pytest.param("digits_depth4_values", 0.01, 0.1, marks=slow),
    ],
)
def test_the_references_in_many_dimensions(name, outputs, kernels):
    found = gaps(solve_case(name), name)
    assert found[0].max() < outputs
    assert found[1].max() < kernels


@slow
def test_the_second_experiment_as_printed():
    """Time 150 takes as long again, and is left to the benchmark."""
    name = "experiment2_as_printed"
    assert gaps(solve_case(name, times=[50, 100]), name)[0].max() < 0.01


@slow
def test_too_few_particles_give_a_warning_and_an_honest_estimate():
    with pytest.warns(RuntimeWarning, match=r"rough by time.*particles=\(128, 128\)"):
        solution = solve_case("digits10", particles=64)
    outputs, kernels = gaps(solution, "digits10")
    assert kernels[-1] > 0.1 * solution.kernels[-1].max() or outputs[-1] > 0.1 * 5
    for error, estimate in ((outputs, solution.output_error), (kernels, solution.kernel_error)):
        assert ((error / 3 < estimate) & (estimate < 3 * error)).all()


def test_a_factored_middle_matrix_follows_gradient_flow():
    inputs, targets = problem("mse", rows=6)
    solution = solve_nhl(inputs, targets, [1.0], activation="softplus", particles=(512, 320))
    start, end = solution.baseline, solution.ladder(0)
    assert solution._run.start.basis is not None
    softplus = torch.nn.functional.softplus
    expected = literal_flow(start.weights, start.biases, softplus, "mse", inputs, targets, [1], 0)
    assert expected.abs().max() > 0.3
    assert_close(solution.outputs, expected, rtol=0, atol=5e-3)
    assert_close(end.outputs, solution.outputs[0])


@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_features_that_the_rows_do_not_span_change_nothing(activation):
    """The same rows turned into 784 dimensions, with a probe row outside their span."""
    rows, targets = torch.randn(7, 8, dtype=torch.float64), curve(5)[1]
    turn = torch.linalg.qr(torch.randn(784, 8, dtype=torch.float64)).Q.T
    options = {"activation": activation, "particles": 1024 if activation == "relu" else 64}
    low, high = (small(x[:5], targets, [1], probe=x, **options) for x in (rows, rows @ turn))
    assert low.outputs[:, 5:].abs().max() > 0.05
    # The two clouds may be mirror images, so they agree only within their errors.
    assert_close(high.outputs, low.outputs, rtol=0, atol=2 * float(low.output_error) + 1e-7)
    ladder = high.ladder(0)
    assert_close(ladder.outputs, high.outputs[0])
    assert high.baseline.weights[0].square().sum(1).mean() == pytest.approx(784, rel=1e-3)
    x = ladder.inputs.clone().requires_grad_()
    outputs = mean_field_forward(x, ladder.weights, ladder.biases, as_activation(activation))[2]
    (slopes,) = torch.autograd.grad(outputs.sum(), x)
    assert_close(slopes @ turn.T @ turn, slopes)


@pytest.mark.filterwarnings("ignore:The solution is rough")
def test_raw_pixels_are_fitted():
    inputs = torch.randint(256, (6, 784))
    solution = solve_nhl(inputs, torch.arange(6) % 3, [0, 1], particles=128)
    assert solution.loss[-1] < 1e-6 * solution.loss[0]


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
        ("cross_entropy", 3, 0.0, 180),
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
        solution = solve_nhl(inputs, (2 * inputs).sin(), range(0, 201, 50), particles=32)
    assert (solution.loss.diff() < 0).all()
    assert solution.loss[-1] < solution.loss[0] / 2


def test_long_times_cost_little_once_the_fit_has_converged():
    inputs, targets = curve(3)
    assert_close(small(inputs, targets, [1e6]).outputs[0], targets, rtol=0, atol=1e-6)


def test_biases_that_symmetry_keeps_still_do_not_stall_the_steps():
    inputs = curve()[0]
    options = {"activation": "identity", "bias_std": 0}
    trained, frozen = (small(inputs, inputs, bias_lr=rate, **options) for rate in (1, 0))
    assert_close(trained.outputs, frozen.outputs, rtol=0, atol=1e-7)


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
        ("mse", [labels.bool(), torch.eye(2)[labels]]),
        ("logistic", [labels.bool(), 2.0 * labels - 1]),
        ("cross_entropy", [labels[:, None].float(), torch.eye(2)[labels]]),
    ]:
        expected = small(inputs, labels, loss=loss).outputs
        for form in forms:
            assert torch.equal(small(inputs, form, loss=loss).outputs, expected)


def test_negative_integers_are_values():
    inputs, signs = curve()[0], torch.tensor([-1, -1, 1, 1, 1, -1, 1])
    assert torch.equal(small(inputs, signs).outputs, small(inputs, signs.float()).outputs)


def test_the_seed_is_the_only_randomness():
    state = torch.get_rng_state()
    first, other = small(), small(seed=1)
    assert 0 < (first.kernels - other.kernels).abs().max() < 3 * first.error
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "shown"), [(True, 0, True), (True, 1e6, False), (False, 0, False)]
)
def test_progress_is_for_long_solves_on_a_terminal(terminal, quiet_seconds, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(passes, "QUIET_SECONDS", quiet_seconds)
    small()
    assert ("Infinite width, solving" in stream.getvalue()) if shown else not stream.getvalue()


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
        ((X, 0 * Y), {}, "never leaves its start"),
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
        ((X, 500 * torch.arange(7)), {}, "stand for classes"),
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


@pytest.mark.parametrize("largest", [10**4, 10**14])
def test_huge_class_numbers_are_refused_before_they_become_columns(largest):
    with pytest.raises(MemoryError, match="Renumber them"):
        small(curve()[0], torch.arange(7) % 2 * largest, loss="cross_entropy", memory_limit=1e8)
