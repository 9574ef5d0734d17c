"""Effective rates against real steps, and what the report says about them."""

import lightning
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.swa_utils import SWALR

from nhl_lightning import MeanFieldMLP, NHLMonitor, NHLWarning, mean_field_param_groups
from nhl_lightning.rates.effective import bias_rate, rate_report
from nhl_lightning.reader import read
from tests.rates import networks
from tests.runs import MLP, Model, data, fit

X = data()[0]


def report(net, *optimizers, x=X, of=rate_report):
    groups = {
        p: (o, group) for o in optimizers for group in o.param_groups for p in group["params"]
    }
    return of(read(net, x), groups)


def rates(found):
    return [layer.rate for layer in found.layers.values()]


def plain(m=64, d=5):
    return nn.Sequential(nn.Linear(d, m), nn.ReLU(), nn.Linear(m, m), nn.ReLU(), nn.Linear(m, 3))


@pytest.mark.parametrize("optimizer", [Adam, AdamW])
def test_adams_rate_is_how_far_a_step_moves_a_neuron_whose_inputs_are_one(optimizer):
    net = MLP().double()
    optimizer = optimizer(net.parameters(), lr=0.01, weight_decay=0)
    found, before = report(net, optimizer), net.mean_field()[0]
    for parameter in net.parameters():
        parameter.grad = -torch.ones_like(parameter)
    optimizer.step()
    moves = [float((a - b)[0].sum()) for a, b in zip(net.mean_field()[0], before, strict=True)]
    assert rates(found) == pytest.approx([moves[0], moves[1] / 12, moves[2] / 9])
    assert found.heading == "Effective rate"


@pytest.mark.parametrize("name", ["mlp", "residual", "convolutional", "Transformer"])
@pytest.mark.parametrize("optimizer", [SGD, Adam, AdamW])
def test_the_groups_give_every_layer_their_rate(name, optimizer):
    make = getattr(networks, name)
    net, x = make(16), networks.sample(make)[0]
    groups = mean_field_param_groups(net, x, 0.3, optimizer=optimizer.__name__)
    found = report(net, optimizer(groups), x=x)
    assert rates(found) == pytest.approx([0.3] * len(found.layers))
    assert len(found.layers) >= 3
    assert not found.notices


@pytest.mark.parametrize("optimizer", [SGD, Adam])
def test_an_lstms_matrices_have_effective_rates(optimizer):
    net, x = networks.Recurrent(16), torch.randn(4, 5, 12)
    made = optimizer(mean_field_param_groups(net, x, 0.3, optimizer=optimizer.__name__))
    found = report(net, made, x=x)
    assert {"rnn.weight_ih_l0", "rnn.weight_hh_l0"} < found.layers.keys()
    assert rates(found) == pytest.approx([0.3] * 3)


def test_each_layer_has_the_rate_of_its_own_optimizer():
    net = plain()
    found = report(net, SGD(net[0].parameters(), 0.64), Adam(net[2].parameters(), 0.01))
    assert rates(found) == pytest.approx([0.01, 0.64, None])
    assert len(found.notes) == 2


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_the_biases_rate_is_read_from_mean_field_sgd_alone(beta):
    net = MLP()
    optimizer = SGD(mean_field_param_groups(net, X, 0.3, bias_lr=beta))
    lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    assert report(net, optimizer, of=bias_rate) == pytest.approx(beta)
    optimizer.param_groups[3]["initial_lr"] += 1
    others = Adam(mean_field_param_groups(net, X, 0.3)), SGD(net.parameters(), 0.1)
    assert [report(net, o, of=bias_rate) for o in (optimizer, *others)] == [None] * 3


def test_an_optimizer_that_holds_copies_of_the_weights_gives_no_rates():
    net = plain()
    optimizer = SGD([p.detach().clone().requires_grad_() for p in net.parameters()], 0.1)
    assert rates(report(net, optimizer)) == [None] * 3
    assert report(net, optimizer, of=bias_rate) is None


def test_a_tied_readouts_rate_says_what_it_leaves_out():
    for tied in (True, False):
        net = networks.GPT(16, 1, tied=tied)
        found = report(net, Adam(net.parameters()), x=networks.sample(networks.Transformer)[0])
        assert any("`head` is tied" in note for note in found.notes) == tied


class Signed(SGD):
    def step(self):
        pass


class Renamed(Adam):
    pass


@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, torch.optim.LBFGS, Signed])
def test_nothing_is_claimed_for_another_optimizer(optimizer):
    net = MeanFieldMLP(5, 64)
    found = report(net, optimizer(net.parameters(), lr=1e-9))
    assert rates(found) == [None] * 3
    assert [note for note in found.notes if f"{optimizer.__name__} scales" in note] == found.notes
    assert (len(found.notes), found.notices) == (1, {})
    assert rates(report(net, Renamed(net.parameters(), lr=0.1))) == pytest.approx([0.5, 0.1, 0.1])


@pytest.mark.parametrize("optimizer", [SGD, Adam, AdamW])
@pytest.mark.parametrize("lr", [1e-5, 1e-3, 0.1])
def test_a_plain_network_under_one_rate_gets_no_notice(optimizer, lr):
    net = plain(2048 if lr == 1e-5 else 8, d=1)
    assert not report(net, optimizer(net.parameters(), lr=lr), x=X[:, :1]).notices


def test_layers_that_adam_all_but_freezes_are_named():
    net = MeanFieldMLP(5, 64)
    assert not report(net, Adam(net.parameters())).notices
    text = report(net, AdamW(net.parameters(), 1e-5)).notices["frozen"]
    assert "under AdamW, at this effective rate: layer 2 (1e-05), layer 3 (1e-05)." in text
    net = plain()
    groups = [{"params": net[i].parameters(), "lr": lr} for i, lr in ((0, 0), (2, 1e-8), (4, 1e-3))]
    assert "rate: layer 2 (6.4e-07)." in report(net, Adam(groups)).notices["frozen"]


@pytest.mark.parametrize(
    ("built", "decay", "optimizer", "warns"),
    [
        ("sgd", 0, Adam, True),
        ("sgd", 0, AdamW, True),
        ("adam", 0, SGD, True),
        ("adamw", 0.1, Adam, True),
        ("adamw", 0, Adam, False),
        ("adam", 0, AdamW, False),
    ],
)
def test_groups_that_reach_another_optimizer(built, decay, optimizer, warns):
    net = MeanFieldMLP(5, 64)
    groups = mean_field_param_groups(net, X, 0.1, optimizer=built, weight_decay=decay)
    notices = report(net, optimizer(groups)).notices
    assert list(notices) == ["wrong_optimizer"] * warns
    assert all(f'optimizer="{optimizer.__name__.lower()}"' in text for text in notices.values())


@pytest.mark.parametrize(
    ("name", "built"),
    [("RMSprop", "adam"), pytest.param("Muon", "adamw", marks=networks.needs_muon)],
)
def test_groups_that_reach_an_optimizer_of_another_family(name, built):
    net = plain()
    groups = mean_field_param_groups(net, X, 0.1, optimizer=built)[:3]
    assert (
        f"but {name} got"
        in report(net, getattr(torch.optim, name)(groups)).notices["wrong_optimizer"]
    )
    assert not report(net, Signed(mean_field_param_groups(net, X, 0.1))).notices


@pytest.mark.parametrize(("built", "optimizer"), [("sgd", SGD), ("adam", Adam), ("adam", AdamW)])
def test_a_decay_that_the_groups_hold_back_gets_a_notice(built, optimizer):
    net = MeanFieldMLP(5, 64)
    made = optimizer(mean_field_param_groups(net, X, 0.1, optimizer=built), weight_decay=1e-4)
    assert {group["weight_decay"] for group in made.param_groups} == {0}
    assert "`weight_decay` of 0.0001 is not applied" in report(net, made).notices["dropped_decay"]
    chosen = mean_field_param_groups(net, X, 0.1, optimizer=built, weight_decay=0)
    assert not report(net, optimizer(chosen, weight_decay=1e-4)).notices


@networks.needs_muon
@pytest.mark.parametrize("setting", [None, "match_rms_adamw"])
def test_muons_rate_is_how_far_a_step_moves_a_layer_along_its_gradient(setting):
    net, options = plain(), {"ns_coefficients": (1.0, 0.0, 0.0), "weight_decay": 0}
    optimizer = torch.optim.Muon([net[0].weight], 0.1, adjust_lr_fn=setting, **options)
    found, before = report(net, optimizer), net[0](torch.ones(5))
    net[0].weight.grad = -torch.ones(64, 5)
    optimizer.step()
    assert rates(found)[0] == pytest.approx((net[0](torch.ones(5)) - before)[0].item(), rel=0.01)
    assert "Under Muon" in found.notes[0]


def own(optimizer, factor=1.0):
    return [factor * group["lr"] for group in optimizer.param_groups]


SCHEDULERS = {
    "one cycle": (lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10), True),
    "cyclic": (lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1), True),
    "floor": (lambda o: lr_scheduler.CosineAnnealingLR(o, 4, eta_min=0.01), True),
    "averaging": (lambda o: SWALR(o, 0.05), True),
    "one cycle, listed": (lambda o: lr_scheduler.OneCycleLR(o, own(o), total_steps=10), False),
    "averaging, listed": (lambda o: SWALR(o, own(o, 0.5)), False),
    "cosine": (lambda o: lr_scheduler.CosineAnnealingLR(o, 4), False),
    "warm-up": (lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 10), False),
    "steps": (lambda o: lr_scheduler.StepLR(o, 1, 1e-3), False),
}


@pytest.mark.parametrize("optimizer", [SGD, Adam])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_that_flatten_the_groups(name, optimizer):
    net, (make, flattens) = plain(), SCHEDULERS[name]
    optimizer = optimizer(mean_field_param_groups(net, X, 0.5, optimizer=optimizer.__name__))
    scheduler, kinds = make(optimizer), set()
    for _ in range(5):
        found = report(net, optimizer)
        kinds |= found.notices.keys()
        assert flattens or rates(found) == pytest.approx([0.5] * 3)
        optimizer.step()
        scheduler.step()
    assert kinds == ({"flattened_rates"} if flattens else set())


@pytest.mark.parametrize(("second", "warns"), [(1e-4, True), (1e-2, False)])
def test_averaging_also_flattens_groups_made_by_hand(second, warns):
    net = plain()
    optimizer = Adam([{"params": net[0].parameters()}, {"params": net[2].parameters()}], 1e-2)
    optimizer.param_groups[1]["lr"] = second
    SWALR(optimizer, 1e-3)
    before = optimizer.state_dict()
    assert ("flattened_rates" in report(net, optimizer).notices) == warns
    assert optimizer.state_dict() == before


def test_a_fit_shows_adams_rates_and_notices_lightnings_weight_averaging():
    class Grouped(Model):
        def configure_optimizers(self):
            return Adam(mean_field_param_groups(self.net, X, 0.123, optimizer="adam"))

    monitor = NHLMonitor()
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=3)
    with pytest.warns(NHLWarning) as caught:
        fit(Grouped(plain()), monitor, averaging, max_epochs=4)
    assert [w.message.kind for w in caught if w.category is NHLWarning] == ["flattened_rates"]
    assert "Effective rate" in monitor.summary
    assert [row.rate for row in monitor.results.setup.weights] == pytest.approx([0.123] * 3)
