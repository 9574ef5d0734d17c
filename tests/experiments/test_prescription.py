"""Networks whose faults are known, and the fixes that the sweep prints for them."""

import copy
import math
import re
import textwrap
from collections import OrderedDict
from functools import cache, partial

import lightning
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import MeanFieldMLP, width_sweep
from tests.rates import networks
from tests.rates.test_transfer import TEXT

WIDTHS = (32, 96, 288)


@cache
def digits():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    x = (pixels - pixels.mean(0)).float() / 16
    # Batches that are ready take less time than the steps.
    return list(DataLoader(TensorDataset(x, labels), batch_size=64, drop_last=True))


class Fit(lightning.LightningModule):
    """`fix` holds the two pieces of code that a sweep printed, and `inputs` is a batch for them."""

    def __init__(self, network, optimizer, width, fix=("", ""), inputs=None):
        super().__init__()
        self.net, self.make_optimizer, self.fix = network(width), partial(optimizer, m=width), fix
        self.names = {"self": self, "model": self, "width": width, "inputs": inputs}
        self.names["make_module"] = partial(Fit, network, optimizer)
        exec(fix[0], self.names)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.net)
        exec(self.fix[1], self.names | {"optimizer": optimizer})
        return optimizer


def pasted(sweep):
    """The code for a new module, and that for `configure_optimizers`."""
    code = "\n".join(line for line in str(sweep).splitlines() if line.startswith("    "))
    start, heading, rest = textwrap.dedent(code).partition("# In configure_optimizers")
    return start, heading + rest


def standard(m):
    layers = nn.Linear(64, m), nn.ReLU(), nn.Linear(m, m), nn.ReLU(), nn.Linear(m, 10)
    return nn.Sequential(*layers)


def mup(m):
    net = standard(m)
    nn.init.normal_(net[4].weight, std=1 / m)
    return net


def mean_field(m):
    return MeanFieldMLP(64, m, out_features=10)


def adam(*powers):
    def make(net, m):
        rates = {net[2 * n].weight: 3e-3 * (m / 32) ** power for n, power in enumerate(powers)}
        return torch.optim.Adam([{"params": p, "lr": rates.get(p, 3e-3)} for p in net.parameters()])

    return make


def sgd(*powers, **options):
    def make(net, m):
        rates = zip(net.weights, powers, strict=True)
        return torch.optim.SGD([{"params": p, "lr": 0.5 * m**n} for p, n in rates], **options)

    return make


LEARNS, UNKNOWN = "learning features", "inconclusive"
#: The network, its optimizer, the rate exponents, and the verdicts after 100 steps.
SIX = {
    "one Adam rate": (standard, adam(0, 0, 0), (0, -1, -1), (UNKNOWN, "blowing up")),
    "muP": (mup, adam(0, -1, -1), (0, 0, 0), (LEARNS, LEARNS)),
    "hidden unscaled": (mup, adam(0, 0, -1), (0, -1, 0), (UNKNOWN, "blowing up")),
    "readout twice": (mup, adam(0, -1, -2), (0, 0, 1), (UNKNOWN, UNKNOWN)),
    "mean-field": (mean_field, sgd(1, 2, 1), (0, 0, 0), (LEARNS, LEARNS)),
    "one SGD rate": (mean_field, sgd(0, 0, 0), (1, 2, 1), ("lazy", "lazy")),
}


@cache
def swept(name, steps, fix=("", "")):
    make = partial(Fit, *SIX[name][:2], fix=fix, inputs=digits()[0][0])
    return width_sweep(make, WIDTHS, digits(), steps=steps, seeds=1)


@pytest.mark.parametrize("steps", [5, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SIX)
def test_the_exponents_and_verdicts_do_not_depend_on_the_duration(name, steps):
    sweep, (*_, exponents, verdicts) = swept(name, steps), SIX[name]
    assert sweep.rate_exponents == exponents
    if (name, steps) == ("mean-field", 5):
        assert sweep.verdicts[0] in (LEARNS, UNKNOWN)
        assert sweep.verdicts[1] == LEARNS
    else:
        assert sweep.verdicts == verdicts
    assert ("Fix:" in str(sweep)) == any(exponents)
    assert ("scales as it should" in str(sweep)) != any(exponents)
    # The others scale some rates already, or hardly train even when narrow.
    assert ("transfer_rates_(" in str(sweep)) == (name == "one Adam rate")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SIX if any(SIX[name][2])])
def test_the_printed_code_is_a_cure(name):
    cured = swept(name, 100, pasted(swept(name, 5)))
    assert cured.exponents == pytest.approx((0, 0), abs=0.15)
    assert cured.verdicts == (LEARNS, LEARNS)
    assert "scales as it should" in str(cured)


@pytest.mark.parametrize("steps", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_the_readouts_start_and_the_logits_are_checked(steps):
    wrong, right = str(swept("one Adam rate", steps)), str(swept("muP", steps))
    assert "layer 3 (`4`), is too large by width^0.5" in wrong
    assert "so they grow with the width" in wrong
    assert "starting weights of layer 3 (`4`) by (width / 32) ** -0.5" in wrong
    assert "layer 3 (`4`), is right" in right
    assert "so they do not grow" in right


def test_the_printed_code_keeps_each_weights_decay():
    make = partial(Fit, mean_field, sgd(0, 0, 0, weight_decay=0.01))
    fix = pasted(width_sweep(make, (8, 16, 32), digits(), steps=1, seeds=1))
    groups = make(64, fix).configure_optimizers().param_groups
    assert [group["lr"] for group in groups] == [32, 2048, 32]
    assert [group["lr"] * group["weight_decay"] for group in groups] == pytest.approx([0.005] * 3)


def one_rate(net, m, optimizer=torch.optim.AdamW):
    return optimizer(net.parameters(), 1e-3)


def short_sweep(network, batch, optimizer=one_rate, fix=("", ""), sizes=(16, 48, 144)):
    make = partial(Fit, network, optimizer, fix=fix, inputs=batch[0])
    return width_sweep(make, sizes, [batch], steps=2, seeds=1)


@pytest.mark.parametrize("name", ["residual", "convolutional_with_head", "Transformer"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_other_networks_are_cured_too(name, optimizer):
    network = getattr(networks, name)
    settings = network, networks.sample(network), partial(one_rate, optimizer=optimizer)
    sweep = short_sweep(*settings)
    first, *middle, readout = sweep.rate_exponents
    is_sgd, reads_input = optimizer is torch.optim.SGD, name != "Transformer"
    assert (first, set(middle), readout) == (is_sgd - 1 + reads_input, {is_sgd - 1}, -1)
    assert "scales as it should" in str(short_sweep(*settings, pasted(sweep)))


WINDOWS = TEXT[:, :-1], TEXT[:, 1:]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_tied_head_is_cured_by_the_two_calls(optimizer):
    settings = partial(networks.GPT, depth=1), WINDOWS, partial(one_rate, optimizer=optimizer)
    sweep = short_sweep(*settings)
    assert "base = make_module(16).net" in str(sweep)
    assert "mean_field" not in str(sweep)
    cured = str(short_sweep(*settings, pasted(sweep)))
    assert "scales as it should" in cured
    assert "so they do not grow" in cured


def test_a_tied_head_with_no_gain_before_it_is_told_to_divide_its_logits():
    def network(m, power=0):
        net = networks.GPT(m, 1, final=networks.OnePlusGain)
        net.logits = (m / 16) ** power
        return net

    text = str(short_sweep(network, WINDOWS))
    assert "Multiply the logits by (width / 16) ** -1" in text
    assert "transfer_" not in text
    assert "mean_field" not in text
    divided = partial(network, power=-1)
    sweep = short_sweep(divided, WINDOWS)
    assert "scales as it should" in str(short_sweep(divided, WINDOWS, fix=pasted(sweep)))


def test_an_lstms_matrices_are_judged_and_cured():
    settings = (
        partial(networks.Recurrent, hidden=True),
        (torch.randn(9, 5, 12), torch.arange(9) % 3),
    )
    sweep = short_sweep(*settings)
    assert re.search(r"rnn\.weight_ih_l0 .* right\n.*rnn\.weight_hh_l0 .* too high", str(sweep))
    assert "scales as it should" in str(short_sweep(*settings, fix=pasted(sweep)))


def test_a_second_network_is_named_and_nothing_is_called_right_for_it():
    class Pair(Fit):
        def __init__(self, width):
            super().__init__(mup, adam(0, -1, -1), width)
            self.critic = nn.Linear(64, width // 8)

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.critic(batch[0]).square().mean()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.add_param_group({"params": self.critic.parameters()})
            return optimizer

    text = str(width_sweep(Pair, (16, 32, 64), digits(), steps=1, seeds=1, module="net"))
    assert "Trained, but not checked: critic.weight. " in text
    assert "as it should" not in text


def with_gradients_times(*powers, start=mup):
    """muP, which plain SGD trains well if the layers' gradients are multiplied by m, 1 and 1/m."""

    def network(m):
        net = start(m)
        for layer, power in zip(net[::2], powers, strict=True):
            layer.weight.register_hook(lambda gradient, power=power: gradient * (m / 16) ** power)
        return net

    return short_sweep(network, digits()[0], partial(one_rate, optimizer=torch.optim.SGD))


def test_level_steps_win_over_rates_that_look_wrong():
    sweep = with_gradients_times(1, 0, -1)
    assert sweep.rate_exponents == (0, 0, 0)
    assert set(sweep.verdicts) <= {LEARNS, UNKNOWN}
    assert "right, as measured" in str(sweep)
    assert "Fix:" not in str(sweep)


def test_no_start_is_changed_under_steps_that_are_level():
    sweep = with_gradients_times(0.5, -0.5, -1, start=standard)
    assert "too large by width^0.5" in str(sweep)
    assert "lazy" not in sweep.verdicts
    assert "Fix:" not in str(sweep)
    assert "as it should" not in str(sweep)


def test_lazy_layers_are_swept_and_a_normalised_weight_is_not_judged():
    def network(m):
        middle = parametrizations.weight_norm(nn.Linear(m, m))
        return nn.Sequential(nn.LazyLinear(m), nn.ReLU(), middle, nn.ReLU(), nn.Linear(m, 10))

    sweep = short_sweep(network, digits()[0])
    assert sweep.rate_exponents == pytest.approx((0, math.nan, -1), nan_ok=True)
    assert "transfer_" not in str(sweep)


def test_only_the_layers_that_follow_their_rates_get_a_fix():
    text = str(with_gradients_times(1, 0, 0))
    assert re.findall(r'"(net\S+)": (.*),', text) == [("net.4.weight", "(width / 16) ** -1")]
    assert "transfer_" not in text
    assert "mean_field" not in text


def test_steps_that_shrink_win_over_rates_that_look_right():
    sweep = with_gradients_times(1, -1, -1)
    assert math.isnan(sweep.rate_exponents[1])
    assert re.search(r"layer 2 \(`2`\) go like width\^-(0\.9|1\.0)", str(sweep))
    assert "as it should" not in str(sweep)


def residual(depth):
    blocks = (networks.Gated(16) for _ in range(depth))
    return nn.Sequential(nn.Linear(64, 16), *blocks, nn.LayerNorm(16), nn.Linear(16, 10))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_depth_sweep_finds_the_branches_and_its_fix_cures_them(optimizer):
    settings = residual, digits()[0], partial(one_rate, optimizer=optimizer)
    sweep = short_sweep(*settings, sizes=(1, 3, 9))
    assert re.search(r"1\.down .* -1\.00  too high when deep", str(sweep))
    assert "width" not in str(sweep)
    assert sweep.verdicts[-1] == "blowing up"
    assert "lazy" not in sweep.verdicts
    cured = short_sweep(*settings, pasted(sweep), sizes=(1, 3, 9))
    assert "scales as it should" in str(cured)
    assert abs(cured.exponents[-1]) < sweep.exponents[-1] / 2


def test_a_depth_sweep_follows_the_stream_after_the_last_block():
    x, y = digits()[0]
    models = {}

    def network(depth):
        models[depth] = copy.deepcopy(net := residual(depth))
        return net

    sweep = short_sweep(network, (x, y), sizes=(1, 2, 4))
    for net, drift in zip(models.values(), sweep.drift, strict=True):
        before, optimizer = net[:-2](x), one_rate(net, None)
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
        torch.testing.assert_close(drift[0, -1], (net[:-2](x) - before).square().mean().sqrt())


def test_a_deeper_plain_network_gets_its_drift_and_no_rates():
    def network(depth):
        return MeanFieldMLP(64, 16, depth=depth, out_features=10)

    sweep = short_sweep(network, digits()[0], sizes=(3, 4, 6))
    assert sweep.drift.shape == (3, 1, 2)
    assert all(map(math.isnan, sweep.rate_exponents))
    assert "No rates are known" in str(sweep)
    assert "Fix:" not in str(sweep)


def test_a_notebook_gets_tables_and_a_picture_in_which_names_stay_text():
    name = "<b>a|$^$"

    def network(m):
        return nn.Sequential(OrderedDict(zip([name, *"wxyz"], standard(m), strict=True)))

    page = short_sweep(network, digits()[0])._repr_html_()
    assert (page.count("<table>"), page.count("<img ")) == (2, 1)
    assert page.count("<code>1 (&lt;b&gt;a|$^$)</code>") == 2
    assert "Layer 1 (&lt;b&gt;a|$^$) cannot be judged" in page
    assert "<b>" not in page


def test_a_middle_layer_whose_start_ignores_the_width_is_told():
    def network(m):
        net = mup(m)
        nn.init.normal_(net[2].weight, std=0.2)
        return net

    text = str(short_sweep(network, digits()[0], adam(0, -1, -1)))
    assert "Multiply the starting weights of layer 2 (`2`) by (width / 16) ** -0.5" in text
    assert "Multiply the rate" not in text


@pytest.mark.parametrize(("stop", "verdict"), [(4, "frozen"), (3, UNKNOWN)], ids=["all", "weight"])
def test_a_layer_at_rate_zero_does_not_pass_on_the_drift_that_it_inherits(stop, verdict):
    def optimizer(net, m):
        made = adam(0, -1, -1)(net, m)
        for group in made.param_groups[2:stop]:
            group["lr"] = 0.0
        return made

    sweep = short_sweep(mup, digits()[0], optimizer)
    assert sweep.drift.min() > 0
    assert sweep.verdicts == (LEARNS, verdict)
    assert math.isnan(sweep.rate_exponents[1])


def test_nothing_is_prescribed_for_an_optimizer_whose_scaling_is_not_known():
    sweep = short_sweep(mup, digits()[0], partial(one_rate, optimizer=torch.optim.RMSprop))
    assert [math.isnan(exponent) for exponent in sweep.rate_exponents] == [True] * 3
    assert "Nothing is claimed" in str(sweep)
    assert "Fix:" not in str(sweep)
    assert "as it should" not in str(sweep)
