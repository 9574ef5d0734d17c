"""The monitor's promises, in whole fits."""

import gc
from contextlib import ExitStack

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from nhl_lightning import MeanFieldMLP, MeanFieldModule, NHLMonitor
from tests import oracle
from tests.callbacks.test_no_effect import MONITORS, outcome
from tests.devices import waits
from tests.runs import MLP, Model, assert_start_and_end, data, fit, notices
from tests.simulated.accelerator import placed_on


@pytest.fixture(params=["32-true", "16-mixed", "bf16-mixed"])
def precision(request, second_device):
    if "mixed" in request.param and second_device.type != "cuda":
        pytest.skip("the simulated device has no autocast")
    return request.param


@pytest.fixture
def deterministic():
    yield {"deterministic": True}
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("probe", [None, data()], ids=["collected", "given on the CPU"])
def test_the_oracle(second_device, precision, probe):
    def run(model):
        monitor = NHLMonitor(probe, strict=True)
        return fit(model, monitor, precision=precision, **placed_on(second_device))

    assert_start_and_end(Model(), run, data())


def test_every_quantity_is_the_cpus(second_device):
    def last_values(device):
        torch.manual_seed(0)
        monitor = NHLMonitor(quantities="all", strict=True)
        return fit(Model(), monitor, **placed_on(device)).logger.at(12)

    oracle.assert_scalars(last_values(second_device), last_values(torch.device("cpu")))


def test_training_is_bit_identical_in_deterministic_mode(second_device, precision, deterministic):
    options = {"precision": precision, **deterministic}
    with notices():
        logger = TensorBoardLogger(".")
        watched = outcome(MONITORS["all"], logger=logger, **options, **placed_on(second_device))
    assert watched == outcome(None, **options, **placed_on(second_device))


@pytest.mark.parametrize("to_the_cpu", [False, True])
def test_a_resume_on_another_device_keeps_the_baseline(second_device, to_the_cpu):
    first, second = [torch.device("cpu"), second_device][:: -1 if to_the_cpu else 1]
    model, resumed = Model(), Model()
    start = model.net.mean_field()
    fit(model, NHLMonitor(strict=True), max_epochs=1, **placed_on(first)).save_checkpoint("a.ckpt")
    run = fit(resumed, NHLMonitor(strict=True), ckpt_path="a.ckpt", **placed_on(second))
    expected = oracle.scalars(*data(), *resumed.net.mean_field(), start)
    oracle.assert_scalars(run.logger.at(12), expected)


def test_the_reference_module(second_device):
    net = MeanFieldMLP(5, 12, out_features=3)
    module = MeanFieldModule(net, lr=0.1, loss="cross_entropy")
    found = fit(module, NHLMonitor(strict=True), **placed_on(second_device)).logger.at(12)
    expected = oracle.scalars(*data(), list(net.weights), list(net.biases))
    oracle.assert_scalars({tag: found[tag] for tag in expected}, expected)


def test_no_array_stays_on_the_device_after_the_fit(second_device):
    def on_the_device():
        gc.collect()
        tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]
        return [t.shape for t in tensors if t.device == second_device and t.numel() > 1]

    kept = []
    for monitors in ([], [NHLMonitor(quantities="all", strict=True)]):
        before = on_the_device()
        kept += [*monitors, fit(Model(), *monitors, **placed_on(second_device))]
        kept.append(len(on_the_device()) - len(before))
    assert kept[-1] <= kept[1]


class Counting(L.Callback):
    """The number of waits in each step, the other callbacks' hooks included if it comes last."""

    def __init__(self):
        self.counts, self._stack = [], ExitStack()

    def on_train_batch_end(self, trainer, module, *_):
        self._stack.close()
        self.counts.append(self._stack.enter_context(waits(module.device)))

    def teardown(self, *_, **__):
        self._stack.close()


def test_the_host_waits_once_for_a_measurement_and_never_between(second_device, record_property):
    def counts(*monitors):
        options = {"log_every_n_steps": 4, "max_steps": 15, **placed_on(second_device)}
        fit(Model(), *monitors, counting := Counting(), **options)
        return {step: len(found) for step, found in enumerate(counting.counts, 2)}

    # The first fit on a device has waits of its own.
    counts()
    bare, watched = counts(), counts(NHLMonitor(data(), every_n_steps=4, strict=True))
    between, measuring = (watched[step] - bare[step] for step in (10, 12))
    record_property("Syncs in a measurement", measuring)
    record_property("Syncs in one that also takes scores", watched[8] - bare[8])
    record_property("Syncs in a step between measurements", between)
    assert (between, measuring) == (0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TensorFloat32")
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_a_compiled_network(device, backend):
    model = Model(torch.compile(MLP(), backend=backend))
    start = model.net.mean_field()
    logger = fit(model, NHLMonitor(strict=True), accelerator=device).logger
    oracle.assert_scalars(logger.at(12), oracle.scalars(*data(), *model.net.mean_field(), start))
