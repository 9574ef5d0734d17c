"""The module is the one that the loss trains, with all the arguments of its call."""

import collections
import copy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nhl_lightning import NHLMonitor
from tests.steps import IDS, Scripted, X, Y, alignment, batches, mlp, rms, run


def only(name):
    return lambda model: torch.optim.Adam(getattr(model, name).parameters(), 1e-2)


def without_gradients(model, inputs):
    with torch.no_grad():
        return model.teacher(inputs)


@pytest.mark.parametrize(
    ("teach", "optimizer"),
    [
        (without_gradients, lambda model: torch.optim.Adam(model.parameters(), 1e-2)),
        (lambda model, x: model.teacher(x).detach(), only("net")),
        (lambda model, x: model.teacher(x), only("net")),
    ],
    ids=["no_grad", "detached", "in no optimizer"],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_the_student_is_watched_against_its_teachers_outputs(teach, optimizer, swapped):
    def step(model, batch):
        pair = [teach(model, batch[0]), model.net(batch[0])]
        return F.mse_loss(*(pair if swapped else pair[::-1]))

    model = Scripted(step, optimizer, teacher=lambda: mlp(8, 99, 2), net=lambda: mlp(8, 12, 2))
    start = model.net[0](X)
    done = run(model, batches(), NHLMonitor())
    assert done.has("drift/layer_1", rms(model.net[0](X) - start))
    assert done.has("alignment/layer_1", alignment(model.net[:2](X), model.teacher(X)))
    assert not done.notices


def test_gradients_from_before_the_fit_do_not_make_a_teacher_trained():
    def step(model, batch):
        model.manual_backward(F.mse_loss(model.net(batch[0]), without_gradients(model, batch[0])))
        model.optimizers().step()

    model = Scripted(step, teacher=lambda: mlp(8, 99, 2), net=lambda: mlp(8, 12, 2))
    model.automatic_optimization = False
    model.teacher(X).sum().backward()
    run(model, batches(), monitor := NHLMonitor())
    assert "Watching `net`" in monitor.summary


def test_of_two_calls_of_one_network_the_trained_one_gives_the_probe():
    def step(model, batch):
        with torch.no_grad():
            goal = model.net(-batch[0]).amax(1)
        return F.smooth_l1_loss(model.net(batch[0]).gather(1, batch[1][:, None])[:, 0], goal)

    model = Scripted(step)
    start = model.net[0](X)
    done = run(model, batches(), NHLMonitor())
    assert done.has("drift/layer_1", rms(model.net[0](X) - start))
    assert done.has("kernel_scale/layer_1", rms(model.net[:2](X)) ** 2)
    assert not done.notices


def test_a_side_branch_is_not_watched_and_other_trained_networks_are_listed():
    def step(model, batch):
        model.side(batch[0])
        return F.cross_entropy(model.small(batch[0]) + model.net(batch[0]), batch[1])

    parts = {
        "side": lambda: mlp(8, 99, 3),
        "small": lambda: mlp(8, 4, 3),
        "net": lambda: mlp(8, 12, 3),
    }
    run(Scripted(step, **parts), batches(), monitor := NHLMonitor())
    opening = monitor.summary.split("####")[2]
    assert "Watching `net`" in opening
    assert "module='small'" in opening
    assert "side" not in opening


def test_a_functional_calls_template_is_not_measured():
    def step(model, batch):
        weights = dict(zip(dict(model.net.named_parameters()), model.values, strict=True))
        return F.cross_entropy(torch.func.functional_call(model.net, weights, batch[0]), batch[1])

    parts = {
        "net": lambda: mlp(8, 12, 3),
        "values": lambda: nn.ParameterList(mlp(8, 12, 3).parameters()),
    }
    done = run(Scripted(step, **parts), batches(), NHLMonitor())
    assert (done.numbers, list(done.notices)) == ({}, ["off"])


@pytest.mark.parametrize(
    "outputs",
    [
        lambda net, x: torch.func.vmap(net)(x),
        lambda net, x: torch.func.vmap(net, 1)(x.T),
        lambda net, x: torch.func.vmap(torch.func.jacrev(net))(x).square().sum(2) + net(x),
        lambda net, x: torch.func.jvp(net, (x,), (x,))[1],
        lambda net, x: checkpoint(net, x, use_reentrant=False),
        lambda net, x: checkpoint(net, x.clone().requires_grad_(), use_reentrant=True),
    ],
    ids=["vmap", "vmap over columns", "jacrev", "jvp", "checkpoint", "reentrant checkpoint"],
)
def test_steps_with_transforms(outputs):
    model = Scripted(lambda m, batch: F.cross_entropy(outputs(m.net, batch[0]), batch[1]))
    start = model.net[:3](X)
    done = run(model, batches(), NHLMonitor())
    assert done.has("drift/layer_2", rms(model.net[:3](X) - start))
    assert done.has("alignment/layer_2", alignment(model.net[:4](X), Y))
    assert not done.notices


def test_a_step_that_shows_neither_its_loss_nor_its_gradients():
    def step(model, batch):
        model.teacher(batch[0])
        F.cross_entropy(model.net(batch[0]), batch[1]).backward()
        model.optimizers().step()
        model.zero_grad()

    model = Scripted(step, teacher=lambda: mlp(8, 99, 3), net=lambda: mlp(8, 12, 3))
    model.automatic_optimization, start = False, model.net[0](X)
    assert run(model, batches(), NHLMonitor()).has("drift/layer_1", rms(model.net[0](X) - start))


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_steps_that_train_nothing_are_waited_out():
    def step(model, batch):
        return None if batch[2][0] < 32 else F.cross_entropy(model.net(batch[0]), batch[1])

    model = Scripted(step)
    start = model.net[0](X[32:])
    done = run(model, batches(lambda i: (X[i], Y[i], i)), NHLMonitor())
    assert done.has("drift/layer_1", rms(model.net[0](X[32:]) - start))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = mlp(8, 12, 3)
        self.start = copy.deepcopy(self.f)

    def forward(self, x):
        return 10 * (self.f(x) - self.start(x))


def test_a_starting_copy_outside_the_optimizer_is_no_layer():
    model = Scripted(optimizer=lambda m: torch.optim.Adam(m.net.f.parameters(), 1e-2), net=Centred)
    done = run(model, batches(), NHLMonitor())
    assert done.has("group_norm/layer_2", 10 * 12**0.5 * float(model.net.f[2].weight.data.norm()))
    assert "nhl_drift/layer_2" not in done.numbers


Fields = collections.namedtuple("Fields", ["numbers", "categories"])


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 2), mlp(16, 12, 3)

    def joined(self, numbers, categories, scale=1.0):
        return torch.cat([scale * numbers.nan_to_num(), self.embed(categories).flatten(1)], 1)

    def forward(self, numbers, categories=None, *, scale=1.0):
        if isinstance(numbers, dict):
            return self.head(self.joined(**numbers, scale=scale))
        if isinstance(numbers, tuple):
            return self.head(self.joined(numbers.numbers, numbers.categories, scale))
        categories = torch.ones(len(numbers), 4).long() if categories is None else categories
        return self.head(self.joined(numbers, categories, scale))


HOLES = X.masked_fill(X > 1.5, torch.nan)
CALLS = {
    "positional": lambda net, a, b: net(a, b, scale=2.0),
    "keywords": lambda net, a, b: net(categories=b, numbers=a, scale=torch.tensor(2.0)),
    "dict": lambda net, a, b: net({"numbers": a, "categories": b}, scale=2),
    "named tuple": lambda net, a, b: net(Fields(a, b), scale=2.0),
}
PROBES = {
    "gathered": lambda loader: None,
    "loader": lambda loader: loader,
    "pair": lambda loader: ((HOLES.numpy(), IDS), Y),
    "dict": lambda loader: {"categories": IDS, "numbers": HOLES, "labels": Y},
}


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_watched_whole_and_survives_a_checkpoint(call, probe):
    def step(model, batch):
        return F.cross_entropy(CALLS[call](model.net, batch[2], batch[0]), batch[1])

    loader, model = batches(lambda i: (IDS[i], Y[i], HOLES[i])), Scripted(step, net=Tabular)
    start = model.net.head[0](model.net.joined(HOLES, IDS, 2))
    first = run(model, loader, NHLMonitor(PROBES[probe](loader)), max_epochs=1)
    first.trainer.save_checkpoint("a.ckpt")
    torch.load("a.ckpt", weights_only=True)
    done = run(model, loader, NHLMonitor(PROBES[probe](loader)), resume="a.ckpt")
    now = model.net.head[0](model.net.joined(HOLES, IDS, 2))
    assert done.has("drift/layer_1", rms(now - start))
    assert done.has("alignment/layer_1", alignment(now.tanh(), Y))
    assert not first.notices | done.notices


def test_a_probe_that_lacks_an_argument_is_told_which():
    model = Scripted(lambda m, b: F.cross_entropy(m.net(b[0], b[2]), b[1]), net=Tabular)
    done = run(model, batches(lambda i: (X[i], Y[i], IDS[i])), NHLMonitor((X, Y)))
    assert "`categories`" in done.notices["arguments"]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(20, 8), mlp(8, 12, 6), nn.Linear(6, 3)

    def forward(self, ids, attention_mask):
        return self.head((self.body(self.embed(ids)) * attention_mask[..., None]).sum(1))


@pytest.mark.parametrize("given", [False, True])
def test_batches_padded_to_different_lengths(given):
    lengths = 1 + torch.arange(64) % 2 + torch.arange(64) // 22
    mask = torch.arange(4) < lengths[:, None]

    def padded(i):
        return IDS[i, : lengths[i].max()], mask[i, : lengths[i].max()], Y[i]

    def hidden():
        return model.net.body[0](model.net.embed(IDS))

    model = Scripted(
        lambda m, b: F.cross_entropy(m.net(b[0], attention_mask=b[1]), b[2]), net=Pooled
    )
    start, monitor = hidden(), NHLMonitor(batches(padded) if given else None)
    done = run(model, batches(padded), monitor)
    means = (hidden().tanh() * mask[..., None]).sum(1) / lengths[:, None]
    assert done.has("drift/layer_1", rms((hidden() - start)[mask]))
    assert done.has("alignment/layer_1", alignment(means, Y))
    assert (monitor.history.steps, done.notices) == ([0, 4, 8], {})
    assert "`attention_mask` marks the padding" in monitor.summary


@pytest.mark.parametrize(
    "front", [lambda m, ids: m.embed(ids[:, 0]), lambda m, ids: m.embed.weight[ids].mean(1).relu()]
)
def test_trained_weights_in_front_are_named(front):
    parts = {"embed": lambda: nn.Embedding(20, 8), "net": lambda: mlp(8, 12, 3)}
    model = Scripted(lambda m, b: F.cross_entropy(m.net(front(m, b[0])), b[1]), **parts)
    assert "`embed`" in run(model, batches(lambda i: (IDS[i], Y[i])), NHLMonitor()).notices["front"]
    model = Scripted(model.step, only("net"), **parts)
    assert not run(model, batches(lambda i: (IDS[i], Y[i])), NHLMonitor()).notices


class Thaw(L.Callback):
    def on_train_epoch_end(self, trainer, model):
        model.requires_grad_(True)


def frozen_body():
    return nn.Sequential(*mlp(8, 9, 8), nn.LayerNorm(8)).requires_grad_(False)


def test_a_backbone_that_is_thawed_later_is_named():
    model = Scripted(
        lambda m, b: F.cross_entropy(m.net(m.body(b[0])), b[1]),
        body=frozen_body,
        net=lambda: mlp(8, 12, 3),
    )
    assert "`body.0`" in run(model, batches(), NHLMonitor(), Thaw()).notices["front"]


def test_thawing_inside_the_watched_module_renumbers_nothing():
    model = Scripted(net=lambda: nn.Sequential(frozen_body(), *mlp(8, 12, 3)))
    start = model.net[:2](X)
    done = run(model, batches(), NHLMonitor(), Thaw())
    assert done.has("drift/layer_1", rms(model.net[:2](X) - start))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not done.notices


def test_a_forward_pass_that_returns_only_its_loss():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(20, 8), mlp(8, 12, 3)

        def forward(self, ids, labels):
            return F.cross_entropy(self.head(self.embed(ids)), labels)

    model = Scripted(lambda m, batch: m.net(*batch), net=Whole)
    start = model.net.head[0](model.net.embed(IDS[:, 0]))
    done = run(model, batches(lambda i: (IDS[i, 0], Y[i])), NHLMonitor())
    assert done.has("drift/layer_1", rms(model.net.head[0](model.net.embed(IDS[:, 0])) - start))
    assert not done.notices


def test_a_mask_that_the_call_lacks_is_a_wrong_argument():
    with pytest.raises(ValueError, match=r"`mask` is 'valid'.*\['input'\]"):
        run(Scripted(), batches(), NHLMonitor(mask="valid"))
