import pytest
import torch

from nhl_lightning.ladder.activations import CATALOGUE, as_activation, identify


@pytest.mark.parametrize("activation", CATALOGUE.values(), ids=CATALOGUE)
def test_the_catalogues_properties(activation):
    grid = torch.linspace(-12, 12, 2_400_001, dtype=torch.float64)
    slope = (activation(grid).diff() / grid.diff()).abs().max()
    if activation.lipschitz is None:
        assert slope > 20
    else:
        assert activation.lipschitz * (1 - 1e-4) < slope < activation.lipschitz * (1 + 1e-8)
    assert torch.allclose(activation(3 * grid), 3 * activation(grid)) == activation.homogeneous
    assert identify(lambda h: 2.5 * activation(h)) == (activation, pytest.approx(2.5))


def test_names_and_callables():
    assert as_activation("ReLU") is as_activation(torch.nn.ReLU(inplace=True)) is CATALOGUE["relu"]
    assert as_activation(lambda h: 2 * h.relu())(torch.ones(1)) == 2
    assert as_activation(torch.nn.LeakyReLU(0.2)) != as_activation(torch.nn.LeakyReLU(0.3))
    assert as_activation(torch.nn.PReLU())(-torch.ones(1)) == -0.25
    with pytest.raises(ValueError, match=r"'rleu'.*relu, identity"):
        as_activation("rleu")


@pytest.mark.parametrize("activation", CATALOGUE.values(), ids=CATALOGUE)
def test_derivatives_are_autograds(activation):
    points = torch.tensor([-2.0, -0.0, 0.0, 1e-30, 0.5, 7.0], requires_grad=True)
    (expected,) = torch.autograd.grad(activation(points).sum(), points)
    found = activation.derivative(points)
    assert found.equal(expected)
    assert not found.requires_grad
