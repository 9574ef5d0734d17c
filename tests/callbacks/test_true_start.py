"""Step 0 describes the model before its first update, or a notice says that it does not."""

import itertools
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nhl_lightning import NHLMonitor, Tracker
from tests.runs import trainer
from tests.steps import Checked, Scripted, X, Y, alignment, batches, mlp, rms, run


class Scaled(nn.Module):
    """`count(self)` gives a number that grows with training."""

    def __init__(self, count, steps):
        super().__init__()
        self.layers, self.count, self.steps = mlp(8, 12, 3), count, steps

    def forward(self, x):
        gain = 1 + self.count(self) / 4
        self.steps += self.training
        return self.layers(gain * x)


def first_size(monitor):
    return monitor.history["nhl_kernel_scale/layer_1"][0]


@pytest.mark.parametrize("steps", [0, 0.0, torch.tensor(0)], ids=["int", "float", "tensor"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_counter_has_the_value_that_it_had(steps, resumed):
    def make():
        return Scripted(net=lambda: Scaled(lambda net: net.steps, 0 + steps))

    if resumed:
        run(make(), batches(), NHLMonitor(), max_steps=2).trainer.save_checkpoint("a.ckpt")
    done = run(make(), batches(), monitor := NHLMonitor(), resume="a.ckpt" if resumed else None)
    assert first_size(monitor) == pytest.approx(rms(make().net.layers[:2](X)) ** 2, 1e-4)
    assert not done.notices


@pytest.mark.parametrize(
    "count", [lambda m: m.global_step, lambda m: m.trainer.global_step + m.current_epoch]
)
@pytest.mark.parametrize("probe", [None, (X, Y)], ids=["gathered", "given"])
def test_so_have_the_trainers_counters(count, probe):
    class Annealed(Checked):
        def forward(self, x):
            return self.net(x * (1 + count(self)))

    model = Annealed(lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]))
    start = rms(model.net[:2](X)) ** 2
    assert not run(model, batches(), monitor := NHLMonitor(probe)).notices
    assert first_size(monitor) == pytest.approx(start, 1e-4)


def test_a_counter_that_is_out_of_reach_moves_the_baseline():
    def step(model, batch):
        schedule.steps = next(counter)
        return F.cross_entropy(model.net(batch[0]), batch[1])

    schedule, counter = ModuleType("schedule"), itertools.count()
    model = Scripted(step, net=lambda: Scaled(lambda _: schedule.steps, 0))
    done = run(model, batches(), monitor := NHLMonitor())
    assert "something outside the model" in done.notices["moved"]
    assert monitor.history.steps == [4, 8]


@pytest.mark.parametrize("flag", [False, torch.tensor(False)], ids=["attribute", "buffer"])
def test_an_initialisation_from_the_first_batch_is_no_learning(flag):
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(8, 12, 3)
            self.register_buffer("ready", flag.clone()) if flag is not False else None
            vars(self).update({"ready": False} if flag is False else {})

        def forward(self, x):
            if not self.ready:
                self.layers[0].weight.data /= self.layers[0](x).detach().std(0)[:, None]
                self.ready = True if flag is False else self.ready.fill_(True)
            return self.layers(x)

    model = Scripted(optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.0), net=Normalised)
    done = run(model, batches(), NHLMonitor())
    assert (done.numbers["nhl_drift/layer_1"], done.notices) == (0, {})


class Collecting(nn.Module):
    """It registers its hooks in its first pass, and only then has the attribute that says so."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.states = mlp(8, 12, 10, 1)[:4], nn.Linear(22, 3), []

    def forward(self, x):
        if not hasattr(self, "hooked"):
            for layer in self.body[1::2]:
                layer.register_forward_hook(lambda _, __, out: self.states.append(out))
            self.hooked = True
        self.body(x)
        states, self.states = self.states, []
        return self.head(torch.cat(states, 1))


def test_hooks_that_a_model_registers_in_its_first_pass():
    model = Scripted(net=Collecting)
    start = alignment(model.net.body(X), Y)
    assert not run(model, batches(), monitor := NHLMonitor()).notices
    assert monitor.history["nhl_alignment/layer_2"][0] == pytest.approx(start, 1e-4)
    Tracker(fresh := Collecting(), X, Y).measure(1)
    assert fresh(X).shape == (64, 3)


@pytest.mark.parametrize("through", ["ckpt_path", "load_state_dict"])
def test_another_runs_weights_get_no_drift_from_this_runs_start(through):
    other = Checked()
    other.net = mlp(8, 12, 10, 3)
    run(other, batches(), NHLMonitor()).trainer.save_checkpoint("other.ckpt")
    done = run(model := Checked(), batches(), monitor := NHLMonitor())
    history = monitor.history["nhl_drift/layer_1"]
    if through == "ckpt_path":
        done.trainer.test(model, batches(), "other.ckpt", verbose=False)
    else:
        model.load_state_dict(other.state_dict())
    done.trainer.test(model, batches(), verbose=False)
    numbers = done.trainer.callback_metrics
    assert numbers["nhl_drift/layer_1"].isnan()
    assert numbers["nhl_alignment/layer_1"] == pytest.approx(alignment(other.net[:2](X), Y), 1e-4)
    assert monitor.history["nhl_drift/layer_1"] == history


def picking(index):
    return lambda batch: batch[index]


@pytest.mark.parametrize(
    ("first", "second", "is_told"),
    [
        (1, 2, True),
        (2, None, False),
        (lambda batch: batch[1], lambda batch: batch[2], True),
        (picking(1), picking(2), True),
    ],
)
def test_a_resume_with_another_target_mixes_no_targets(first, second, is_told):
    loader = batches(lambda i: (X[i], Y[i], Y.flip(0)[i]))
    run(Scripted(), loader, NHLMonitor(target=first), max_steps=2).trainer.save_checkpoint("a.ckpt")
    done = run(model := Scripted(), loader, NHLMonitor(target=second), resume="a.ckpt")
    labels = Y.flip(0) if first == 2 else Y
    assert done.has("alignment/layer_1", alignment(model.net[:2](X[:32]), labels[:32]))
    assert list(done.notices) == ["kept"] * is_told
    assert not run(Scripted(), loader, NHLMonitor(target=first), resume="a.ckpt").notices


class Normalising(Checked):
    def on_after_batch_transfer(self, batch, index):
        if isinstance(batch, dict):
            return (batch["image"] - 100) / 50, batch["label"]
        return [(batch[0] - 100) / 50, *batch[1:]]


class InDicts(Checked):
    def on_before_batch_transfer(self, batch, index):
        batch["image"].sub_(100).div_(50)
        return batch


RAW = 50 * X + 100


@pytest.mark.parametrize(
    ("kind", "probe", "is_raw"),
    [
        (Normalising, (X, Y), False),
        (Normalising, (RAW, Y), True),
        (Normalising, batches(lambda i: {"image": RAW[i], "label": Y[i]}), True),
        (InDicts, (RAW.numpy(), Y.numpy()), True),
        (InDicts, {"image": X, "label": Y}, False),
    ],
)
def test_a_raw_probe_goes_through_the_batch_transfer_hooks(kind, probe, is_raw):
    def step(model, batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return F.cross_entropy(model.net(x), y)

    loader = batches(lambda i: {"image": RAW[i], "label": Y[i]})
    model, monitor = kind(step, held_out=loader), NHLMonitor(probe)
    start, done = model.net[0](X), run(model, loader, monitor)
    assert done.has("drift/layer_1", rms(model.net[0](X) - start)) and not done.notices
    assert ("batch-transfer hooks" in monitor.summary) == is_raw
    (testing := trainer(NHLMonitor(probe))).test(model, loader, verbose=False)
    assert done.has("alignment/layer_2", float(testing.callback_metrics["nhl_alignment/layer_2"]))


def test_a_probe_that_fits_in_neither_form_gets_a_notice():
    loader = batches(lambda i: (RAW[i], Y[i]))
    done = run(Normalising(held_out=loader), loader, NHLMonitor((8 * X + 30, Y)))
    assert "batch-transfer hooks" in done.notices["pairing"]


def test_the_width_of_a_body_is_no_number_of_classes():
    parts = {"net": lambda: mlp(8, 12, 40), "head": lambda: nn.Linear(40, 3)}
    model = Scripted(lambda m, b: F.cross_entropy(m.head(m.net(b[0])), b[1]), **parts)
    assert not run(model, batches(), NHLMonitor()).notices


@pytest.mark.parametrize(("found", "classes", "is_told"), [(2, 10, 1), (9, 10, 0), (60, 999, 0)])
def test_a_probe_with_a_few_of_the_classes_gets_a_notice(found, classes, is_told):
    labels = torch.arange(64) * found // 64
    model = Scripted(net=lambda: mlp(8, 12, classes))
    done = run(model, batches(lambda i: (X[i], labels[i])), NHLMonitor(), max_epochs=1)
    assert ["shuffle it" in text for text in done.notices.values()] == [True] * is_told
