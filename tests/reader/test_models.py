"""What each kind of model gets."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from nhl_lightning import LadderError, measure, read_ladder
from nhl_lightning.models import EquilibriumNetwork
from nhl_lightning.reader.values import links
from tests import hooks, oracle


class Net(nn.Module):
    """Some layers and a function of them, which lists its hidden layers in `self.seen`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.seen = function, []
        for name, layer in layers.items():
            setattr(self, name, layer)

    def act(self, h, function=torch.relu):
        self.seen.append((h, function(h)))
        return self.seen[-1][1]

    def note(self, part, values):
        self.noted[part] = values
        return values

    def forward(self, x):
        self.seen, self.noted = [], {}
        return self.function(self, x)


def hidden(model, x):
    model.eval()(x)
    model.train()
    return [[t.reshape(-1, t.shape[-1]) for t in side] for side in zip(*model.seen, strict=True)]


def norms(model, **roles):
    """The group norms of some of a model's layers, by name."""
    layers = {name: model.get_submodule(name) for name in roles}
    maps = {n: map(oracle.array, (m.weight.flatten(1), m.bias)) for n, m in layers.items()}
    return {f"nhl_group_norm/{n}": hooks.group_norm(*maps[n], role) for n, role in roles.items()}


def named(part, values, y, start=None):
    """The tags of a feature set that has no activation of its own."""
    tags = oracle.layer_scalars(
        [values], [values], y, None if start is None else ([start], [start])
    )
    return {tag.replace("layer_1", part): value for tag, value in tags.items()}


def trained_batch_norm(width, kind=nn.BatchNorm1d):
    layer = kind(width)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 2)
    return layer


def jacobian_weights(pieces, x):
    """Mean-field weights of affine `pieces` with a ReLU between them, from their Jacobians."""
    weights, biases, size = [], [], x.flatten(1).shape[1]
    for piece in pieces:
        zero = torch.zeros(1, size)
        matrix = torch.autograd.functional.jacobian(piece.eval(), zero)[0, :, 0]
        weights.append(matrix * (size if weights else 1))
        biases.append(piece(zero)[0])
        size = len(matrix)
    return weights, biases[:-1]


class Standardise(nn.Module):
    def forward(self, x):
        return (x - torch.linspace(-1, 1, 6)) / torch.linspace(1, 3, 6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [[nn.Linear(6, 9), trained_batch_norm(9)], [nn.Dropout(), nn.Linear(9, 3)]],
        lambda: [[nn.Linear(6, 9)], [trained_batch_norm(9), nn.Linear(9, 8)], [nn.Linear(8, 3)]],
        lambda: [[Standardise(), nn.Linear(6, 9)], [nn.Linear(9, 3), trained_batch_norm(3)]],
        lambda: [[trained_batch_norm(6), nn.Linear(6, 9, bias=False)], [nn.Linear(9, 3)]],
        lambda: [[parametrizations.weight_norm(nn.Linear(6, 9))], [nn.Linear(9, 3)]],
        lambda: [[parametrizations.spectral_norm(nn.Linear(6, 9))], [nn.Linear(9, 3)]],
        lambda: [[nn.utils.spectral_norm(nn.Linear(6, 9))], [nn.Linear(9, 3)]],
    ],
)
def test_per_feature_layers_are_folded_into_the_chain(make):
    pieces = [nn.Sequential(*layers) for layers in make()]
    model = nn.Sequential(nn.Flatten(), *[m for piece in pieces for m in (piece, nn.ReLU())][:-1])
    x, y = torch.randn(14, 2, 3), torch.arange(14) % 3
    found = measure(model, x, y)
    oracle.assert_scalars(found, oracle.scalars(x.flatten(1), y, *jacobian_weights(pieces, x)))


@pytest.mark.parametrize(
    ("front", "x", "op"),
    [
        (
            lambda: [nn.Conv2d(1, 2, 3), trained_batch_norm(2, nn.BatchNorm2d), nn.ReLU(True)],
            lambda: torch.randn(14, 1, 4, 5),
            "convolution",
        ),
        (
            lambda: [nn.Conv2d(1, 12, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)],
            lambda: torch.randn(14, 1, 4, 5),
            "convolution",
        ),
        (lambda: [nn.Embedding(9, 4)], lambda: torch.randint(9, (14, 3)), "embedding"),
        (lambda: [nn.LayerNorm(12)], lambda: torch.randn(14, 12), "layer_norm"),
        (
            lambda: [nn.Linear(5, 12).requires_grad_(False), nn.LayerNorm(12)],
            lambda: torch.randn(14, 5),
            "layer_norm",
        ),
    ],
)
def test_a_head_behind_a_front(front, x, op):
    front, x, y = nn.Sequential(*front(), nn.Flatten()), x(), torch.randn(14, 2)
    head = [nn.Linear(12, 9), nn.Linear(9, 3)]
    model = nn.Sequential(front, head[0], nn.ReLU(), head[1])
    found, notes = measure(model, x, y), read_ladder(model, x).notes
    features = front.eval()(x)
    expected = oracle.scalars(features, y, *jacobian_weights(head, features))
    in_front = hooks.scalars(model, x, y, hooks.Layout())
    expected |= {tag: value for tag, value in in_front.items() if tag.endswith("/0.0")}
    oracle.assert_scalars(found, expected)
    assert "MLP head" in notes[0]
    assert op in notes[0]


def _rms(h):
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)


def _residual_in_place(s, x):
    h = s.a(x)
    h += s.b(s.act(h.clone()))
    return s.c(s.act(s.note("b_stream", h)))


def _halves(s, x):
    h = s.a(x)
    s.seen.append((h[:, :4].clone(), h[:, :4].relu()))
    h[:, :4].relu_()
    return s.c(h)


def _chunked(s, x):
    signal, gate = s.a(x).chunk(2, -1)
    return s.narrow(s.note("layer_1_gated", signal * s.act(gate, torch.sigmoid)))


def _gated(s, x):
    return s.c(s.note("layer_1_gated", s.act(h := s.a(x), F.silu) * s.b(h)))


def _residual(s, x):
    return s.c(s.note("b_stream", (h := s.act(s.a(x))) + s.act(s.b(h))))


NOT_CHAINS = {
    "residual": (_residual, "add"),
    "residual, in place": (_residual_in_place, "add"),
    "skip to the output": (lambda s, x: s.c(s.act(s.a(x))) + x[:, :3], "add"),
    "fixed skip": (lambda s, x: s.c(s.act(s.a(x))) + x @ torch.ones(5, 3), "add"),
    "LayerNorm": (lambda s, x: s.c(s.act(F.layer_norm(s.a(x), [8]))), "layer_norm"),
    "LayerNorm last": (lambda s, x: F.layer_norm(s.c(s.act(s.a(x))), [3]), "layer_norm"),
    "RMS norm by hand": (lambda s, x: s.c(s.act(s.b(_rms(s.act(s.a(x)))))), "mean"),
    "gated": (_gated, "mul"),
    "gated halves": (_chunked, "split"),
    "concatenated": (lambda s, x: s.c(torch.cat([s.act(s.a(x))[:, :4], x[:, :4]], 1)), "cat"),
    "written slice": (_halves, "slice"),
    "two heads": (lambda s, x: (s.c(h := s.act(s.a(x))), s.b(h)), "several readouts"),
    "slopes by neuron": (
        lambda s, x: s.c(s.act(s.a(x), lambda h: F.prelu(h, torch.rand(1).new_ones(8).cumsum(0)))),
        "neuron to neuron",
    ),
}


@pytest.mark.parametrize("kind", NOT_CHAINS)
def test_other_models_get_kernels_but_no_bound(kind):
    function, op = NOT_CHAINS[kind]
    model = Net(function, a=nn.Linear(5, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 3))
    model.narrow = nn.Linear(4, 3)
    x, y = torch.randn(14, 5), torch.arange(14) % 3
    baseline, start = read_ladder(model, x), hidden(model, x)
    noted, used = model.noted, {"narrow" if kind == "gated halves" else "c": "readout"}
    model.a.weight.data.add_(0.3 * torch.randn(8, 5))
    with pytest.warns(UserWarning, match=f"`bracket` is left out.*{op}"):
        found = measure(model, x, y, baseline=baseline, quantities=["default", "bracket"])
    expected = oracle.layer_scalars(*hidden(model, x), y, start)
    for part, values in model.noted.items():
        expected |= named(part, values, y, noted[part])
    if kind in ("residual", "residual, in place", "RMS norm by hand", "gated", "two heads"):
        used["b"] = "readout" if kind == "two heads" else "middle"
    oracle.assert_scalars(found, expected | norms(model, a="first", **used))
    assert op in baseline.reason
    with pytest.raises(LadderError, match=op):
        _ = baseline.weights


def test_a_fused_gate_is_found():
    model, x = nn.Sequential(nn.Linear(5, 8), nn.GLU(), nn.Linear(4, 3)), torch.randn(9, 5)
    oracle.assert_close(read_ladder(model, x).activations[0], model[0](x)[:, 4:].sigmoid())


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_transformer_blocks(batch_first, norm_first):
    blocks = [
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first, norm_first=norm_first)
        for _ in range(2)
    ]
    stack, seen = nn.Sequential(*blocks), []

    def order(x):
        return x if batch_first else x.transpose(0, 1)

    x, y = torch.randn(6, 5, 8), torch.randint(3, (6, 5))
    ladder = read_ladder(lambda x: stack(order(x)), x)
    found = measure(lambda x: stack(order(x)), x, y)
    streams, expected = [], {}
    for block in blocks:
        block.linear1.register_forward_hook(lambda _, __, h: seen.append(order(h).flatten(0, 1)))
        block.register_forward_hook(lambda _, __, h: streams.append(order(h).flatten(0, 1)))
    stack.eval()(order(x))
    for index, block in enumerate(blocks):
        roles = dict.fromkeys(["linear1", "linear2", "self_attn.out_proj"], "middle")
        expected |= norms(stack, **{f"{index}.{name}": role for name, role in roles.items()})
        expected |= named(str(index), streams[index], y.flatten())
        joint = map(oracle.array, (block.self_attn.in_proj_weight, block.self_attn.in_proj_bias))
        role = "middle" if index else "first"
        expected[f"nhl_group_norm/{index}.self_attn.in_proj"] = hooks.group_norm(*joint, role)
    expected |= oracle.layer_scalars(seen, [h.relu() for h in seen], y.flatten())
    oracle.assert_scalars(found, expected)
    assert "`add`" in ladder.reason


@pytest.mark.parametrize("order", [lambda x: x, lambda x: x.transpose(0, 1)])
def test_rows_are_tokens(order):
    layers = [nn.Linear(5, 9), nn.Linear(9, 3)]
    x, y = torch.randn(6, 4, 5), torch.randn(6, 4, 2)

    def model(x):
        return order(layers[1](layers[0](order(x)).relu()))

    rows = x.flatten(0, 1)
    expected = oracle.scalars(rows, y.flatten(0, 1), *jacobian_weights(layers, rows))
    oracle.assert_scalars(measure(model, x, y), expected)
    oracle.assert_scalars(measure(model, x, y.flatten(0, 1)), expected)
    labels, means = torch.arange(6) % 2, layers[0](x).relu().mean(1)
    averaged = oracle.layer_scalars([means], [means], labels)
    norm_tags = {tag: value for tag, value in expected.items() if tag not in averaged}
    oracle.assert_scalars(measure(model, x, labels), averaged | norm_tags)


def test_targets_of_pooled_tokens_are_not_taken_for_the_tokens():
    a, b, c = nn.Linear(5, 9), nn.Linear(9, 7), nn.Linear(7, 4)
    x, y = torch.randn(6, 4, 5), torch.randn(6, 4)
    first = a(x).relu()
    for model, second in [
        (lambda x: c(b(a(x).relu().mean(1)).relu()), b(first.mean(1)).relu()),
        (lambda x: c(b(a(x).relu()).relu()).mean(1), b(first).relu().mean(1)),
    ]:
        expected = oracle.layer_scalars(*[[first.mean(1), second]] * 2, y)
        found = measure(model, x, y, quantities="alignment")
        oracle.assert_scalars(found, {k: v for k, v in expected.items() if "alignment/" in k})


def test_a_positional_embedding_is_not_a_bias():
    a, b, position = nn.Linear(5, 9), nn.Linear(9, 3), torch.randn(4, 9)
    x = torch.randn(6, 4, 5)
    ladder = read_ladder(lambda x: b((a(x) + position).relu()), x)
    assert "differs between rows" in ladder.reason
    oracle.assert_close(ladder.preactivations[0], (a(x) + position).flatten(0, 1))


def _loop(steps, update):
    def function(s, x):
        injected, h = s.u(x), x.new_zeros(len(x), 8)
        for _ in range(steps):
            s.state, h = h, update(s, h, injected)
        return s.c(h)

    return function


def _plain(s, h, injected):
    return s.act(s.w(h) + injected, torch.tanh)


def _loop_net(function):
    return Net(function, u=nn.Linear(5, 8), w=nn.Linear(8, 8), c=nn.Linear(8, 3)).double()


@pytest.mark.parametrize("steps", [2, 3, 25])
@pytest.mark.parametrize("update", [_plain, lambda s, h, u: 0.6 * h + 0.4 * _plain(s, h, u)])
def test_a_tied_loop_is_its_last_iterate(steps, update):
    model, x, y = _loop_net(_loop(steps, update)), torch.randn(14, 5).double(), torch.randn(14)
    before, after = hidden(model, x)
    expected = oracle.layer_scalars(before[-1:], after[-1:], y)
    oracle.assert_scalars(
        measure(model, x, y), expected | norms(model, u="first", w="middle", c="readout")
    )
    assert "weight-tied" in read_ladder(model, x).reason


@pytest.mark.parametrize("update", [_plain, lambda s, h, u: 0.6 * h + 0.4 * _plain(s, h, u)])
def test_contraction_is_the_spectral_radius_of_the_loop(update):
    model, x = _loop_net(_loop(60, update)), torch.randn(14, 5).double()
    found = measure(model, x, quantities="contraction")
    model(x)
    jacobian = torch.autograd.functional.jacobian(
        lambda h: update(model, h, model.u(x)), model.state
    )
    radius = np.abs(np.linalg.eigvals(jacobian.reshape(14 * 8, -1).numpy())).max()
    assert found == {"nhl_contraction/layer_1": pytest.approx(radius, rel=2e-3)}
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("depth", [3, 4, 30, None])
def test_the_reference_loop_has_the_same_tags_at_any_depth(depth):
    found = measure(EquilibriumNetwork(5, 8, depth=depth), torch.randn(9, 5), quantities="all")
    weights = {f"nhl_group_norm/{name}" for name in ("input", "weights.0", "readout")}
    assert {tag[-7:] for tag in found.keys() - weights} == {"layer_1"}
    assert weights <= found.keys()
    assert 0 < found["nhl_contraction/layer_1"] < 1


def test_a_loop_that_stops_at_a_tolerance():
    def function(s, x):
        h = torch.tanh(s.u(x))
        while ((after := s.act(s.w(h) + s.u(x), torch.tanh)) - h).norm() > 1e-3:
            h = after
        return after

    model, x = _loop_net(function), torch.randn(30, 5).double()
    (rung,) = read_ladder(model, x).rungs
    oracle.assert_close(rung.activations, model(x))


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(0),
        lambda h: F.batch_norm(h, None, None, training=True),
        lambda h: F.dropout(h, 0.5),
        lambda h: h + torch.randn_like(h),
        lambda h: h + torch.randn(h.shape[1]),
        lambda h: h.cumsum(0),
        lambda h: h.flip(0).roll(3, 0),
        lambda h: h / h.std().item(),
        lambda h: torch.ones(8, 8) @ h,
        lambda h: h * h.T,
        lambda h: h.T,
    ],
)
@pytest.mark.parametrize("first", [False, True])
def test_rows_that_depend_on_each_other_are_refused(mix, first):
    a, b = nn.Linear(8, 8), nn.Linear(8, 3)
    with pytest.raises(LadderError, match="rows depend on each other"):
        read_ladder(lambda x: b((a(mix(x)) if first else mix(a(x))).relu()), torch.randn(8, 8))


@pytest.mark.parametrize("shape", [(8,), (8, 4), (8, 12)])
def test_a_reshape_that_joins_inputs_is_refused(shape):
    a, b = nn.Linear(8, 9), nn.Linear(9, 3)
    with pytest.raises(LadderError, match="rows depend on each other"):
        read_ladder(lambda x: b(a(x.reshape(-1, 8)).relu()), torch.randn(shape))


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(5, 3),
        nn.Sequential(nn.Linear(5, 3), nn.Sigmoid()),
        nn.ReLU(),
    ],
)
def test_no_hidden_layer(model):
    with pytest.raises(LadderError, match="no hidden layer"):
        read_ladder(model, torch.randn(7, 5))


def test_the_self_check_catches_a_misread_link(monkeypatch):
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    model[2].register_forward_hook(lambda _, __, h: h / 1.001)
    model[4].weight.data.zero_()
    monkeypatch.setattr(links, "_then", lambda affine, node, axis: affine)
    with pytest.raises(LadderError, match="weight and bias of layer 2"):
        read_ladder(model, torch.randn(7, 5))


def test_what_the_forward_pass_changes_is_put_back():
    def function(s, x):
        s.calls += 1
        s.total = s.total + x.sum()
        s.cached = x.mul_(2)
        s.history.append(random.random() + np.random.rand() + torch.rand(1, generator=s.generator))
        s.a.weight.data.clamp_(-0.1, 0.1)
        return s.c(s.a(x).relu())

    model = Net(function, a=nn.Linear(5, 8), c=nn.Linear(8, 3), norm=nn.BatchNorm1d(8).eval())
    model.register_buffer("calls", torch.tensor(0))
    model.register_buffer("total", torch.tensor(0.0))
    model.history, model.generator, x = [], torch.Generator(), torch.randn(7, 5)

    def state():
        tensors = [x, *model.state_dict().values(), torch.get_rng_state()]
        flags = [module.training for module in model.modules()]
        generators = (
            random.getstate(),
            np.random.get_state()[2],
            model.generator.get_state().tolist(),
        )
        return (
            [t.tolist() for t in tensors],
            flags,
            generators,
            set(vars(model)),
            len(model.history),
        )

    before = state()
    ladder = read_ladder(model, x)
    assert state() == before
    oracle.assert_close(ladder.weights[0], 2 * model.a.weight.clamp(-0.1, 0.1))


def test_a_compiled_model_still_runs_compiled():
    runs = []

    def backend(graph, _):
        return lambda *args: (runs.append(1), graph(*args))[1]

    mlp = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
    model, x = torch.compile(mlp, backend=backend), torch.randn(7, 5)
    for expected in (1, 2):
        read_ladder(model, x)
        model(x)
        assert len(runs) == expected


def test_lazy_layers_are_not_initialised():
    model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(LadderError, match="lazy"):
        read_ladder(model, torch.randn(7, 5))
    assert model[0].has_uninitialized_params()
