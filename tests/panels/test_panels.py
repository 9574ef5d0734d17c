import io
import math

import lightning as L
import numpy as np
import PIL.Image
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from nhl_lightning import MeanFieldMLP, NHLMonitor, Tracker, read_ladder
from nhl_lightning._compat.tensorboard import unaltered_writer
from nhl_lightning.functional.alignment import chance_alignment, target_kernel
from nhl_lightning.functional.centred import Centred
from nhl_lightning.limits.finite_width import distances_from_limit
from nhl_lightning.panels import plot_cka_matrix
from nhl_lightning.panels.summary import summary
from nhl_lightning.results import Results
from tests import oracle
from tests.devices import Syncs
from tests.runs import MLP, Memory, Model, data, events, fit


@pytest.mark.parametrize("form", [lambda y: y, torch.Tensor.float, nn.functional.one_hot])
def test_heat_maps_are_sorted_by_target(form):
    labels = torch.randperm(300) % 3
    with SummaryWriter(".") as writer:
        Tracker(MeanFieldMLP(3, 200, depth=2), torch.eye(3)[labels], form(labels), logger=writer)
    image = PIL.Image.open(
        io.BytesIO(events(".").Images("nhl_kernel/layer_1")[0].encoded_image_string)
    )
    centres = np.array(image.convert("RGB"))[6:186, 18:198][30::60, 30::60].astype(int)
    assert ((centres[..., 0] > centres[..., 2]) == np.eye(3, dtype=bool)).all()


def test_the_spectrum_has_a_picture():
    logger = TensorBoardLogger(".")
    fit(Model(), NHLMonitor(quantities="spectrum", strict=True), logger=logger, max_epochs=1)
    log = events(logger.log_dir)
    assert log.Tags()["images"] == ["nhl_spectrum/layer_1", "nhl_spectrum/layer_2"]
    image = PIL.Image.open(io.BytesIO(log.Images("nhl_spectrum/layer_1")[0].encoded_image_string))
    assert len(image.getcolors(10**6)) > 10


def test_a_measurement_with_pictures_and_scores_makes_a_few_small_transfers():
    syncs = Syncs()

    class Around(L.Callback):
        def __init__(self, action):
            self.action = action

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 4:
                self.action(None, None, None) if self.action == syncs.__exit__ else self.action()

    class Silent(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    logger, monitor = TensorBoardLogger("."), NHLMonitor(data(600), strict=True)
    callbacks = Around(syncs.__enter__), monitor, Around(syncs.__exit__)
    fit(Silent(MLP((300, 300))), *callbacks, logger=logger, max_steps=5)
    assert 4 in [image.step for image in events(logger.log_dir).Images("nhl_kernel/layer_1")]
    # The numbers with the pictures, the rows' errors, the layers' symptoms, the weights' norms.
    transfers = [values for call, values in syncs.calls if call in ("cpu", "tolist")]
    assert len(transfers) == 4
    assert 0 < sum(transfers) - 2 * (60**2 + 64 + 4 + 300) < 80
    assert not syncs.not_deterministic


def test_chance_is_the_mean_alignment_with_shuffled_targets():
    features, labels = torch.randn(30, 50), torch.arange(30) % 4
    own = oracle.kernel(features)
    shuffled = [
        oracle.cka(own, oracle.target_kernel(labels[torch.randperm(30)])) for _ in range(999)
    ]
    chance = chance_alignment(target_kernel(labels, features), Centred(features))
    assert abs(chance - np.mean(shuffled)) < 4 * np.std(shuffled) / math.sqrt(999)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_the_distance_from_the_limit_falls_with_the_root_of_the_width(activation):
    def distance(width):
        nets = (MeanFieldMLP(5, width, activation=activation, bias_std=0.0) for _ in range(12))
        found = [distances_from_limit(read_ladder(net, data(16)[0])) for net in nets]
        return np.mean(found, axis=0)

    slopes = np.log(distance(1024) / distance(64)) / np.log(16)
    assert slopes == pytest.approx([-0.5, -0.5], abs=0.15)


@pytest.mark.parametrize(
    ("initialise", "shown"),
    [
        (nn.init.kaiming_normal_, True),
        (nn.init.kaiming_uniform_, False),
        (nn.init.orthogonal_, False),
        (lambda weight: nn.init.normal_(weight, 0.05, 0.1), False),
    ],
)
def test_the_summary_gives_it_only_for_gaussian_weights(initialise, shown):
    layers = [nn.Linear(5, 128, bias=False), nn.Linear(128, 128, bias=False), nn.Linear(128, 3)]
    nn.init.normal_(layers[0].weight)
    initialise(layers[1].weight)
    monitor = NHLMonitor()
    net = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    fit(Model(net), monitor, max_epochs=1)
    assert ("Distance from the limit" in monitor.summary) == shown


def colours_of(image):
    return {colour for _, colour in image.convert("RGB").getcolors(10**6)}


def pictures_after(change, tag, net=MLP):
    model = net()
    with SummaryWriter(folder := f"run_{change}") as writer:
        tracker = Tracker(model, *data(), logger=writer)
        for step in (1, 2):
            for parameter in model.parameters():
                parameter.data += change * torch.randn_like(parameter)
            tracker.measure(step)
    return [PIL.Image.open(io.BytesIO(e.encoded_image_string)) for e in events(folder).Images(tag)]


def test_a_still_run_stays_at_the_foot_of_a_card_and_a_moving_one_rises(tag="nhl_overview/figure"):
    def highest(image):
        pixels = np.array(image.convert("RGB"))[20:158, 32:144].astype(int)
        return np.nonzero((np.ptp(pixels, axis=2) > 60).any(1))[0].min()

    lazy, learning = (pictures_after(change, tag) for change in (1e-3, 1.0))
    assert {image.size for image in (*lazy, *learning)} == {(300, 208)}
    assert len(lazy) == 2 + tag.endswith("figure")
    assert highest(lazy[-1]) > 130 > 90 > highest(learning[-1])


def test_heat_maps_mark_their_classes():
    def margin(targets):
        with SummaryWriter(folder := str(targets.dtype)) as writer:
            Tracker(MLP(), data()[0], targets, logger=writer)
        png = events(folder).Images("nhl_kernel/layer_1")[0].encoded_image_string
        return colours_of(PIL.Image.open(io.BytesIO(png)).crop((0, 190, 198, 208)))

    assert len(margin(data()[1])) > len(margin(data()[0][:, 0])) == 1


def test_the_picture_of_a_cka_matrix_is_labelled():
    first, second = (read_ladder(net, data()[0]) for net in (MLP(), MeanFieldMLP(5, 7, depth=4)))
    figure = plot_cka_matrix(first, second, names=("$ours", "theirs"))
    figure.savefig("drawn.png")
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "layer 1: fc1",
        "layer 2: fc2",
    ]
    assert (axes.get_ylabel(), axes.images[0].get_array().shape) == ("$ours", (2, 3))
    expected = oracle.cka(*map(oracle.kernel, (first.activations[1], second.activations[0])))
    assert axes.images[0].get_array()[1, 0] == pytest.approx(expected, 1e-4)


def test_loggers_are_flushed_after_the_last_point():
    class Buffered(Memory):
        def save(self):
            self.saved = self.steps()

        def finalize(self, status):
            pass

    assert fit(Model(), NHLMonitor(every_n_steps=5), logger=Buffered()).logger.saved == [0, 10, 12]


def test_the_summary_gives_the_share_of_the_time():
    results = Results.empty("nhl", "")
    results.describe(watched="`net`")
    results.timed(3.0, 200.0)
    assert "Measuring took 1.5% of the run's 200 s." in summary(results)
    fit(Model(), monitor := NHLMonitor())
    assert 0 < monitor.results.seconds[0] < monitor.results.seconds[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_mlflow_gets_the_pictures_and_the_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "runs").as_uri())
    fit(Model(), monitor := NHLMonitor(strict=True), logger=logger, max_epochs=1)
    (text,) = tmp_path.rglob("nhl_summary.md")
    assert text.read_text(encoding="utf-8") == monitor.summary
    pictures = sorted(tmp_path.rglob("nhl_kernel/layer_1/*.png"))
    assert [PIL.Image.open(io.BytesIO(path.read_bytes())).size for path in pictures] == [
        (300, 208)
    ] * 2


def _curves(folder):
    log = events(folder)
    return {tag: [(e.step, e.value) for e in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def test_a_writers_own_add_scalar_is_called_and_gives_the_same_curves():
    class Spied(SummaryWriter):
        def add_scalar(self, tag, *rest):
            seen.add(tag)
            super().add_scalar(tag, *rest)

    seen = set()
    with SummaryWriter("plain") as plain, Spied("spied") as spied:
        numbers = Tracker(MLP(), *data(40), logger=[plain, spied]).measure(3)
    assert seen == numbers.keys() == _curves("plain").keys()
    assert _curves("plain") == _curves("spied")


@pytest.mark.parametrize("change", ["none", "prefix", "subclass", "instance"])
def test_a_loggers_own_way_to_log_is_kept(change):
    class Renaming(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({f"own-{tag}": value for tag, value in metrics.items()}, step)

    kind = Renaming if change == "subclass" else TensorBoardLogger
    logger = kind(".", prefix="own" if change == "prefix" else "")
    if change == "instance":
        original = logger.log_metrics
        logger.log_metrics = lambda given, step: original({f"own-{t}": 0 for t in given}, step)
    Tracker(MLP(), *data(40), quantities="drift", layers=[1], logger=logger).close()
    start = "" if change == "none" else "own-"
    assert _curves(logger.log_dir) == {f"{start}nhl_drift/layer_1": [(0, 0.0)]}
    assert (unaltered_writer(logger) is logger.experiment) == (change == "none")
