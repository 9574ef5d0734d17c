"""Other libraries, doing the same work and giving the same numbers."""

import warnings
from functools import partial

import torch
from asdl.kernel import empirical_class_wise_hadamard_ntk
from cka import cka_from_features
from ckatorch import cka_base
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch_module_monitor import ModuleMonitor

from benchmarks.floor import measuring
from benchmarks.harness import Work, compare, require_same
from benchmarks.workload import Scaled, Workload, batch, mlp
from nhl_lightning import measure, read_ladder
from nhl_lightning.functional import cka
from nhl_lightning.quantities import tangent_kernel

_MOST_JACOBIAN_BYTES = 8e9


def against_peers(width: int, device: torch.device, budget: float) -> None:
    _monitors(width, device, budget)
    _cka(width, device, budget)
    _tangent(width, device, budget)


def _monitors(width: int, device: torch.device, budget: float) -> None:
    torch.manual_seed(0)
    load = Workload.of(256, width, device)
    torch.manual_seed(0)
    theirs = _hooked(Workload.of(256, width, device))
    ours = measuring(load, ["alignment", "kernel_change", "drift", "complexity"])
    found = ours()
    for tag, value in theirs().items():
        require_same(f"The peers' {tag}", found[tag], value)
    compare("measure, 256 rows / ckatorch + torch-module-monitor", ours, theirs, device, budget)


def _hooked(load: Workload) -> Work:
    """torch-module-monitor, which reruns a reference model, for drift and norms; then ckatorch."""
    hidden = [index for index, layer in enumerate(load.net) if isinstance(layer, nn.ReLU)]
    monitor = ModuleMonitor(monitor_step_fn=lambda step: True, format_module_name_fn=str)
    monitor.set_module(load.net)
    monitor.set_reference_module(load.start)
    before = "|".join(f"{index - 1}$" for index in hidden)
    monitor.add_activation_difference_metric(
        "squares", lambda a, b: (a - b).square().mean(1), before
    )
    monitor.add_parameter_metric("norm", torch.norm)
    features: dict[nn.Module, Tensor] = {}
    for layer in (net[index] for net in (load.net, load.start) for index in hidden):
        layer.register_forward_hook(lambda module, _, output: features.update({module: output}))
    classes, steps = nn.functional.one_hot(load.targets).float(), iter(range(10**9))

    @torch.no_grad()
    def work() -> dict[str, float]:
        monitor.begin_step(next(steps))
        load.start(load.inputs)
        load.net(load.inputs)
        monitor.monitor_parameters()
        monitor.end_step()
        logged = monitor.get_step_metrics()
        norms = torch.tensor([value for key, value in logged.items() if key.endswith("norm")])
        tags = {
            "nhl_complexity/upper": (norms / len(load.net[0].weight)).prod()
            * len(load.net[0].weight)
        }
        for layer, index in enumerate(hidden, 1):
            now, start = features[load.net[index]], features[load.start[index]]
            squares = next(v for key, v in logged.items() if key.endswith(f"/{index - 1}/squares"))
            tags[f"nhl_drift/layer_{layer}"] = squares**0.5
            tags[f"nhl_alignment/layer_{layer}"] = cka_base(now, classes)
            tags[f"nhl_kernel_change/layer_{layer}"] = 1 - cka_base(now, start)
        return tags

    return work


def _cka(width: int, device: torch.device, budget: float) -> None:
    a = torch.randn(2048, width, device=device)
    a, b = a.relu(), (a + torch.randn_like(a)).relu()

    def theirs() -> Tensor:
        # In float32 it is right only on centred features.
        return cka_from_features(a - a.mean(0), b - b.mean(0))

    ours = partial(cka, a, b, debiased=True)
    require_same("pytorch-cka", ours(), theirs())
    compare("cka, 2048 rows / pytorch-cka", ours, theirs, device, budget)


def _tangent(width: int, device: torch.device, budget: float) -> None:
    net, inputs = _with_unit_rates(mlp(width, outputs=1)).to(device), batch(256, device)[0]
    parameters = {name: weight.detach() for name, weight in net.named_parameters()}

    ours = partial(measure, net, inputs, quantities="tangent")
    kernel = tangent_kernel(read_ladder(net, inputs))
    require_same("measure", ours()["nhl_tangent/scale"], kernel.diagonal().mean())
    warnings.filterwarnings("ignore", "Using a non-full backward hook")

    def asdl() -> Tensor:
        return empirical_class_wise_hadamard_ntk(net, inputs)[..., 0]

    def jacobians() -> Tensor:
        output = grad(lambda weights, row: functional_call(net, weights, row)[0])
        rows = [j.flatten(1) for j in vmap(output, (None, 0))(parameters, inputs).values()]
        return sum(row @ row.T for row in rows)

    fits = 4 * len(inputs) * sum(map(torch.numel, parameters.values())) < _MOST_JACOBIAN_BYTES
    for name, theirs in [("ASDL", asdl), *[("torch.func", jacobians)] * fits]:
        require_same(name, kernel, theirs())
        compare(f"tangent kernel, 256 rows / {name}", ours, theirs, device, budget)


def _with_unit_rates(net: nn.Sequential) -> nn.Sequential:
    """The same function, stored so that its plain tangent kernel is the mean-field one."""
    layers: list[nn.Module] = []
    linears = [layer for layer in net if isinstance(layer, nn.Linear)]
    width = len(linears[0].weight)
    for index, linear in enumerate(linears):
        scale = width**0.5 if index == 0 else width**-0.5 if linear is linears[-1] else 1
        linear.weight.data /= scale * (width if index else 1)
        layers += [linear, *[Scaled(scale)] * (scale != 1), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
