import copy
from itertools import product

import pytest
import torch
from torch import nn

from nhl_lightning import LadderError, MeanFieldMLP, measure, read_ladder
from nhl_lightning.models.constructions import deepen, narrow


def classifier(outputs=3):
    """A chain with a flattening front, a folded BatchNorm, two activations and an output bias."""
    norm = nn.BatchNorm1d(9)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = [nn.Flatten(), nn.Linear(6, 9), norm, nn.Tanh(), nn.Linear(9, 7), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(7, outputs)).double().eval()


def images():
    return torch.randn(11, 2, 3, dtype=torch.float64)


def upper(module, inputs, p):
    return measure(module, inputs, p=p)["nhl_complexity/upper"]


def test_narrowing_keeps_whole_neurons_with_their_mean_field_weights():
    inputs = images()
    source = read_ladder(classifier(), inputs)
    result = read_ladder(narrow(source, [4, 5]), inputs)
    assert result.widths == (4, 5)
    first, second = (
        (new[:, None] - old).abs().argmin(1)
        for new, old in zip(result.biases, source.biases, strict=True)
    )
    z, w, a = source.weights
    torch.testing.assert_close(result.weights, (z[first], w[second][:, first], a[:, second]))
    hidden = source.activations[0][:, first] @ w[second][:, first].T / 4 + source.biases[1][second]
    expected = hidden.relu() @ a[:, second].T / 5 + source.links[-1].bias
    torch.testing.assert_close(result.outputs, expected)


def test_one_hidden_layer_has_the_error_of_a_sample_mean():
    inputs = torch.randn(6, 3)
    ladder = read_ladder(MeanFieldMLP(3, 40, depth=2), inputs)
    variance = (ladder.activations[0] * ladder.weights[1]).var(1, correction=0).mean()
    for width in (5, 80):
        with torch.no_grad():
            outputs = torch.stack([narrow(ladder, width)(inputs) for _ in range(600)])
        errors = (outputs - ladder.outputs).square().mean((1, 2))
        assert abs(errors.mean() - variance / width) < 4 * errors.std() / len(errors) ** 0.5


def test_a_generator_makes_narrowing_repeatable_and_spares_the_global_one():
    inputs = images()
    ladder, state = read_ladder(classifier(), inputs), torch.get_rng_state()
    a, b = (narrow(ladder, 4, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    deepen(ladder)
    assert torch.equal(a(inputs), b(inputs))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("outputs", "p"), list(product([1, 3], [2.0, torch.inf])))
def test_deepening_keeps_the_function_and_costs_root_2k(outputs, p):
    network, inputs, others = classifier(outputs), images(), 10 * images()
    deeper = deepen(read_ladder(network, inputs))
    torch.testing.assert_close(deeper(others), network(others), rtol=0, atol=1e-12)
    assert read_ladder(deeper, inputs).widths == (9, 7, 2 * outputs)
    growth = upper(deeper, inputs, p) / upper(network, inputs, p)
    assert growth.item() == pytest.approx((2 * outputs) ** 0.5)


def test_deepening_a_one_signed_readout_twice():
    network, inputs = MeanFieldMLP(3, 8), torch.randn(5, 3)
    network.weights[-1].data.abs_()
    twice = deepen(read_ladder(deepen(read_ladder(network, inputs)), inputs))
    torch.testing.assert_close(twice(inputs), network(inputs))
    assert upper(twice, inputs, 2.0) <= 2 * upper(network, inputs, 2.0)


@pytest.mark.parametrize("build", [deepen, lambda ladder: narrow(ladder, 4)])
def test_the_result_is_a_trainable_network_of_its_own(build):
    inputs = images()
    ladder = read_ladder(classifier(), inputs)
    before, network = copy.deepcopy((ladder.weights, ladder.biases)), build(ladder)
    network(inputs).sum().backward()
    for parameter in network.parameters():
        assert parameter.grad is not None
        parameter.data.zero_()
    torch.testing.assert_close((ladder.weights, ladder.biases), before)


def test_behind_a_front_the_result_takes_the_chain_s_inputs():
    network = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), classifier()).double().eval()
    ladder = read_ladder(network[2], network[:2](inputs := images()))
    torch.testing.assert_close(deepen(ladder)(ladder.inputs), network(inputs))
    ladder = read_ladder(lambda rows: network[2](rows.sin()), inputs)
    with pytest.warns(UserWarning, match="transforms its inputs") as caught:
        deeper = deepen(ladder)
    assert caught[0].filename == __file__
    torch.testing.assert_close(deeper(inputs.sin()), ladder.outputs)


def test_refusals_name_the_cause():
    inputs, network = torch.randn(5, 3), MeanFieldMLP(3, 8, activation="tanh")
    ladder = read_ladder(network, inputs)
    with pytest.raises(LadderError, match="tanh"):
        deepen(ladder)
    for width in (0, 2.5, [4, 4, 4]):
        with pytest.raises(ValueError, match="`width` is"):
            narrow(ladder, width)
    with pytest.raises(TypeError, match="read_ladder"):
        narrow(network, 4)
    normed = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))
    with pytest.raises(LadderError, match="plain chain"):
        narrow(read_ladder(normed, inputs), 4)
