from contextlib import nullcontext

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from nhl_lightning import MeanFieldMLP, measure, read_ladder
from nhl_lightning.quantities import measure_ladder
from tests import oracle
from tests.devices import Syncs
from tests.runs import MLP, data


@pytest.mark.parametrize("depth", [5, 9])
def test_deep_float32_networks_at_the_start_are_right_or_undefined(depth):
    pixels, labels = (values[:256] for values in load_digits(return_X_y=True))
    net = MeanFieldMLP(64, 512, depth=depth)
    with pytest.warns(UserWarning, match="NaN.*rounding error") if depth == 9 else nullcontext():
        found = measure(net, pixels / 16, labels, quantities="alignment")
    features = oracle.forward(pixels / 16, list(net.weights), list(net.biases))[1]
    for layer, value in enumerate(found.values(), 1):
        expected = oracle.cka(
            oracle.centred_kernel(features[layer - 1]), oracle.target_kernel(labels)
        )
        assert (layer > 4 and value.isnan()) or abs(value - expected) < 1e-3
    assert value.isnan() == (depth == 9)


def test_a_small_drift_in_bfloat16():
    net, x = MLP((200, 200)).bfloat16(), data()[0].bfloat16()
    baseline, start = read_ladder(net, x), net.mean_field()
    net.fc1.weight.data[0] += 0.02
    expected = oracle.scalars(x, None, *net.mean_field(), start)["nhl_drift/layer_1"]
    assert measure(net, x, baseline=baseline)["nhl_drift/layer_1"] == pytest.approx(expected, 1e-3)


def test_numpy_arrays_and_ladders_give_the_same():
    net, (x, y) = MLP(), data()
    expected = measure(net, x, y, quantities="all")
    assert measure(net, x.double().numpy(), y.numpy()[:, None], quantities="ALL") == expected
    found = measure_ladder(read_ladder(net, x), y, quantities="all")
    oracle.assert_scalars(found, {tag: float(value) for tag, value in expected.items()}, 1e-5)
    assert not any(value.requires_grad or value.ndim for value in expected.values())
    assert all(parameter.grad is None for parameter in net.parameters())


def test_what_needs_targets_or_a_baseline_is_absent_without_them():
    quantities = {tag.partition("/")[0] for tag in measure(MLP(), data()[0])}
    kept = ("kernel_scale", "participation_ratio", "group_norm", "complexity")
    assert quantities == {f"nhl_{name}" for name in kept}


def test_the_largest_probe():
    net, (x, y) = MLP(), data(8192)
    found = measure(net, x, y, baseline=read_ladder(net, x))
    features = oracle.forward(x, *net.mean_field())[1][0]
    a, b = features - features.mean(0), np.eye(3)[y] - np.eye(3)[y].mean(0)
    expected = ((a.T @ b) ** 2).sum() / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    assert found["nhl_alignment/layer_1"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("rows", [4, 47, 48, 95, 96, 97, 144, 257, 1153])
@pytest.mark.parametrize("widths", [(300, 300), (300, 40)])
def test_every_way_that_the_rows_fall_into_strips(rows, widths):
    net, x, y = MLP(widths), data(rows)[0], torch.arange(rows) % 2
    baseline, start = read_ladder(net, x), net.mean_field()
    net.fc1.weight.data += torch.randn(300, 5)
    expected = oracle.scalars(x, y, *net.mean_field(), start)
    oracle.assert_scalars(measure(net, x, y, baseline=baseline), expected)


X, Y = data()


@pytest.mark.parametrize("huge", [1e30, -1e30])
def test_a_huge_drift_leaves_a_small_one_beside_it_as_it_is(huge):
    net = MLP((20, 20))
    baseline = read_ladder(net, X)
    net.fc1.bias.data += 0.01
    net.fc2.bias.data[:5] += huge * net.widths[0]
    found = measure(net, X, baseline=baseline, quantities="drift")
    assert [value.item() for value in found.values()] == pytest.approx([0.01, abs(huge) / 2], 1e-4)


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_one_baseline_serves_targets_that_change(dtype):
    net, labels = MLP(), Y.numpy().astype(dtype)
    baseline, weights = read_ladder(net, X), net.mean_field()
    # A write through NumPy leaves no mark on the tensor.
    shared = torch.from_numpy(labels)
    for changed, targets in [(0, shared), (0, shared), (9, shared), (0, X[:, :2]), (20, shared)]:
        labels[:changed] = 1
        found = measure(net, X, targets, baseline=baseline)
        oracle.assert_scalars(found, oracle.scalars(X, targets, *weights, weights))


def test_refused_targets_leave_nothing_on_the_baseline():
    net, targets = MLP(), X[:, :1]
    baseline, weights = read_ladder(net, X), net.mean_field()
    measure(net, X, targets, baseline=baseline, quantities="complexity")
    with pytest.raises(ValueError, match="not finite"):
        measure(net, X, targets / 0, baseline=baseline)
    found = measure(net, X, targets, baseline=baseline)
    oracle.assert_scalars(found, oracle.scalars(X, targets, *weights, weights))


def test_results_and_ladders_stay_ordinary_tensors():
    ladder = read_ladder(MLP(), X)
    found = measure_ladder(ladder, Y, baseline=ladder, quantities="all")
    tensors = [*found.values(), *ladder.activations, *ladder.weights, ladder.outputs]
    assert not any(tensor.is_inference() for tensor in tensors)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"targets": Y[:20]}, "48 rows.*20"),
        (lambda: {"targets": X / 0}, "`targets`.*not finite"),
        (lambda: {"targets": torch.stack([Y, Y], 1)}, "2 columns of integers"),
        (lambda: {"inputs": X[:0]}, "empty"),
        (lambda: {"inputs": X / 0}, "`inputs`.*not finite"),
        (lambda: {"inputs": torch.zeros(1, 5).expand(10**10, 5)}, "10000000000 rows.*8192"),
        (lambda: {"p": 1}, "`p` is 1"),
        (lambda: {"quantities": ["cka"]}, "'cka' is unknown.*alignment"),
        (lambda: {"quantities": ["kernel"]}, "Tracker"),
        (lambda: {"layers": [9]}, "from 1 to 3"),
        (lambda: {"baseline": read_ladder(MLP(), X + 1)}, "other inputs"),
        (lambda: {"baseline": read_ladder(MLP(), X[:9])}, r"other inputs.*\(9, 5\)"),
        (lambda: {"baseline": read_ladder(MLP((12, 7)), X)}, r"\[48, 9\].*\[48, 7\]"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        measure(MLP(), **{"inputs": X} | arguments())


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("earlier", [0, 1])
def test_two_small_transfers(residual, earlier):
    net = MLP()
    model = (lambda x: net(x) + x[:, :3]) if residual else net
    baseline = read_ladder(model, X)
    options = {
        "baseline": baseline,
        "quantities": ["default", "tangent", *["bracket"] * (not residual)],
    }
    for _ in range(earlier):
        measure(model, X, Y, **options)
    with Syncs() as syncs:
        measure(model, X, Y, **options)
    # The checks come first, and then the numbers, to see whether one is NaN.
    assert [(name, size < 50) for name, size in syncs.calls] == [("tolist", True)] * 2
    assert not syncs.not_deterministic
