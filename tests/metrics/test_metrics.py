import pickle
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

from nhl_lightning import LadderError, read_ladder
from nhl_lightning.metrics import (
    CKA,
    LayerKernel,
    NHLComplexity,
    PreactivationDrift,
    TargetAlignment,
)
from tests import oracle
from tests.metrics.cases import cases
from tests.runs import MLP, Model, data, loader, trainer


# A batch of one row or one class has no value of its own.
@pytest.mark.filterwarnings("ignore:.* is undefined")
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 48), max_size=6), st.booleans(), st.sampled_from([0, 1000]))
def test_any_split_gives_the_pooled_value(cuts, call, offset):
    x, y = data()
    order = y.argsort()
    for metric, arguments, expected in cases(x[order] + offset, 10**9 * y[order] - 7):
        for batch in zip(*(values.tensor_split(sorted(cuts)) for values in arguments), strict=True):
            (metric if call and len(batch[0]) else metric.update)(*batch)
        oracle.assert_close(metric.compute(), expected)


def test_calling_gives_the_batchs_value_and_reset_forgets():
    for (metric, arguments, expected), (_, other, _) in zip(
        cases(*data()), cases(*data(seed=2)), strict=True
    ):
        metric(*other)
        oracle.assert_close(metric(*arguments), expected)
        metric.reset()
        metric.update(*(values.numpy() for values in arguments))
        oracle.assert_close(pickle.loads(pickle.dumps(metric)).clone().compute(), expected)


@pytest.mark.parametrize("call", [False, True])
def test_memory_does_not_grow_with_the_rows_and_holds_no_graph(call):
    x, y = data()
    for metric, arguments, _ in cases(x.requires_grad_(), y)[:3]:
        sizes = set()
        for _ in range(5):
            (metric if call else metric.update)(*arguments)
            sizes.add(sum(record.numel() for record in metric.records))
        assert len(sizes) == 1
        assert not any(record.requires_grad for record in metric.records)


@pytest.mark.parametrize("call", [False, True])
@pytest.mark.parametrize("end", [16, 24, 32, 40, 48])
def test_a_running_window_pools_its_latest_batches(call, end):
    x, y = (values[:end] for values in data())
    for (metric, arguments, _), (*_, expected) in zip(
        cases(x, y), cases(x[-24:], y[-24:]), strict=True
    ):
        running = Running(metric, window=3)
        for batch in zip(*(values.split(8) for values in arguments), strict=True):
            (running if call else running.update)(*batch)
            latest = running.compute()
        oracle.assert_close(latest, expected)


def test_a_collection_keeps_equal_first_states_apart():
    first = PreactivationDrift()
    collection, zeros = MetricCollection({"a": first, "b": first.clone()}), torch.zeros(4, 3)
    collection.update(zeros, zeros)
    collection.reset()
    collection["a"].update(zeros + 1, zeros)
    collection["b"].update(zeros + 25, zeros)
    assert collection.compute() == {"a": 1, "b": 25}


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_logging_from_a_lightning_module(precision):
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            self.alignment.update(*batch)
            self.log("alignment", self.alignment)

    model, run = Validating(), trainer(precision=precision)
    model.alignment = TargetAlignment()
    (found,) = run.validate(model, loader(), verbose=False)
    x, y = data()
    own = oracle.kernel(x.bfloat16() if precision == "bf16-true" else x)
    assert found["alignment"] == pytest.approx(oracle.cka(own, oracle.target_kernel(y)), 1e-6)


def test_complexity():
    net, metric = MLP(), NHLComplexity(p=3)
    for batch in data()[0].split(20):
        metric.update(read_ladder(net, batch))
    oracle.assert_close(metric.compute(), np.prod(oracle.group_norms(*net.mean_field(), p=3)))
    with pytest.raises(LadderError, match="add"):
        metric.update(read_ladder(lambda x: net(x) + x[:, :3], data()[0]))


def test_states_of_version_0_1_load_and_count_on():
    """The file holds the first 20 rows of these cases. It stands for users' own, so keep it."""
    saved = torch.load(Path(__file__).with_name("released_0_1.pt"), weights_only=False)
    x, y = data()
    for (fresh, arguments, expected), state, pickled in zip(
        cases(x, 10**9 * y - 7), saved["state_dicts"], saved["metrics"], strict=True
    ):
        fresh.load_state_dict(state)
        for metric in (fresh, pickled):
            metric.update(*(values[20:] for values in arguments))
            oracle.assert_close(metric.compute(), expected)


def test_states_are_saved_and_merged():
    for (first, arguments, expected), (second, *_), (loaded, *_) in zip(
        *(cases(*data()) for _ in range(3)), strict=True
    ):
        first.persistent(True)
        first.update(*(values[:20] for values in arguments))
        second.update(*(values[20:] for values in arguments))
        torch.save(first.state_dict(), "state.pt")
        loaded.load_state_dict(torch.load("state.pt", weights_only=True))
        second.merge_state(loaded)
        oracle.assert_close(second.compute(), expected)


def test_bad_input():
    x, y = data()
    with pytest.raises(ValueError, match=r"48 rows.*20"):
        CKA().update(x, x[:20])
    metric = TargetAlignment()
    metric.update(x, y)
    with pytest.raises(ValueError, match="different"):
        metric.update(x[:, :2], y)
    kernel = LayerKernel()
    kernel.update(torch.ones(8000, 1))
    with pytest.raises(ValueError, match=r"8200 rows.*8192"):
        kernel.update(torch.ones(200, 1))


def test_plots_and_flags():
    matplotlib.use("agg")
    from matplotlib import pyplot

    for metric, arguments, _ in cases(*data()):
        metric.update(*arguments)
        figure, axes = metric.plot()
        assert axes.has_data()
        assert (metric.is_differentiable, metric.full_state_update) == (False, False)
        pyplot.close(figure)
