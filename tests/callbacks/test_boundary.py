"""Nothing in the monitor ends a fit, and a failure leaves no stale number."""

import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from nhl_lightning import NHLMonitor
from nhl_lightning.callbacks import collector, stage
from nhl_lightning.capture import calls, losses
from tests.steps import Scripted, X, Y, batches, mlp, rms, run, trains_alike


def jagged(i):
    return torch.nested.nested_tensor([X[: 1 + n % 3] for n in i], layout=torch.jagged)


@pytest.mark.parametrize(
    ("make", "target", "kinds"),
    [
        (lambda i: (X[i].relu().to_sparse(), Y[i]), None, ["off"]),
        (lambda i: (jagged(i), Y[i]), None, ["off"]),
        (lambda i: (X[i], F.one_hot(Y[i]).to_sparse()), 1, ["targets"]),
        (lambda i: (X[i], Y[i, None].expand(-1, 2 + int(i[0]) // 16)), None, ["targets"]),
        (lambda i: (X[i], ["cat"] * 16), None, ["targets"]),
        (lambda i: {0: X[i], "y": Y[i] if i[0] else None}, "y", ["targets"]),
    ],
    ids=["sparse", "jagged", "sparse targets", "targets padded", "text", "no labels at first"],
)
def test_no_batch_ends_or_changes_the_fit(make, target, kinds):
    def step(model, batch):
        outputs = model.net(batch[0])
        return (outputs.values() if outputs.is_nested else outputs).square().mean()

    assert trains_alike(lambda: Scripted(step), batches(make), monitor := NHLMonitor(target=target))
    assert [notice.kind for notice in monitor.notices] == kinds


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (stage, "Consumers"),
        (collector, "Step"),
        (calls, "_note_arguments"),
        (losses.Losses, "add"),
        (collector.Step, "note_gradients"),
        (collector, "gather"),
        (stage.Measurer, "record"),
        (stage.Writer, "flush"),
    ],
)
def test_a_fault_in_any_hook_gives_one_notice(holder, name, monkeypatch):
    def broken(*args, **kwargs):
        raise KeyError("fault")

    monkeypatch.setattr(holder, name, broken)
    done = run(Scripted(), batches(), NHLMonitor())
    assert (done.trainer.global_step, list(done.notices)) == (8, ["failed: KeyError"])
    with pytest.raises(KeyError, match="fault"):
        run(Scripted(), batches(), NHLMonitor(strict=True))


def test_no_code_of_the_users_runs_inside_a_step():
    calls, counts = [], []

    class Count(L.Callback):
        def on_train_batch_start(self, *_):
            calls.clear()

        def on_train_batch_end(self, *_):
            counts.append(len(calls))

    model = Scripted()
    model.net[0].register_forward_hook(lambda *_: calls.append(1))
    run(model, batches(), Count(), NHLMonitor(every_n_steps=1))
    assert counts == [1] * 8


def hungry_after(step):
    class Hungry(nn.Module):
        def forward(self, x):
            if not self.training and model.trainer.global_step > step:
                raise torch.OutOfMemoryError("out of memory")
            return x

    model = Scripted(net=lambda: nn.Sequential(mlp(8, 12, 3), Hungry()))
    return model


@pytest.mark.parametrize("step", [0, 5])
def test_a_failed_measurement_leaves_nan(step):
    numbers = run(hungry_after(step), batches(), NHLMonitor()).numbers
    assert "nhl_drift/layer_1" in numbers
    assert all(map(math.isnan, numbers.values()))


@pytest.mark.parametrize(("check_finite", "steps"), [(True, 4), (False, 12)])
def test_early_stopping_then_follows_its_own_check(check_finite, steps):
    stopper = EarlyStopping("nhl_group_norm/layer_2", patience=9, check_finite=check_finite)
    done = run(hungry_after(0), batches(), NHLMonitor(), stopper, max_epochs=3)
    assert done.trainer.global_step == steps
    assert "check_finite" in done.notices["memory"]


@pytest.mark.parametrize(
    "change",
    [
        lambda net: prune.l1_unstructured(net[2], "weight", 0.5),
        lambda net: prune.remove(prune.l1_unstructured(net[0], "weight", 0.5), "weight"),
        lambda net: parametrizations.spectral_norm(net[2]),
        lambda net: parametrizations.weight_norm(net[0]),
        lambda net: net.__setitem__(2, nn.Linear(12, 10)),
    ],
    ids=["pruned", "pruned for good", "spectral norm", "weight norm", "replaced"],
)
def test_changing_the_layers_while_the_probe_fills_keeps_the_baseline(change):
    class Changer(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step == 2:
                change(model.net)

    model = Scripted()
    start = model.net[:3](X)
    done = run(model, batches(), Changer(), NHLMonitor())
    assert done.has("drift/layer_2", rms(model.net.eval()[:3](X) - start))
    assert not done.notices


def test_lazy_layers_start_from_their_first_weights():
    def first_step(model, batch):
        outputs = model.net(batch[0])
        starts.append(model.net[0](X).detach())
        return F.cross_entropy(outputs, batch[1])

    starts = []
    model = Scripted(
        first_step, net=lambda: nn.Sequential(nn.LazyLinear(9), nn.ReLU(), nn.LazyLinear(3))
    )
    assert run(model, batches(), NHLMonitor()).has(
        "drift/layer_1", rms(model.net[0](X) - starts[0])
    )


def test_a_tag_in_a_checkpoints_file_name_is_fresh(tmp_path):
    saver = ModelCheckpoint(
        ".", "{nhl_drift/layer_1:.4f}", every_n_train_steps=7, auto_insert_metric_name=False
    )
    model = Scripted()
    start = model.net[0](X)
    run(model, batches(), NHLMonitor(), saver)
    (path,) = tmp_path.glob("*.ckpt")
    model.load_state_dict(torch.load(path)["state_dict"])
    assert float(path.stem) == pytest.approx(rms(model.net[0](X) - start), abs=1e-4)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_under_stochastic_weight_averaging_the_last_point_is_the_trained_weights(norm):
    class Last(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step == 12 and not hasattr(self, "values"):
                self.values = model.net[0](X).detach()

    model = Scripted(net=lambda: nn.Sequential(*mlp(8, 12, 3), norm(3)))
    start, monitor, last = model.net[0](X), NHLMonitor(every_n_steps=5), Last()
    run(model, batches(), last, StochasticWeightAveraging(0.01, 1), monitor, max_epochs=3)
    assert monitor.history.steps[-1] == 12
    assert monitor.history["nhl_drift/layer_1"][-1] == pytest.approx(rms(last.values - start), 1e-4)
    assert "the trained weights, and not their average" in monitor.summary


def test_a_healthy_deep_network_is_not_called_diverged():
    def deep():
        net = mlp(8, *[256] * 32, 3)
        for layer in net[::2]:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        return net

    model = Scripted(optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-5), net=deep)
    done = run(model, batches(rows=16), monitor := NHLMonitor(), max_epochs=1)
    norms = [value for tag, value in done.numbers.items() if "group_norm" in tag]
    assert done.has("complexity/log10_upper", sum(map(math.log10, norms)))
    assert (done.numbers["nhl_complexity/upper"], done.notices) == (math.inf, {})
    assert "diverged" not in monitor.summary


def test_large_finite_values_are_not_called_not_finite():
    model = Scripted(net=lambda: nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3)))
    done = run(model, batches(), NHLMonitor((1e20 * X, Y)))
    assert set(done.notices) <= {"overflow"}
    assert math.isfinite(done.numbers["nhl_alignment/layer_1"])


def test_a_large_probe_warns_once_with_the_ways_out(monkeypatch):
    monkeypatch.setattr(stage, "_MOST_SAVED_BYTES", 1e4)
    done = run(Scripted(), batches(), NHLMonitor(save_probe=True), ModelCheckpoint("a"))
    assert "leave `save_probe` at None" in done.notices["large_probe"]
    assert not run(Scripted(), batches(), NHLMonitor(), ModelCheckpoint("b")).notices
    assert not run(Scripted(), batches(), NHLMonitor(save_probe=True)).notices


def test_a_readout_that_starts_at_zero_needs_no_notice():
    model = Scripted()
    nn.init.zeros_(model.net[4].weight)
    assert not run(model, batches(), NHLMonitor()).notices


def test_three_rows_are_too_few_for_the_debiased_alignment():
    done = run(Scripted(), batches(), NHLMonitor((X[:3], torch.arange(3))))
    assert math.isnan(done.numbers["nhl_alignment_debiased/layer_1"])
    assert "needs 4" in done.notices["targets"]
