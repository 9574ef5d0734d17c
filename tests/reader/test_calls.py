"""Whole calls, and what a forward pass may do besides computing layers."""

import copy
from collections import Counter, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from nhl_lightning import LadderError, measure, read_ladder
from nhl_lightning.reader import read
from tests import hooks, oracle
from tests.hooks import Layout
from tests.networks import Net, Residual
from tests.spellings import Spelled, draw

Pair = namedtuple("Pair", "left right")
LABELS = torch.arange(12) % 3


def chain(sizes=(5, 9, 7, 3)):
    weights, biases = draw(sizes)
    return Spelled(weights, biases, "folded into nn.Linear"), weights, biases


def join(*parts):
    return torch.cat(parts, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, a, b: (lambda a, b: net(join(a, b)), (a, b)),
        lambda net, a, b: (lambda a, b: net(join(a, b)), (a.double().numpy(), b.numpy())),
        lambda net, a, b: (lambda *, a, b: net(join(a, b)), {"b": b, "a": a}),
        lambda net, a, b: (lambda pair: net(join(pair.left, pair.right)), (Pair(a, b),)),
        lambda net, a, b: (lambda x: net(join(x["a"], x["b"][0])), {"x": {"a": a, "b": [b]}}),
        lambda net, a, b: (lambda a, _, b, dim: net(torch.cat([a, b], dim)), (a, None, b, 1)),
        lambda net, a, b: (lambda a, b, unit: net(join(a, b @ unit)), (a, b, torch.eye(3))),
    ],
)
def test_nested_arguments(call):
    (net, *start), x = chain(), torch.randn(12, 5)
    model, inputs = call(net, x[:, :2], x[:, 2:])
    baseline = read_ladder(model, inputs)
    net.layers[0].weight.data += (step := torch.randn(9, 5))
    expected = oracle.scalars(x, LABELS, [start[0][0] + step, *start[0][1:]], start[1], start)
    oracle.assert_scalars(measure(model, inputs, LABELS, baseline=baseline), expected)


def test_a_baseline_on_another_second_argument_is_refused():
    net, a, b = chain()[0], torch.randn(12, 2), torch.randn(12, 3)
    baseline = read_ladder(lambda *parts: net(join(*parts)), (a, b))
    with pytest.raises(ValueError, match="other inputs"):
        measure(lambda *parts: net(join(*parts)), (a, b + 1), baseline=baseline)


def test_a_causal_mask_is_shared_although_samples_are_as_many_as_positions():
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), torch.randn(6, 6, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    assert measure(layer, (x, mask)) == measure(lambda x: layer(x, mask), x)


@pytest.mark.parametrize("fill", [torch.nan_to_num, lambda x: x.where(x == x, 0.0)])
def test_a_missing_cell_that_the_model_fills(fill):
    (net, *stored), x = chain(), torch.randn(12, 5)
    x[3, 1] = torch.nan
    baseline = read_ladder(lambda x: net(fill(x)), x)
    found = measure(lambda x: net(fill(x)), x, LABELS, baseline=baseline)
    oracle.assert_scalars(found, oracle.scalars(x.nan_to_num(), LABELS, *stored, stored))


@pytest.mark.parametrize("kind", ["chain", "behind a norm", "beside an embedding"])
def test_a_missing_cell_that_reaches_a_layer_is_refused(kind):
    net, norm, table = Residual(), nn.LayerNorm(5), nn.Embedding(3, 5)
    plain, x = chain()[0], torch.randn(12, 5)
    models = {
        "chain": lambda x, _: plain(x),
        "behind a norm": lambda x, _: net(norm(x)),
        "beside an embedding": lambda x, ids: net(x + table(ids)),
    }
    x[3, 1] = torch.nan
    with pytest.raises(ValueError, match=r"`inputs`.*not finite"):
        measure(models[kind], (x, LABELS))


def test_a_diverged_model_does_not_blame_its_inputs():
    net, mask = Residual(), torch.zeros(12, 3).index_fill(1, torch.tensor(1), -torch.inf)
    net.stem.weight.data[0] = torch.nan
    with pytest.warns(UserWarning, match="are NaN.*has diverged"):
        found = measure(lambda x, bias: net(x) + bias, (torch.randn(12, 5), mask))
    assert found["nhl_kernel_scale/layer_1"].isnan()


def test_huge_values_are_finite():
    (net, *start), x = chain(), torch.randn(12, 5) * 1e20
    baseline, targets = read_ladder(net, x), torch.randn(12, 2) * 1e20
    net.layers[0].weight.data += (step := torch.randn(9, 5))
    expected = oracle.scalars(x, targets, [start[0][0] + step, *start[0][1:]], start[1], start)
    found = measure(net, x, targets, baseline=baseline)
    # Their squares are beyond float32.
    assert all(found.pop(f"nhl_kernel_scale/layer_{n}") == torch.inf for n in (1, 2))
    oracle.assert_scalars(found, {k: v for k, v in expected.items() if "kernel_scale" not in k})


def test_complex_weights_get_their_own_reason():
    layers = [nn.Linear(5, 9, dtype=torch.cfloat), nn.Tanh(), nn.Linear(9, 3, dtype=torch.cfloat)]
    net, x = nn.Sequential(*layers), torch.randn(12, 5)
    for model, inputs in [(net, x + 0j), (lambda x: net(x + 0j).abs(), x)]:
        with pytest.raises(LadderError, match="weights are complex"):
            measure(model, inputs)
    body = Residual(outputs=5)
    unmeasured = read_ladder(lambda x: net[0](body(x) + 0j).abs(), x).unmeasured
    assert "complex" in unmeasured["net.0"]


def _by_autograd(net, x):
    with torch.enable_grad():
        return torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)[0]


def _with_energy(net, x):
    with torch.enable_grad():
        energy = net(x.requires_grad_())
        return energy, -torch.autograd.grad(energy, x, torch.ones_like(energy))[0]


def _by_func(net, x):
    return torch.func.grad(lambda x: net(x).sum())(x)


@pytest.mark.parametrize("force", [_by_autograd, _with_energy, _by_func])
def test_a_gradient_taken_in_forward_is_no_activation(force):
    weights, biases = draw((5, 9, 7, 1))
    net, x = Spelled(weights, biases, "fc(h) / m", "tanh"), torch.randn(12, 5)
    expected = oracle.scalars(x, LABELS, weights, biases, activation=np.tanh)
    oracle.assert_scalars(measure(lambda x: force(net, x), x, LABELS), expected)


def test_a_starting_copy_that_no_optimizer_holds_is_no_layer():
    (net, weights, _), x = chain(), torch.randn(12, 5)
    start = copy.deepcopy(net)
    ladder = read(lambda x: 10 * (net(x) - start(x)), x, trained=set(net.parameters())).ladder
    assert ladder.widths == (9, 7)
    assert not ladder.named_weights
    assert list(ladder.unmeasured) == ["net.unused"]
    oracle.assert_close(ladder.weights[-1], 10 * weights[-1])


def test_a_teacher_that_is_returned_beside_the_student_is_no_layer():
    student, teacher, x = Residual(), chain()[0].requires_grad_(False), torch.randn(12, 5)
    model = Net(lambda s, x: (teacher(x), student(x)), **dict(student.named_children()))
    expected = hooks.scalars(student, x, LABELS, Layout(("blocks.*",)))
    oracle.assert_scalars(measure(model, x, LABELS), expected)


def test_containers_on_modules_are_put_back():
    def forward(s, x):
        s.notes["penalty"] = x.sum()
        s.notes["nested"][0].append(x)
        s.recent.append(x)
        s.counts["calls"] += 1
        s.sizes.add(len(x))
        s.state.steps += 1
        s.log.clear()
        return s.net(x)

    def contents():
        plain = [dict(model.notes), list(model.recent), dict(model.counts), set(model.sizes)]
        return copy.deepcopy([*plain, vars(model.state), model.log])

    model = Net(forward, net=chain()[0], notes={"penalty": 1, "nested": ([2],)}, log=[3])
    model.recent, model.counts = deque([1, 2], maxlen=2), Counter(calls=5)
    model.sizes, model.state = {1}, SimpleNamespace(steps=7)
    before, notes = contents(), model.notes
    measure(model, torch.randn(12, 5))
    assert contents() == before
    assert model.notes is notes


def test_weights_and_buffers_that_forward_replaces_are_put_back():
    def forward(s, x):
        if not hasattr(s, "centre"):
            s.register_buffer("centre", torch.ones(5))
        s.first.weight.data = s.first.weight.data.renorm(2, 0, 0.1)
        return s.last(s.first(x - s.centre).relu())

    model = Net(forward, first=nn.Linear(5, 9), last=nn.Linear(9, 3))
    before = copy.deepcopy(model.state_dict())
    ladder = read_ladder(model, torch.randn(12, 5))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    oracle.assert_close(ladder.weights[0], model.first.weight.renorm(2, 0, 0.1))
