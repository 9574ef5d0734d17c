"""The limit of a model that lives on the device."""

from copy import deepcopy

import pytest
from torch.nn import functional as F

from nhl_lightning import compare
from tests.limits.test_own_run import LABELS, X, limit_of, plain, sgd


def test_the_limit_is_that_of_the_same_model_on_the_cpu(second_device):
    net = plain(outputs=3)
    net[0].reset_parameters()
    found = []
    for model, device in ((net, "cpu"), (deepcopy(net).to(second_device), second_device)):
        inputs, labels = X.to(device), LABELS.to(device)
        optimizer = sgd(model, inputs=inputs, bias_lr=1.0, weight_decay=0.1)
        options = {"steps": [0, 40], "held_out": (inputs + 1, labels)}
        found.append(limit_of(model, optimizer, labels, F.cross_entropy, inputs, **options))
    host, there = (solution.history for solution in found)
    assert found[1].outputs.device == second_device
    assert there.point(40) == pytest.approx(host.point(40), rel=1e-2, abs=1e-4)
    compare({"cpu": host}, limit=there)
