from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, NHLWarning, Tracker
from nhl_lightning._compat.dispatch import pytree
from nhl_lightning.cli import main
from tests import oracle
from tests.runs import MLP, Model, Resumable, data, fit, notices

FIXTURES = Path(__file__).parent / "checkpoints"


def monitor():
    return NHLMonitor(probe_size=36, quantities=["default", "tangent"], strict=True)


def run(*callbacks, **options):
    torch.manual_seed(0)
    return fit(Model(), *callbacks, batches=Resumable(), log_every_n_steps=1, **options)


def after(step, logger):
    curves = {tag: points for tag, points in logger.points.items() if tag.startswith("nhl")}
    return {tag: [point for point in points if point[0] > step] for tag, points in curves.items()}


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_resuming_gives_the_curves_of_an_unbroken_run(step, accumulate):
    every = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    first, second = monitor(), monitor()
    unbroken = run(first, every, accumulate_grad_batches=accumulate).logger
    path = f"step={step}.ckpt"
    saved = torch.load(path, weights_only=True)["callbacks"][first.state_key]
    filling = step * accumulate < 5
    assert (saved["version"], "weights" in saved["pieces"]) == (3, filling)
    again = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    resumed = run(second, again, ckpt_path=path, accumulate_grad_batches=accumulate).logger
    assert after(-1, resumed) == after(-1 if filling else step, unbroken)
    assert second.summary == first.summary


@pytest.mark.parametrize("step", [2, 6, 8])
def test_resuming_from_a_checkpoint_saved_after_the_fit(step):
    run(monitor(), max_steps=step).save_checkpoint("last.ckpt")
    resumed = run(monitor(), ckpt_path="last.ckpt", max_steps=12).logger
    assert after(step, resumed) == after(step, run(monitor(), max_steps=12).logger)


def test_no_row_repeats_when_the_loader_starts_its_epoch_again():
    fit(Model(), NHLMonitor(), max_steps=2).save_checkpoint("last.ckpt")
    resumed = NHLMonitor(save_probe=True)
    fit(Model(), resumed, ckpt_path="last.ckpt")
    rows = resumed.state_dict()["inputs"]
    assert len(rows) > 16
    assert torch.equal(rows, data()[0][: len(rows)])


def test_a_checkpoint_without_the_state_moves_the_baseline():
    model = Model()
    fit(model, max_epochs=1).save_checkpoint("plain.ckpt")
    start = model.net.mean_field()
    with notices() as given:
        logger = fit(model, NHLMonitor(), ckpt_path="plain.ckpt").logger
    assert ["baseline moved" in text for text in given] == [True]
    assert logger.steps() == [6, 12]
    oracle.assert_scalars(logger.at(12), oracle.scalars(*data(), *model.net.mean_field(), start))


def test_a_new_probe_does_not_replace_the_saved_one():
    model = Model()
    start = model.net.mean_field()
    fit(model, NHLMonitor(data()), max_epochs=1).save_checkpoint("first.ckpt")
    with pytest.warns(UserWarning, match="checkpoint's probe and module are kept"):
        logger = fit(model, NHLMonitor(data(seed=7)), ckpt_path="first.ckpt").logger
    oracle.assert_scalars(logger.at(12), oracle.scalars(*data(), *model.net.mean_field(), start))
    assert Model.load_from_checkpoint("first.ckpt", weights_only=True).net.widths == (12, 9)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        NHLMonitor().load_state_dict({"version": 99})


@pytest.mark.parametrize(
    "name", ["format_1_filling", "format_1_full", "format_2_filling", "format_2_full"]
)
def test_checkpoints_of_every_released_format_resume(name):
    """Never write these files again: they stand for what users have stored."""
    stored = torch.load(FIXTURES / "format_1_filling.ckpt", weights_only=True)
    first, model = Model(), Model()
    weights = stored["callbacks"]["NHLMonitor[nhl]"]["start_weights"]
    first.load_state_dict(weights)
    resumed = monitor()
    path = FIXTURES / f"{name}.ckpt"
    logger = fit(model, resumed, batches=Resumable(), ckpt_path=path, max_steps=12).logger
    found = logger.at(12)
    probe = [values[:36] for values in data()]
    expected = oracle.scalars(*probe, *model.net.mean_field(), first.net.mean_field())
    oracle.assert_scalars({tag: v for tag, v in found.items() if "tangent" not in tag}, expected)
    assert found["nhl_tangent/change"] > 0
    assert "Step 0 → step 12" in resumed.summary


class Tokens(Model):
    def loss(self, batch):
        return torch.nn.functional.cross_entropy(
            self.net(batch[0]).flatten(0, 1), batch[1].flatten()
        )


def token_loader():
    x, y = data(240)
    return DataLoader(TensorDataset(x.view(40, 6, 5), y.view(40, 6)), batch_size=8)


def test_an_earlier_checkpoint_of_tokens_resumes_on_its_own_rows():
    path, model = FIXTURES / "format_1_tokens.ckpt", Tokens()
    start = torch.load(path)["callbacks"]["NHLMonitor[nhl]"]["baseline"]["layers"]
    resumed = NHLMonitor(probe_size=20)
    found = fit(model, resumed, batches=token_loader(), ckpt_path=path).logger.at(10)
    x, y = (values[:20] for values in data(240))
    before, after, _ = oracle.forward(x, *model.net.mean_field())
    expected = oracle.layer_scalars(before, after, y, list(zip(*start.values(), strict=True)))
    oracle.assert_scalars({tag: found[tag] for tag in expected}, expected)
    assert resumed.history.steps == [0, 2, 4, 5, 6, 8, 10]
    assert "the first 20 positions" in resumed.summary


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format_*.ckpt")), ids=lambda path: path.stem)
def test_every_released_checkpoint_opens_whole(path):
    saved = torch.load(path)["callbacks"]["NHLMonitor[nhl]"]
    tracker = Tracker.from_checkpoint(path, Model.load_from_checkpoint(path))
    again = tracker.state_dict()
    assert torch.equal(again["inputs"], saved["inputs"])
    assert torch.equal(again["targets"], saved["targets"])
    for layer, values in (saved["baseline"] or {"layers": {}})["layers"].items():
        assert all(map(torch.equal, again["baseline"]["layers"][layer][:2], values[:2]))
    for row, point in enumerate(saved["history"].get("points", ())):
        assert {tag: tracker.history[f"nhl_{tag}"][row] for tag in point} == point
    reported = saved.get("closed_early", saved)["history"]["steps"]
    assert tracker.history.steps == (list(map(int, reported)) or [0])
    assert tracker.measure(99)["nhl_drift/layer_2"] > 0
    main(["report", str(path), "--out", "out"])
    assert len(Path("out/history.csv").read_text().splitlines()) == 1 + len(reported)
    assert "Watching `net`" in Path("out/summary.md").read_text()


def test_the_history_is_kept_across_a_resume():
    run(first := monitor(), max_steps=12)
    run(monitor(), max_steps=6).save_checkpoint("last.ckpt")
    run(second := monitor(), ckpt_path="last.ckpt", max_steps=12)
    assert second.history.steps == [0, *range(5, 13)]
    assert all(second.history[tag] == first.history[tag] for tag in first.history.tags)
    assert second.verdicts == first.verdicts != {}


@pytest.mark.parametrize("steps", [2, 6])
def test_a_checkpoint_without_the_probe(steps):
    def private():
        return NHLMonitor(quantities="all", save_probe=False)

    model = Model()
    fit(model, private(), max_steps=steps).save_checkpoint("public.ckpt")
    saved = torch.load("public.ckpt")["callbacks"]["NHLMonitor[nhl]"]
    tensors = [leaf for leaf in pytree.tree_leaves(saved) if isinstance(leaf, torch.Tensor)]
    assert {tensor.shape for tensor in tensors} <= {(0,), (2,)}
    with pytest.raises(ValueError, match="save_probe=False"):
        Tracker.from_checkpoint("public.ckpt", model)
    if steps == 6:
        start, resumed = model.net.mean_field(), NHLMonitor(save_probe=False)
        with pytest.warns(NHLWarning, match="baseline moved"):
            found = fit(model, resumed, ckpt_path="public.ckpt").logger.at(12)
        oracle.assert_scalars(found, oracle.scalars(*data(), *model.net.mean_field(), start))
        assert resumed.history.steps == [0, 6, 12]
        assert "Step 6 → step 12" in resumed.summary


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"probe": (data()[0], data()[1].flip(0))}, "Not used: the new targets"),
        ({"probe": data(seed=3)[0]}, "Not used: the new probe rows"),
        ({"module": "net.forward"}, "Not used: the new `module`"),
        ({"target": 0}, "Not used: the new `target`"),
        ({"p": 4}, "`p` is now `4.0` and not `2.0`"),
        ({"layers": [1, 2]}, r"`layers` is now `\[1, 2\]` and not `\[1\]`"),
    ],
)
def test_a_resume_with_other_arguments_says_which_it_uses(options, words):
    usual, model = {"probe": data(), "layers": [1]}, Model()
    start = model.net.mean_field()
    fit(model, NHLMonitor(**usual), max_epochs=1).save_checkpoint("first.ckpt")
    with pytest.warns(NHLWarning, match=words):
        found = fit(model, NHLMonitor(**usual | options), ckpt_path="first.ckpt").logger.at(12)
    expected = oracle.scalars(*data(), *model.net.mean_field(), start, p=options.get("p", 2))
    oracle.assert_scalars(found, {tag: expected[tag] for tag in found})
    assert "nhl_drift/layer_1" in found
    assert "nhl_drift/layer_2" not in found


def test_a_model_that_was_pruned_before_its_checkpoint_moves_the_baseline():
    model = Model()
    done = fit(model, NHLMonitor(), max_steps=2)
    for name in ("weight", "bias"):
        prune.l1_unstructured(model.net.fc2, name, 0.5)
    done.save_checkpoint("pruned.ckpt")
    with pytest.warns(NHLWarning, match="replaced.*baseline moved"):
        fit(model, NHLMonitor(), ckpt_path="pruned.ckpt")


class Masked(Model):
    """Two arguments, in batches of two lengths, with one label a sample."""

    def forward(self, x, mask):
        return (self.net(x) * mask[..., None]).sum(1)

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0], mask=batch[1]), batch[2])


def masked_loader():
    x, y = data(96)[0].view(16, 6, 5), data(16)[1]
    mask = torch.arange(6) < 1 + torch.arange(16)[:, None] // 3
    return DataLoader([(x[:8, :3], mask[:8, :3], y[:8]), (x[8:], mask[8:], y[8:])], batch_size=None)


def test_a_checkpoint_of_whole_calls_resumes():
    torch.manual_seed(0)
    options = {"batches": masked_loader(), "max_epochs": 3}
    expected = fit(Masked(), NHLMonitor(quantities="all"), **options).logger.at(6)
    path = FIXTURES / "calls_format_2.ckpt"
    found = fit(Masked(), NHLMonitor(quantities="all"), ckpt_path=path, **options).logger.at(6)
    oracle.assert_scalars(found, expected)


def test_a_convolution_that_format_1_did_not_measure_gets_the_usual_rows():
    front = [torch.nn.Unflatten(1, (1, 5)), torch.nn.Conv1d(1, 5, 3), torch.nn.ReLU()]
    pooling = [torch.nn.AdaptiveAvgPool1d(1), torch.nn.Flatten()]
    model = Model(torch.nn.Sequential(*front, *pooling, MLP()))
    found = Tracker.from_checkpoint(FIXTURES / "format_1_full.ckpt", model).measure(9)
    x, y = (values[:36] for values in data())
    expected = oracle.cka(oracle.kernel(model.net[:3](x).mean(2)), oracle.target_kernel(y))
    assert found["nhl_alignment/1"] == pytest.approx(expected, 1e-4)
    assert "nhl_drift/1" not in found
