"""Theorem 18: trained networks approach the infinite-width solution as they widen."""

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.experiments.power_law import PowerLaw, fit_mean_power_law
from nhl_lightning.experiments.reproduce import Claim, Finding, Result, judged, new_figure, seeded
from nhl_lightning.experiments.reproduce.spread import plot_runs, rms, tick_at
from nhl_lightning.functional import layer_kernel
from nhl_lightning.limits import NHLSolution, solve_nhl
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.rates import mean_field_param_groups
from nhl_lightning.reader import read_ladder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEPTHS, TIMES, ROWS, PROBE_ROWS = (3, 4), (4, 8, 12, 16, 20), 12, 15
TARGET = "1 + x + sin(2.5 x), x evenly spaced on [-1.5, 1.5]"

Distances = dict[str, Float[Tensor, "widths seeds"]]


@dataclass(frozen=True)
class Comparison:
    """Networks of one depth against their limit."""

    #: The RMS distance over times and probe rows, of the outputs and of each layer's kernel.
    distances: Distances
    #: The same from the limit of other networks, whose biases are half as large.
    control: Distances
    solution: NHLSolution


def run(quick: bool, seeds: int | None = None) -> Result:
    widths = (32, 64, 128, 256, 512) if quick else (32, 64, 128, 256, 512, 1024)
    seeds, rate = (seeds or 5, 0.1) if quick else (seeds or 16, 0.05)
    comparisons = {depth: _compare(depth, widths, seeds, rate) for depth in DEPTHS}
    fits = {depth: _fits(widths, found.distances) for depth, found in comparisons.items()}
    settings = {
        "activation": "tanh",
        "bias_std": 1.0,
        "target": TARGET,
        "rows": ROWS,
        "probe_rows": PROBE_ROWS,
        "times": TIMES,
        "widths": widths,
        "seeds": seeds,
        "rate": rate,
    }
    numbers = {
        f"depth_{depth}": {
            "distances": found.distances,
            "slopes": {name: fit.exponent for name, fit in fits[depth].items()},
            "slope_errors": {name: fit.standard_error for name, fit in fits[depth].items()},
            "control_distances": found.control,
            "limit_loss": found.solution.loss,
            "solver_error": found.solution.error,
        }
        for depth, found in comparisons.items()
    }
    claims = [_claim(depth, widths, found) for depth, found in comparisons.items()]
    return Result(_draw(widths, seeds, comparisons), settings, numbers, claims)


def _compare(depth: int, widths: tuple[int, ...], seeds: int, rate: float) -> Comparison:
    inputs, probe = (torch.linspace(-1.5, 1.5, rows)[:, None] for rows in (ROWS, PROBE_ROWS))
    # The offset matters: at depth 4 only the mean of the targets starts the limit moving.
    targets = 1 + inputs + (2.5 * inputs).sin()
    solution, other = (
        solve_nhl(inputs, targets, TIMES, depth=depth, activation="tanh", probe=probe, bias_std=std)
        for std in (1.0, 0.5)
    )
    limits = [part for s in (solution, other) for part in (s.outputs, *s.kernels.unbind(1))]
    runs = []
    pairs = list(product(widths, range(seeds)))
    for number, (width, _) in enumerate(tqdm(pairs, f"depth {depth}", leave=False, disable=None)):
        with seeded(number):
            network = MeanFieldMLP(1, width, depth=depth, activation="tanh")
        found = _train(network, inputs, targets, probe, rate)
        runs.append([rms((a - b).flatten()) for a, b in zip(2 * found, limits, strict=True)])
    names = ["outputs", *(f"kernel {layer}" for layer in range(1, depth))]
    tables = torch.tensor(runs).T.reshape(2, len(names), len(widths), seeds)
    distances, control = (dict(zip(names, table, strict=True)) for table in tables)
    return Comparison(distances, control, solution)


def _train(
    network: MeanFieldMLP, inputs: Tensor, targets: Tensor, probe: Tensor, rate: float
) -> list[Tensor]:
    """The outputs and each layer's kernel on the probe, at `TIMES`."""
    optimizer = torch.optim.SGD(mean_field_param_groups(network, inputs, rate))
    wanted, snapshots = [round(time / rate) for time in TIMES], []
    for step in range(1, wanted[-1] + 1):
        optimizer.zero_grad()
        ((network(inputs) - targets).square().mean() / 2).backward()
        optimizer.step()
        if step in wanted:
            ladder = read_ladder(network, probe)
            snapshots.append([ladder.outputs, *map(layer_kernel, ladder.activations)])
    return [torch.stack(curve) for curve in zip(*snapshots, strict=True)]


def _fits(widths: tuple[int, ...], distances: Distances) -> dict[str, PowerLaw]:
    return {name: fit_mean_power_law(widths, runs, power=2) for name, runs in distances.items()}


def _claim(depth: int, widths: tuple[int, ...], found: Comparison) -> Claim:
    def converging(distances: Distances) -> Finding:
        fits = _fits(widths, distances)
        measured = "slope " + ", ".join(f"{fit} ({name})" for name, fit in fits.items())
        return measured, all(fit.near(-0.5, 0.2) for fit in fits.values())

    return judged(
        f"At depth {depth}, outputs and kernels converge to the NHL dynamics as the width grows.",
        "each within 0.2 of the -1/2 of a sample mean, and two standard errors from 0",
        converging(found.distances),
        "against the limit for biases half as large",
        converging(found.control),
    )


def _draw(widths: tuple[int, ...], seeds: int, comparisons: dict[int, Comparison]) -> "Figure":
    title = f"Trained tanh networks against their limit: {seeds} seeds, bars of two standard errors"
    figure = new_figure(title, 10, 5.4)
    panels = figure.subplots(1, len(DEPTHS), sharey=True)
    for axes, (depth, found) in zip(panels, comparisons.items(), strict=True):
        for number, (name, fit) in enumerate(_fits(widths, found.distances).items()):
            apart = [width * 1.04 ** (number - 1) for width in widths]
            plot_runs(axes, apart, found.distances[name], power=2, label=f"{name}: slope {fit}")
        label = "control: kernel 1 against a wrong limit"
        plot_runs(axes, widths, found.control["kernel 1"], power=2, color="black", label=label)
        lowest = min(float(rms(runs[0])) for runs in found.distances.values())
        guide = [0.5 * lowest * (width / widths[0]) ** -0.5 for width in widths]
        axes.plot(widths, guide, ":", color="grey", label="slope -1/2")
        axes.set(title=f"depth {depth}", yscale="log")
        tick_at(axes, widths, "width m")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), fontsize="small")
    panels[0].set_ylabel("RMS distance from solve_nhl")
    return figure
