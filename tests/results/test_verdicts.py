"""One word for each layer of one run, on situations whose truth is planted."""

import copy
import math
from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from nhl_lightning import MeanFieldMLP, Tracker, mean_field_param_groups
from tests.runs import MLP, data
from tests.steps import mlp

pytestmark = pytest.mark.filterwarnings("ignore::nhl_lightning.NHLWarning")

X = data(96)[0]
Y = X[:, :1] * X[:, 1:2]
LEARNING, NO_GAIN = "learning features", "moved without gain"


def trained(net, optimizer, /, steps=60, **options):
    tracker = Tracker(net, X, Y, **options)
    assert tracker.verdicts == {}
    for _ in range(steps):
        optimizer.zero_grad()
        (net(X) - Y).square().mean().backward()
        optimizer.step()
    tracker.measure(steps)
    return tracker


@cache
def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:768]
    return ((x - x.mean(0)) / 4).float()[order], y[order]


def relus(*sizes):
    return nn.Sequential(*[nn.ReLU() if isinstance(m, nn.Tanh) else m for m in mlp(*sizes)])


def watched(net, optimizer, steps=100, rows=None, loss=F.cross_entropy, holds_out=True):
    """Trained on all but the last 256 rows."""
    x, y = rows or digits()
    held_out = (x[-256:], y[-256:]) if holds_out else None
    tracker = Tracker(net, x[:256], y[:256], held_out=held_out, optimizer=optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(x[:-256]), y[:-256]).backward()
        optimizer.step()
    tracker.measure(steps)
    return tracker


def adam(net, rate, decay=0.0):
    return torch.optim.AdamW(net.parameters(), rate, weight_decay=decay)


def words(tracker):
    return list(tracker.verdicts.values())


def causes(tracker):
    return {kind: text for kind, text in tracker.notices if kind != "constant"}


def test_a_healthy_run_learns_and_needs_no_fix():
    tracker = watched(net := relus(64, 96, 64, 10), adam(net, 5e-3))
    assert (words(tracker), tracker.notices) == ([LEARNING, LEARNING], [])
    assert tracker.diagnosis.startswith("- Nothing needs fixing. Layers 1 and 2 are **learning")
    assert tracker.summary.startswith(f"#### Diagnosis\n\n{tracker.diagnosis}")


def test_without_held_out_rows_it_has_only_moved_and_is_told_how_to_find_out():
    tracker = watched(net := relus(64, 96, 64, 10), adam(net, 5e-3), holds_out=False)
    assert words(tracker) == ["moved", "moved"]
    assert "`held_out=(inputs, targets)`" in tracker.diagnosis
    assert "Nothing needs fixing" not in tracker.diagnosis


def test_the_rate_multipliers_make_the_difference():
    def run(groups):
        x, net = digits()[0] / 8, MeanFieldMLP(64, 128, out_features=10)
        return watched(net, torch.optim.SGD(groups(net, x), 1.0), rows=(x, digits()[1]))

    lazy = run(lambda net, x: net.parameters())
    assert words(lazy) == ["lazy", "lazy"]
    assert "mean_field_param_groups" in lazy.diagnosis
    assert words(run(lambda net, x: mean_field_param_groups(net, x, 1.0)))[1] == LEARNING


def test_random_labels_are_memorised():
    rows = torch.randn(640, 24), torch.randint(4, (640,))
    tracker = watched(net := relus(24, 96, 64, 4), adam(net, 5e-3), 150, rows)
    assert words(tracker)[1] == "memorising" and LEARNING not in words(tracker)
    assert "Check the labels" in tracker.diagnosis


def test_negated_weights_and_noise_have_moved_without_gain():
    net, (x, y) = relus(64, 256, 10), digits()
    tracker = Tracker(net, x[:256], y[:256], held_out=(x[256:], y[256:]))
    net[0].weight.data.neg_()
    tracker.measure(1)
    assert words(tracker) == [NO_GAIN]
    net[0].weight.data += 0.2 * torch.randn(256, 64)
    tracker.measure(2)
    assert words(tracker) == [NO_GAIN]


def test_a_small_change_with_a_large_gain_is_not_lazy():
    x = torch.randn(2304, 32)
    net, rows = relus(32, 256, 128, 1), (x, x[:, :1] * x[:, 1:2])
    tracker = watched(net, adam(net, 1e-3), 30, rows, F.mse_loss)
    scores = tracker.history["nhl_score_held_out/layer_1"]
    assert tracker.history["nhl_feature_change/layer_1"][-1] < 0.2 and scores[1] > scores[0] + 0.1
    assert words(tracker)[0] in (LEARNING, "moved")


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    watched(net := relus(64, 96, 64, 10), adam(net, 5e-3))
    return lambda: copy.deepcopy(net)


def test_a_gentle_fine_tune_is_lazy_and_needs_no_fix(pretrained):
    tracker = watched(net := pretrained(), adam(net, 1e-4), 20)
    assert words(tracker) == ["lazy", "lazy"]
    assert "Nothing needs fixing" in tracker.diagnosis and "fine-tune" in tracker.diagnosis


def test_an_untrained_network_that_hardly_moves_is_no_fine_tune():
    tracker = watched(net := relus(64, 96, 64, 10), adam(net, 1e-5), 20)
    assert words(tracker) == ["lazy", "lazy"]
    assert "fine-tune" not in tracker.diagnosis and "raise the learning rate" in tracker.diagnosis


def test_a_ruinous_rate_gets_worse_and_its_stuck_units_are_named(pretrained):
    tracker = watched(net := pretrained(), adam(net, 0.5), 60)
    assert words(tracker)[1] == "getting worse"
    dead = (net[:3](digits()[0][:256]).amax(0) <= 0).float().mean()
    assert f"{dead:.0%} of the units" in causes(tracker)["stuck"]
    assert causes(tracker)["stuck"] in tracker.diagnosis


def test_saturated_units_are_stuck_too():
    net, (x, y) = mlp(64, 32, 10), digits()
    tracker = Tracker(net, x[:256], y[:256])
    net[0].bias.data[:24] = 9
    tracker.measure(1)
    assert "In layer 1, 75% of the units" in causes(tracker)["stuck"]
    net[0].bias.data[:24] = 0
    tracker.measure(2)
    assert not tracker.notices


def test_decay_alone_shrinks_the_weights_and_learns_nothing():
    net = relus(64, 96, 64, 10)
    tracker = watched(net, adam(net, 1e-2, 2.0), 50, loss=lambda f, y: 0 * f.sum())
    assert LEARNING not in words(tracker)
    assert f"shrunk to {0.98**50:.2g} of" in causes(tracker)["shrunk"]


@pytest.mark.parametrize(("decay", "is_named"), [(0.01, False), (2.0, True)])
def test_one_matrix_has_shrunk_only_if_its_decay_could_have_done_that(decay, is_named):
    net, (x, y) = relus(64, 96, 64, 10), digits()
    tracker = Tracker(net, x[:256], y[:256], optimizer=adam(net, 1e-2, decay))
    net[4].weight.data *= 0.3
    tracker.measure(50)
    assert ("shrunk" in causes(tracker)) == is_named


def test_features_that_are_down_to_one_direction_have_collapsed():
    net, (x, y) = relus(64, 96, 64, 10), digits()
    tracker = Tracker(net, x[:256], y[:256], held_out=(x[256:], y[256:]))
    net[2].weight.data += 3 * torch.rand(64, 1) * torch.rand(96)
    tracker.measure(1)
    assert "layer 2 have collapsed" in causes(tracker)["collapse"]


@pytest.mark.parametrize("kind", ["a neuron", "some rows"])
def test_massive_activations_are_no_collapse(kind):
    x, y = digits()
    x = torch.cat([x, (torch.arange(768) % 40 == 0).float()[:, None]], 1)
    tracker = Tracker(net := relus(65, 128, 10), x[:256], y[:256])
    net[0].weight.data[(0, 5) if kind == "a neuron" else (slice(None), 64)] = 1e3
    assert tracker.measure(1)["nhl_participation_ratio/layer_1"] < 1.5
    assert not tracker.notices


@pytest.mark.parametrize("collapses", [False, True])
def test_self_supervised_outputs_that_shrink_to_a_point(collapses):
    net, x = mlp(8, 48, 16), torch.randn(128, 8)
    tracker, optimizer = Tracker(net, x), adam(net, 1e-2)
    for _ in range(100):
        a, b = (F.normalize(net(x + 0.3 * torch.randn_like(x))) for _ in range(2))
        pull = -(a * b).sum(1).mean()
        optimizer.zero_grad()
        (pull if collapses else F.cross_entropy(5 * a @ b.T, torch.arange(128))).backward()
        optimizer.step()
    tracker.measure(100)
    assert list(causes(tracker)) == ["collapse"] * collapses


@pytest.mark.parametrize("rate", [0, None])
def test_a_layer_that_only_inherits_change_is_frozen(rate):
    net = mlp(5, 16, 16, 1)
    groups = [{"params": [*net[0].parameters(), *net[4].parameters()]}]
    groups += [] if rate is None else [{"params": net[2].parameters(), "lr": rate}]
    tracker = trained(net, optimizer := torch.optim.Adam(groups, 0.1), optimizer=optimizer)
    assert tracker.history["nhl_feature_change/layer_2"][-1] > 0.4
    assert tracker.verdicts == {"layer_1": "moved", "layer_2": "frozen"}
    assert ["of `2` get gradients" in text for _, text in tracker.notices] == [True] * (
        rate is None
    )


def test_one_rounding_unit_in_one_weight_is_not_frozen():
    net = MLP()
    tracker, weight = Tracker(net, X), net.fc2.weight.data
    weight[3, 4] = weight[3, 4].nextafter(torch.tensor(9.0))
    tracker.measure(1)
    assert tracker.verdicts == {"layer_1": "frozen", "layer_2": "lazy"}


def test_the_blocks_of_a_residual_network_are_judged_by_their_own_weights():
    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    net = nn.Sequential(
        nn.Linear(5, 8), Block(*mlp(8, 9, 8)), Block(*mlp(8, 9, 8)), nn.Linear(8, 1)
    )
    net[2].requires_grad_(False)
    verdicts = trained(net, torch.optim.Adam(net.parameters(), 0.1)).verdicts
    assert [part for part, word in verdicts.items() if word == "frozen"] == ["layer_2", "2"]
    assert list(verdicts) == ["layer_1", "1", "layer_2", "2"]


@pytest.mark.parametrize("factor", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("targets", "change", "word"),
    [(None, 0.09, "lazy"), (None, 0.11, "moved"), (Y, 0.19, "lazy"), (Y, 0.21, "moved")],
)
def test_the_thresholds_hold_in_any_units(targets, change, word, factor):
    net = nn.Sequential(nn.Linear(5, 2, bias=False), nn.Linear(2, 1))
    net[0].weight.data = factor * torch.eye(5)[[0, 0]] * torch.tensor([[1.0], [0.0]])
    tracker, angle = Tracker(net, X, targets), math.acos(1 - change**2)
    net[0].weight.data[:, 0] = 3 * factor * torch.tensor([math.cos(angle), math.sin(angle)])
    assert tracker.measure(1)["nhl_feature_change/layer_1"] == pytest.approx(change, 1e-4)
    assert tracker.verdicts == {"layer_1": word}


@pytest.mark.parametrize(
    ("value", "word"), [(math.nan, "diverged"), (1e9, "diverged"), (0, "undefined")]
)
def test_divergence_and_dead_layers_get_their_own_words(value, word):
    net = MLP()
    tracker = Tracker(net, X)
    net.fc2.weight.data *= value
    tracker.measure(1)
    assert tracker.verdicts == {"layer_1": "frozen", "layer_2": word}
