"""The self-check refuses a model that does not compute what its ops say."""

import pytest
import torch
from torch import nn

from nhl_lightning import LadderError, measure


def tampered(position, factor):
    """An MLP in which NumPy, unseen by torch, scales the result of one module."""
    net = nn.Sequential(nn.Linear(5, 70), nn.Tanh(), nn.Linear(70, 40), nn.Tanh(), nn.Linear(40, 2))

    def scale(module, inputs, output):
        output.numpy()[:] *= factor

    net[position].register_forward_hook(scale)
    return net


@pytest.mark.parametrize(
    ("position", "part"),
    [
        (0, "weight and bias of layer 1"),
        (1, "activation function of layer 1"),
        (2, "weight and bias of layer 2"),
        (3, "activation function of layer 2"),
        (4, "weight and bias of layer 3"),
    ],
)
def test_an_error_of_a_thousandth_is_caught_where_it_is(position, part):
    inputs = torch.randn(50, 5)
    assert measure(tampered(position, 1), inputs)
    with pytest.raises(LadderError, match=part):
        measure(tampered(position, 1.001), inputs)
