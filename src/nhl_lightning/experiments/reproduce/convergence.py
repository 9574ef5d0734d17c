"""Theorem 18 and Remark 19: what trained networks approach as they widen."""

from collections.abc import Callable, Iterable, Sequence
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
from nhl_lightning.ladder import Ladder
from nhl_lightning.limits import NHLSolution, solve_nhl
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.rates import mean_field_param_groups
from nhl_lightning.reader import read_ladder

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DEPTHS, TIMES, ROWS, PROBE_ROWS = (3, 4), (4, 8, 12, 16, 20), 12, 15
TARGET = "1 + x + sin(2.5 x), x evenly spaced on [-1.5, 1.5]"

# The offset matters: at depth 4 only the mean of the targets starts the limit moving.
INPUTS, PROBE = (torch.linspace(-1.5, 1.5, rows)[:, None] for rows in (ROWS, PROBE_ROWS))
TARGETS = 1 + INPUTS + (2.5 * INPUTS).sin()
#: Enough that their own distance from the limit's law is well below the widest network's.
PARTICLES = {3: (1024, 1024), 4: (1024, 256, 1024)}
DIRECTIONS = 32

Distances = dict[str, Float[Tensor, "widths seeds"]]
Preactivations = Float[Tensor, "times rows neurons"]


@dataclass(frozen=True)
class Comparison:
    """Networks of one depth against their limit."""

    #: Of the outputs, of each layer's kernel, and of the law of each layer's pre-activations.
    distances: Distances
    #: The same from the limit of other networks, whose biases are half as large.
    control: Distances
    solution: NHLSolution


def run(quick: bool, seeds: int | None = None) -> Result:
    widths = (32, 64, 128, 256, 512) if quick else (32, 64, 128, 256, 512, 1024)
    seeds, rate = (seeds or 5, 0.1) if quick else (seeds or 16, 0.05)
    comparisons = {depth: _compare(depth, widths, seeds, rate) for depth in DEPTHS}
    spreads, biased = (_middle_spreads(widths, seeds, rate, std) for std in (0.0, 1.0))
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
        f"depth_{depth}": _numbers(widths, found.distances, found.control)
        | {"limit_loss": found.solution.loss, "solver_error": found.solution.error}
        for depth, found in comparisons.items()
    }
    numbers["without_biases"] = _numbers(widths, spreads, biased)
    claims = [
        _claim(
            f"At depth {depth}, {what} to the NHL dynamics as the width grows.",
            "against the limit for biases half as large",
            widths,
            *(_of_laws(own, laws) for own in (found.distances, found.control)),
        )
        for depth, found in comparisons.items()
        for laws, what in enumerate(["outputs and kernels converge", "the neurons' laws converge"])
    ]
    statement = "At depth 4 without biases, the neurons of layer 2 become all alike."
    claims.append(_claim(statement, "with random biases", widths, spreads, biased))
    with seeded(0):
        neurons = [_middle_layer(width, rate, 0.0) for width in (widths[0], widths[-1])]
    figure = _draw(widths, seeds, comparisons, spreads, biased, neurons)
    return Result(figure, settings, numbers, claims)


def sliced_distance(few: Preactivations, many: Preactivations, directions: Tensor) -> Tensor:
    """The mean Wasserstein distance between two sets of neurons, along unit `directions`.

    A direction mixes the rows, so this tests their joint law. Both counts are powers of two.
    """
    size = max(few.shape[2], many.shape[2])
    a, b = (
        (directions.to(values) @ values).sort().values.repeat_interleave(size // values.shape[2], 2)
        for values in (few, many)
    )
    return (a - b).abs().mean()


def _compare(depth: int, widths: tuple[int, ...], seeds: int, rate: float) -> Comparison:
    solutions = [
        solve_nhl(
            INPUTS,
            TARGETS,
            TIMES,
            depth=depth,
            activation="tanh",
            probe=PROBE,
            bias_std=std,
            particles=PARTICLES[depth],
        )
        for std in (1.0, 0.5)
    ]
    limits = [_curves(map(own.ladder, range(len(TIMES)))) for own in solutions]
    with seeded(0):
        directions = torch.nn.functional.normalize(torch.randn(DIRECTIONS, PROBE_ROWS))

    def distance(name: str, found: Tensor, limit: Tensor) -> Tensor:
        if name.startswith("law"):
            return sliced_distance(found, limit.float(), directions)
        return rms((found - limit).flatten())

    def distances(width: int) -> list[Tensor]:
        found = _curves(_train(MeanFieldMLP(1, width, depth=depth, activation="tanh"), rate, TIMES))
        return [distance(name, found[name], limit[name]) for limit in limits for name in found]

    tables = _over_runs(distances, widths, seeds, f"depth {depth}").unflatten(0, (2, -1))
    own, control = (dict(zip(limits[0], table, strict=True)) for table in tables)
    return Comparison(own, control, solutions[0])


def _middle_spreads(widths: tuple[int, ...], seeds: int, rate: float, bias_std: float) -> Distances:
    """How far layer 2's neurons are from their mean, as a share of that mean, which starts at 0."""

    def spread(width: int) -> list[Tensor]:
        neurons = _middle_layer(width, rate, bias_std)
        return [rms(neurons.std(1)) / rms(neurons.mean(1))]

    return {"spread of layer 2": _over_runs(spread, widths, seeds, "spread")[0]}


def _middle_layer(width: int, rate: float, bias_std: float) -> Float[Tensor, "rows neurons"]:
    # Without biases a deep limit moves only if σ(0) is not 0, which rules out tanh.
    network = MeanFieldMLP(1, width, depth=4, activation="softplus", bias_std=bias_std)
    return _train(network, rate, TIMES[:1])[0].preactivations[1]


def _over_runs(
    measure: Callable[[int], list[Tensor]], widths: tuple[int, ...], seeds: int, label: str
) -> Float[Tensor, "values widths seeds"]:
    runs, pairs = [], list(product(widths, range(seeds)))
    for number, (width, _) in enumerate(tqdm(pairs, label, leave=False, disable=None)):
        with seeded(number):
            runs.append(measure(width))
    return torch.tensor(runs).T.reshape(-1, len(widths), seeds)


def _train(network: MeanFieldMLP, rate: float, times: Sequence[float]) -> list[Ladder]:
    """The network on the probe at each time."""
    optimizer = torch.optim.SGD(mean_field_param_groups(network, INPUTS, rate))
    wanted, ladders = [round(time / rate) for time in times], []
    for step in range(1, wanted[-1] + 1):
        optimizer.zero_grad()
        ((network(INPUTS) - TARGETS).square().mean() / 2).backward()
        optimizer.step()
        if step in wanted:
            ladders.append(read_ladder(network, PROBE))
    return ladders


def _curves(ladders: Iterable[Ladder]) -> dict[str, Tensor]:
    """Each with time as its first axis."""
    points = [
        {"outputs": ladder.outputs}
        | {f"kernel {n}": layer_kernel(u) for n, u in enumerate(ladder.activations, 1)}
        | {f"law {n}": h for n, h in enumerate(ladder.preactivations, 1)}
        for ladder in ladders
    ]
    return {name: torch.stack([point[name] for point in points]) for name in points[0]}


def _of_laws(distances: Distances, laws: int) -> Distances:
    return {name: runs for name, runs in distances.items() if name.startswith("law") == laws}


def _fits(widths: tuple[int, ...], distances: Distances) -> dict[str, PowerLaw]:
    return {name: fit_mean_power_law(widths, runs, power=2) for name, runs in distances.items()}


def _numbers(widths: tuple[int, ...], own: Distances, control: Distances) -> dict[str, object]:
    fits = _fits(widths, own)
    return {
        "distances": own,
        "slopes": {name: fit.exponent for name, fit in fits.items()},
        "slope_errors": {name: fit.standard_error for name, fit in fits.items()},
        "control_distances": control,
    }


def _claim(
    statement: str, case: str, widths: tuple[int, ...], own: Distances, control: Distances
) -> Claim:
    def converging(distances: Distances) -> Finding:
        fits = _fits(widths, distances)
        measured = "slope " + ", ".join(f"{fit} ({name})" for name, fit in fits.items())
        return measured, all(fit.near(-0.5, 0.2) for fit in fits.values())

    criterion = "each within 0.2 of the -1/2 of a sample mean, and two standard errors from 0"
    return judged(statement, criterion, converging(own), case, converging(control))


def _draw(
    widths: tuple[int, ...],
    seeds: int,
    comparisons: dict[int, Comparison],
    spreads: Distances,
    biased: Distances,
    neurons: list[Tensor],
) -> "Figure":
    title = f"Trained networks against their limit: {seeds} seeds, bars of two standard errors"
    figure = new_figure(title, 12, 8.4)
    grid = figure.subplots(2, 3)
    for (depth, found), column in zip(comparisons.items(), grid.T, strict=False):
        for laws, (axes, control) in enumerate(zip(column, ("kernel 1", "law 1"), strict=True)):
            controls = {f"{control} against a wrong limit": found.control[control]}
            _draw_slopes(axes, widths, _of_laws(found.distances, laws), controls)
            axes.set_title(f"depth {depth}: {'pre-activations' if laws else 'outputs and kernels'}")
    grid[0, 0].set_ylabel("RMS distance from solve_nhl")
    grid[1, 0].set_ylabel("sliced Wasserstein distance from solve_nhl")
    _draw_slopes(grid[1, 2], widths, spreads, {"with random biases": next(iter(biased.values()))})
    grid[1, 2].set(title="depth 4, no biases: Remark 19", ylabel="spread over neurons / their mean")
    for colour, layer in zip(("C1", "C0"), neurons, strict=True):
        first, *_ = grid[0, 2].plot(PROBE, layer[:, :20], color=colour, linewidth=0.7)
        first.set_label(f"20 neurons of {layer.shape[1]}")
    grid[0, 2].set(title="depth 4, no biases: layer 2", xlabel="x", ylabel="h(x) after training")
    grid[0, 2].legend(fontsize="x-small")
    return figure


def _draw_slopes(
    axes: "Axes", widths: tuple[int, ...], own: Distances, controls: Distances
) -> None:
    for number, (name, fit) in enumerate(_fits(widths, own).items()):
        apart = [width * 1.04 ** (number - 1) for width in widths]
        plot_runs(axes, apart, own[name], power=2, label=f"{name}: slope {fit}")
    for name, runs in controls.items():
        plot_runs(axes, widths, runs, power=2, color="black", label=f"control: {name}")
    lowest = min(float(rms(runs[0])) for runs in own.values())
    guide = [0.5 * lowest * (width / widths[0]) ** -0.5 for width in widths]
    axes.plot(widths, guide, ":", color="grey", label="slope -1/2")
    axes.set(yscale="log", ylim=(guide[-1] / 3, None))
    tick_at(axes, widths, "width m")
    axes.legend(loc="lower left", fontsize="x-small")
