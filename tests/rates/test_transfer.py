"""The two calls, against models that have the theory's multipliers in their forward passes."""

import copy
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from nhl_lightning import (
    LadderError,
    MeanFieldMLP,
    mean_field_param_groups,
    transfer_init_,
    transfer_rates_,
)
from tests.rates import networks
from tests.rates.networks import GPT, TOKENS, needs_muon
from tests.rates.test_effective import report

#: Each token follows from the one before.
TEXT = (torch.arange(TOKENS)[:, None] + 3 * torch.arange(7)) % TOKENS
INPUTS = TEXT[:, :-1]
IN_BLOCK = re.compile(r"\.(\d+)\.")
RATES = {"adamw": 2e-3, "adam": 2e-3, "sgd": 0.02, "original": 0.01, "match_rms_adamw": 5e-3}
MUON = [pytest.param(kind, marks=needs_muon) for kind in ("original", "match_rms_adamw")]


def logits(model, inputs=INPUTS):
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs)


def loss(model):
    return F.cross_entropy(logits(model).flatten(0, 1), TEXT[:, 1:].flatten())


def is_hidden(name, parameter):
    return parameter.ndim == 2 and bool(IN_BLOCK.search(name))


def optimizers_for(model, kind, lr=None):
    lr = lr or RATES[kind]
    if kind == "sgd":
        return [SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-3)]
    if kind == "adam":
        return [Adam(model.named_parameters(), lr)]
    if kind == "adamw":
        return [AdamW(model.parameters(), lr, weight_decay=0.1, eps=1e-4)]
    hidden, rest = (
        [p for n, p in model.named_parameters() if is_hidden(n, p) == h] for h in (1, 0)
    )
    return [torch.optim.Muon(hidden, lr, adjust_lr_fn=kind), AdamW(rest, 1e-5)]


def trained(model, kind, steps, base=None, lr=None):
    optimizers = optimizers_for(model, kind, lr)
    if base is not None:
        transfer_init_(model, INPUTS, base=base)
        transfer_rates_(optimizers, model, INPUTS, base=base)
    return stepped(model, optimizers, steps)


def stepped(model, optimizers, steps):
    for _ in range(steps):
        model.zero_grad()
        loss(model).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def rms(values):
    return float(values.detach().square().mean().sqrt())


def factors(make, inputs, kind=AdamW):
    """By name, the factor on each rate, for `make(4)` against `make(1)`."""
    model = make(4)
    optimizer = kind(model.named_parameters(), 1.0)
    transfer_rates_(optimizer, model, inputs, base=make(1))
    return {name: g["lr"] for g in optimizer.param_groups for name in g["param_names"]}


@pytest.mark.parametrize("kind", ["adamw", "adam", "sgd", *MUON])
def test_the_base_size_is_the_users_own_run(kind):
    model, base = GPT(), GPT()
    own, state = copy.deepcopy(model), torch.get_rng_state()
    trained(model, kind, 3, base)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, model.parameters(), trained(own, kind, 3).parameters()))


def completep(oracle, base, kind, m, k):
    """Its start and its optimizer, for a model whose forward pass has the multipliers."""
    groups = []
    for name, p in oracle.named_parameters():
        hidden, depth = is_hidden(name, p), k if IN_BLOCK.search(name) else 1
        twin = base.get_parameter(IN_BLOCK.sub(lambda j: f".{int(int(j[1]) / k)}.", name))
        p.data *= rms(twin) / (rms(p) or 1) * (m**-0.5 if hidden else 1)
        width = m if p.numel() > 1 else 1
        rate = (1 / m if hidden else 1) * (depth * width if kind == "sgd" else 1)
        decay = (1e-3 if kind == "sgd" else 0.1) / rate
        eps = 1e-4 / (width * depth)
        groups.append({"params": [p], "lr": RATES[kind] * rate, "weight_decay": decay, "eps": eps})
    return SGD(groups, momentum=0.9) if kind == "sgd" else AdamW(groups)


def multiply(modules, factor):
    for module in modules:
        module.register_forward_hook(lambda _, args, outputs: outputs * factor)


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize(
    ("m", "k", "gain"), [(3, 2, "plain"), (1, 3, "gate"), (0.5, 0.5, "scalar")]
)
def test_folding_equals_completep_with_its_multipliers(kind, m, k, gain):
    base, model = (GPT(int(32 * a), int(2 * b), ending=gain).double() for a, b in ((1, 1), (m, k)))
    oracle = copy.deepcopy(model)
    oracle.logits = 1 / m
    for block in oracle.blocks:
        block.branch = 1 / k
    expected = stepped(oracle, [completep(oracle, base, kind, m, k)], 5)(INPUTS)
    torch.testing.assert_close(trained(model, kind, 5, base)(INPUTS), expected, rtol=0, atol=1e-9)


def test_multipliers_that_a_model_has_already_are_not_applied_twice():
    base, plain = GPT().double(), GPT(48, 6).double()
    scaled = copy.deepcopy(plain)
    scaled.logits, scaled.embedding = 0.7, 1.9
    for block in scaled.blocks:
        block.branch = 0.4
    found, expected = (trained(model, "sgd", 4, base)(INPUTS) for model in (scaled, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", MUON)
def test_muons_step_has_one_spectral_size_at_any_width(kind):
    def size(m, transfer):
        """Of a step on a gradient of rank 1, from the inputs' RMS to the outputs'."""
        net = networks.mlp(m)
        optimizer = torch.optim.Muon(
            [net[0].weight, net[2].weight], adjust_lr_fn=kind, weight_decay=0
        )
        if transfer:
            with pytest.warns(UserWarning, match="none of these"):
                transfer_rates_(optimizer, net, torch.ones(2, 12), base=networks.mlp(16))
        before = copy.deepcopy(net)
        for p in (net[0].weight, net[2].weight):
            p.grad = torch.eye(*p.shape)[:, :1] @ torch.eye(*p.shape)[:1]
        optimizer.step()
        steps = [(net[n].weight - before[n].weight).detach() for n in (0, 2)]
        return [float(s.norm()) * (s.shape[1] / len(s)) ** 0.5 for s in steps]

    assert size(64, True) == pytest.approx(size(16, False), rel=1e-3)


def hugging_face(family, width=32, depth=2):
    transformers = pytest.importorskip("transformers")
    shared = {"vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    if family == "gpt2":
        sizes = {"n_embd": width, "n_layer": depth, "n_head": width // 8, "n_positions": 8}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared, **sizes)).eval()
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    heads = {"num_attention_heads": width // 8, "num_key_value_heads": width // 16}
    config = transformers.LlamaConfig(**shared, **sizes, **heads, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hugging_face_models_with_tied_heads(family, kind):
    """Llama normalises in float32, whatever the type of its weights."""
    base, model = hugging_face(family, 16, 2).double(), hugging_face(family, 48, 4).double()
    oracle = copy.deepcopy(model)
    multiply([oracle.lm_head], 1 / 3)
    ends = ("c_proj", "o_proj", "down_proj")
    multiply([module for name, module in oracle.named_modules() if name.endswith(ends)], 1 / 2)
    expected = logits(stepped(oracle, [completep(oracle, base, kind, 3, 2)], 5))
    torch.testing.assert_close(logits(trained(model, kind, 5, base)), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_routed_experts_are_hidden_matrices():
    transformers = pytest.importorskip("transformers")

    def make(n):
        sizes = {"hidden_size": 16 * n, "intermediate_size": 16 * n, "num_hidden_layers": 1}
        counts = {"num_attention_heads": n, "num_key_value_heads": n, "num_local_experts": 4}
        config = transformers.MixtralConfig(vocab_size=TOKENS, **sizes, **counts)
        return transformers.MixtralForCausalLM(config)

    experts = [factor for name, factor in factors(make, INPUTS).items() if "experts" in name]
    assert set(experts) == {1 / 4}


def test_the_papers_form_gets_the_papers_multipliers():
    found = factors(lambda n: MeanFieldMLP(5, 8 * n), torch.ones(2, 5), SGD)
    assert [found[f"weights.{layer}"] for layer in range(3)] == pytest.approx([4, 16, 4])


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_recurrent_matrices(cell, kind):
    found = factors(lambda n: networks.Recurrent(8 * n, cell, 2), torch.ones(2, 5, 12), kind)
    matrices = [found[f"rnn.weight_{name}"] for name in ("ih_l0", "hh_l0", "ih_l1", "hh_l1")]
    unit = 4 if kind is SGD else 1
    assert matrices == pytest.approx([unit, unit / 4, unit / 4, unit / 4])
    assert (found["rnn.bias_hh_l0"], found["head.weight"]) == pytest.approx((unit, 1 / 4))


def test_a_head_behind_convolutions_is_no_first_layer():
    found = factors(lambda n: networks.convolutional_with_head(4 * n), torch.ones(2, 12), SGD)
    weights = [found[f"{number}.weight"] for number in (1, 3, 7, 9)]
    assert weights == pytest.approx([4, 1, 1, 1 / 4])


def test_blocks_may_stand_among_other_layers_and_the_model_may_be_a_function():
    def make(depth):
        blocks = (networks.Gated(8) for _ in range(depth))
        return nn.Sequential(nn.Linear(12, 8), *blocks, nn.LayerNorm(8), nn.Linear(8, 3))

    found = factors(make, np.ones((2, 12)))
    assert {name for name, factor in found.items() if factor != 1} == {
        f"{block}.down.{kind}" for block in (1, 2, 3, 4) for kind in ("weight", "bias")
    }
    model, base = make(4), make(1)
    transfer_init_(lambda x: model(x), torch.ones(2, 12), base=lambda x: base(x))
    assert rms(model[3].down.weight) == pytest.approx(rms(base[1].down.weight) / 4)


def test_heads_that_grow_and_a_larger_vocabulary_change_no_rule():
    def make(n):
        return GPT(16 * n, 1, head_size=8 * n, tokens=TOKENS * n, tied=False)

    found = factors(make, INPUTS, SGD)
    names = "tokens.weight", "blocks.0.qkv.weight", "head.weight"
    assert [found[name] for name in names] == pytest.approx([4, 1, 1 / 4])


def test_a_resumed_run_gets_the_same_groups():
    model, base = GPT(32, 4, ending="scalar"), GPT(16, 2, ending="scalar")
    (first,), (second,) = (optimizers_for(model, "adamw") for _ in range(2))
    transfer_init_(model, INPUTS, base=base)
    transfer_rates_(first, model, INPUTS, base=base)
    stepped(model, [first], 3)
    transfer_rates_(second, model, INPUTS, base=base)
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]
    torch.save(first.state_dict(), "state.pt")
    second.load_state_dict(torch.load("state.pt", weights_only=True))


def test_a_scheduler_that_flattens_the_rates_is_noticed():
    net, x = networks.mlp(64), torch.ones(2, 12)
    optimizer = AdamW(net.parameters())
    transfer_rates_(optimizer, net, x, base=networks.mlp(8))
    assert not report(net, optimizer, x=x).notices
    lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10)
    assert list(report(net, optimizer, x=x).notices) == ["flattened_rates"]


def follow(refusal, modules):
    multiply(modules, float(re.search(r" by ([\d.]+\d)", str(refusal.value))[1]))


def learns(model, base):
    return loss(trained(model, "adamw", 25, base, lr=0.02)) < np.log(TOKENS) / 4


@pytest.mark.parametrize("final", [networks.OnePlusGain, lambda m: nn.LayerNorm(m, 1e-5, False)])
def test_a_tied_head_without_a_plain_gain_trains_after_the_advice(final):
    model, base = GPT(64, 1, final=final), GPT(16, 1, final=final)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(LadderError, match=r"`head` is tied.*logits by 0\.25") as refusal:
        transfer_init_(model, INPUTS, base=base)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    follow(refusal, [model.head])
    assert learns(model, base)


def test_a_branch_that_ends_in_a_bare_norm_trains_after_the_advice():
    model, base = GPT(16, 4, ending="norm"), GPT(16, 1, ending="norm")
    with pytest.raises(LadderError, match=r"each such branch by 0\.25") as refusal:
        transfer_init_(model, INPUTS, base=base)
    follow(refusal, [block.ending for block in model.blocks])
    assert learns(model, base)


def test_a_deeper_post_norm_model_trains_after_the_advice():
    def make(depth, norm_first):
        options = {"batch_first": True, "norm_first": norm_first}
        blocks = (nn.TransformerEncoderLayer(16, 2, 32, 0.0, **options) for _ in range(depth))
        return nn.Sequential(nn.Embedding(TOKENS, 16), *blocks, nn.Linear(16, TOKENS))

    with pytest.raises(LadderError, match=r"one residual stream.*`norm_first=True`"):
        transfer_init_(make(3, False), INPUTS, base=make(1, False))
    assert learns(make(3, True), make(1, True))


def plain(depth):
    hidden = (layer for _ in range(depth) for layer in (nn.Linear(12, 12), nn.Tanh()))
    return nn.Sequential(*hidden, nn.Linear(12, 3))


def normalised(m):
    net = networks.mlp(m)
    parametrizations.weight_norm(net[2])
    return net


def with_idle_layer(m):
    net = networks.mlp(m)
    net[0].expert = nn.Linear(m, m)
    return net


class Autoencoder(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() @ self.weight


@pytest.mark.parametrize(
    ("model", "base", "message"),
    [
        (plain(4), plain(2), "one residual stream"),
        (normalised(16), normalised(8), r"No rule is known for `2\.parametrizations"),
        (with_idle_layer(16), with_idle_layer(8), r"`0\.expert\.weight`.*freeze it"),
        (Autoencoder(12, 16), Autoencoder(12, 8), "No rule is known for `weight`"),
        (networks.residual(16), networks.mlp(8), "no counterpart"),
    ],
)
def test_models_without_a_rule_are_refused(model, base, message):
    with pytest.raises(LadderError, match=message):
        transfer_init_(model, torch.ones(2, 12), base=base)


def test_what_is_frozen_needs_no_rule():
    model, base = with_idle_layer(16), with_idle_layer(8)
    model[0].expert.requires_grad_(False)
    transfer_init_(model, torch.ones(2, 12), base=base)
    assert rms(model[4].weight) == pytest.approx(rms(base[4].weight) / 2)


def test_trained_models_are_refused():
    used = stepped(model := GPT(), optimizers_for(model, "adamw"), 1)
    used.zero_grad()
    with pytest.raises(ValueError, match="`base` seems to have been trained"):
        transfer_init_(GPT(64), INPUTS, base=used)
    with pytest.raises(ValueError, match="`module` seems to have been trained"):
        transfer_init_(used, INPUTS, base=GPT(16))
    with pytest.raises(TypeError, match=r"`base` is <class.*Pass a model"):
        transfer_init_(GPT(64), INPUTS, base=GPT)


def transferred(net):
    transfer_rates_(optimizer := AdamW(net.parameters()), net, torch.ones(2, 12), base=net)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: Adam(net.parameters(), weight_decay=0.1), "Tune the base with AdamW"),
        (lambda net: torch.optim.RMSprop(net.parameters()), "How RMSprop scales is not known"),
        (lambda net: lr_scheduler.StepLR(Adam(net.parameters()), 1).optimizer, "before you make"),
        (lambda net: SGD(mean_field_param_groups(net, torch.ones(2, 12), 1)), "Use them alone"),
        (lambda net: Adam(networks.mlp(8).parameters()), "no parameter of `module`"),
        (transferred, "once"),
    ],
)
def test_optimizers_that_cannot_be_rescaled_are_refused_and_left_alone(make, message):
    net = networks.mlp(16)
    optimizer = make(net)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        transfer_rates_(optimizer, net, torch.ones(2, 12), base=networks.mlp(8))
    assert optimizer.state_dict() == before


def test_a_second_network_is_named_until_it_is_transferred_too():
    nets, x = [networks.mlp(16), networks.mlp(32)], torch.ones(2, 12)
    optimizer = Adam(nn.ModuleList(nets).parameters(), 1.0)
    with pytest.warns(UserWarning, match=r"outside `module`.*\(32, 32\)"):
        transfer_rates_(optimizer, nets[0], x, base=networks.mlp(8))
    transfer_rates_(optimizer, nets[1], x, base=networks.mlp(8))
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert [rates[net[2].weight] for net in nets] == [1 / 2, 1 / 4]
