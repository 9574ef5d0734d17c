from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from nhl_lightning import (
    LadderError,
    MeanFieldMLP,
    Tracker,
    infinite_width,
    mean_field_init_,
    mean_field_param_groups,
    measure,
    read_ladder,
    solve_nhl,
)
from nhl_lightning.functional import target_alignment

X = torch.randn(18, 2, generator=torch.Generator().manual_seed(3))
Y = (2 * X[:, :1]).sin() + X[:, 1:] / 2 + 0.5
LABELS = (X[:, 0] > 0).long() + (X[:, 1] > 0.3)
STEPS = [0, 60, 150]


def plain(width=64, outputs=1, activation=nn.Tanh, *after, inputs=2):
    """With the 1/width in the starting weights."""
    hidden = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()
    net = nn.Sequential(*hidden, nn.Linear(width, outputs), *after)
    for tensor in (net[0].weight, net[0].bias, net[2].bias):
        nn.init.normal_(tensor)
    for layer in (net[2], net[4]):
        nn.init.normal_(layer.weight, std=1 / width)
    return net


def sgd(net, lr=0.02, momentum=0.0, inputs=X, **options):
    return torch.optim.SGD(mean_field_param_groups(net, inputs, lr, **options), momentum=momentum)


def limit_of(net, optimizer=None, targets=Y, loss=F.mse_loss, inputs=X, **options):
    options = {"steps": STEPS, "particles": 256} | options
    optimizer = optimizer or sgd(net, inputs=inputs)
    return infinite_width(net, inputs, targets, optimizer=optimizer, loss=loss, **options)


def train(net, optimizer, targets, loss, batch=18, inputs=X):
    tracker = Tracker(net, inputs, targets)
    for step in range(1, STEPS[-1] + 1):
        rows = torch.randperm(len(inputs))[:batch]
        optimizer.zero_grad()
        loss(net(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        if step in STEPS:
            tracker.measure(step)
    return tracker.history


def pytorch_start(width):
    net = plain(width, 3)
    net[0].reset_parameters()
    net[4].reset_parameters()
    mean_field_init_(net, X)
    return net, sgd(net, 0.1, bias_lr=0.5), LABELS, nn.CrossEntropyLoss(label_smoothing=0.1)


def own_rates(width):
    net = plain(width)
    nn.init.constant_(net[2].bias, 0.3)
    nn.init.constant_(net[4].bias, -1.0)
    net[0].weight.data *= 0.5
    optimizer = sgd(net, 0.08, bias_lr=1.0)
    for group, factor in zip(optimizer.param_groups, (3, 0.5, 1, 0, 2, 1), strict=True):
        group["lr"] *= factor
    return net, optimizer, Y, F.huber_loss


def decay(width):
    net = plain(width, 3, nn.ReLU, nn.LogSoftmax(1))
    return net, sgd(net, 0.02, 0.5, bias_lr=1.0, weight_decay=0.1), LABELS, F.nll_loss, 9


@pytest.mark.slow
@pytest.mark.parametrize("setting", [pytorch_start, own_rates, decay])
def test_the_limit_predicts_a_wide_run(setting):
    net, optimizer, targets, loss, *batch = setting(1024)
    limit = limit_of(net, optimizer, targets, loss, particles=None).history
    run = train(net, optimizer, targets, loss, *batch)
    assert limit.steps == run.steps
    for tag in limit.tags:
        if tag.partition("/")[0] in ("nhl_drift", "nhl_alignment", "nhl_kernel_scale"):
            assert limit[tag][1:] == pytest.approx(run[tag][1:], rel=0.1), tag


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.2},
        {"momentum": 0.98, "dampening": 0.9},
        {"momentum": 0.9, "nesterov": True},
    ],
    ids=str,
)
def test_it_is_the_descent_of_its_own_particles(options):
    """Each layer's rate and decay, and the momentum, against SGD on the starting particles."""
    inputs, targets = torch.randn(5, 7, dtype=torch.float64), torch.randn(5, 2, dtype=torch.float64)
    net = plain(64, 2, inputs=7).double()
    nn.init.normal_(net[4].bias)

    def optimizer_of(model):
        groups = mean_field_param_groups(model, inputs, 0.002, bias_lr=0.5, weight_decay=0.3)
        for group, factor in zip(groups, (2, 1, 0.5, 1, 3, 2), strict=True):
            group["lr"] *= factor * (0.1 if "nesterov" in options else 1)
        return torch.optim.SGD(groups, **options)

    solution = limit_of(net, optimizer_of(net), targets, inputs=inputs, steps=[400], particles=256)
    start = solution.baseline
    twin = plain(64, 2, inputs=7)
    for layer, link in zip(twin[::2], start.links, strict=True):
        layer.weight.data, layer.bias.data = link.weight, link.bias
    before, optimizer = read_ladder(twin, inputs), optimizer_of(twin)
    for _ in range(400):
        optimizer.zero_grad()
        F.mse_loss(twin(inputs), targets).backward()
        optimizer.step()
    assert_close(solution.outputs[0], twin(inputs), rtol=0, atol=2e-3)
    assert_close(solution.ladder(0).outputs, solution.outputs[0])
    with pytest.warns(UserWarning, match="baseline's layer is constant"):
        expected = measure(twin, inputs, targets, baseline=before)
    assert {"nhl_group_norm/layer_1", "nhl_group_norm/layer_3"} <= set(solution.history)
    for tag in solution.history:
        assert solution.history[tag] == pytest.approx([expected[tag].item()], rel=0.01), tag


def test_the_reference_network_gives_the_solvers_answer():
    net = MeanFieldMLP(2, 128, activation="tanh")
    for tensor in net.parameters():
        tensor.data /= tensor.square().mean().sqrt()
    expected = solve_nhl(X, Y, [0, 1.2, 3], activation="tanh", particles=256)
    for loss in ("mse", lambda f, y: (f - y).square().mean() / 2):
        assert_close(limit_of(net, loss=loss).outputs, expected.outputs, rtol=0, atol=1e-4)


def test_other_forms_give_the_same_and_nothing_is_changed():
    net = plain(outputs=3)
    optimizer, weights, state = sgd(net), deepcopy(net.state_dict()), torch.get_rng_state()
    weighted = nn.CrossEntropyLoss(torch.ones(3))
    expected = limit_of(net, optimizer, LABELS, F.cross_entropy, particles=128).outputs
    for labels, loss in ((LABELS[:, None].int().numpy(), weighted), (LABELS, "Cross_Entropy")):
        found = limit_of(net, optimizer, labels, loss, X.double().numpy(), particles=128)
        assert_close(found.outputs, expected, rtol=0, atol=1e-4)
    assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(tensor.grad is None for tensor in net.parameters())


def test_targets_meet_their_own_rows_in_any_shape():
    net = plain()
    expected = limit_of(net, steps=[30]).outputs
    for loss in (F.mse_loss, lambda f, y: F.mse_loss(f.squeeze(1), y)):
        assert_close(limit_of(net, None, Y[:, 0], loss, steps=[30]).outputs, expected)


def test_held_out_rows_get_their_own_curves():
    net, rows = plain(), torch.randn(11, 2)
    targets = rows[:, 0].sin()
    both = limit_of(net, held_out=(rows, targets), steps=40)
    alone = limit_of(net, probe=rows, steps=[40]).ladder(0).activations[1]
    assert both.history.steps == list(range(0, 41, 2))
    assert both.history.kernels("layer_2")[40].shape == (18, 18)
    found = both.history["nhl_alignment_held_out/layer_2"][-1]
    assert found == pytest.approx(target_alignment(alone, targets).item(), abs=1e-3)


def test_the_limit_is_scored_on_the_rows_that_a_run_takes():
    """At step 0 the first layer of a wide network is the limit's, but for which rows are taken."""
    inputs, others = torch.randn(70, 2), torch.randn(700, 2)
    held_out = (
        torch.cat([others, inputs[:5]]),
        torch.randn(705) + torch.cat([others, inputs[:5]])[:, 0],
    )
    net = MeanFieldMLP(2, 2**14, depth=2, activation="tanh")
    options = {"held_out": held_out, "steps": [0], "particles": 4096}
    limit = limit_of(net, None, inputs[:, :1].sin(), inputs=inputs, **options).history
    run = Tracker(net, inputs, inputs[:, :1].sin(), held_out=held_out).history
    for quantity in ("score", "score_held_out", "alignment_held_out"):
        tag = f"nhl_{quantity}/layer_1"
        assert limit[tag] == pytest.approx(run[tag], abs=0.005), tag


def changed(change):
    def build():
        net = plain()
        with torch.no_grad():
            return change(net) or net

    return build


def trained():
    net = plain(256)
    train(net, sgd(net, 0.05), Y, F.mse_loss)
    return net


class Shifted(nn.Module):
    def forward(self, x):
        return (x - 0.5) / 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (changed(lambda net: net[2].reset_parameters()), r"layer 2 start.*std=1 / 64"),
        (changed(lambda net: net[4].reset_parameters()), "mean_field_init_"),
        (changed(lambda net: nn.init.uniform_(net[0].weight) is None), "normal or uniform"),
        (changed(lambda net: net.insert(2, nn.Dropout(0.1))), "dropout"),
        (
            changed(lambda net: net.insert(1, nn.BatchNorm1d(64))),
            "normalisation|no weight or bias|bias of",
        ),
        (changed(lambda net: net.insert(1, nn.LayerNorm(64))), "plain chain"),
        (changed(lambda net: net.insert(0, Shifted())), "shift the inputs"),
        (changed(lambda net: net.__setitem__(3, nn.ReLU())), "another activation"),
        (changed(lambda net: net[2].requires_grad_(False) and None), "all but frozen"),
        (trained, "before training"),
    ],
)
def test_a_model_outside_the_theory_is_refused(build, message):
    net = build()
    later = [{"params": net[1:-1].parameters(), "lr": 0.1}]
    with pytest.raises(LadderError, match=message):
        limit_of(net, torch.optim.SGD([{"params": net[0].parameters()}, *later], 1e-3))


def scheduled(net):
    optimizer = sgd(net)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    return optimizer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net: torch.optim.AdamW(net.parameters()), "AdamW.*mean_field_param_groups"),
        (lambda net: torch.optim.SGD(net.parameters(), 0.1), "frozen.*mean_field_param_groups"),
        (lambda net: sgd(MeanFieldMLP(2, 64)), "none of this model's weights"),
        (scheduled, "scheduler"),
    ],
)
def test_an_optimizer_outside_the_theory_is_refused(build, message):
    net = MeanFieldMLP(2, 64)
    with pytest.raises(LadderError, match=message):
        limit_of(net, build(net))


def test_biases_that_vanish_with_the_width_are_none():
    net = plain(activation=nn.ReLU)
    net[2].bias.data = nn.Linear(64, 64).bias.data
    with pytest.raises(ValueError, match=r"biases in layer 2.*nn\.init\.normal_"):
        limit_of(net)


def test_what_the_flow_cannot_know_is_said():
    net = plain()
    with pytest.warns(UserWarning, match="For mini-batches"):
        limit_of(net, sgd(net, 1e-3), loss=nn.MSELoss(reduction="sum"), steps=[20])
    with pytest.warns(RuntimeWarning, match="overshoots"):
        limit_of(net, sgd(net, 1.0), steps=[20])
    with pytest.raises(ValueError, match="row by row"):
        limit_of(net, loss=nn.MSELoss(reduction="none"))
    with pytest.raises(LadderError, match="weight_decay"):
        limit_of(net, loss=lambda f, y: F.mse_loss(f, y) + net[0].weight.square().sum())
    with pytest.raises(ValueError, match="whole numbers"):
        limit_of(net, steps=[0.5])
