"""The main job: a monitor with no arguments, and the probe that it finds."""

import collections
import dataclasses

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from nhl_lightning import LadderError, NHLMonitor, measure, read_ladder
from tests import oracle
from tests.runs import (
    MLP,
    Model,
    Weights,
    assert_start_and_end,
    data,
    events,
    fit,
    loader,
    notices,
)


def test_tensorboard_gets_every_default_tag():
    weights, logger = Weights(), TensorBoardLogger(".")
    fit(Model(), NHLMonitor(), weights, batches=loader(48, 48), logger=logger, max_steps=21)
    log = events(logger.log_dir)
    tags = [tag for tag in log.Tags()["scalars"] if tag.startswith("nhl_")]
    for index, step in enumerate([0, *range(2, 21, 2), 21]):
        assert {log.Scalars(tag)[index].step for tag in tags} == {step}
        found = {tag: log.Scalars(tag)[index].value for tag in tags}
        oracle.assert_scalars(found, weights.expected(data(), step))
    kernels = [f"nhl_kernel/layer_{n}{suffix}" for n in (1, 2) for suffix in ("", "_start")]
    assert set(log.Tags()["images"]) == {*kernels, "nhl_overview/figure", "nhl/verdicts"}
    assert [image.step for image in log.Images(kernels[0])] == [0, 2, 4, 8, 16, 21]
    first, kept = (log.Images(tag)[0].encoded_image_string for tag in kernels[:2])
    assert first == kept
    histogram = log.Histograms("nhl_preactivation/layer_2")[-1].histogram_value
    values = oracle.forward(data()[0], *weights.after[-1])[0][1]
    assert histogram.bucket == np.histogram(values, 64)[0].tolist()
    assert [histogram.min, histogram.sum] == pytest.approx([values.min(), values.sum()], rel=1e-4)
    summary = log.Tensors("nhl_summary/text_summary")[-1].tensor_proto.string_val[0].decode()
    for text in ("`net`", "12 → 9", "1/12", "relu", "Step 0 → step 21", "bias is scaled away"):
        assert text in summary


@pytest.mark.parametrize(
    ("rows", "batch_size", "probe_size", "kept"),
    [(48, 4, 30, 30), (20, 20, 256, 20), (20, 3, 256, 20), (48, 48, 10, 10), (9, 1, 256, 9)],
)
def test_the_probe_fills_across_batches_and_the_baseline_is_the_start(
    rows, batch_size, probe_size, kept
):
    monitor, batches = NHLMonitor(probe_size=probe_size), loader(rows, batch_size)
    probe = [values[:kept] for values in data(rows)]
    assert_start_and_end(Model(), lambda model: fit(model, monitor, batches=batches), probe)


def test_a_fit_that_ends_while_the_probe_is_filling():
    probe = [values[:24] for values in data()]
    logger = assert_start_and_end(Model(), lambda m: fit(m, NHLMonitor(), max_steps=3), probe)
    assert logger.steps() == [0, 3]


def test_the_baseline_has_the_starting_value_of_an_annealed_scale():
    class Annealed(MLP):
        def forward(self, x):
            return super().forward(x * self.scale)

    class Annealing(Model):
        def on_train_batch_end(self, *_):
            self.net.scale *= 1.1

    model = Annealing(Annealed())
    model.net.scale = 1.0
    start = measure(model.net, *data())
    assert (
        start.items()
        <= {
            tag: pytest.approx(value)
            for tag, value in fit(model, NHLMonitor()).logger.at(0).items()
        }.items()
    )


Pair = collections.namedtuple("Pair", ["x", "y"])


@dataclasses.dataclass
class Fields:
    image: torch.Tensor
    label: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack", "target"),
    [
        (lambda x, y: {"pixels": x, "label": y}, lambda b: (b["pixels"], b["label"]), None),
        (lambda x, y: {"X": x, "Y": y[:, None]}, lambda b: (b["X"], b["Y"][:, 0]), None),
        (lambda x, y: {"a": x, "digit": y}, lambda b: (b["a"], b["digit"]), "digit"),
        (lambda x, y: (x, x, y), lambda b: b[::2], 2),
        (lambda x, y: (x, x, y), lambda b: b[::2], -1),
        (lambda x, y: (x, {"k": y}), lambda b: (b[0], b[1]["k"]), lambda batch: batch[1]["k"]),
        (lambda x, y: (x[:, None, :, None], y), lambda b: (b[0].flatten(1), b[1]), None),
        (lambda x, y: (x.double(), y.int()), lambda b: (b[0].float(), b[1].long()), None),
        (Pair, lambda b: b, "y"),
        (Fields, lambda b: (b.image, b.label), None),
    ],
)
@pytest.mark.parametrize("explicit", [False, True])
def test_batches_of_any_shape(pack, unpack, target, explicit):
    class Unpacking(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(unpack(batch))

    def collate(items):
        return pack(*torch.utils.data.default_collate(items))

    batches = loader(collate_fn=collate)
    monitor = NHLMonitor(batches if explicit else None, target=target)
    assert_start_and_end(Unpacking(), lambda model: fit(model, monitor, batches=batches), data())


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*data(30, seed=5), strict=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: [x.double().numpy(), y.numpy().astype("uint8")[:, None]],
        lambda x, y: (x.numpy()[::-1], y.numpy()[::-1]),
        lambda x, y: (x, F.one_hot(y)),
        lambda x, y: {"x": x, "labels": y},
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7, shuffle=True),
        lambda x, y: DataLoader([(x[:20], y[:20]), (x[20:], y[20:])], batch_size=None),
        lambda x, y: DataLoader(
            TensorDataset(torch.cat([x, x + 1]), y.repeat(2)),
            sampler=SubsetRandomSampler(range(30)),
        ),
        lambda x, y: Stream(),
    ],
)
def test_a_held_out_probe(form):
    probe = data(30, seed=5)
    monitor = NHLMonitor(form(*probe))
    assert_start_and_end(Model(), lambda model: fit(model, monitor), probe)


def test_a_data_set_sorted_by_class_is_sampled_throughout():
    x, y = data(300)
    monitor = NHLMonitor(
        TensorDataset(x[y.argsort()], y.sort().values), probe_size=30, save_probe=True
    )
    fit(Model(), monitor)
    targets = monitor.state_dict()["targets"]
    assert (len(targets), set(targets.tolist())) == (30, {0, 1, 2})


class WithForward(Model):
    def forward(self, x):
        return self.net(x)

    def logits(self, x):
        self.log("calls", 1.0)
        return self.net.forward(x)


class Flat(L.LightningModule):
    """The layers are the LightningModule's own."""

    def __init__(self, call):
        super().__init__()
        self.net, self.call = MLP(), call

    def forward(self, x):
        return self.net.fc3(self.net.fc2(self.net.fc1(x).relu()).div(12).relu()) / 9

    logits = forward

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.call(self, batch[0]), batch[1])

    configure_optimizers = Model.configure_optimizers


@pytest.mark.parametrize(
    ("call", "path"),
    [
        (lambda s, x: s(x), "forward"),
        (lambda s, x: s(x=x), "forward"),
        (lambda s, x: s.forward(x), "forward"),
        (lambda s, x: s.logits(x), "logits"),
        (lambda s, x: s.net(x), "net"),
        (lambda s, x: s.net.forward(x), "net"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_however_the_step_calls_the_network(call, path, named):
    monitor = NHLMonitor(module=path if named else None)
    assert_start_and_end(Flat(call), lambda model: fit(model, monitor), data())
    assert f"Watching `{path}`" in monitor.summary


def test_a_step_that_calls_the_layers_one_by_one_falls_back_to_forward():
    model = Flat(lambda s, x: Flat.forward(s, x))
    with pytest.warns(UserWarning, match="not seen to call `forward`"):
        assert_start_and_end(model, lambda model: fit(model, NHLMonitor()), data())


def test_a_method_that_logs_or_returns_a_loss():
    class Logging(WithForward):
        def step(self, x):
            return self.logits(x).square().mean()

        def training_step(self, batch, batch_idx):
            return self.step(batch[0])

    monitor = NHLMonitor()
    logger = assert_start_and_end(Logging(), lambda model: fit(model, monitor), data())
    assert "Watching `logits`" in monitor.summary
    assert logger.steps("calls") == [1, 3, 5, 7, 9, 11]


def test_frozen_and_random_modules_are_passed_over():
    class Noisy(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.inner = net

        def forward(self, x):
            return self.inner(x) + self.inner(x + torch.randn_like(x))

    class Student(Model):
        def loss(self, batch):
            return F.mse_loss(self.teacher(batch[0]), self.noisy(batch[0]))

    model, monitor = Student(), NHLMonitor()
    model.teacher, model.noisy = MLP().requires_grad_(False), Noisy(model.net)
    probe = data()[0], model.teacher(data()[0])
    assert_start_and_end(model, lambda model: fit(model, monitor), probe)
    assert "`noisy` could not be read" in monitor.summary


@pytest.mark.parametrize("module", [None, "net.3"])
def test_a_head_behind_a_convolution(module):
    head = nn.Sequential(
        nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 3)
    )
    net = nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 2, 3), nn.Flatten(), head)
    watched, (x, y) = (head, data()) if module else (net, data())
    x = net[:3](x).detach() if module else x
    baseline, monitor = read_ladder(watched, x), NHLMonitor(module=module)
    with notices() as given:
        run = fit(Model(net), monitor, batches=loader(48, 48))
    expected = {tag: float(v) for tag, v in measure(watched, x, y, baseline=baseline).items()}
    oracle.assert_scalars(run.logger.at(2), expected)
    assert ["`net.1` lie in front" in text for text in given] == [True] * bool(module)
    assert ("MLP head" in monitor.summary) == (module is None)


def test_the_summary_says_why_a_residual_network_has_no_bound():
    class Residual(MLP):
        def forward(self, x):
            return super().forward(x) + x[:, :3]

    monitor = NHLMonitor(quantities="all")
    tags = fit(Model(Residual()), monitor).logger.at(12)
    assert "nhl_alignment/layer_2" in tags
    assert "nhl_group_norm/fc2" in tags
    assert not [tag for tag in tags if "complexity" in tag or "bracket" in tag]
    assert (
        "`complexity`, `rkhs_norm`, `bracket`: the chain of layers is broken by `add`"
        in monitor.summary
    )


def test_tokens_are_capped_at_the_probe_size():
    class Tokens(Model):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    x, y = data(240)
    batches = DataLoader(TensorDataset(x.view(40, 6, 5), y.view(40, 6)), batch_size=8)
    monitor = NHLMonitor(probe_size=20, save_probe=True)
    fit(Tokens(), monitor, batches=batches)
    state = monitor.state_dict()
    assert (len(state["inputs"]), state["baseline"]["shapes"]) == (20, [[20, 12], [20, 9]])


def test_chosen_layers():
    net = nn.Sequential(
        *[m for _ in range(19) for m in (nn.Linear(5, 5), nn.Tanh())], nn.Linear(5, 3)
    )
    for layer in net[::2]:
        nn.init.orthogonal_(layer.weight)
    monitor = NHLMonitor(layers=[1, 19], save_probe=True)
    parts = {tag.partition("/")[2] for tag in fit(Model(net), monitor).logger.at(12)}
    assert parts == {"layer_1", "layer_19", "upper", "log10_upper"}
    assert set(monitor.state_dict()["baseline"]["layers"]) == {1, 19}


def test_lazy_layers():
    net = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(3))
    drift = fit(Model(net), NHLMonitor(data())).logger.points["nhl_drift/layer_1"]
    assert drift[0] == (0, 0)
    assert drift[1][1] > 0


@pytest.mark.parametrize(
    ("loss", "probe", "expected"),
    [
        (lambda s, b: s.net((b[0] + b[0].flip(0)) / 2).square().mean(), None, "pairing"),
        (lambda s, b: s.net(b[0] / 255).square().mean(), data(), "probe goes in as it is"),
        (lambda s, b: s.net(torch.cat([b[0], b[0]])).square().mean(), None, "no targets"),
        (Model.loss, data()[0], "no targets"),
    ],
)
def test_notices_about_the_probe(loss, probe, expected):
    model = type("Changed", (Model,), {"loss": loss})()
    with notices() as given:
        tags = fit(model, NHLMonitor(probe)).logger.at(12)
    assert [expected in text for text in given] == [True]
    assert ("nhl_alignment/layer_1" in tags) == (expected != "no targets")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantities": ["drfit"]}, "'drfit' is unknown.*alignment, alignment_debiased.*drift"),
        ({"quantities": []}, "empty"),
        ({"p": 1.5}, "1.5.*p ≥ 2"),
        ({"probe": (torch.zeros(20, 5), torch.zeros(32))}, "20 rows.*32"),
        ({"probe": torch.zeros(0, 5)}, "empty"),
        ({"probe": TensorDataset(torch.zeros(0, 5))}, "empty"),
        ({"probe": torch.full((4, 5), torch.nan)}, "not finite"),
        ({"probe": (torch.zeros(2, 5), np.array([1.0, np.inf]))}, "not finite"),
        ({"probe": np.broadcast_to(0.0, (10**9, 500))}, "1000000000 rows.*8192"),
        ({"probe_size": 8193}, "8193.*8192"),
        ({"every_n_steps": 0}, "every_n_steps"),
        ({"layers": [0]}, "counted from 1"),
        ({"name": ""}, "name"),
    ],
)
def test_wrong_arguments_raise_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        NHLMonitor(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": "nett"}, "'nett'.*net, net.mean_field, net.fc1"),
        ({"module": "net.fc1"}, "net.fc1.*no hidden layer"),
        ({"module": "net", "probe": torch.ones(4, 7)}, "cannot be watched.*shapes"),
        ({"target": "y"}, r"'y'.*\[0, 1\]"),
        ({"target": lambda batch: batch.y}, "`target` failed"),
        ({"layers": [4]}, "from 1 to 3"),
    ],
)
def test_arguments_that_do_not_fit_the_model_raise_and_leave_its_weights(options, message):
    model = Model()
    before = model.net.fc1.weight.clone()
    with pytest.raises(ValueError, match=message):
        fit(model, NHLMonitor(**options))
    assert torch.equal(before, model.net.fc1.weight)


def test_a_model_without_an_mlp_warns_once_or_raises_if_strict():
    with notices() as given:
        run = fit(Model(nn.Sequential(nn.Linear(5, 3))), NHLMonitor())
    assert ["no hidden layer" in text for text in given] == [True]
    assert (run.global_step, run.logger.steps()) == (12, [])
    with pytest.raises(LadderError, match="no hidden layer"):
        fit(Model(nn.Sequential(nn.Linear(5, 3))), NHLMonitor(strict=True))
