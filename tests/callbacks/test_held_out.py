"""Held-out rows come from validation, which goes on as it would without the monitor."""

import logging

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, Tracker
from nhl_lightning.callbacks import stage
from nhl_lightning.functional import score
from tests.steps import NEW, NEW_Y, Checked, Scripted, X, Y, alignment, batches, mlp, run


def assert_held_out(monitor, start, now, rows=NEW, targets=NEW_Y, part="layer_1"):
    """`start` and `now` give the layer's features."""
    for quantity, function in (("score", score), ("alignment", alignment)):
        found = monitor.history.measured(f"nhl_{quantity}_held_out/{part}")
        expected = [float(function(layer(rows).detach(), targets)) for layer in (start, now)]
        assert [found[0], found[monitor.history.last_step]] == pytest.approx(expected, abs=1e-4)


def checked(model, monitor, *callbacks, rows=NEW, targets=NEW_Y, loader=None, **options):
    done = run(model, loader or batches(), monitor, *callbacks, **options)
    assert_held_out(monitor, Scripted().net[:2], model.net[:2], rows, targets)
    assert not done.notices
    return done


@pytest.mark.parametrize(
    "options",
    [{}, {"val_check_interval": 1}, {"num_sanity_val_steps": 0}, {"inference_mode": False}],
)
def test_both_sets_are_scored_at_the_start_at_the_steps_with_pictures_and_at_the_end(options):
    model, monitor = Checked(), NHLMonitor(every_n_steps=2)
    logger = checked(model, monitor, max_epochs=5, **options).trainer.logger
    assert logger.steps("nhl_score/layer_2") == [0, 4, 8, 16, 20]
    early = [4] * ("val_check_interval" in options)
    assert logger.steps("nhl_score_held_out/layer_2") == [0, *early, 8, 16, 20]
    assert logger.at(20)["nhl_score/layer_2"] == pytest.approx(score(model.net[:4](X), Y).item())


@pytest.mark.parametrize(
    "given",
    [
        (NEW, NEW_Y),
        (NEW.double().numpy(), NEW_Y.numpy()[:, None]),
        TensorDataset(NEW, NEW_Y),
        (torch.cat([NEW, X[:9], NEW]), torch.cat([NEW_Y, Y[:9], NEW_Y])),
        (NEW.repeat(100, 1), NEW_Y.repeat(100)),
    ],
    ids=["tensors", "NumPy", "a data set", "with repeats and training rows", "past the row limit"],
)
def test_given_rows(given):
    checked(model := Scripted(), NHLMonitor(held_out=given))
    if isinstance(given, tuple):
        tracker = Tracker(net := Scripted().net, X, Y, held_out=given)
        net.load_state_dict(model.net.state_dict())
        for step in (4, 5):
            tracker.measure(step)
        assert_held_out(tracker, Scripted().net[:2], net[:2])


def test_a_sorted_set_is_sampled_throughout():
    rows = torch.randn(3000, 8)
    labels, order = rows[:, :3].argmax(1).sort()
    loader = DataLoader(TensorDataset(rows[order], labels), batch_size=200)
    run(Checked(held_out=loader), batches(), monitor := NHLMonitor(save_probe=True))
    kept = monitor.state_dict()["held_out"]
    assert len(kept["inputs"].unique(dim=0)) == 256
    assert kept["targets"].equal(kept["inputs"][:, :3].argmax(1))
    assert kept["targets"].bincount().min() > 60


def test_the_first_loader_that_is_held_out_is_taken():
    loaders = [batches(), Checked().held_out, batches(lambda i: (-NEW[i], NEW_Y[i]))]
    checked(Checked(held_out=loaders), NHLMonitor())


@pytest.mark.parametrize("large", [False, True])
def test_the_sanity_checks_rows_serve_a_short_fit_and_a_large_model(large, monkeypatch):
    if large:
        monkeypatch.setattr(stage, "_MOST_WAITING_BYTES", 100)
    options = {"max_epochs": 2} if large else {"max_steps": 6, "check_val_every_n_epoch": 3}
    checked(Checked(), NHLMonitor(), rows=NEW[:64], targets=NEW_Y[:64], **options)


def test_a_resume_replaces_the_points_on_the_sanity_checks_rows():
    options = {"check_val_every_n_epoch": 3}
    run(Checked(), batches(), NHLMonitor(), **options).trainer.save_checkpoint("a.ckpt")
    checked(Checked(), monitor := NHLMonitor(), resume="a.ckpt", max_epochs=3, **options)
    assert list(monitor.history.measured("nhl_score_held_out/layer_1")) == [0, 12]


class Elsewhere(Checked):
    def validation_step(self, batch, index):
        pass


class WithIndices(Checked):
    def validation_step(self, batch, index):
        self.net(batch[0])


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (Scripted, {}, "add a validation loader"),
        (Checked, {"held_out": False}, "leave `held_out`"),
        (lambda: Checked(held_out=batches()), {}, "in the training probe too"),
        (lambda: Checked(held_out=batches(rows=12)), {}, "in the training probe too"),
        (Scripted, {"held_out": (X, Y)}, "in the training probe too"),
        (
            lambda: Checked(lambda m, b: F.mse_loss(m.net(b[0]), b[0][:, :3].square())),
            {},
            "makes its",
        ),
        (Elsewhere, {}, "does not call the watched module"),
        (
            lambda: WithIndices(held_out=batches(lambda i: (NEW[i], i, NEW_Y[i]))),
            {},
            "targets in the same place",
        ),
        (lambda: WithIndices(held_out=batches(lambda i: [NEW[i]])), {}, "in the same place"),
    ],
)
def test_without_them_the_verdicts_say_why_and_there_is_no_notice(make, options, words):
    done = run(make(), batches(), monitor := NHLMonitor(strict=True, **options), max_epochs=5)
    assert not done.notices and not [tag for tag in done.numbers if "held_out" in tag]
    assert set(monitor.verdicts.values()) == {"moved"}
    assert words in monitor.diagnosis


def test_a_part_of_a_large_training_set_is_not_held_out():
    rows = torch.randn(2560, 8)
    labels, some = rows[:, :3].argmax(1), torch.randperm(2560)[:400]
    model = Checked(held_out=batches(lambda i: (rows[some[i]], labels[some[i]]), 400, 100))
    loader = batches(lambda i: (rows[i], labels[i]), 2560, 256)
    run(model, loader, monitor := NHLMonitor(), max_epochs=1)
    assert "in the training probe too" in monitor.summary


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(20, 8), mlp(8, 12, 20)

    def forward(self, ids, attention_mask):
        return self.layers(self.table(ids)) * attention_mask[..., None]


def padded(sentences):
    def collate(indices):
        ids = nn.utils.rnn.pad_sequence([sentences[i] for i in indices], batch_first=True)
        return {
            "ids": ids,
            "attention_mask": (ids > 0).long(),
            "labels": (ids % 3).where(ids > 0, -100),
        }

    return collate


def test_padded_positions():
    def step(model, batch):
        logits = model.net(batch["ids"], batch["attention_mask"])
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    sentences = [torch.randint(1, 20, (4 + n % 7,)) for n in range(104)]
    # The last six are in training too, where they are padded to other lengths.
    model = Checked(step, net=Tagger, held_out=batches(padded(sentences[:46]), 46, 5))
    run(model, batches(padded(sentences[40:]), 64, 8), monitor := NHLMonitor(), max_epochs=1)
    ids = torch.cat(sentences[:40])
    start, now = (
        lambda i, n=n: n.layers[:2](n.table(i)) for n in (Scripted(net=Tagger).net, model.net)
    )
    assert_held_out(monitor, start, now, ids, ids % 3)


def test_training_and_validation_are_the_same_bit_for_bit():
    class Noisy(Checked):
        def validation_step(self, batch, index):
            seen.append((self.net(batch[0]) + torch.randn(3)).tolist())

    def outcome(*monitors):
        seen.clear()
        loader = DataLoader(TensorDataset(NEW, NEW_Y), batch_size=32, shuffle=True)
        model = Noisy(net=lambda: nn.Sequential(nn.Dropout(0.1), mlp(8, 12, 3)), held_out=loader)
        done = run(model, batches(), *monitors)
        assert "validation_step" not in vars(done.trainer.strategy)
        return [*seen], [p.tolist() for p in model.parameters()], torch.rand(1)

    seen, monitor = [], NHLMonitor()
    assert outcome(monitor, NHLMonitor(name="other", target=lambda b: b[1])) == outcome()
    assert "nhl_score_held_out/layer_1" in monitor.history


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_callback_gets_a_fresh_held_out_score(sanity_steps, averaged):
    class Swapping(L.Callback):
        """Validates other weights, as weight averaging does."""

        def on_validation_epoch_start(self, trainer, model):
            model.net[0].weight.data.neg_() if averaged else None

        on_validation_epoch_end = on_validation_epoch_start

        def on_validation_end(self, trainer, model):
            if not trainer.sanity_checking:
                expected.append(float(score(model.net[:2](NEW), NEW_Y)))

    tag, expected = "nhl_score_held_out/layer_1", []
    best = ModelCheckpoint(".", monitor=tag, mode="max", save_top_k=3)
    callbacks = EarlyStopping(tag, mode="max", patience=9), NHLMonitor(), Swapping(), best
    run(Checked(), batches(), *callbacks, max_epochs=3, num_sanity_val_steps=sanity_steps)
    assert list(map(float, best.best_k_models.values())) == pytest.approx(expected, abs=1e-5)


def test_lightnings_logger_prints_the_diagnosis():
    records, logger = [], logging.getLogger("lightning.pytorch")
    logger.addFilter(keep := lambda record: records.append(record.getMessage()) or True)
    try:
        run(Checked(), batches(), monitor := NHLMonitor())
    finally:
        logger.removeFilter(keep)
    assert records == [f"NHLMonitor `nhl`:\n{monitor.diagnosis}"] and monitor.diagnosis


def test_weights_in_no_optimizer_are_named_unless_they_are_frozen():
    def make():
        return Checked(optimizer=lambda m: torch.optim.Adam(m.net[2:].parameters()))

    assert (
        "The weights of `0` get gradients"
        in run(make(), batches(), NHLMonitor()).notices["untrained"]
    )
    (model := make()).net[0].requires_grad_(False)
    assert not run(model, batches(), NHLMonitor()).notices


def test_a_head_behind_trained_layers_is_not_blamed_for_the_probes_stale_inputs():
    def ruinous(m, b):
        spread = m.net[0].weight.var(1).mean()
        return 1e-3 * F.cross_entropy(m.net(m.front(b[0])), b[1]) + 1e3 * spread

    parts = {"front": lambda: nn.Linear(8, 8), "net": lambda: mlp(8, 32, 3)}
    words = []
    for trains_front in (False, True):
        model = Checked(ruinous, **parts)
        model.front.requires_grad_(trains_front)
        run(model, batches(), monitor := NHLMonitor(), max_epochs=20)
        words.append(monitor.verdicts["layer_1"])
    assert words == ["getting worse", "moved"]
    assert "lie in front of `net`" in monitor.diagnosis
