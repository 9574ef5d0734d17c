"""Training is the same with the monitor as without, and the model keeps no trace of it."""

import copy
import io
import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from nhl_lightning import NHLMonitor, measure
from tests import oracle
from tests.runs import MLP, Model, assert_start_and_end, data, fit, loader, notices


class Augmented(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        x, y = data()
        return x[index] + 0.1 * (torch.randn(5) + random.random() + np.random.rand()), y[index]


class Clipped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.99)
        return super().forward(x)


def delicate_net():
    return nn.Sequential(
        nn.Linear(5, 12),
        nn.BatchNorm1d(12),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3),
        parametrizations.spectral_norm(nn.Linear(12, 10)),
        nn.BatchNorm1d(10).eval(),
        nn.Tanh(),
        nn.utils.spectral_norm(nn.Linear(10, 9)),
        nn.ReLU(),
        Clipped(9, 3),
    )


def outcome(make_monitor, net=delicate_net, own_generator=False, **options):
    """Everything that training leaves behind."""
    L.seed_everything(3, verbose=False)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    model = Model(net())
    batches = DataLoader(Augmented(), batch_size=8, shuffle=True, generator=generator)
    monitors = [] if make_monitor is None else [make_monitor(batches)]
    run = fit(model, *monitors, batches=batches, **options)
    assert ("nhl_drift/layer_1" in run.callback_metrics) == bool(monitors)
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    return (
        [tensor.tolist() for tensor in (*tensors, torch.get_rng_state())],
        (random.random(), np.random.rand(), torch.rand(1, device=run.strategy.root_device).item()),
        [(module.training, sorted(vars(module))) for module in model.modules()],
    )


MONITORS = {
    "default": lambda batches: NHLMonitor(strict=True),
    "all": lambda batches: NHLMonitor(
        quantities="all", every_n_steps=1, probe_size=20, strict=True
    ),
    "the training loader as the probe": lambda batches: NHLMonitor(batches, strict=True),
}


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("monitor", MONITORS)
def test_training_is_bit_identical(monitor, own_generator):
    with_monitor = outcome(MONITORS[monitor], own_generator=own_generator)
    assert with_monitor == outcome(None, own_generator=own_generator)


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed", "16-true"])
def test_in_every_precision(precision):
    with notices():
        with_monitor = outcome(MONITORS["all"], precision=precision)
    np.testing.assert_equal(with_monitor, outcome(None, precision=precision))


def test_with_pictures_and_accumulated_gradients():
    options = {"logger": TensorBoardLogger("."), "accumulate_grad_batches": 4}
    assert outcome(MONITORS["default"], **options) == outcome(None, **options)


def test_with_lazy_layers():
    def net():
        return nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))

    assert outcome(lambda _: NHLMonitor(data(), module="net"), net) == outcome(None, net)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("explicit", [False, True])
def test_the_numbers_are_right_in_every_precision(precision, explicit):
    x, y = data()
    model, monitor = Model(), NHLMonitor((x, y) if explicit else None)
    if precision == "bf16-true":
        model, x = model.bfloat16(), x.bfloat16()
    assert_start_and_end(model, lambda model: fit(model, monitor, precision=precision), (x, y))


def saved(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return buffer.getvalue()


class Saver(L.Callback):
    def save(self, trainer, pl_module, *_):
        assert b"nhl_lightning" not in saved(pl_module)

    on_train_batch_start = on_before_backward = on_train_batch_end = on_train_end = save


class SavesInStep(Model):
    def training_step(self, batch, batch_idx):
        assert b"nhl_lightning" not in saved(self)
        assert copy.deepcopy(self.net).forward.__self__ is not self.net
        return super().training_step(batch, batch_idx)


class Raises(Model):
    def training_step(self, batch, batch_idx):
        self.net(batch[0])
        raise KeyError("in the step")


def test_the_model_can_be_saved_at_any_time():
    run = fit(SavesInStep(), Saver(), NHLMonitor(), NHLMonitor(name="other"), Saver())
    assert run.logger.steps()
    assert "training_step" not in vars(run.strategy)


def test_nothing_is_left_after_an_exception():
    model = Raises()
    attributes = set(vars(model.net))
    with pytest.raises(KeyError, match="in the step"):
        fit(model, NHLMonitor())
    assert set(vars(model.net)) == attributes
    assert "training_step" not in vars(model.trainer.strategy)
    assert b"nhl_lightning" not in saved(model)


def _in_place(net, backend):
    net.compile(backend=backend)
    return net


def _method(net, backend):
    net.forward = torch.compile(net.forward, backend=backend)
    return net


@pytest.mark.parametrize(
    "compile_it", [lambda net, backend: torch.compile(net, backend=backend), _in_place, _method]
)
@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_network_is_read_and_stays_compiled(compile_it, warm):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = Model(compile_it(MLP(), backend))
    if warm:
        model.net(data()[0][:8])
    start, logger = model.net.mean_field(), fit(model, NHLMonitor(strict=True)).logger
    assert (len(graphs), len(runs)) == (1, 12 + warm)
    expected = oracle.scalars(*data(), *model.net.mean_field(), start)
    oracle.assert_scalars(logger.at(12), expected)


def test_a_compiled_lightning_module():
    class Quiet(Model):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

    torch.compiler.reset()
    with pytest.warns(UserWarning, match="not seen to call `forward`"):
        assert_start_and_end(
            Quiet(), lambda m: fit(torch.compile(m, backend="eager"), NHLMonitor()), data()
        )


def test_a_scripted_network():
    net = MLP()
    start, model = net.mean_field(), Model(torch.jit.script(net))
    logger = fit(model, NHLMonitor(strict=True), batches=loader()).logger
    oracle.assert_scalars(logger.at(12), oracle.scalars(*data(), *net.mean_field(), start))


class Jitter:
    """A transform with generators of its own, and a counter."""

    def __init__(self):
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        self.others, self.calls = {"torch": torch.Generator().manual_seed(0)}, 0

    def __call__(self, x):
        self.calls += 1
        drawn = self.numpy.random() + self.python.random() + self.calls / 100
        return x + 0.1 * (drawn + torch.rand(1, generator=self.others["torch"]))


class Stream(IterableDataset):
    def __init__(self):
        self.jitter, self.epochs = Jitter(), []

    def __iter__(self):
        self.epochs.append(None)
        x, y = data(seed=len(self.epochs))
        return zip(map(self.jitter, x), y, strict=True)


def jittering_collate():
    jitter = Jitter()
    return lambda rows: [
        jitter(torch.stack([x for x, _ in rows])),
        torch.stack([y for _, y in rows]),
    ]


def weights_after(batches, *monitors, kind=Model):
    torch.manual_seed(0)
    fit(model := kind(), *(make(model) for make in monitors), batches=batches)
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    "make", [lambda: DataLoader(Stream(), 8), lambda: loader(collate_fn=jittering_collate())]
)
def test_a_loader_that_is_also_the_probe_keeps_its_own_generators(make):
    shared = make()
    assert weights_after(shared, lambda _: NHLMonitor(shared)).equal(weights_after(make()))


def test_a_stream_that_cannot_start_again_is_refused():
    class Once(IterableDataset):
        def __init__(self):
            self.rows = zip(*data(600), strict=True)

        def __iter__(self):
            yield from self.rows

    with pytest.raises(ValueError, match="does not start again"):
        NHLMonitor(Once())


def test_a_loader_that_fills_one_buffer_gives_all_its_rows():
    def into_the_buffer(rows):
        return [b.copy_(t) for b, t in zip(buffers, default_collate(rows), strict=True)]

    buffers = data(8)
    monitor = NHLMonitor(loader(collate_fn=into_the_buffer))
    assert_start_and_end(Model(), lambda model: fit(model, monitor), data())


def test_a_target_function_may_draw_pop_write_and_call_the_model():
    class Taught(Model):
        def __init__(self):
            super().__init__(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.2), MLP()))
            self.jitter = Jitter()

        def loss(self, batch):
            return super().loss([self.jitter(batch[0]), batch[1]])

    def monitor(model):
        def target(batch):
            model.net(model.jitter(batch[0].mul_(torch.rand(1))))
            return batch.pop()

        return NHLMonitor(target=target)

    with notices():
        assert weights_after(None, monitor, kind=Taught).equal(weights_after(None, kind=Taught))


def test_two_threads_that_measure_leave_the_flags_as_they_were():
    def flags():
        return torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()

    def first_waits(*_):
        if not second.ident:
            second.start()
            second_is_in.wait(0.2)

    def second_waits(*_):
        second_is_in.set()
        first_is_out.wait(5)

    nets, before = (MLP(), MLP()), flags()
    second_is_in, first_is_out = threading.Event(), threading.Event()
    second = threading.Thread(target=measure, args=(nets[1], *data()))
    for net, hook in zip(nets, (first_waits, second_waits), strict=True):
        net.register_forward_pre_hook(hook)
    measure(nets[0], *data())
    first_is_out.set()
    second.join()
    assert second_is_in.is_set() and flags() == before
