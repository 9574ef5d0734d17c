"""The demo on the second device.

digits.csv.gz is scikit-learn's copy of the test set of "Optical Recognition of Handwritten Digits",
by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0). It lets the GPU check run
where scikit-learn is not installed.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests import oracle
from tests.runs import events
from tests.simulated.accelerator import placed_on

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_digits_example(second_device, record_property):
    table = np.loadtxt(HERE / "digits.csv.gz", delimiter=",")
    train = runpy.run_path(str(HERE.parents[1] / "examples/digits.py"))["train"]
    digits = table[:, :-1], table[:, -1].astype(np.int64)
    model, monitor = train(digits, enable_progress_bar=False, **placed_on(second_device))
    assert model.trainer.strategy.root_device == second_device

    log, net = events("logs/digits/version_0"), model.net
    weights = [net.fc1.weight, net.fc2.weight, net.fc3.weight]
    ((call, y),) = monitor.run.phase.probe.batches
    expected = oracle.scalars(*call.args, y, weights, [net.fc1.bias, None])
    oracle.assert_scalars({tag: log.Scalars(tag)[-1].value for tag in expected}, expected)
    accuracy = model.trainer.callback_metrics["val_accuracy"]
    assert accuracy >= 0.9
    record_property("Digits example", f"{accuracy:.1%} held-out accuracy")
