import copy
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nhl_lightning import MeanFieldMLP, measure, read_ladder
from tests import oracle
from tests.spellings import ACTIVATIONS, LAYERS, Spelled, draw, linear


def assert_reads(model, x, weights, biases, activation=oracle.relu, tolerance=1e-5):
    ladder = read_ladder(model, x)
    before, after, outputs = oracle.forward(x, weights, biases, activation)
    found = [*ladder.preactivations, *ladder.activations, *ladder.weights, ladder.outputs]
    for ours, theirs in zip(found, [*before, *after, *weights, outputs], strict=True):
        oracle.assert_close(ours, theirs, tolerance)
    for ours, theirs in zip(ladder.biases, biases, strict=True):
        oracle.assert_close(ours, theirs, tolerance)
    return ladder


@pytest.mark.parametrize("sizes", [(5, 12, 9, 3), (7, 7, 7, 7), (1, 6, 1, 4, 1)], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_weight_layer_spellings(layer, sizes):
    weights, biases = draw(sizes)
    assert_reads(Spelled(weights, biases, layer), torch.randn(7, sizes[0]), weights, biases)


@pytest.mark.parametrize("layer", ["fc(h) / m", "samples as columns"])
@pytest.mark.parametrize("spelling", ACTIVATIONS)
def test_activation_spellings(spelling, layer):
    weights, biases = draw((5, 12, 9, 3))
    *_, name, function = ACTIVATIONS[spelling]
    model = Spelled(weights, biases, layer, spelling)
    ladder = assert_reads(model, torch.randn(11, 5), weights, biases, function)
    assert [rung.activation.name for rung in ladder.rungs] == [name, name]


@pytest.mark.parametrize("sizes", [(5, 12, 9, 6, 3), (7, 7, 7, 7, 7)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("layer", [name for name in LAYERS if "scale in a" not in name])
def test_linear_networks_keep_each_scale_with_its_layer(layer, biased, sizes):
    weights, biases = draw(sizes)
    biases = biases if biased else [None] * 3
    x = torch.randn(7, sizes[0])
    found = measure(Spelled(weights, biases, layer, "identity"), x, x)
    oracle.assert_scalars(found, oracle.scalars(x, x, weights, biases, activation=lambda h: h))


@pytest.mark.parametrize("width", [3, [8, 5, 7]])
def test_the_linear_reference_network(width):
    net = MeanFieldMLP(3, width, depth=4, activation="identity")
    assert_reads(net, torch.randn(7, 3), list(net.weights), list(net.biases), lambda h: h)


@pytest.mark.parametrize(
    "finish",
    [
        lambda f, h: (f, h),
        lambda f, h: (h, None, f),
        lambda f, h: {"features": h, "logits": f, "penalty": h.norm()},
        lambda f, h: types.SimpleNamespace(logits=f),
        lambda f, h: f.softmax(-1),
        lambda f, h: f.log_softmax(-1),
        lambda f, h: f - f.logsumexp(-1, keepdim=True),
        lambda f, h: f.exp() / f.exp().sum(-1, keepdim=True),
        lambda f, h: f.sigmoid(),
    ],
)
def test_outputs_in_containers_and_after_a_softmax(finish):
    weights, biases = draw((5, 12, 9, 3))
    model = Spelled(weights, biases, "fc(h) / m", finish=finish)
    assert_reads(model, torch.randn(11, 5), weights, biases)


@pytest.mark.parametrize(
    "readout",
    [
        lambda a, h: (a * h).mean(-1),
        lambda a, h: (h * a).sum(1, keepdim=True) / 9,
        lambda a, h: h @ a / 9,
        lambda a, h: (a @ h.T) / 9,
        lambda a, h: (h @ a[:, None])[:, 0] / 9,
    ],
)
@pytest.mark.parametrize("first", [lambda x, z: x[:, None] * z, torch.outer])
def test_scalar_inputs_and_outputs(first, readout):
    (z, w, a), (b1, b2) = weights, biases = draw((1, 12, 9, 1))

    def model(x):
        return readout(a[0], torch.relu(torch.relu(first(x, z[:, 0]) + b1) @ w.T / 12 + b2))

    x = torch.randn(11)
    oracle.assert_scalars(measure(model, x, x), oracle.scalars(x[:, None], x, weights, biases))


def test_a_plain_mean_over_neurons_is_a_readout_of_ones():
    (z, _), biases = draw((5, 12, 1))
    first = linear(z, biases[0])
    assert_reads(
        lambda x: first(x).relu().mean(1), torch.randn(7, 5), [z, torch.ones(1, 12)], biases
    )


def test_a_wrong_scale_would_show_behind_a_zero_readout():
    weights, biases = draw((5, 64, 64, 3))
    weights[-1].zero_()
    model = Spelled(weights, biases, ["fc(h) / m", "fc(h) / m", "fc(h / m)"])
    assert_reads(model, torch.randn(7, 5), weights, biases)


def test_outputs_that_cancel_pass_the_self_check():
    (z, a), (b,) = draw((5, 32, 1))
    weights, biases = [torch.cat([z, z]), torch.cat([a, -a], 1)], [torch.cat([b, b])]
    ladder = read_ladder(Spelled(weights, biases, "broadcast and sum"), torch.randn(40, 5))
    oracle.assert_close(ladder.weights[1], weights[1])


class Scriptable(nn.Module):
    def __init__(self, weights, biases):
        super().__init__()
        self.first, self.drop = linear(weights[0], biases[0]), nn.Dropout()
        self.last = linear(weights[1], None)

    def forward(self, x):
        return self.last(self.drop(torch.relu(self.first(x)))) / 12


@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model.eval(), torch.randn(3, 5)).train(),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.forward,
        lambda model: lambda x: model(x),
    ],
)
def test_wrapped_models(wrap):
    weights, biases = draw((5, 12, 3))
    model = wrap(Scriptable(weights, biases))
    for _ in range(3):
        model(torch.randn(7, 5))
        assert_reads(model, torch.randn(7, 5), weights, biases)
    assert getattr(model, "training", True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("layer", ["F.linear(h, W / m, b)", "fc(h / m)"])
def test_other_precisions_lose_nothing_in_the_forward_pass(layer, dtype):
    weights, biases = draw((5, 12, 9, 3), dtype)
    model, x = Spelled(weights, biases, layer, "in place"), torch.randn(11, 5, dtype=dtype)
    assert_reads(model, x, weights, biases, tolerance=1e-12 if dtype == torch.float64 else 1e-5)


def test_autocast_inside_or_outside_the_model_loses_nothing():
    weights, biases = draw((5, 12, 9, 3))
    model, x = Spelled(weights, biases, "fc(h) / m"), torch.randn(11, 5)
    assert_reads(torch.autocast("cpu")(lambda x: model(x)), x, weights, biases)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_reads(model, x.clone(), weights, biases)


@pytest.mark.parametrize("spelling", [lambda f, f0: 3 * (f - f0), lambda f, f0: (f0 - f) * -3])
def test_a_frozen_copy_is_subtracted(spelling):
    weights, biases = draw((5, 12, 9, 3))
    model = Spelled(weights, biases, "fc(h) / m")
    frozen = Spelled(*draw((5, 12, 9, 3)), "fc(h) / m").requires_grad_(False)
    scaled = [*weights[:-1], 3 * weights[-1]]
    assert_reads(lambda x: spelling(model(x), frozen(x)), torch.randn(7, 5), scaled, biases)


def test_the_snapshot_does_not_follow_the_model():
    model = Spelled(*draw((5, 12, 3)), "folded into nn.Linear")
    x = torch.randn(7, 5)
    ladder = read_ladder(model, x)
    kept = copy.deepcopy(ladder)
    for tensor in (x, *model.parameters()):
        tensor.data.add_(1)
    for ours, theirs in zip(
        (ladder.probe, ladder.inputs, *ladder.weights, *ladder.biases),
        (kept.probe, kept.inputs, *kept.weights, *kept.biases),
        strict=True,
    ):
        assert torch.equal(ours, theirs)
        assert not ours.requires_grad


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_networks_against_the_oracle(data):
    sizes = data.draw(st.lists(st.integers(2, 20), min_size=3, max_size=6))
    layers = [data.draw(st.sampled_from(list(LAYERS))) for _ in sizes[1:]]
    activation = data.draw(st.sampled_from(["tanh", "gelu by hand", "leaky", "h sigmoid(h)"]))
    p = data.draw(st.sampled_from([2.0, 3.5, np.inf]))
    torch.manual_seed(data.draw(st.integers(0, 10**6)))
    start, (weights, biases) = draw(sizes, torch.float64), draw(sizes, torch.float64)
    weights = [weight * 2.0 ** data.draw(st.integers(-2, 2)) for weight in weights]
    x = torch.randn(data.draw(st.integers(6, 30)), sizes[0], dtype=torch.float64)
    y = data.draw(st.sampled_from([torch.arange(len(x)) % 3, x[:, :2].sin()]))
    baseline = read_ladder(Spelled(*start, layers, activation), x)
    found = measure(Spelled(weights, biases, layers, activation), x, y, baseline=baseline, p=p)
    expected = oracle.scalars(x, y, weights, biases, start, ACTIVATIONS[activation][3], p)
    oracle.assert_scalars(found, expected, 1e-7)
