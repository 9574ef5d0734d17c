import copy
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from nhl_lightning import NHLMonitor, NHLWarning, Tracker, measure, read_ladder
from tests import oracle
from tests.runs import MLP, Memory, Model, data, events, fit

X, Y = data(600)
INPUTS = {
    "flat": (X[:48], Y[:48]),
    "a label a token": (X.view(40, 15, 5), Y.view(40, 15)),
    "a label a sample": (X.view(40, 15, 5), Y[:40]),
}


class AnyShape(Model):
    def loss(self, batch):
        outputs, labels = self.net(batch[0]), batch[1]
        outputs = outputs.mean(1) if outputs.ndim > labels.ndim + 1 else outputs
        return F.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def loop(model, batches, tracker, optimizer):
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
        numbers = tracker.measure(step)
    return numbers


@pytest.mark.parametrize("kind", INPUTS)
def test_a_plain_loop_the_monitor_and_measure_agree(kind):
    probe, model, monitor = INPUTS[kind], AnyShape(), NHLMonitor(INPUTS[kind], quantities="all")
    batches, twin = DataLoader(TensorDataset(*probe), batch_size=8), copy.deepcopy(model)
    baseline = read_ladder(model.net, probe[0])
    fit(model, monitor, batches=batches, max_epochs=1, log_every_n_steps=1)
    tracker = Tracker(twin.net, *probe, quantities="all")
    last = loop(twin, batches, tracker, twin.configure_optimizers())
    assert (tracker.history.steps, tracker.history.tags) == (
        monitor.history.steps,
        monitor.history.tags,
    )
    for tag in monitor.history.tags:
        expected = pytest.approx(monitor.history.measured(tag), rel=1e-6, abs=1e-6)
        assert tracker.history.measured(tag) == expected, tag
    once = measure(twin.net, *probe, baseline=baseline, quantities="all")
    oracle.assert_scalars(last, {tag: float(value) for tag, value in once.items()}, 1e-6)
    assert tracker.verdicts == monitor.verdicts != {}


@pytest.mark.parametrize(
    "make_logger", [SummaryWriter, lambda path: TensorBoardLogger(path, "", "")]
)
def test_it_writes_what_the_monitor_writes(make_logger):
    probe, model = INPUTS["flat"], AnyShape()
    batches, twin = DataLoader(TensorDataset(*probe), batch_size=8), copy.deepcopy(model)
    theirs, monitor = TensorBoardLogger("fit", "", ""), NHLMonitor(probe)
    fit(model, monitor, batches=batches, max_epochs=1, log_every_n_steps=1, logger=theirs)
    logger, optimizer = make_logger("loop"), twin.configure_optimizers()
    tracker = Tracker(twin.net, *probe, logger=logger, optimizer=optimizer)
    loop(twin, batches, tracker, optimizer)
    tracker.close()
    ours, theirs = events("loop"), events("fit")
    getattr(logger, "experiment", logger).close()
    for kind, fetch in (("scalars", "Scalars"), ("images", "Images"), ("histograms", "Histograms")):
        tags = [tag for tag in theirs.Tags()[kind] if tag.startswith("nhl")]
        assert sorted(ours.Tags()[kind]) == sorted(tags) != []
        for tag in tags:
            steps = [[event.step for event in getattr(log, fetch)(tag)] for log in (ours, theirs)]
            assert steps[0] == steps[1]
    pictures = [log.Images("nhl_kernel/layer_2")[-1].encoded_image_string for log in (ours, theirs)]
    assert pictures[0] == pictures[1]
    written = ours.Tensors("nhl_summary/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert written == tracker.summary
    assert written.split("####")[4:-1] == monitor.summary.split("####")[4:-1]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_in_a_fabric_loop(precision):
    fabric = L.Fabric(accelerator="cpu", precision=precision, loggers=CSVLogger("."))
    net, (x, y) = MLP(), data()
    start = net.mean_field()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.1))
    tracker = Tracker(model, x, y, logger=fabric.logger, optimizer=optimizer)
    fabric.backward(F.cross_entropy(model(x), y))
    optimizer.step()
    oracle.assert_scalars(tracker.measure(1), oracle.scalars(x, y, *net.mean_field(), start))
    tracker.close()
    assert "nhl_drift/layer_1" in Path(fabric.logger.log_dir, "metrics.csv").read_text()
    assert "Layer 1 (`fc1`)" in tracker.summary


def test_it_keeps_its_own_copy_of_the_probe_in_any_form():
    net, (x, y) = MLP(), data()
    weights, rows, labels = net.mean_field(), x.double().numpy(), y.numpy().astype("uint8")[:, None]
    tracker = Tracker(net, {"x": rows}, labels, name="probe", logger=(logger := Memory()))
    rows[:], labels[:] = 0, 0
    with torch.inference_mode(), torch.autocast("cpu"):
        tracker.measure(torch.tensor(3))
    found = {tag.replace("probe", "nhl"): value for tag, value in logger.at(3, "probe").items()}
    oracle.assert_scalars(found, oracle.scalars(x, y, *weights, weights))


def test_another_ignore_index():
    net, (x, y) = MLP(), data()
    found = Tracker(net, x, y, ignore_index=1).measure(0)["nhl_alignment/layer_1"]
    expected = oracle.scalars(x[y != 1], y[y != 1], *net.mean_field())["nhl_alignment/layer_1"]
    assert found == pytest.approx(expected, 1e-4)


def test_it_runs_no_more_sequences_at_once_than_it_is_told():
    net, sizes = MLP(), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    Tracker(net, *INPUTS["a label a token"], batch_size=7)
    # Four of them run once more, to show which axis lists the samples.
    assert (max(sizes), sum(sizes)) == (7, 44)


def test_a_state_dict_carries_the_baseline_and_the_history():
    net, (x, y) = MLP(), data()
    start, first = net.mean_field(), Tracker(net, x, y, quantities=["default", "update", "tangent"])
    net.fc1.weight.data += 0.5
    expected = first.measure(5)
    torch.save(first.state_dict(), "tracker.pt")
    second = Tracker(net, x, y, quantities=["default", "update", "tangent"])
    second.load_state_dict(torch.load("tracker.pt", weights_only=True))
    found = second.measure(6)
    assert (found, second.history.steps) == (expected, [0, 5, 6])
    assert found["nhl_drift/layer_2"] == pytest.approx(
        oracle.scalars(x, y, *net.mean_field(), start)["nhl_drift/layer_2"], 1e-4
    )
    with pytest.warns(NHLWarning, match="Not used: the new probe rows"):
        Tracker(net, x + 1, y).load_state_dict(first.state_dict())
    third = Tracker(net, x, y)
    with pytest.warns(NHLWarning, match="baseline moved"):
        third.load_state_dict(first.state_dict(save_probe=False))
    assert (third.measure(7)["nhl_drift/layer_1"], third.history.steps) == (0, [0, 5, 7])


@pytest.mark.parametrize("steps", [2, 12])
def test_from_a_checkpoint_it_measures_the_weights_that_the_user_loads(steps):
    model = Model()
    start, probe = model.net.mean_field(), [values[: 8 * steps] for values in data()]
    fit(model, NHLMonitor(p=4, name="run"), max_steps=steps).save_checkpoint("last.ckpt")
    other = Model()
    tracker = Tracker.from_checkpoint("last.ckpt", other, name="run")
    found = {tag.replace("run", "nhl"): value for tag, value in tracker.measure(20).items()}
    oracle.assert_scalars(found, oracle.scalars(*probe, *other.net.mean_field(), start, p=4))
    assert tracker.history.steps == ([0, 2, 20] if steps == 2 else [0, 6, 8, 10, 12, 20])


def test_a_quantity_that_is_named_and_cannot_be_given_gets_a_notice():
    with pytest.warns(NHLWarning, match="Tracker: `alignment` is left out: there are no targets"):
        tracker = Tracker(MLP(), X, quantities=["alignment", "drift"])
    assert [notice.kind for notice in tracker.notices] == ["absent alignment"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": Y[:7]}, "600 rows.*7"),
        ({"logger": "logs"}, "`logger` is a str"),
        ({"layers": ["fc9"]}, "'fc9'.*fc1, fc2, fc3"),
        ({"batch_size": 0}, "batch_size"),
        ({"inputs": X / 0}, "not finite"),
        ({"module": nn.Linear(5, 2)}, "no hidden layer"),
        ({"mask": "valid"}, "`mask` is 'valid'"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Tracker(**{"module": MLP(), "inputs": X} | options)


def test_kernels_are_kept_at_the_steps_with_pictures():
    net, (x, y) = MLP(), data()
    tracker, starts = Tracker(net, x, y, keep_kernels=True), net.mean_field()
    for step in (1, 2, 3):
        net.fc1.weight.data += 0.1
        tracker.measure(step)
    kernels = tracker.history.kernels("layer_2")
    assert list(kernels) == [0, 1, 2, 3]
    for step, weights in ((0, starts), (3, net.mean_field())):
        oracle.assert_close(kernels[step], oracle.kernel(oracle.forward(x, *weights)[1][1]))


def test_too_many_kernels_are_refused_at_once():
    with pytest.raises(ValueError, match="limit is 100 MB"):
        NHLMonitor(keep_kernels=True, probe_size=6000)
    with pytest.raises(ValueError, match="128 MB"):
        fit(model := Model(), NHLMonitor(keep_kernels=True, probe_size=4000))
    assert model.trainer.global_step == 1
    with pytest.raises(ValueError, match="128 MB"):
        Tracker(MLP(), *data(4000), keep_kernels=True)


def test_inputs_that_hold_labels_are_no_targets_and_it_says_so():
    class Labelled(MLP):
        def forward(self, x, labels):
            return super().forward(x)

    with pytest.warns(NHLWarning, match="The inputs hold `labels`, but there are no `targets`"):
        Tracker(Labelled(), {"x": X, "labels": Y})


def test_it_shows_itself_in_a_notebook_and_users_text_stays_text():
    net = nn.Sequential()
    net.add_module("<b>|x", nn.Linear(5, 9))
    tracker = Tracker(net.extend([nn.ReLU(), nn.Linear(9, 3)]), X, Y, name="<i>")
    net[0].bias.data += 1e-3
    tracker.measure(3)
    assert repr(tracker) == "Tracker(name='<i>', step=3, verdicts={'layer_1': 'lazy'})"
    page = tracker._repr_html_()
    assert "<table>" in page and "data:image/png" in page and "&lt;b&gt;|x" in page
    assert "<b>" not in page and "<i>" not in page
    assert (repr(NHLMonitor()), NHLMonitor()._repr_html_()) == (
        "NHLMonitor(name='nhl', step=None)",
        None,
    )


@pytest.mark.parametrize("held_out", [X, (X, None), (X, Y[:7])])
def test_wrong_held_out_rows(held_out):
    with pytest.raises((TypeError, ValueError), match="`held_out`"):
        Tracker(MLP(), *data(seed=2), held_out=held_out)
