"""The targets are those of the loss, each with its own row."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nhl_lightning import NHLMonitor
from tests.steps import IDS, Scripted, X, Y, alignment, batches, mlp, rms, run

PRICES = (2000 + 300 * X[:, 0]).long()
KEPT = torch.arange(64) % 4 > 0


def features(model, rows=slice(None)):
    return model.net[:4](X[rows])


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda i: (i, X[i], Y[i]), lambda net, b: F.cross_entropy(net(b[1]), b[2])),
        (lambda i: (Y[i], X[i]), lambda net, b: F.nll_loss(net(b[1]).log_softmax(1), b[0])),
        (
            lambda i: {"x": X[i], "y": i, "more": {"class": Y[i]}},
            lambda net, b: F.cross_entropy(
                net(b["x"]) / 2, b["more"]["class"], label_smoothing=0.1
            ),
        ),
        (lambda i: (X[i], Y[i]), lambda net, b: F.mse_loss(net(b[0]), F.one_hot(b[1], 3).float())),
    ],
    ids=["third", "first", "nested", "one-hot"],
)
def test_wherever_they_stand_in_the_batch(make, loss, given):
    model, monitor = (
        Scripted(lambda m, b: loss(m.net, b)),
        NHLMonitor(batches(make) if given else None),
    )
    done = run(model, batches(make), monitor)
    assert done.has("alignment/layer_2", alignment(features(model), Y))
    assert not done.notices


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("ignored", [-100, -1, 255])
def test_ignored_labels_are_no_class(ignored, given):
    labels = Y.where(KEPT, ignored)
    model = Scripted(lambda m, b: F.cross_entropy(m.net(b[0]), b[1], ignore_index=ignored))
    monitor = NHLMonitor((X, labels) if given else None)
    done = run(model, batches(lambda i: (X[i], labels[i])), monitor)
    assert done.has("alignment/layer_2", alignment(features(model, KEPT), Y[KEPT]))
    assert "classes on the 48 rows with a label" in monitor.summary


@pytest.mark.parametrize(
    "pick",
    [lambda v, kept: v[kept], lambda v, kept: v.index_select(0, kept.nonzero()[:, 0].flip(0))],
)
@pytest.mark.parametrize("regress", [False, True])
def test_a_loss_on_some_of_the_rows(pick, regress):
    targets, loss = (X[:, :3].sin(), F.mse_loss) if regress else (Y, F.cross_entropy)
    model = Scripted(lambda m, b: loss(pick(m.net(b[0]), b[2]), pick(b[1], b[2])))
    done = run(model, batches(lambda i: (X[i], targets[i], KEPT[i])), NHLMonitor())
    assert done.has("alignment/layer_2", alignment(features(model, KEPT), targets[KEPT]))


@pytest.mark.parametrize("probe", [None, (X, PRICES)])
@pytest.mark.parametrize(
    "loss", [F.mse_loss, F.huber_loss, F.l1_loss, lambda a, b: (a - b).square().mean()]
)
def test_integers_under_a_regression_loss_are_numbers(loss, probe):
    def step(model, batch):
        return loss(model.net(batch[0])[:, 0], (batch[1] - 2000) / 300)

    model = Scripted(step, net=lambda: mlp(8, 12, 10, 1))
    done = run(model, batches(lambda i: (X[i], PRICES[i])), NHLMonitor(probe))
    assert done.has("alignment/layer_2", alignment(features(model), PRICES.float()))
    assert not done.notices


def _flat(logits, labels):
    return F.cross_entropy(logits.reshape(-1, 20), labels.reshape(-1))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda net, ids: _flat(net(ids[:, :-1]), ids[:, 1:]),
        lambda net, ids: _flat(net(ids)[:, :-1].float(), ids[:, 1:]),
        lambda net, ids: _flat(net(ids), F.pad(ids, (0, 1), value=-100)[:, 1:]),
        lambda net, ids: _flat(net(ids)[:, :-1].transpose(0, 1), ids[:, 1:].T),
        lambda net, ids: F.cross_entropy(net(ids)[:, :-1].mT, ids[:, 1:]),
    ],
    ids=["inputs cut", "logits cut", "labels padded", "positions first", "classes second"],
)
def test_each_position_is_paired_with_the_token_that_it_predicts(loss, given):
    def net():
        return nn.Sequential(nn.Embedding(20, 8), *mlp(8, 12, 20))

    model, loader = (
        Scripted(lambda m, batch: loss(m.net, batch), net=net),
        batches(lambda i: IDS[i]),
    )
    done = run(model, loader, NHLMonitor(loader if given else None))
    hidden = model.net[:3](IDS[:, :-1]).flatten(0, 1)
    assert done.has("alignment/layer_1", alignment(hidden, IDS[:, 1:].flatten()))
    assert not done.notices


def test_a_label_for_the_last_position_is_the_samples():
    def net():
        return nn.Sequential(nn.Embedding(20, 8), *mlp(8, 12, 3))

    model = Scripted(lambda m, b: F.cross_entropy(m.net(b[0])[:, -1], b[1]), net=net)
    done = run(model, batches(lambda i: (IDS[i], Y[i])), NHLMonitor())
    assert done.has("alignment/layer_1", alignment(model.net[:3](IDS).mean(1), Y))


def by_hand(logits, labels):
    return -logits.log_softmax(1).gather(1, labels[:, None]).mean()


def test_a_hand_written_loss_with_one_candidate_needs_no_notice():
    model = Scripted(lambda m, b: by_hand(m.net(b[1]), b[0]))
    done = run(model, batches(lambda i: (Y[i], X[i])), NHLMonitor())
    assert done.has("alignment/layer_2", alignment(features(model), Y))
    assert not done.notices


@pytest.mark.parametrize(
    ("make", "inputs"), [(lambda i: (X[i], i, Y[i]), 0), (lambda i: (i, X[i], Y[i]), 1)]
)
def test_with_more_candidates_it_asks_for_target(make, inputs):
    model = Scripted(lambda m, b: by_hand(m.net(b[inputs]), b[2]))
    assert "`target=`" in run(model, batches(make), NHLMonitor()).notices["targets"]
    done = run(model, batches(make), NHLMonitor(target=2))
    assert done.has("alignment/layer_2", alignment(features(model), Y))
    assert not done.notices


def test_a_teacher_under_a_hand_written_loss_is_a_candidate():
    def step(model, batch):
        return (model.net(batch[0]) - model.teacher(batch[0]).detach()).square().mean()

    model = Scripted(step, net=lambda: mlp(8, 12, 3), teacher=lambda: mlp(8, 6, 3))
    assert "output of `teacher`" in run(model, batches(), NHLMonitor()).notices["targets"]


def test_an_autoencoders_inputs_are_a_candidate():
    model = Scripted(lambda m, b: (m.net(b[0]) - b[0]).square().mean(), net=lambda: mlp(8, 4, 8))
    assert "`batch[0]`" in run(model, batches(), NHLMonitor()).notices["targets"]


def test_a_penalty_towards_a_constant_has_no_say():
    def step(model, batch):
        outputs = model.net(batch[0])
        return F.mse_loss(outputs, 0 * outputs.detach()) + F.cross_entropy(outputs, batch[1])

    done = run(model := Scripted(step), batches(), NHLMonitor())
    assert done.has("alignment/layer_2", alignment(features(model), Y))
    assert not done.notices


VIEWS = X + 0.3 * torch.randn(2, *X.shape, generator=torch.Generator().manual_seed(4))


def one_way(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def both_ways(a, b):
    rows = torch.cat([a, b])
    logits = rows @ rows.T - 1e9 * torch.eye(len(rows))
    return F.cross_entropy(logits, torch.arange(len(rows)).roll(len(a)))


def match_first(a, b):
    logits = torch.cat([(a * b).sum(1, keepdim=True), a @ torch.eye(a.shape[1])], 1)
    return F.cross_entropy(logits, torch.zeros(len(a), dtype=torch.long))


def two_views():
    return batches(lambda i: (VIEWS[0, i], VIEWS[1, i], Y[i]))


@pytest.mark.parametrize("loss", [one_way, both_ways, match_first])
def test_a_place_in_the_batch_is_no_class(loss):
    model = Scripted(lambda m, batch: loss(m.net(batch[0]), m.net(batch[1])))
    done = run(model, two_views(), NHLMonitor())
    assert "contrastive" in done.notices["targets"]
    assert not [tag for tag in done.numbers if "alignment" in tag or "score" in tag]


@pytest.mark.parametrize("loss", [one_way, both_ways, match_first])
def test_an_online_classifiers_labels_are_the_targets(loss):
    def step(model, batch):
        a, b = model.net(batch[0]), model.net(batch[1])
        return loss(a, b) + F.cross_entropy(model.online(a.detach()), batch[2])

    model = Scripted(step, net=lambda: mlp(8, 12, 3), online=lambda: nn.Linear(3, 3))
    done = run(model, two_views(), NHLMonitor())
    assert any(done.has("alignment/layer_1", alignment(model.net[:2](v), Y)) for v in VIEWS)
    assert not done.notices


@pytest.mark.parametrize("interleaved", [False, True])
def test_views_that_are_joined_into_one_call_keep_the_named_targets(interleaved):
    def step(model, batch):
        if interleaved:
            return one_way(*model.net(batch[0].flatten(0, 1)).unflatten(0, (-1, 2)).unbind(1))
        return one_way(*model.net(torch.cat(batch[0].unbind(1))).chunk(2))

    model = Scripted(step)
    done = run(model, batches(lambda i: (VIEWS[:, i].transpose(0, 1), Y[i])), NHLMonitor(target=1))
    rows = model.net[:2](VIEWS.flatten(0, 1))
    assert done.has("alignment/layer_1", alignment(rows, Y.repeat(2)))
    assert not done.notices


@pytest.mark.parametrize("boundary_first", [False, True])
@pytest.mark.parametrize("boundary", [X[:2] * 3, X[:12] * 3], ids=["two points", "twelve"])
def test_a_physics_informed_step_is_watched_on_its_collocation_points(boundary, boundary_first):
    def step(model, x):
        def at_the_boundary():
            return F.mse_loss(model.net(boundary), boundary[:, :1].sin())

        early, x = at_the_boundary() if boundary_first else 0, x.requires_grad_()
        (slope,) = torch.autograd.grad(model.net(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean() + (early or at_the_boundary())

    model = Scripted(step, net=lambda: mlp(8, 12, 1))
    start = model.net[0](X)
    done = run(model, batches(lambda i: X[i]), NHLMonitor())
    assert done.has("drift/layer_1", rms(model.net[0](X) - start))


def test_target_wins_over_the_loss():
    model = Scripted()
    done = run(model, batches(lambda i: (X[i], Y[i], X[i, 5])), NHLMonitor(target=2))
    assert done.has("alignment/layer_2", alignment(features(model), X[:, 5]))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("loss", "kind"), [(F.cross_entropy, "several_targets"), (by_hand, "pairing")]
)
def test_mixed_rows_get_a_notice(loss, kind, in_place):
    def cutmix(model, batch):
        inputs, labels = batch[0] if in_place else batch[0].clone(), batch[1]
        inputs[:, :6] = inputs.flip(0)[:, :6]
        outputs = model.net(inputs)
        return loss(outputs, labels) / 4 + loss(outputs, labels.flip(0)) * 3 / 4

    notices = run(Scripted(cutmix), batches(), NHLMonitor()).notices
    assert (list(notices), "`probe=" in notices[kind]) == ([kind], True)


def test_labels_in_only_some_batches_give_alignment_on_those():
    model = Scripted(lambda m, batch: m.net(batch["x"]).square().mean())
    loader = batches(lambda i: {"x": X[i], "class": Y[i]} if i[0] % 32 == 0 else {"x": X[i]})
    done, labelled = run(model, loader, NHLMonitor(target="class")), torch.arange(64) % 32 < 16
    assert done.has("alignment/layer_2", alignment(features(model, labelled), Y[labelled]))


def test_all_but_one_row_of_one_class_suggests_sorted_data():
    labels = (torch.arange(64) == 63).long()
    done = run(Scripted(), batches(lambda i: (X[i], labels[i])), NHLMonitor())
    assert "sorted" in done.notices["targets"]
