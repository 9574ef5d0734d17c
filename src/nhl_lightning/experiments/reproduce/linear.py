"""Figure 2: three-layer linear networks against the infinite-width curve."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import trange

from nhl_lightning.experiments.reproduce import Claim, Result, new_figure, seeded
from nhl_lightning.limits.solver import solve_nhl
from nhl_lightning.models.mlp import MeanFieldMLP

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The coefficients v of the linear function, through training.
Path = Float[Tensor, "times features"]

FEATURES, ROWS, RATE, STEPS, EVERY = 10, 50, 0.0025, 800, 5
LIMIT = "infinite width (solve_nhl)"
POPULATION, SAMPLE = "linear regression, population loss", "linear regression, the same 50 rows"


def run(quick: bool) -> Result:
    widths = (64, 2048 if quick else 8192)
    times = RATE * torch.arange(0, STEPS + 1, EVERY, dtype=torch.float64)
    with seeded(0):
        inputs, truth = torch.randn(ROWS, FEATURES), torch.randn(FEATURES)
        finite = {
            width: descend(_network(width), inputs, truth, RATE, STEPS)[::EVERY] for width in widths
        }
    solution = solve_nhl(
        inputs, inputs @ truth, times, activation="identity", bias_std=0, probe=torch.eye(FEATURES)
    )
    paths = {
        LIMIT: solution.outputs[..., 0].float(),
        POPULATION: _regression(torch.eye(FEATURES), truth),
        SAMPLE: _regression(inputs.T @ inputs / ROWS, truth),
    }
    size = truth.norm()
    distances = {width: (path - paths[LIMIT]).norm(dim=1) / size for width, path in finite.items()}
    detours = {
        name: float(_detour(paths[LIMIT], paths[name]) / size) for name in (POPULATION, SAMPLE)
    }
    settings = {
        "features": FEATURES,
        "rows": ROWS,
        "widths": widths,
        "rate": RATE,
        "steps": STEPS,
        "target": "v* and the inputs are standard normal",
        "seed": 0,
    }
    numbers = {
        "target": truth,
        "times": times,
        "limit": paths[LIMIT],
        "networks": finite,
        "relative_distance_from_limit": distances,
        "relative_detour_from": detours,
    }
    figure = _draw(times, finite, paths, distances, truth)
    return Result(figure, settings, numbers, _claims(distances, detours))


def _network(width: int) -> MeanFieldMLP:
    return MeanFieldMLP(FEATURES, width, activation="identity", bias_std=0.0)


@torch.no_grad()
def descend(network: MeanFieldMLP, inputs: Tensor, truth: Tensor, rate: float, steps: int) -> Path:
    """Gradient descent at mean-field rates, in place, with v before each step and after the last.

    In a linear network each gradient has rank one, which saves a product with every row.
    """
    first, middle, (readout,) = network.weights
    width, covariance, path = len(first), inputs.T @ inputs / len(inputs), []
    for step in trange(steps + 1, desc=f"width {width}", leave=False, disable=None):
        pulled = readout @ middle / width
        path.append(pulled @ first / width)
        if step < steps:
            residual = covariance @ (path[-1] - truth)
            pushed = first @ residual
            output = middle @ pushed / width
            middle.addr_(readout, pushed, alpha=-rate)
            first.addr_(pulled, residual, alpha=-rate)
            readout.sub_(output, alpha=rate)
    return torch.stack(path)


def _regression(covariance: Tensor, truth: Tensor) -> Path:
    """The whole path of dv/dt = -Σ (v - v*) from 0."""
    rates, axes = torch.linalg.eigh(covariance)
    times = torch.logspace(-4, 2, 4000)[:, None]
    path: Tensor = -(-times * rates).expm1() * (truth @ axes) @ axes.T
    return path


def _detour(path: Path, other: Path) -> Tensor:
    """How far `path` strays from the curve that `other` traces, whatever their speeds."""
    return torch.cdist(path, other).amin(1).max()


def _claims(distances: dict[int, Tensor], detours: dict[str, float]) -> list[Claim]:
    (narrow, far), (wide, near) = ((width, float(d.max())) for width, d in distances.items())
    return [
        Claim(
            "The NHL dynamics closely predict gradient descent when the width is large.",
            f"largest distance {near:.3f} ‖v*‖ at width {wide}, {far:.3f} ‖v*‖ at width {narrow}",
            "the wide network's under 0.05, and under the narrow one's",
            near < min(0.05, far),
        ),
        Claim(
            "Their path is nonlinear, unlike that of linear regression under the population loss.",
            f"it strays {detours[POPULATION]:.3f} ‖v*‖ from that straight line, and "
            f"{detours[SAMPLE]:.3f} ‖v*‖ from the path of regression on the same rows",
            "over 0.05 from the straight line",
            detours[POPULATION] > 0.05,
        ),
    ]


def _draw(
    times: Tensor,
    finite: dict[int, Path],
    paths: dict[str, Path],
    distances: dict[int, Tensor],
    truth: Tensor,
) -> "Figure":
    figure = new_figure(f"Three-layer linear networks, d = {FEATURES}, n = {ROWS}", 11, 4.8)
    plane, gaps = figure.subplots(1, 2)
    for width, path in finite.items():
        plane.plot(*path.T[:2], linewidth=2.5, label=f"gradient descent, width {width}")
        gaps.plot(times, distances[width], label=f"width {width}")
    styles = [("--", "black"), ("-.", "tab:green"), (":", "grey")]
    for (label, path), (dashes, colour) in zip(paths.items(), styles, strict=True):
        plane.plot(*path.T[:2], dashes, color=colour, label=label)
    plane.plot(*truth[:2], "*", color="tab:red", markersize=13, label="target v*")
    plane.set(title="Paths of f(x) = v·x, from v ≈ 0 to v*", xlabel="$v_1$", ylabel="$v_2$")
    gaps.set(
        title="Distance from the infinite-width path",
        xlabel="time = rate × steps",
        ylabel="‖v - v∞‖ / ‖v*‖",
        yscale="log",
    )
    gaps.legend()
    figure.legend(*plane.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
