import pytest
import torch
from torch.func import hessian, jacrev
from torch.testing import assert_close

from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.ladder.activations import as_activation
from nhl_lightning.limits.dynamics.losses import as_loss
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.tangents import Damping, tangent_kernel

ROWS, OUTPUTS = 5, 3


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_the_tangent_kernel_is_the_rate_weighted_gram_of_the_jacobian():
    inputs, tanh = normal(ROWS, 2), as_activation("tanh")
    weights, biases = [normal(7, 2), normal(4, 7), normal(OUTPUTS, 4)], [normal(7), normal(4)]
    basis = torch.linalg.qr(normal(7, 7)).Q
    network = Network(
        [weights[0], weights[1] @ basis.T, weights[2]],
        [*biases, normal(OUTPUTS)],
        tanh,
        (7, 4),
        basis,
    )
    jacobians = jacrev(lambda w, b: mean_field_forward(inputs, w, b, tanh)[2], (0, 1))
    parts = [part.flatten(2) for group in jacobians(weights, biases) for part in group]
    expected = sum(
        rate * torch.einsum("ikp,jlp->ikjl", part, part)
        for rate, part in zip([2 * 7, 28, 3 * 4, 0.5 * 7, 0.2 * 4], parts, strict=True)
    )
    expected += 0.7 * torch.eye(OUTPUTS, dtype=torch.float64)[:, None]
    rates = [(2, 0.5), (1, 0.2), (3, 0.7)]
    assert_close(tangent_kernel(network, network.forward(inputs), rates), expected)


@pytest.mark.parametrize("name", ["mse", "logistic", "cross_entropy"])
def test_the_cap_slows_the_fast_modes_and_no_others(name):
    loss = as_loss(name, normal(ROWS, OUTPUTS).softmax(1), integers=False)
    outputs, size = normal(ROWS, OUTPUTS), ROWS * OUTPUTS
    factor = normal(size, size)
    theta = factor @ factor.T
    rates, modes = torch.linalg.eig(hessian(loss.value)(outputs).reshape(size, size) @ theta)
    rates, modes = rates.real, modes.real
    cap, residuals = float(rates.mean()), loss.residuals(outputs)
    shares = torch.linalg.solve(modes, residuals.flatten())
    damping = Damping(theta.view(*outputs.shape, *outputs.shape), loss.curvature_root(outputs), cap)
    capped = damping(residuals)
    assert damping.fastest == pytest.approx(float(rates.max()))
    assert_close(capped.flatten(), modes @ (shares * cap / rates.clamp_min(cap)))
