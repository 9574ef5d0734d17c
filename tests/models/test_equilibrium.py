import pickle

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning.functional import layer_kernel
from nhl_lightning.limits import equilibrium_kernel
from nhl_lightning.models.equilibrium import EquilibriumNetwork


def unrolled(network, inputs, matrices):
    state = inputs.new_zeros(*inputs.shape[:-1], len(network.input_weight))
    for matrix in matrices:
        state = network.activation(state @ matrix.T + inputs @ network.input_weight.T)
    return state @ network.readout.T


@pytest.mark.parametrize("activation", ["tanh", "relu", "gelu", nn.PReLU(), nn.ELU(inplace=True)])
def test_implicit_gradients_match_a_long_unrolled_loop(activation):
    network = EquilibriumNetwork(3, 20, out_features=2, activation=activation).double()
    inputs = torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)
    outputs, expected = network(inputs), unrolled(network, inputs, [network.weights[0]] * 400)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-10)
    leaves = [inputs, *network.parameters()]
    gradients = [torch.autograd.grad(f.sin().sum(), leaves) for f in (outputs, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("depth", "tied", "count"), [(2, True, 0), (5, True, 1), (5, False, 3)])
def test_a_fixed_depth_counts_weight_layers(depth, tied, count):
    network, inputs = EquilibriumNetwork(3, 8, depth=depth, tied=tied), torch.randn(5, 3)
    assert len(network.weights) == count
    matrices = [torch.zeros(8, 8), *list(network.weights) * (depth - 2 if tied else 1)]
    torch.testing.assert_close(network(inputs), unrolled(network, inputs, matrices))


@pytest.mark.parametrize(("depth", "tied"), [(3, True), (6, False), (None, True)])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_wide_networks_have_the_limit_s_kernel(activation, depth, tied):
    inputs = torch.randn(4, 3)
    settings = {"activation": activation, "weight_std": 0.8, "input_std": 1.3, "depth": depth}
    with torch.no_grad():
        networks = (EquilibriumNetwork(3, 400, tied=tied, **settings) for _ in range(60))
        samples = torch.stack([layer_kernel(network.hidden_state(inputs)) for network in networks])
    error = samples.mean(0) - equilibrium_kernel(inputs, **settings) / 0.8**2
    assert (error.abs() < 4 * samples.std(0) / len(samples) ** 0.5).all()


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_warns_when_the_state_does_not_converge(activation):
    network = EquilibriumNetwork(3, 64, activation=activation, weight_std=4.0)
    with pytest.warns(RuntimeWarning, match="state has not converged"):
        network(torch.randn(5, 3))


def test_warns_when_the_gradient_does_not_converge():
    # Zero is a fixed point at once, but an unstable one.
    outputs = EquilibriumNetwork(3, 64, weight_std=2.0)(torch.zeros(1, 3))
    with pytest.warns(RuntimeWarning, match="gradient has not converged"):
        outputs.sum().backward()


def test_each_row_converges_whatever_its_size():
    network = EquilibriumNetwork(3, 16, activation="relu")
    row = torch.randn(1, 3)
    outputs = network(torch.cat([row, 1e-20 * row, 0 * row, row / 0]))
    torch.testing.assert_close(outputs[1:3] * 1e20, torch.cat([outputs[:1], 0 * outputs[:1]]))
    assert outputs[3].isnan()


def test_second_derivatives_are_refused():
    inputs = torch.randn(5, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="fixed `depth`"):
        torch.autograd.grad(EquilibriumNetwork(3, 8)(inputs).sum(), inputs, create_graph=True)


def test_survives_pickling():
    network, inputs = EquilibriumNetwork(3, 8), torch.randn(5, 3)
    assert torch.equal(pickle.loads(pickle.dumps(network))(inputs), network(inputs))


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = EquilibriumNetwork(3, 32)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_trains_in_lightning(precision):
    module, inputs = Regression(), torch.randn(40, 3)
    batch = (inputs, inputs[:, :1].tanh())
    before, start = module.training_step(batch), module.network.weights[0].detach().clone()
    trainer = lightning.Trainer(
        max_steps=40, barebones=True, precision=precision, accelerator="cpu"
    )
    trainer.fit(module, DataLoader(TensorDataset(*batch), batch_size=40))
    assert module.training_step(batch) < before / 10
    assert not torch.equal(module.network.weights[0], start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tied": False}, "Pass `depth`"),
        ({"depth": 1}, "`depth` is 1"),
        ({"weight_std": -1}, "`weight_std` is -1"),
        ({"tolerance": -1}, "`tolerance` is -1"),
        ({"max_iterations": 0}, "`max_iterations` is 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        EquilibriumNetwork(3, 8, **options)
