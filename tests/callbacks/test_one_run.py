"""No result is lost, and saving or restoring the state at any moment changes none."""

import random
from functools import partial
from importlib.metadata import version
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from torch import nn

from nhl_lightning import NHLMonitor, Tracker
from nhl_lightning.tracker.checkpoints import saved_results
from tests.runs import Resumable
from tests.steps import NEW, NEW_Y, Checked, Scripted, X, Y, batches, curves, mlp, rms, run

HOOKS = [
    name
    for name in vars(L.Callback)
    if name.startswith(("on_fit", "on_sanity", "on_train", "on_valid", "on_before", "on_after"))
]


def resumable(size):
    return Resumable(list(zip(X.split(size), Y.split(size), strict=True)))


def random_fit(seed):
    """A function that fits with some callbacks, and returns the monitor."""
    pick = random.Random(seed).choice
    kind, size, steps = pick([Scripted, Checked, Checked]), pick([8, 16, 32]), pick([3, 7, 11])
    arguments = {
        "probe": pick([None, None, (X, Y)]),
        "every_n_steps": pick([1, 2, 5]),
        "keep_kernels": pick([False, True]),
        "save_probe": pick([None, None, True]),
    }
    options = {"accumulate_grad_batches": pick([1, 1, 2]), "check_val_every_n_epoch": pick([1, 2])}

    def fit(*callbacks, first=True, **more):
        monitor = NHLMonitor(strict=True, **arguments)
        others = [make(monitor) for make in callbacks]
        order = [monitor, *others] if first else [*others, monitor]
        done = run(kind(), resumable(size), *order, max_steps=steps, **options, **more)
        kept = {
            step: {p: k.tolist() for p, k in own.items()}
            for step, own in monitor.history.kept.items()
        }
        return curves(monitor), monitor.verdicts, kept, done.notices

    return fit


class Reloading(L.Callback):
    def __init__(self, hooks, monitor):
        for hook in hooks:
            setattr(self, hook, lambda *_, **__: monitor.load_state_dict(monitor.state_dict()))


@pytest.mark.parametrize("seed", range(8))
def test_loading_its_own_state_in_any_hook_changes_no_result(seed):
    fit = random_fit(seed)
    assert fit(partial(Reloading, HOOKS), first=seed % 2) == fit()


class Saving(L.Callback):
    """As a user's own callback does, whose hook may come before the monitor's."""

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            trainer.save_checkpoint(f"run/{trainer.global_step}.ckpt")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using")
@pytest.mark.parametrize("seed", range(6))
def test_a_run_that_is_resumed_at_any_checkpoint_has_the_unbroken_history(seed):
    savers = [
        lambda _: ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1),
        lambda _: ModelCheckpoint("run", "{epoch}", save_top_k=-1),
        lambda _: Saving(),
    ]
    fit = random_fit(seed)
    unbroken = fit(savers[seed % 3], first=False)
    assert unbroken == fit()
    for path in sorted(Path("run").glob("*.ckpt")):
        resumed = fit(resume=path)
        if resumed != unbroken and seed % 3 != 1:
            # Saved between an epoch's last batch and its validation, which Lightning then skips.
            state = torch.load(path)["callbacks"]["NHLMonitor[nhl]"]
            assert state["awaits_held_out"]
            for tag in (tag for tag in resumed[0] if "held_out" in tag):
                assert set(resumed[0][tag][1:-1].split(", ")) < set(
                    unbroken[0][tag][1:-1].split(", ")
                )
                resumed[0][tag] = unbroken[0][tag]
        assert resumed == unbroken, path


def test_a_short_run_in_small_batches_has_a_curve():
    run(Scripted(), batches(rows=64, size=2), monitor := NHLMonitor(), max_steps=30)
    assert monitor.history.steps == [0, 16, 20, 24, 28, 30]
    assert "32 samples" in monitor.summary
    run(Scripted(), batches(rows=64, size=2), monitor := NHLMonitor(probe_size=50), max_steps=30)
    assert monitor.history.steps == [0, 28, 30]


class Stopping(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 6


@pytest.mark.parametrize(
    ("stopper", "options"),
    [
        (None, {"max_epochs": 3}),
        (None, {"max_steps": 6}),
        (None, {"max_steps": 2}),
        (lambda: EarlyStopping("nhl_drift/layer_1", patience=1), {"max_epochs": 9}),
        (Stopping, {"max_epochs": 9}),
    ],
)
@pytest.mark.parametrize("kind", [Scripted, Checked])
def test_the_last_checkpoint_has_the_last_point(stopper, options, kind):
    monitor, saver = NHLMonitor(every_n_steps=50), ModelCheckpoint("run", every_n_train_steps=1)
    saver = (
        saver if "max_steps" in options else ModelCheckpoint("run", save_on_train_epoch_end=True)
    )
    done = run(kind(), batches(), monitor, saver, *[stopper()] if stopper else [], **options)
    results = saved_results(saver.best_model_path, None)
    assert results.history.steps == monitor.history.steps == [0, done.trainer.global_step]
    assert (results.last, results.evidence) == (monitor.results.last, monitor.results.evidence)


@pytest.mark.parametrize("save_probe", [None, False])
def test_a_finder_inside_the_fit_rewinds_nothing(save_probe):
    class AtEachEpoch(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, model):
            self.lr_find(trainer, model)

    model, monitor = Scripted(), NHLMonitor(save_probe=save_probe)
    start, finder = model.net[0](X), AtEachEpoch(num_training_steps=15, update_attr=False)
    done = run(model, batches(), finder, monitor, max_epochs=3)
    # Under Lightning 2.5.0 the finder costs the fit an epoch, with or without a monitor.
    end = 8 if version("lightning") == "2.5.0" else 12
    assert model.trainer.global_step == end
    assert (monitor.history.steps, done.notices) == (list(range(0, end + 1, 4)), {})
    assert done.has("drift/layer_1", rms(model.net[0](X) - start))


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def widen(net):
    net[0], net[2] = nn.Linear(8, 20), nn.Linear(20, 12)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: mlp(8, 12, 12, 3), lambda net: [net.insert(2, m) for m in mlp(12, 12, 1)[1::-1]]),
        (lambda: mlp(8, 12, 12, 3), lambda net: [net.pop(2) for _ in range(2)]),
        (lambda: mlp(8, 12, 12, 3), widen),
        (
            lambda: nn.Sequential(*mlp(8, 12, 9), Block(nn.Linear(9, 9)), nn.Linear(9, 3)),
            lambda net: net.insert(3, Block(nn.Linear(9, 9))),
        ),
    ],
    ids=["added", "removed", "widened", "a named one added"],
)
def test_a_change_of_the_layers_moves_the_baseline(make, change):
    class Surgeon(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                change(model.net)
                trainer.strategy.setup_optimizers(trainer)
            starts.append(model.net[0](X).detach())

    model, monitor, starts = Checked(net=make), NHLMonitor(), []
    done = run(model, batches(), Surgeon(), monitor, max_epochs=3)
    assert (list(done.notices), monitor.history.steps) == (["moved"], [0, 4, 8, 12])
    assert done.has("drift/layer_1", rms(model.net[0](X) - starts[2]))
    assert monitor.history["nhl_drift/layer_1"][1] > 0 == monitor.history["nhl_drift/layer_1"][2]
    assert all(layer.held_out for layer in monitor.results.evidence.layers.values())


def test_a_tracker_moves_its_baseline_too():
    tracker = Tracker(net := mlp(8, 12, 12, 3), X, Y)
    widen(net)
    with pytest.warns(UserWarning, match="baseline moved to step 5"):
        assert tracker.measure(5)["nhl_drift/layer_1"] == 0
    net[0].bias.data += 1
    assert tracker.measure(6)["nhl_drift/layer_1"] == pytest.approx(1)


@pytest.mark.parametrize("save_probe", [True, False])
def test_a_trackers_own_state_changes_no_result(save_probe):
    def loop(reloads):
        torch.manual_seed(0)
        tracker = Tracker(net := mlp(8, 12, 3), X, Y, held_out=(NEW, NEW_Y))
        for step in range(1, 8):
            net[0].weight.data += 0.1 * torch.randn(12, 8)
            tracker.measure(step)
            if reloads:
                tracker.load_state_dict(tracker.state_dict(save_probe=save_probe))
        return curves(tracker), tracker.verdicts

    assert loop(True) == loop(False)


def test_a_monitor_leaves_the_tags_of_others_alone():
    class Logging(Scripted):
        def on_train_epoch_end(self):
            self.log("nhl_loss", 1.0)

    stoppers = [EarlyStopping(tag, patience=9) for tag in ("nhl_loss", "nhl_head_drift/layer_1")]
    done = run(Logging(), batches(), NHLMonitor(name="nhl_head"), NHLMonitor(), *stoppers)
    assert done.trainer.global_step == 8
    assert done.has("head_drift/layer_1", done.numbers["nhl_drift/layer_1"])


class Leaking(nn.Module):
    """Its ops never change, but its rows depend on each other once `leak` is not 0."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(8, 12, 10, 3)
        self.register_buffer("leak", torch.zeros(()))

    def forward(self, x):
        return self.layers(x + self.leak * x.mean(0))


@pytest.mark.parametrize(("steps", "kept"), [(20, 8), (14, 8)])
def test_points_are_withdrawn_if_a_later_check_fails(steps, kept):
    class Opening(L.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            model.net.leak.fill_(trainer.global_step >= 10)

    monitor = NHLMonitor((X, Y), every_n_steps=2)
    done = run(Scripted(net=Leaking), batches(), Opening(), monitor, max_steps=steps)
    assert monitor.history.steps == list(range(0, kept + 1, 2))
    assert f"after step {kept}" in done.notices["withdrawn"]


def test_a_tracker_checks_its_last_point_when_that_is_read():
    tracker = Tracker(net := Leaking(), X, Y)
    for step in range(1, 8):
        net.leak.fill_(step > 5)
        tracker.measure(step)
    with pytest.warns(UserWarning, match="after step 4"):
        assert tracker.history.steps == [0, 1, 2, 3, 4]
    tracker.close()
    assert tracker.history.steps == [0, 1, 2, 3, 4]
