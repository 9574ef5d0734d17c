"""Every tag of networks that are no chains, against forward hooks."""

import copy
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from nhl_lightning import LadderError, measure, read_ladder
from tests import hooks, networks, oracle
from tests.hooks import Layout
from tests.networks import Block, ImageBlock, LowRank, Net, Residual

BLOCKS = ("blocks.*",)
LABELS = torch.arange(10) % 3


def assert_as_hooks_say(model, inputs, targets, layout, *, averaged=True, tolerance=1e-4):
    baseline, start = read_ladder(model, inputs), hooks.moved(model)
    expected = hooks.scalars(model, inputs, targets, layout, start, averaged=averaged)
    oracle.assert_scalars(measure(model, inputs, targets, baseline=baseline), expected, tolerance)
    return baseline


def weight_normed():
    model = Residual()
    for block in model.blocks:
        parametrizations.weight_norm(block.down)
    return model


def signal_net():
    layers = [nn.Conv1d(2, 6, 3), networks.batch_norm(6), nn.ReLU(), nn.MaxPool1d(2)]
    layers += [nn.Conv1d(6, 6, 2, groups=6), nn.Tanh(), nn.Conv1d(6, 4, 1, dilation=2), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3))


def positions_first():
    model = Residual()
    return Net(
        lambda s, x: s.head(s.blocks(s.stem(x.transpose(0, 1))).mean(0)),
        **dict(model.named_children()),
    )


def ensemble():
    """Members that share weights, and differ in a scale for each input."""
    layers = dict(Residual().named_children())
    net = Net(lambda s, x: s.head(s.blocks(s.stem(x[:, None] * s.signs))), **layers)
    net.register_buffer("signs", torch.randn(4, 5))
    return net


def rand(*shape):
    return lambda: torch.randn(10, *shape)


def timed(*shape):
    return lambda: (torch.randn(10, *shape), torch.rand(10) * 5)


#: Each is (model, inputs, layout), with one label a sample.
KINDS = {
    "residual": (Residual, rand(5), Layout(BLOCKS)),
    "tokens": (lambda: Residual(pools=True), rand(4, 5), Layout(BLOCKS)),
    "as many tokens as samples": (lambda: Residual(pools=True), rand(10, 5), Layout(BLOCKS)),
    "positions first": (positions_first, rand(10, 5), Layout(BLOCKS, positions_first=True)),
    "weight norm": (weight_normed, rand(5), Layout(BLOCKS)),
    "checkpointed": (networks.checkpointed, rand(5), Layout(BLOCKS)),
    "ensemble": (ensemble, rand(5), Layout(BLOCKS)),
    "sines": (
        lambda: Residual([Block(8, 11, "none", act=networks.Sine)]),
        rand(5),
        Layout(BLOCKS),
    ),
    "mixer": (networks.mixer, rand(6, 5), Layout(BLOCKS)),
    "square mixer": (lambda: networks.mixer(10, 10), rand(10, 5), Layout(BLOCKS)),
    "flattened pixels": (
        lambda: nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)),
        rand(1, 4, 5),
        Layout(),
    ),
    "one dimension": (signal_net, rand(2, 14), Layout()),
    "depthwise": (networks.convnext, rand(2, 6, 5), Layout(BLOCKS, images=True)),
    "film": (
        networks.film,
        lambda: {"x": torch.randn(10, 5), "condition": torch.randn(10, 2)},
        Layout(first=("film.0", "body")),
    ),
    "denoiser": (
        networks.denoiser,
        timed(2, 4, 5),
        Layout(("block",), first=("time.0", "stem"), images=True),
    ),
    "dit": (networks.dit, timed(2, 4, 6), Layout(BLOCKS, first=("time.0", "patches"))),
    "unet": (networks.unet, rand(2, 4, 6), Layout()),
    "one head": (
        lambda: networks.Text(pools=True, heads=1),
        lambda: networks.text(10)[0],
        Layout(BLOCKS, first=()),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_network(kind):
    model, inputs, layout = KINDS[kind]
    ladder = assert_as_hooks_say(model(), inputs(), LABELS, layout)
    assert ladder.reason
    assert set(ladder.unmeasured) <= {"embed"}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_residual_networks(data):
    width, gate = data.draw(st.integers(3, 9)), data.draw(st.sampled_from([None, "apart", "fused"]))
    torch.manual_seed(data.draw(st.integers(0, 10**6)))
    blocks = [
        Block(
            width,
            data.draw(st.integers(2, 12)),
            data.draw(st.sampled_from(list(networks.NORMS))),
            gate,
            data.draw(st.sampled_from([nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid])),
            norm_last=data.draw(st.booleans()),
        )
        for _ in range(data.draw(st.integers(1, 3)))
    ]
    tokens, pools = data.draw(st.sampled_from([((), False), ((3,), False), ((width,), True)]))
    x = torch.randn(data.draw(st.integers(6, 12)), *tokens, 5).double()
    targets = torch.randn(*x.shape[: 1 if pools else -1], 2).double()
    model, layout = Residual(blocks, width, pools=pools).double(), Layout(BLOCKS)
    layout.gated = ("blocks.*.down",) if gate else ()
    assert_as_hooks_say(model, x, targets, layout, averaged=pools or not tokens, tolerance=1e-8)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_convolutional_networks(data):
    torch.manual_seed(data.draw(st.integers(0, 10**6)))
    channels = [4, *data.draw(st.lists(st.sampled_from([4, 6]), min_size=1, max_size=3))]
    blocks = [
        ImageBlock(a, b, data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 2, b])))
        for a, b in pairwise(channels)
    ]
    x = torch.randn(10, 2, data.draw(st.integers(4, 8)), data.draw(st.integers(4, 8))).double()
    model = networks.resnet(blocks, channels[-1]).double()
    assert_as_hooks_say(model, x, LABELS, Layout(BLOCKS, images=True), tolerance=1e-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["tokens", "one dimension", "one head"])
def test_half_precision_loses_nothing_in_the_forward_pass(kind, dtype):
    model, inputs, layout = KINDS[kind]
    x = inputs()
    assert_as_hooks_say(model().to(dtype), x.to(dtype) if x.ndim > 2 else x, LABELS, layout)


@pytest.mark.parametrize(
    "finish",
    [
        lambda f, y: F.cross_entropy(f, y),
        lambda f, y: (F.cross_entropy(f, y), f),
        lambda f, y: {"loss": F.cross_entropy(f, y, reduction="none")},
    ],
)
def test_a_model_that_returns_its_loss(finish):
    body, x = Residual(pools=True), torch.randn(10, 4, 5)
    found = measure(lambda x, y: finish(body(x), y), (x, LABELS), LABELS)
    oracle.assert_scalars(found, hooks.scalars(body, x, LABELS, Layout(BLOCKS)))


def test_a_head_that_only_a_returned_loss_uses_keeps_its_number():
    def forward(s, x):
        h = s.act(s.first(x))
        return s.side(h).square().mean(), s.out(s.last_act(s.second(h)))

    side = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1))
    layers = {"first": nn.Linear(5, 8), "second": nn.Linear(8, 7), "out": nn.Linear(7, 3)}
    model = Net(forward, side=side, act=nn.ReLU(), last_act=nn.GELU(), **layers)
    assert_as_hooks_say(model, torch.randn(10, 5), LABELS, Layout(readouts=("side.2", "out")))


def test_sums_in_a_loop_are_named_after_their_branches():
    def forward(s, x):
        x = s.stem(x)
        for branch in s.blocks:
            x = x + branch(x)
        return s.head(x)

    def branch(block):
        return nn.Sequential(block.norm, block.up, block.act, block.down)

    model, x = Residual(), torch.randn(10, 5)
    loop = Net(
        forward, stem=model.stem, blocks=nn.ModuleList(map(branch, model.blocks)), head=model.head
    )
    expected = hooks.scalars(model, x, LABELS, Layout(BLOCKS))
    renamed = {tag.replace(".up", ".1").replace(".down", ".3"): v for tag, v in expected.items()}
    oracle.assert_scalars(measure(loop, x, LABELS), renamed)


def test_experts_are_listed_and_the_rest_is_measured():
    model = Residual([networks.Experts(), Block(8, 11)], pools=True)
    # No row goes to this one.
    model.blocks[0].router.bias.data[2] = -100
    experts = [f"blocks.0.experts.{number}.{layer}" for number in range(4) for layer in (0, 2)]
    layout = Layout(BLOCKS, skipped=("blocks.0.experts.*.*",))
    ladder = assert_as_hooks_say(model, torch.randn(10, 4, 5), LABELS, layout)
    assert sorted(ladder.unmeasured) == experts
    assert "routed" in ladder.unmeasured[experts[0]]


@pytest.mark.parametrize(
    ("readout", "reason"),
    [
        (lambda u, w: (u.transpose(0, 1) @ w[..., None]).transpose(0, 1), "each member"),
        (lambda u, w: torch.einsum("nkm,km->nk", u, w), "each member"),
        (lambda u, w: (u * w).sum(-1), "each member"),
        (lambda u, w: torch.cdist(u.flatten(0, 1), w).view(len(u), -1), "dist"),
    ],
)
def test_a_layer_before_a_readout_that_is_not_dense(readout, reason):
    def forward(s, x):
        return readout(s.act(s.body(x[:, None] * s.signs)), s.heads)

    body = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 24))
    stored = {"signs": nn.Parameter(torch.randn(3, 5)), "heads": nn.Parameter(torch.randn(3, 24))}
    model, x = Net(forward, body=body, act=nn.Tanh(), **stored), torch.randn(10, 5)
    ladder = read_ladder(model, x)
    assert ladder.widths == (16, 24)
    oracle.assert_close(ladder.rungs[1].means, body(x[:, None] * model.signs).tanh().mean(1))
    assert [layer.role for layer in ladder.weight_layers.values()] == ["first", "middle"]
    assert set(ladder.unmeasured) == {"signs", "heads"}
    assert reason in ladder.unmeasured["heads"]


def test_an_ensemble_with_a_matrix_for_each_member_in_every_layer():
    def layers(s, x):
        first = torch.baddbmm(s.bias, x.expand(4, -1, -1), s.first).relu()
        return first, torch.bmm(first, s.second).tanh()

    shapes = {"first": (4, 5, 8), "bias": (4, 1, 8), "second": (4, 8, 7), "last": (4, 7, 2)}
    stored = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    model, x = Net(lambda s, x: (layers(s, x)[1] @ s.last).mean(0), **stored), torch.randn(10, 5)
    ladder = read_ladder(model, x)
    assert list(ladder.feature_sets) == ["first", "second"]
    for rung, expected in zip(ladder.feature_sets.values(), layers(model, x), strict=True):
        oracle.assert_close(rung.means, expected.mean(0))
    assert set(ladder.unmeasured) == set(shapes)


@pytest.mark.parametrize(
    "halves",
    [
        lambda h: h.chunk(2, -1),
        lambda h: h.unflatten(-1, (2, -1)).unbind(-2),
        lambda h: h.unflatten(-1, (-1, 2)).unbind(-1),
        lambda h: (h[..., ::2], h[..., 1::2]),
    ],
)
def test_spellings_of_a_fused_gate(halves):
    def forward(s, x):
        value, gate = halves(s.up(x))
        return s.down(value * s.act(gate))

    model = Net(forward, up=nn.Linear(5, 16), act=nn.SiLU(), down=nn.Linear(8, 3))
    assert_as_hooks_say(model, torch.randn(10, 5), LABELS, Layout(gated=("down",)))


def test_layers_that_a_function_closes_over_are_named_by_its_variables():
    gate, up, down, x = nn.Linear(5, 20), nn.Linear(5, 20), nn.Linear(20, 3), torch.randn(10, 5)
    ladder = read_ladder(lambda x: down(F.silu(gate(x)) * up(x)), x)
    assert list(ladder.weight_layers) == ["gate", "up", "down"]
    oracle.assert_close(ladder.activations[0], F.silu(gate(x)))
    oracle.assert_close(ladder.feature_sets["layer_1_gated"].activations, F.silu(gate(x)) * up(x))


def test_the_manuals_example_runs_and_its_assertions_hold():
    text = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
    code, *_ = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, names := {})
    stream = names["model"].blocks(names["model"].embed(names["ids"])) * names["mask"][..., None]
    means = stream.sum(1) / names["mask"].sum(1, keepdim=True)
    expected = oracle.cka(oracle.kernel(means), oracle.target_kernel(names["labels"]))
    assert names["numbers"]["nhl_alignment/blocks.1"] == pytest.approx(expected, 1e-4)


def test_a_gated_convolution():
    model, x = (
        nn.Sequential(nn.Conv1d(2, 8, 3), nn.GLU(1), nn.Conv1d(4, 3, 1)),
        torch.randn(10, 2, 9),
    )
    found = read_ladder(model, x).feature_sets
    oracle.assert_close(found["0"].means, model[0](x)[:, 4:].sigmoid().mean(2))
    oracle.assert_close(found["0_gated"].means, model[:2](x).mean(2))


def test_of_two_towers_with_shared_weights_the_last_gives_the_streams():
    net, (a, b) = Residual(), torch.randn(2, 10, 5)
    found = measure(lambda a, b: net(a) * net(b), (a, b), LABELS, layers="blocks.?")
    expected = hooks.scalars(net, b, LABELS, Layout(BLOCKS))
    oracle.assert_scalars(found, {k: v for k, v in expected.items() if k[:-1].endswith("blocks.")})


def test_a_linear_residual_block_is_no_low_rank_branch_of_the_layer_before():
    def forward(s, x):
        h = s.stem(x)
        return s.head((h + s.block(h)).relu())

    model = Net(forward, stem=nn.Linear(5, 8), block=nn.Linear(8, 8), head=nn.Linear(8, 3))
    assert list(read_ladder(model, torch.randn(10, 5)).weight_layers) == ["stem", "block", "head"]


def test_a_trained_layer_that_eval_mode_skips_is_listed():
    model = Residual()
    model.auxiliary, model.frozen = nn.Linear(8, 3), nn.Linear(8, 3).requires_grad_(False)
    ladder = read_ladder(model, torch.randn(10, 5))
    assert ladder.unmeasured == {"auxiliary": "the call does not use it in eval mode"}


def test_blocks_that_run_under_vmap():
    model, x = Residual(), torch.randn(10, 5)
    found = measure(lambda x: torch.func.vmap(model)(x), x, LABELS, layers=[1, 2, "*.down"])
    expected = hooks.scalars(model, x, LABELS, Layout(BLOCKS))
    oracle.assert_scalars(
        found, {k: v for k, v in expected.items() if "/layer" in k or "down" in k}
    )


@pytest.mark.parametrize(("branches", "bias"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize("tokens", [(), (4,)])
def test_low_rank_branches_do_not_break_a_chain(tokens, branches, bias):
    layers = [LowRank(nn.Linear(a, b), branches, bias=bias) for a, b in [(5, 9), (9, 7), (7, 3)]]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    merged = [layer.merged() for layer in layers]
    weights = [m.weight * (m.in_features if index else 1) for index, m in enumerate(merged)]
    x, y = torch.randn(10, *tokens, 5), torch.randn(10, *tokens, 2)
    expected = oracle.scalars(x.view(-1, 5), y.view(-1, 2), weights, [m.bias for m in merged[:-1]])
    oracle.assert_scalars(measure(model, x, y), expected)
    assert [link.name for link in read_ladder(model, x).links] == ["0", "2", "4"]


def test_low_rank_branches_in_a_transformer():
    model, (ids, mask) = networks.Text(pools=True), networks.text(10)
    merged = copy.deepcopy(model)
    for ours, theirs in zip(model.blocks, merged.blocks, strict=True):
        ours.attention.q, ours.mlp[0] = LowRank(ours.attention.q), LowRank(ours.mlp[0])
        theirs.attention.q, theirs.mlp[0] = ours.attention.q.merged(), ours.mlp[0].merged()
    layout = Layout(BLOCKS, first=(), masks={"": mask})
    expected = hooks.scalars(merged, (ids, mask), LABELS, layout)
    oracle.assert_scalars(measure(model, (ids, mask), LABELS), expected)


@pytest.mark.parametrize(
    ("widen", "column"),
    [
        (lambda u: torch.cat([u, torch.ones(len(u), 1)], 1), -1),
        (lambda u: torch.cat([torch.ones_like(u[:, :1]), u], -1), 0),
        (lambda u: F.pad(u, (0, 1), value=1), -1),
        (lambda u: F.pad(u, (1, 0), value=1), 0),
    ],
)
def test_a_bias_kept_as_a_weight_column(widen, column):
    stored, x = [torch.randn(9, 6), torch.randn(7, 10), torch.randn(3, 8)], torch.randn(10, 5)

    def model(u):
        for matrix in stored[:-1]:
            u = (widen(u) @ matrix.T).relu()
        return widen(u) @ stored[-1].T

    rest = [matrix[:, :-1] if column else matrix[:, 1:] for matrix in stored]
    weights = [rest[0], rest[1] * 9, rest[2] * 7]
    expected = oracle.scalars(x, LABELS, weights, [matrix[:, column] for matrix in stored[:-1]])
    oracle.assert_scalars(measure(model, x, LABELS), expected)


@pytest.mark.parametrize(
    ("activation", "noted"),
    [
        (lambda h: F.softplus(5 * h) / 5, True),
        (lambda h: torch.sin(30 * h), True),
        (lambda h: F.softplus(h, beta=5), False),
        (lambda h: F.relu(5 * h), False),
        (lambda h: torch.tanh(h / 5**0.5), False),
    ],
)
def test_a_scale_that_could_be_the_activations_gets_a_note(activation, noted):
    first, last = nn.Linear(5, 9), nn.Linear(9, 3)
    notes = read_ladder(lambda x: last(activation(first(x))), torch.randn(10, 5)).notes
    assert any("`layer_1`" in note and "scale" in note for note in notes) == noted


def test_layers_are_chosen_by_number_name_and_pattern():
    model, x = Residual(), torch.randn(10, 5)
    everything = measure(model, x, LABELS)

    def parts(layers):
        found = measure(model, x, LABELS, layers=layers)
        assert all(value == pytest.approx(everything[tag]) for tag, value in found.items())
        return {tag.partition("/")[2] for tag in found}

    assert parts([2]) == {"layer_2"}
    assert parts("blocks.0") == {"blocks.0"}
    assert parts(["blocks.1.up", "head"]) == {"layer_2", "blocks.1.up", "head"}
    assert parts(["*.down", 1]) == {"blocks.0.down", "blocks.1.down", "layer_1"}
    with pytest.raises(ValueError, match=r"'block.0'.*from 1 to 3.*blocks.0.up"):
        measure(model, x, layers=["block.0"])


def test_convolutions_whose_rows_depend_on_each_other_are_refused():
    norm = nn.BatchNorm2d(4, track_running_stats=False)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.ReLU(), nn.Conv2d(4, 2, 1))
    with pytest.raises(LadderError, match="depend on other samples"):
        measure(model, torch.randn(10, 2, 5, 6))
