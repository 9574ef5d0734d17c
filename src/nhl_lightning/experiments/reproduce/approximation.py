"""Theorem 9: sampling m neurons a layer costs a squared error of order 1 / m."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.experiments.power_law import fit_power_law
from nhl_lightning.experiments.reproduce import Claim, Result, new_figure, seeded
from nhl_lightning.functional import complexity_bound
from nhl_lightning.ladder import Ladder
from nhl_lightning.models.constructions import narrow
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.reader import read_ladder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEATURES, DEPTHS, ROWS, RATE = 4, (2, 3, 4), 256, 0.1
WIDTHS = (16, 32, 64, 128, 256)


def run(quick: bool) -> Result:
    source, steps, draws = (256, 150, 100) if quick else (1024, 400, 1000)
    errors, bounds, fits = {}, {}, {}
    with seeded(0):
        for depth in tqdm(DEPTHS, desc="depths", leave=False, disable=None):
            ladder = _trained(depth, source, steps)
            errors[depth] = torch.stack([_errors(ladder, width, draws) for width in WIDTHS])
            bounds[depth] = _bound(ladder) / torch.tensor(WIDTHS)
            fits[depth] = _relative_error(ladder.outputs, _target(ladder.inputs))
    means = {depth: runs.mean(1) for depth, runs in errors.items()}
    spreads = {depth: runs.std(1) / draws**0.5 for depth, runs in errors.items()}
    settings = {
        "target": "|x1| - |x2| + relu(x3 + x4), x standard normal",
        "source_width": source,
        "adam_steps": steps,
        "rate": RATE,
        "rows": ROWS,
        "widths": WIDTHS,
        "draws": draws,
    }
    numbers = {
        "relative_error": means,
        "standard_error": spreads,
        "relative_bound": bounds,
        "source_error_on_target": fits,
    }
    return Result(_draw(means, spreads, bounds, source), settings, numbers, _claims(means, bounds))


def _target(inputs: Tensor) -> Tensor:
    """The theorem allows no biases, and a ReLU network needs none for this function."""
    return inputs[:, :1].abs() - inputs[:, 1:2].abs() + inputs[:, 2:].sum(1, keepdim=True).relu()


def _trained(depth: int, width: int, steps: int) -> Ladder:
    """A trained network, read on held-out rows."""
    network = MeanFieldMLP(FEATURES, width, depth=depth, bias_std=0.0)
    optimizer = torch.optim.Adam(network.weights, lr=RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for inputs in torch.randn(steps, 128, FEATURES):
        optimizer.zero_grad()
        _relative_error(network(inputs), _target(inputs)).backward()
        optimizer.step()
        schedule.step()
    return read_ladder(network, torch.randn(ROWS, FEATURES))


def _relative_error(values: Tensor, truth: Tensor) -> Tensor:
    return (values - truth).square().mean() / truth.square().mean()


@torch.no_grad()
def _errors(ladder: Ladder, width: int, draws: int) -> Tensor:
    outputs = (narrow(ladder, width)(ladder.inputs) for _ in range(draws))
    return torch.stack([_relative_error(values, ladder.outputs) for values in outputs])


def _bound(ladder: Ladder) -> Tensor:
    """(L - 1)² E‖x‖² (Π Mₗ at p = ∞)², relative to the mean square of f. ReLU has J = 1."""
    complexity = complexity_bound(ladder.weights, p=torch.inf)
    bound = (ladder.depth - 1) ** 2 * ladder.inputs.square().sum(1).mean() * complexity**2
    return bound / ladder.outputs.square().mean()


def _claims(means: dict[int, Tensor], bounds: dict[int, Tensor]) -> list[Claim]:
    slopes = {depth: fit_power_law(WIDTHS, mean).exponent for depth, mean in means.items()}
    slack = {depth: float((bounds[depth] / mean).min()) for depth, mean in means.items()}
    return [
        Claim(
            "The squared error of a sampled network falls like 1/m.",
            "slope "
            + ", ".join(f"{slope:.2f} at depth {depth}" for depth, slope in slopes.items()),
            "each between -1.25 and -0.75",
            all(-1.25 < slope < -0.75 for slope in slopes.values()),
        ),
        Claim(
            "The error is below the theorem's bound.",
            "bound / error at least "
            + ", ".join(f"{ratio:,.0f} at depth {depth}" for depth, ratio in slack.items()),
            "each at least 1",
            min(slack.values()) >= 1,
        ),
    ]


def _draw(
    means: dict[int, Tensor], spreads: dict[int, Tensor], bounds: dict[int, Tensor], source: int
) -> "Figure":
    figure = new_figure(
        f"Sampling m neurons a layer from a trained network of width {source}", 10, 4
    )
    measured, bounded = figure.subplots(1, 2)
    for depth, mean in means.items():
        label = f"depth {depth}: slope {fit_power_law(WIDTHS, mean).exponent:.2f}"
        measured.errorbar(WIDTHS, mean, 2 * spreads[depth], marker="o", capsize=3, label=label)
        (line,) = bounded.plot(WIDTHS, mean, marker="o")
        bounded.plot(WIDTHS, bounds[depth], "--", color=line.get_color())
    guide = means[DEPTHS[0]][0] / 2 * WIDTHS[0] / torch.tensor(WIDTHS)
    measured.plot(WIDTHS, guide, ":", color="grey", label="slope -1")
    measured.set_title("Mean error, with two standard errors")
    bounded.set_title("The same, under Theorem 9's bound (dashed)")
    for axes in (measured, bounded):
        axes.set(
            xscale="log", yscale="log", xlabel="width m", ylabel="squared error / mean square of f"
        )
        axes.set_xticks(WIDTHS, map(str, WIDTHS))
        axes.set_xticks([], minor=True)
    measured.legend()
    return figure
