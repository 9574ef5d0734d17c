"""Each row gets the target of the output that it feeds, wherever the ops have moved it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from nhl_lightning import LadderError, Tracker, measure
from tests import hooks, networks, oracle
from tests.networks import Net

SAMPLES, LENGTH, WIDTH = 12, 6, 6
ORDER = torch.tensor([2, 0, 5, 1, 3, 4])


def same(h):
    return h


def flipped(h):
    return h.flip(1)


def spread(order, h):
    return order[None, :, None].expand_as(h)


def put_back(h):
    out = torch.zeros_like(h)
    out[:, ORDER] = h
    return out


class Tagger(nn.Module):
    """`there` comes before the first of two hidden layers, and `back` between them."""

    def __init__(self, there=same, back=same):
        super().__init__()
        torch.manual_seed(0)
        self.there, self.back = there, back
        self.embed = nn.Embedding(4, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, ids, mask=None):
        h = self.back(self.first(self.there(self.embed(ids))).tanh())
        logits = self.head(self.second(h).tanh())
        return logits if mask is None else logits * mask[..., None]


@pytest.fixture
def ids():
    return torch.randint(4, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(0))


def aligned(model, ids):
    return {
        tag: v for tag, v in measure(model, ids, ids).items() if tag.startswith("nhl_alignment/")
    }


def cka(features, labels):
    return oracle.cka(oracle.kernel(features.flatten(0, 1)), oracle.target_kernel(labels))


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda h: h.flip(1), lambda h: h.flip(-2)),
        (lambda h: h.roll(2, 1), lambda h: h.roll(-2, 1)),
        (lambda h: h[:, ORDER], lambda h: h[:, ORDER.argsort()]),
        (lambda h: h[:, ORDER], put_back),
        (
            lambda h: h.index_select(1, ORDER),
            lambda h: h.new_zeros(h.shape).index_copy(1, ORDER, h),
        ),
        (lambda h: h[:, ORDER], lambda h: h.gather(1, spread(ORDER.argsort(), h))),
        (lambda h: h[:, ORDER], lambda h: torch.zeros_like(h).scatter(1, spread(ORDER, h), h)),
        (lambda h: h.flip(1), lambda h: h.mT.flip(2).mT),
    ],
)
def test_a_reordered_layer_has_its_own_targets(there, back, ids):
    model = Tagger(there, back)
    first = model.first(model.embed(ids)).tanh()
    expected = [cka(first, ids), cka(model.second(first).tanh(), ids)]
    assert list(aligned(model, ids).values()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "back",
    [
        lambda h: h.flip(-1),
        lambda h: h[..., ORDER],
        lambda h: h.flip(1).cumsum(1).flip(1),
        lambda h: h.roll(1, 1).cumsum(1).roll(-1, 1),
        lambda h: h + h.roll(1, 1),
    ],
)
def test_alignment_stays_where_the_positions_keep_or_regain_their_order(back, ids):
    model = Tagger(back=back)
    expected = cka(model.first(model.embed(ids)).tanh(), ids)
    assert aligned(model, ids)["nhl_alignment/layer_1"] == pytest.approx(expected, rel=1e-5)


def test_sorting_packed_sequences_by_length_moves_no_position(ids):
    class Packed(Tagger):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(WIDTH, WIDTH)

        def forward(self, ids, lengths):
            h = self.first(self.embed(ids)).tanh()
            packed = rnn.pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
            h, _ = rnn.pad_packed_sequence(self.gru(packed)[0], True, total_length=LENGTH)
            return self.head(h)

    model, lengths = Packed(), torch.arange(SAMPLES) % LENGTH + 1
    found = measure(model, (ids, lengths), ids)["nhl_alignment/layer_1"]
    kept = torch.arange(LENGTH) < lengths[:, None]
    features = model.first(model.embed(ids)).tanh()[None, kept]
    assert found == pytest.approx(cka(features, ids[kept]), rel=1e-5)


def test_one_target_a_sample_needs_no_order(ids):
    model, labels = Tagger(back=flipped), torch.arange(SAMPLES) % 2
    means = model.first(model.embed(ids)).tanh().mean(1, keepdim=True)
    found = measure(model, ids, labels)["nhl_alignment/layer_1"]
    assert found == pytest.approx(cka(means, labels), rel=1e-5)


def test_reordered_outputs_take_their_rows_along(ids):
    model = Tagger()
    expected = aligned(model, ids)
    model.head.register_forward_hook(lambda _, __, logits: flipped(logits))
    found = measure(model, ids, flipped(ids), quantities="alignment")
    torch.testing.assert_close(found, expected)


def layer(width=WIDTH):
    return nn.Sequential(nn.Linear(width, WIDTH), nn.Tanh())


def pixels(kind=nn.Conv2d, size=1, **options):
    return nn.Sequential(kind(WIDTH, WIDTH, size, **options), nn.Tanh())


def tanhs(model, *inputs):
    """What each `nn.Tanh` gives, in float64."""
    return [
        call.returned for call in hooks.calls(model, inputs) if isinstance(call.module, nn.Tanh)
    ]


def assert_alignments(found, *pairs):
    """Each pair is (features, labels) with the same leading axes, or None for a layer with none."""
    expected = [cka(f.flatten(0, -2)[None], y.flatten()) for f, y in filter(None, pairs)]
    values = [value for tag, value in found.items() if tag.startswith("nhl_alignment/")]
    assert values == pytest.approx(expected, rel=1e-4)


def windows(h):
    """Shifted windows of three positions, each a sample of its own."""
    return h.roll(1, 1).reshape(-1, 3, WIDTH)


def _scan(s, h):
    state, states = torch.zeros_like(h[:, 0]), []
    for step in h.unbind(1):
        states.append(state := 0.5 * state.sin() + step)
    return torch.stack(states, 1)


def _written(s, h):
    out = h.new_zeros(h.shape)
    for step in range(LENGTH):
        out[:, step] = h[:, step] + h[:, :step].sum(1)
    return out


def _with_tokens(s, h):
    return torch.cat([s.tokens.expand(len(h), -1, -1), h], 1)


#: Each is (what comes before a layer, what comes after it, the layer's rows in the targets' order).
MOVES = {
    "windows": (
        lambda s, h: windows(h),
        lambda s, h: h.reshape(-1, LENGTH, WIDTH).roll(-1, 1),
        lambda f: f.reshape(-1, LENGTH, WIDTH).roll(-1, 1),
    ),
    "prompt tokens": (_with_tokens, lambda s, h: h.cumsum(1)[:, 2:], lambda f: f[:, 2:]),
    "padded and cut": (
        lambda s, h: F.pad(h, (0, 0, 1, 2)),
        lambda s, h: h[:, 1:-2],
        lambda f: f[:, 1:-2],
    ),
    "positions first": (
        lambda s, h: h.transpose(0, 1).flatten(0, 1),
        lambda s, h: h.view(LENGTH, -1, WIDTH).transpose(0, 1),
        lambda f: f.view(LENGTH, -1, WIDTH).transpose(0, 1),
    ),
    "a branch that is not flipped back": (lambda s, h: h.flip(1), lambda s, h: s.skip + h, same),
    "mixed with its neighbour": (
        lambda s, h: h,
        lambda s, h: F.pad(h, (0, 0, 1, -1)) * 0.5 + h * 0.5,
        same,
    ),
    "joined with a mean": (
        lambda s, h: h,
        lambda s, h: torch.cat([h.mean(1, True).expand_as(h), h], -1)[..., 3:9],
        same,
    ),
    "a scan": (lambda s, h: h, _scan, same),
    "written step by step": (lambda s, h: h, _written, same),
}


@pytest.mark.parametrize("kind", MOVES)
def test_rows_follow_the_ops(kind):
    there, back, rows = MOVES[kind]

    def forward(s, x):
        s.skip = s.embed(x)
        return s.head(s.last(back(s, s.first(there(s, s.skip)))))

    layers = {"first": layer(), "last": layer(), "head": nn.Linear(WIDTH, 4)}
    tokens = nn.Parameter(torch.randn(1, 2, WIDTH))
    model = Net(forward, embed=nn.LayerNorm(WIDTH), tokens=tokens, **layers)
    x, y = torch.randn(LENGTH, LENGTH, WIDTH), torch.randint(4, (LENGTH, LENGTH))
    first, last = tanhs(model, x)
    found = measure(model, x, y, layers=[1, 2])
    assert_alignments(found, (rows(first), y), (last, y))


#: Each is (two layers, a function of them, each one's features in the targets' order or None).
GRIDS = {
    "transposed": (
        lambda: (pixels(), pixels()),
        lambda s, x: s.b(s.a(x.mT).mT),
        (lambda f: f.mT, same),
    ),
    "upsampled": (
        lambda: (pixels(size=3, padding=1), pixels(stride=2)),
        lambda s, x: F.interpolate(s.b(s.a(x)), scale_factor=2.0, mode="bilinear"),
        (same, None),
    ),
    "upsampled by the loss": (
        lambda: (pixels(), pixels()),
        lambda s, x: s.b(F.max_pool2d(s.a(x), 2)),
        (same, None),
    ),
    "padded before a convolution": (
        lambda: (pixels(), pixels(size=3)),
        lambda s, x: s.b(F.pad(s.a(x), (2, 0, 2, 0))),
        (same, same),
    ),
    "cropped after a convolution": (
        lambda: (pixels(), nn.Conv2d(WIDTH, WIDTH, 3, padding=2)),
        lambda s, x: s.b(s.a(x))[:, :, :-2, :-2],
        (same,),
    ),
}


@pytest.mark.parametrize("kind", GRIDS)
def test_pixels_follow_the_ops(kind):
    make, body, orders = GRIDS[kind]
    a, b = make()
    model = Net(lambda s, x: s.head(body(s, x)), a=a, b=b, head=nn.Conv2d(WIDTH, 4, 1))
    x, y = torch.randn(6, WIDTH, 6, 6), torch.randint(4, (6, 6, 6))
    pairs = [o and (o(f).movedim(1, -1), y) for o, f in zip(orders, tanhs(model, x), strict=True)]
    assert_alignments(measure(model, x, y), *pairs)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    "halved",
    [
        lambda h: F.avg_pool2d(h[:, None], (2, 1))[:, 0],
        lambda h: F.max_pool1d(h.mT, 2).mT,
        lambda h: h[:, ::2],
    ],
)
def test_tokens_that_are_pooled_and_repeated_again(halved, skips):
    def forward(s, x):
        fine = s.first(x)
        coarse = s.middle(torch.cat([fine[:, :1], halved(fine[:, 1:])], 1))
        h = torch.cat([coarse[:, :1], coarse[:, 1:].repeat_interleave(2, 1)], 1)
        return s.head(s.last(h + (fine if skips else s.places)))

    layers = {"first": layer(), "middle": layer(), "last": layer(), "head": nn.Linear(WIDTH, 4)}
    model = Net(forward, places=nn.Parameter(torch.randn(7, WIDTH)), **layers)
    x, y = torch.randn(SAMPLES, 7, WIDTH), torch.randint(4, (SAMPLES, 7))
    first, _, last = tanhs(model, x)
    assert_alignments(measure(model, x, y, layers=[2, 3]), None, (last, y))
    if skips:
        assert_alignments(measure(model, x, y, layers=[1]), (first, y))


def _decoded(s, x):
    memory = s.first(x.flip(2))
    return (x @ memory.mT).softmax(-1) @ memory


@pytest.mark.parametrize(
    "body",
    [
        _decoded,
        lambda s, x: s.first(x.mT).mT,
        lambda s, x: x + s.first(x).mean(1, keepdim=True),
        lambda s, x: s.mix(s.first(x).flatten(1)).view_as(x),
    ],
    ids=["an encoder", "channels that mix tokens", "pooled", "patches"],
)
def test_rows_that_feed_no_one_output_get_no_alignment_and_the_reason(body):
    layers = {"first": layer(), "last": layer(), "mix": nn.Linear(36, 36)}
    model = Net(lambda s, x: s.head(s.last(body(s, x))), head=nn.Linear(WIDTH, 4), **layers)
    x, y = torch.randn(LENGTH, LENGTH, WIDTH), torch.randint(4, (LENGTH, LENGTH))
    assert_alignments(measure(model, x, y, layers=[1, 2]), None, (tanhs(model, x)[1], y))
    with pytest.warns(UserWarning, match="do not feed one position of the outputs each"):
        assert not measure(model, x, y, layers=[1], quantities="alignment")


def test_a_forecast_goes_with_its_channels():
    model = Net(lambda s, x: s.head(s.first(x.mT)).mT, first=layer(), head=nn.Linear(WIDTH, WIDTH))
    past, future = torch.randn(2, 6, WIDTH, WIDTH)
    kernels = (
        oracle.kernel(tanhs(model, past)[0].flatten(0, 1)),
        oracle.kernel(future.mT.flatten(0, 1)),
    )
    found = measure(model, past, future)["nhl_alignment/layer_1"]
    assert found == pytest.approx(oracle.cka(*kernels), rel=1e-4)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(LENGTH)), st.sampled_from(["inputs", "outputs", "inside"]))
def test_permuting_the_positions_and_the_targets_alike_changes_no_alignment(order, where):
    net, (ids, mask), order = networks.Text(), networks.text(LENGTH, LENGTH), torch.tensor(order)
    labels = torch.randint(3, ids.shape)
    expected = measure(net, (ids, mask), labels, quantities="alignment")

    def forward(s, ids, mask):
        if where == "outputs":
            return s.net(ids, mask)[:, order]
        if where == "inputs":
            return s.net(ids[:, order], mask[:, order])
        x = s.net.blocks[0](s.net.embed(ids), mask)
        return s.net.head(s.net.blocks[1](x[:, order], mask[:, order]))

    found = measure(Net(forward, net=net), (ids, mask), labels[:, order], quantities="alignment")
    torch.testing.assert_close([*found.values()], [*expected.values()])


def test_positions_that_are_sorted_by_the_data_are_not_taken_for_unmoved(ids):
    model = Tagger(back=lambda h: h.index_select(1, h[0, :, 0].argsort()))
    with pytest.raises(LadderError, match="depend on each other"):
        measure(model, ids, ids)
    model.back = lambda h: h.gather(1, h[..., :1].argsort(1).expand_as(h))
    assert list(aligned(model, ids)) == ["nhl_alignment/layer_2"]


def test_an_index_that_changes_is_followed(ids):
    model, order = Tagger(), ORDER.clone()
    model.back = lambda h: h[:, order]
    tracker = Tracker(model, ids, ids)
    tracker.measure(1)
    order.copy_(order.flip(0))
    expected = cka(model.first(model.embed(ids)).tanh()[:, order], ids)
    assert tracker.measure(2)["nhl_alignment/layer_1"] == pytest.approx(expected, rel=1e-4)


def _mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _attended(h, mask):
    scores = torch.einsum("bid,bjd->bij", h, h).masked_fill(~mask[:, None], -torch.inf)
    return (scores.softmax(-1) @ h)[:, 0]


@pytest.mark.parametrize(
    "pool",
    [
        _mean,
        _attended,
        lambda h, mask: torch.einsum("bt,btc->bc", (mask / mask.sum(1, True)).to(h), h),
        lambda h, mask: (h.mT @ mask[..., None].to(h))[..., 0],
        lambda h, mask: h.masked_fill(~mask[..., None], -torch.inf).amax(1),
        lambda h, mask: torch.where(mask[..., None], h, 0).sum(1),
        lambda h, mask: (h * (h.sum(-1) - 1e9 * ~mask).softmax(1)[..., None]).sum(1),
    ],
)
def test_padding_that_the_model_finds_itself(pool):
    (ids, mask), y = networks.text(8, 8), torch.arange(8) % 3
    layers = {"embed": nn.Embedding(20, WIDTH), "first": layer(), "head": nn.Linear(WIDTH, 3)}
    model = Net(lambda s, ids: s.head(pool(s.first(s.embed(ids)), ids != 0)), **layers)
    found = measure(model, ids * mask, y)
    assert_alignments(found, (_mean(tanhs(model, ids * mask)[0], mask), y))


def test_a_gate_on_some_tokens_is_no_padding():
    def forward(s, ids):
        h = s.first(s.embed(ids))
        return s.head((h + s.side(h) * (ids > 9)[..., None]).mean(1))

    layers = {"first": layer(), "side": nn.Linear(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 3)}
    model, ids = Net(forward, embed=nn.Embedding(20, WIDTH), **layers), networks.text(8, 8)[0]
    y = torch.arange(8) % 3
    assert_alignments(measure(model, ids, y, layers=[1]), (tanhs(model, ids)[0].mean(1), y))


@pytest.mark.parametrize(
    ("there", "resized"),
    [
        (_with_tokens, lambda mask: F.pad(mask, (2, 0), value=1)),
        (lambda s, h: s.conv(h.mT).mT, lambda mask: F.max_pool1d(mask, 2)),
        (lambda s, h: s.conv(h.mT).mT, lambda m: torch.arange(4) < (m.sum(1, True) + 1) // 2),
    ],
    ids=["lengthened", "pooled", "from lengths"],
)
def test_a_mask_that_the_model_resizes(there, resized):
    def forward(s, x, mask):
        return s.head(_mean(s.first(there(s, x)), resized(mask)))

    layers = {"conv": nn.Conv1d(WIDTH, WIDTH, 2, 2), "first": layer(), "head": nn.Linear(WIDTH, 3)}
    model = Net(forward, tokens=nn.Parameter(torch.randn(1, 2, WIDTH)), **layers)
    x, mask, y = torch.randn(8, 8, WIDTH), networks.text(8, 8)[1].float(), torch.arange(8) % 3
    means = _mean(tanhs(model, x, mask)[0], resized(mask))
    assert_alignments(measure(model, (x, mask), y), (means, y))
