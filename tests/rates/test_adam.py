"""The groups for Adam and AdamW, and the readout's start."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from nhl_lightning import LadderError, MeanFieldMLP, read_ladder
from nhl_lightning.rates import mean_field_init_, mean_field_param_groups
from tests import manual, oracle
from tests.rates import networks
from tests.runs import MLP, data
from tests.spellings import LAYERS, Spelled, draw


def by_name(net, groups, key="lr"):
    names = {parameter: name for name, parameter in net.named_parameters()}
    return {names[parameter]: group[key] for group in groups for parameter in group["params"]}


@pytest.mark.parametrize("layer", [name for name in LAYERS if name != "out="])
def test_every_spelling_takes_the_steps_of_the_mean_field_network(layer):
    """The eps is large enough to matter, and the reference's groups are written out by hand."""
    weights, biases = draw((5, 12, 9, 3), torch.float64)
    net, x = Spelled(weights, biases, layer, "tanh"), data(20)[0].double()
    net.unused.requires_grad_(False)
    reference = MeanFieldMLP(5, [12, 9], out_features=3, activation="tanh").double()
    for parameter, values in zip(reference.parameters(), [*weights, *biases], strict=True):
        parameter.data = values.clone()
    rates, gradients = [0.3 / 5, 0.3, 0.3, 0.02, 0.02], [1 / 12, 1 / 108, 1 / 9, 1 / 12, 1 / 9]
    by_hand = [
        {"params": [p], "lr": lr, "eps": 0.1 * size, "weight_decay": 0.3 * 0.05 / lr}
        for p, lr, size in zip(reference.parameters(), rates, gradients, strict=True)
    ]
    options = {"bias_lr": 2, "vector_lr": 0.01, "eps": 0.1, "weight_decay": 0.05}
    ours = mean_field_param_groups(net, x, 0.3, optimizer="AdamW", **options)
    for model, groups in ((net, ours), (reference, by_hand)):
        optimizer = torch.optim.AdamW(groups)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :3]).backward()
            optimizer.step()
    oracle.assert_close(net(x), reference(x), 1e-10)


def test_plain_layers_get_the_published_powers_of_the_width():
    def settings(m):
        net = networks.mlp(m)
        x = networks.sample(networks.mlp)[0]
        groups = mean_field_param_groups(net, x, 1.0, optimizer="adamw", weight_decay=0.1)
        return torch.tensor([[g[key] for g in groups[:3]] for key in ("lr", "eps", "weight_decay")])

    powers = (settings(64) / settings(16)).log() / torch.tensor(4.0).log()
    torch.testing.assert_close(powers, torch.tensor([[0.0, -1, -1], [-1, -1, 0], [0, 1, 1]]))


def test_tables_gains_and_biases_get_an_ordinary_rate():
    net, x = networks.Transformer(16), networks.sample(networks.Transformer)[0]
    rates = by_name(net, mean_field_param_groups(net, x, 1.0, optimizer="adam"))
    expected = dict.fromkeys(dict(net.named_parameters()), 1e-3)
    expected |= {n: 1 / p.shape[1] for n, p in net.named_parameters() if p.ndim == 2}
    assert rates == pytest.approx(expected | {"embedding.weight": 1e-3, "positions": 1e-3})
    still = by_name(net, mean_field_param_groups(net, x, 1.0, optimizer="adam", bias_lr=0))
    assert (still["head.bias"], still["norm.weight"]) == (0, 1e-3)


def test_an_embedding_that_is_multiplied_by_the_root_of_its_width_is_slowed_to_match():
    table, head = nn.Embedding(11, 16), nn.Sequential(nn.Linear(16, 9), nn.ReLU(), nn.Linear(9, 2))
    model = {"module": lambda ids: head((table(ids) * 4).mean(1))}
    groups = mean_field_param_groups(
        **model, inputs=torch.ones(2, 3).long(), lr=1, optimizer="adam"
    )
    assert [g["lr"] for g in groups if g["params"][0] is table.weight] == [1e-3 / 4]


def test_a_matrix_that_the_inputs_do_not_reach_is_named():
    net = networks.mlp(8)
    net[0].expert = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match=r"`0\.expert\.weight`.*embedding's rate"):
        groups = mean_field_param_groups(net, torch.ones(2, 12), 1.0, optimizer="adam")
    assert by_name(net, groups).keys() == dict(net.named_parameters()).keys()


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_matrices_get_the_rate_of_weight_layers(cell):
    net = networks.Recurrent(16, cell, 2, hidden=True)
    rates = by_name(net, mean_field_param_groups(net, torch.ones(2, 5, 12), 1.0, optimizer="adam"))
    matrices = {name: 1 / p.shape[1] for name, p in net.named_parameters() if p.ndim == 2}
    assert rates == pytest.approx(dict.fromkeys(rates, 1e-3) | matrices)


@pytest.mark.parametrize(("given", "expected"), [(None, 0.1), (0, 0), (0.5, 0.5 * 12)])
def test_adamws_own_decay_applies_unless_the_groups_have_one(given, expected):
    net = networks.mlp(8)
    groups = adam(net, torch.ones(2, 12), optimizer="adamw", weight_decay=given)
    found = torch.optim.AdamW(groups, weight_decay=0.1).param_groups[0]["weight_decay"]
    assert found == pytest.approx(expected)


class Masked(networks.Transformer):
    def forward(self, tokens, mask):
        h = self.block(self.embedding(tokens) + self.positions, src_key_padding_mask=~mask)
        return self.head(self.norm(h[:, 0]))


def test_inputs_may_be_arguments_or_keywords():
    net, tokens = Masked(16), networks.sample(networks.Transformer)[0]
    mask = torch.ones_like(tokens).bool()
    for inputs in ((tokens, mask), {"mask": mask, "tokens": tokens}):
        rates = by_name(net, mean_field_param_groups(net, inputs, 1.0, optimizer="adam"))
        assert (rates["block.linear2.weight"], rates["head.weight"]) == (1 / 32, 1 / 16)


@pytest.mark.parametrize(("kind", "expected"), [("adam", 1 / 16), ("sgd", 1.0)])
def test_cross_attention_keeps_slices_of_two_sizes_in_one_weight(kind, expected):
    decoder, head = nn.TransformerDecoderLayer(16, 2, 24, batch_first=True), nn.Linear(16, 3)
    inputs = torch.randn(4, 5, 16), torch.randn(4, 7, 16)
    groups = mean_field_param_groups(lambda *x: head(decoder(*x)), inputs, 1.0, optimizer=kind)
    fused = decoder.multihead_attn.in_proj_weight
    assert [group["lr"] for group in groups if group["params"][0] is fused] == [expected]


def test_the_manuals_example_runs():
    names, _ = manual.run((Path("docs") / "rates.md").as_posix())
    assert len(names["scheduler"].get_last_lr()) == len(names["groups"])


def test_the_groups_survive_a_checkpoint():
    net = MLP()
    optimizer = torch.optim.Adam(mean_field_param_groups(net, data()[0], 1.0, optimizer="adam"))
    torch.save(optimizer.state_dict(), "state.pt")
    assert torch.load("state.pt", weights_only=True) == optimizer.state_dict()


@pytest.mark.parametrize("layer", ["fc(h) / m", "F.linear(h, W / m, b)", "ParameterList"])
def test_the_start_rescales_the_readout_and_nothing_else(layer):
    weights, biases = draw((5, 12, 9, 3), torch.float64)
    net, x = Spelled([*weights[:2], 7 * weights[2]], biases, layer), data()[0]
    state = torch.get_rng_state()
    mean_field_init_(net, x)
    assert torch.equal(torch.get_rng_state(), state)
    ladder = read_ladder(net, x)
    expected = [*weights[:2], weights[2] / weights[2].square().mean().sqrt(), *biases]
    for found, wanted in zip((*ladder.weights, *ladder.biases), expected, strict=True):
        oracle.assert_close(found, wanted, 1e-12)


def test_the_start_leaves_a_zero_readout_and_a_divided_tied_one():
    zero, tied = networks.mlp(8), networks.Transformer(16, 1 / 16)
    nn.init.zeros_(zero[-1].weight)
    for net, make in ((zero, networks.mlp), (tied, networks.Transformer)):
        before = copy.deepcopy(net.state_dict())
        mean_field_init_(net, networks.sample(make)[0])
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def adam(net, x, **options):
    return mean_field_param_groups(net, x, 1.0, **{"optimizer": "adam"} | options)


@pytest.mark.parametrize("function", [adam, mean_field_init_])
def test_what_cannot_be_scaled_is_refused(function):
    with pytest.raises(
        LadderError, match=r"`head` is tied.*`transfer_init_` and `transfer_rates_`"
    ):
        function(networks.Transformer(16, 1.0), networks.sample(networks.Transformer)[0])
    net = networks.mlp(8)
    parametrizations.weight_norm(net[-1])
    with pytest.raises(LadderError, match=r"layer 3.*weight normalisation"):
        function(net, torch.ones(2, 12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": 0.1}, "AdamW"),
        ({"optimizer": "lion"}, "'lion'.*\"adam\""),
        ({"optimizer": torch.optim.Adam}, "Pass the name"),
        ({"eps": -1}, "`eps` is -1"),
        ({"vector_lr": float("nan")}, "`vector_lr` is nan"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        adam(MLP(), data()[0], **options)
