"""What is a layer and what is none: recurrences, quantisation, normalisations and outputs."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from nhl_lightning import LadderError, measure, read_ladder
from tests import hooks, networks, oracle
from tests.networks import Net
from tests.reader.test_rows import WIDTH, assert_alignments, layer

X, Y = torch.randn(6, 6, WIDTH, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3


def _hidden(result):
    return result[1][0] if isinstance(result[1], tuple) else result[1]


#: What a model takes of a recurrent layer's result.
TAKEN = {
    "the last step": lambda result: result[0][:, -1],
    "the last state": lambda result: torch.cat([*_hidden(result)[-2:]], -1),
    "every step": lambda result: result[0],
}


@pytest.mark.parametrize("taken", TAKEN)
@pytest.mark.parametrize(
    ("kind", "part"), [(nn.GRU, "layer_1"), (nn.RNN, "layer_1"), (nn.LSTM, "rnn")]
)
def test_a_recurrent_layer_is_measured_where_the_model_reads_it(kind, part, taken):
    loop = kind(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True)
    model = Net(lambda s, x: s.head(TAKEN[taken](s.rnn(x))), rnn=loop, head=nn.Linear(2 * WIDTH, 3))
    states = TAKEN[taken](loop(X))
    labels = torch.arange(states[..., 0].numel()).view(states.shape[:-1]) % 3
    found = measure(model, X, labels)
    assert_alignments(found, (states, labels))
    assert f"nhl_alignment/{part}" in found
    for name in ("ih_l0", "ih_l0_reverse", "hh_l0", "ih_l1", "hh_l1_reverse"):
        stored = (oracle.array(getattr(loop, f"{own}_{name}")) for own in ("weight", "bias"))
        expected = hooks.group_norm(*stored, "first" if "ih_l0" in name else "middle")
        assert found[f"nhl_group_norm/rnn.weight_{name}"] == pytest.approx(expected, rel=1e-5)
    assert measure(model.double(), X, labels).keys() == found.keys()


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_in_a_loop_is_measured_at_its_last_step(kind):
    def last(s, x):
        state = None
        for step in x.unbind(1):
            state = s.cell(step, state)
        return state[0] if kind is nn.LSTMCell else state

    model = Net(lambda s, x: s.head(last(s, x)), cell=kind(WIDTH, WIDTH), head=nn.Linear(WIDTH, 3))
    assert_alignments(measure(model, X, Y), (last(model, X), Y))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packed_sequences_count_only_their_own_steps(batch_first):
    def states(s, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        padded = rnn.pad_packed_sequence(s.rnn(packed)[0], batch_first)[0]
        return padded if batch_first else padded.transpose(0, 1)

    layers = {"rnn": nn.LSTM(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 3)}
    model = Net(lambda s, *inputs: s.head(states(s, *inputs)), **layers)
    lengths, labels = torch.tensor([2, 6, 3, 4, 1, 5]), torch.randint(3, (6, 6))
    kept = torch.arange(6) < lengths[:, None]
    found = measure(model, (X, lengths), labels)
    assert_alignments(found, (states(model, X, lengths)[kept], labels[kept]))


@pytest.mark.parametrize("lengths", [torch.tensor, list])
def test_a_layer_in_front_of_packing_counts_only_its_own_steps(lengths):
    def forward(s, x, lengths):
        packed = rnn.pack_padded_sequence(s.first(x).transpose(0, 1), lengths, enforce_sorted=False)
        return s.head(s.rnn(packed)[1][0][-1])

    model = Net(forward, first=layer(), rnn=nn.LSTM(WIDTH, WIDTH), head=nn.Linear(WIDTH, 3))
    sizes = [2, 6, 3, 4, 1, 5]
    means = torch.stack([model.first(x[:size]).mean(0) for x, size in zip(X, sizes, strict=True)])
    assert_alignments(measure(model, (X, lengths(sizes)), Y, layers=[1]), (means, Y))


def test_the_last_iterate_of_a_tagger_has_no_one_target():
    def forward(s, x):
        states = [torch.zeros_like(x[:, 0])]
        for step in s.into(s.first(x)).unbind(1):
            states.append((s.loop(states[-1]) + step).tanh())
        return s.head(torch.stack(states[1:], 1))

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("into", "loop", "head")}
    model = Net(forward, first=layer(), **layers)
    labels = torch.randint(3, (6, 6))
    assert_alignments(measure(model, X, labels), (model.first(X), labels))


def test_an_activation_on_an_image_leaves_the_other_layers_their_targets():
    coder = nn.Sequential(nn.Conv1d(6, 5, 2, 2), nn.ReLU(), nn.ConvTranspose1d(5, 6, 2, 2))
    expected = measure(coder, X, X)["nhl_alignment/0"]
    assert measure(coder.append(nn.Tanh()), X, X)["nhl_alignment/0"] == expected


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantisation_keeps_the_ranges_of_training(version):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantization = pytest.importorskip("torch.ao.quantization")
        net = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 3))
        net.qconfig = quantization.get_default_qat_qconfig(version=version)
        plain, net, x = copy.deepcopy(net), quantization.prepare_qat(net), X.flatten(0, 1)
    labels = torch.arange(36) % 3
    assert_alignments(measure(net, x, labels), (plain[:3](x), labels))
    net(x / 2)
    before, settled = copy.deepcopy(net.state_dict()), copy.deepcopy(net)
    settled.apply(quantization.disable_observer)
    assert_alignments(measure(net, x, labels), (settled[:3](x), labels))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def _rms(h):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    "between",
    [
        lambda h: _rms(h.unflatten(-1, (2, 3))).flatten(-2),
        lambda h: h * torch.rsqrt(h.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda h: h * h.cumsum(1).exp(),
        lambda h: h.masked_fill(torch.eye(6, dtype=torch.bool)[..., :1], 0).cumsum(1),
    ],
    ids=["a norm over heads", "a norm over positions", "a scan's decay", "a fixed mask"],
)
def test_what_is_no_activation(between):
    layers = {"query": nn.Linear(WIDTH, WIDTH), "first": layer(), "head": nn.Linear(WIDTH, 3)}
    model = Net(lambda s, x: s.head(s.first(between(s.query(x)))), **layers)
    assert [rung.name for rung in read_ladder(model, X).feature_sets.values()] == ["first.0"]


@pytest.mark.parametrize("depth", [1, 2])
def test_an_activation_at_the_end_is_a_feature_set(depth):
    backbone, x = nn.Sequential(*(layer() for _ in range(depth))), X[:, 0]
    found = measure(backbone, x, Y)
    assert_alignments(found, *((backbone[: n + 1](x), Y) for n in range(depth)))
    assert f"nhl_alignment/layer_{depth}" in found


def test_a_convolutional_backbone_has_its_last_activation():
    backbone = nn.Sequential(nn.Conv1d(6, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    assert_alignments(measure(backbone, X, Y), (backbone(X), Y))


@pytest.mark.parametrize("link", [torch.sigmoid, F.softplus, lambda f: 30 * torch.tanh(f / 30)])
def test_a_link_function_at_the_end_is_none(link):
    first, head = layer(), nn.Linear(WIDTH, 3)
    assert list(read_ladder(lambda x: link(head(first(x))), X).feature_sets) == ["layer_1"]


def test_a_weight_that_is_not_understood_is_listed_with_its_op():
    def forward(s, x):
        return s.net(torch.maximum(x + s.positions, s.floor.exp()))

    stored = {name: nn.Parameter(torch.randn(4, 5)) for name in ("positions", "floor")}
    ladder = read_ladder(Net(forward, net=networks.Residual(), **stored), torch.randn(9, 4, 5))
    assert "`add`" in ladder.unmeasured["positions"]
    assert "`maximum`" in ladder.unmeasured["floor"]


def test_no_kernel_meets_an_index_beyond_the_rows_that_were_cut():
    edges, first, head = torch.randint(20, (2, 50)), layer(), nn.Linear(WIDTH, 3)
    gathers = [
        lambda h: h[edges[0]],
        lambda h: h.index_select(0, edges[0]),
        lambda h: h.gather(0, edges[0, :, None].expand(-1, WIDTH)),
        lambda h: h[:1].expand(50, -1),
    ]
    for gather in gathers:

        def graph(x, gather=gather):
            return head(torch.zeros_like(x).index_add_(0, edges[1], gather(first(x))))

        with pytest.raises(LadderError, match="is given an index beyond its 8 rows"):
            read_ladder(graph, torch.randn(20, WIDTH))
