"""Theorem 10: how well networks of complexity 1 can agree with random signs.

An optimizer underestimates the supremum, so it can contradict the bound but cannot prove it.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from nhl_lightning.experiments.power_law import fit_mean_power_law
from nhl_lightning.experiments.reproduce import Claim, Finding, Result, judged, new_figure, seeded
from nhl_lightning.experiments.reproduce.spread import plot_runs, standard_error, stated, tick_at
from nhl_lightning.functional.bounds import rademacher_factor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEATURES, WIDTH, RATE = 8, 16, 0.3
DEPTHS = (2, 3, 4, 6)
BY_NEURON = "a norm of 1 for each neuron, not each layer"
PLANTED = "signs that follow the first input"


@dataclass(frozen=True)
class Estimates:
    rows: tuple[int, ...]
    found: Float[Tensor, "depths rows draws"]
    bounds: Float[Tensor, "depths rows"]
    #: The controls: on the fewest rows, and at the least depth.
    by_neuron: Float[Tensor, "depths draws"]
    planted: Float[Tensor, "rows draws"]


def run(quick: bool, seeds: int | None = None) -> Result:
    rows, steps = ((16, 64, 256), 100) if quick else ((16, 32, 64, 128, 256, 512, 1024), 200)
    draws = seeds or (8 if quick else 24)
    with seeded(0):
        inputs = [normalize(torch.randn(draws, count, FEATURES), dim=2) for count in rows]
        sets = [(x, 2.0 * torch.randint(2, x.shape[:2]) - 1) for x in inputs]
        depths = tqdm(DEPTHS, desc="depths", leave=False, disable=None)
        found = [[agreement(*pair, depth, steps) for pair in sets] for depth in depths]
        by_neuron = [agreement(*sets[0], depth, steps, by_neuron=True) for depth in DEPTHS]
        planted = [agreement(x, x[..., 0].sign(), DEPTHS[0], steps) for x in inputs]
    bounds = [[rademacher_factor(depth=depth, rows=n) for n in rows] for depth in DEPTHS]
    estimates = Estimates(
        rows,
        torch.stack(list(map(torch.stack, found))),
        torch.tensor(bounds),
        torch.stack(by_neuron),
        torch.stack(planted),
    )
    settings = {
        "inputs": "uniform on the unit sphere",
        "features": FEATURES,
        "width": WIDTH,
        "depths": DEPTHS,
        "rows": rows,
        "seeds": draws,
        "adam_steps": steps,
        "rate": RATE,
    }
    numbers = {
        "estimate": estimates.found.mean(2),
        "standard_error": standard_error(estimates.found),
        "bound": estimates.bounds,
        "control_by_neuron": estimates.by_neuron.mean(1),
        "control_planted": estimates.planted.mean(1),
    }
    return Result(_draw(estimates), settings, numbers, _claims(estimates))


def agreement(
    inputs: Float[Tensor, "draws rows features"],
    signs: Float[Tensor, "draws rows"],
    depth: int,
    steps: int,
    *,
    by_neuron: bool = False,
) -> Float[Tensor, " draws"]:
    """The largest mean of τ f(x) that Adam finds among ReLU networks without biases.

    Each layer has Frobenius norm 1, so the complexity is at most 1 (Theorem 8).
    """
    draws, _, features = inputs.shape
    sizes = [features, *[WIDTH] * (depth - 1), 1]
    # A network soon commits to outputs of one sign, so each draw gets a network for each sign.
    weights = [torch.randn(2, draws, *shape) for shape in pairwise(sizes)]
    weights[-1].abs_()[1].neg_()
    optimizer = torch.optim.Adam([w.requires_grad_() for w in weights], lr=RATE, maximize=True)
    axes, best = (2,) if by_neuron else (2, 3), torch.zeros(draws)
    for _ in range(steps):
        *hidden, readout = (w / torch.linalg.vector_norm(w, 2, axes, True) for w in weights)
        signal = inputs
        for weight in hidden:
            signal = (signal @ weight).relu()
        outputs = (signal @ readout)[..., 0]
        values = (outputs * signs).mean(2)
        best = best.maximum(values.detach().amax(0))
        optimizer.zero_grad()
        # Relative to their size, since deep networks start with tiny outputs.
        (values / outputs.detach().abs().mean(2).clamp_min(1e-20)).sum().backward()
        optimizer.step()
    return best


def _claims(estimates: Estimates) -> list[Claim]:
    rows, found, bounds = estimates.rows, estimates.found, estimates.bounds

    def under(values: Tensor, limits: Tensor) -> Finding:
        low, high = (values.mean(-1) / limits).aminmax()
        return f"estimate / bound from {low:.2f} to {high:.2f}", bool(low > 0.1 and high < 1)

    def falling(tables: dict[int, Tensor]) -> Finding:
        fits = {depth: fit_mean_power_law(rows, runs) for depth, runs in tables.items()}
        measured = "slope " + ", ".join(f"{fit} at depth {depth}" for depth, fit in fits.items())
        return measured, all(fit.near(-0.5, 0.15) for fit in fits.values())

    allowed = float(bounds[-1, 0] / bounds[0, 0])

    def mild(values: Tensor) -> Finding:
        growth = values[-1] / values[0]
        measured = f"a factor of {stated(growth, '.2f')} from depth {DEPTHS[0]} to {DEPTHS[-1]}"
        return measured, bool(growth.mean() + 2 * standard_error(growth) < allowed)

    return [
        judged(
            "The Rademacher complexity is under the bound, which is of the right size.",
            "between 0.1 and 1, for every depth and number of rows",
            under(found, bounds),
            BY_NEURON,
            under(estimates.by_neuron, bounds[:, 0]),
        ),
        judged(
            "It falls like 1/√n.",
            "each within 0.15 of -1/2, and two standard errors from 0",
            falling(dict(zip(DEPTHS, found, strict=True))),
            PLANTED,
            falling({DEPTHS[0]: estimates.planted}),
        ),
        judged(
            "It grows with depth no faster than the bound's √L.",
            f"on {rows[0]} rows, two standard errors under the bound's factor of {allowed:.2f}",
            mild(found[:, 0]),
            BY_NEURON,
            mild(estimates.by_neuron),
        ),
    ]


def _draw(estimates: Estimates) -> "Figure":
    rows, draws = estimates.rows, estimates.found.shape[2]
    title = f"Agreement with random signs at complexity 1: {draws} draws, two standard errors"
    figure = new_figure(title, 10, 5.2)
    by_rows, by_depth = figure.subplots(1, 2)
    for number, depth in enumerate(DEPTHS):
        apart, colour = [n * 1.07 ** (number - 1.5) for n in rows], f"C{number}"
        plot_runs(by_rows, apart, estimates.found[number], color=colour, label=f"depth {depth}")
        by_rows.plot(rows, estimates.bounds[number], "--", color=colour)
    plot_runs(by_rows, rows, estimates.planted, color="grey", ls=":", label=f"control: {PLANTED}")
    by_rows.set(title="Estimates, under Theorem 10's bounds (dashed)", ylabel="mean of τ f(x)")
    tick_at(by_rows, rows, "rows n")
    plot_runs(by_depth, DEPTHS, estimates.found[:, 0], color="black", label="estimate")
    by_depth.plot(DEPTHS, estimates.bounds[:, 0], "k--", label="bound")
    label = f"control: {BY_NEURON}"
    plot_runs(by_depth, DEPTHS, estimates.by_neuron, color="grey", ls=":", label=label)
    by_depth.set(title=f"On {rows[0]} rows", xlabel="depth L", xticks=DEPTHS)
    for axes, columns in ((by_rows, 2), (by_depth, 1)):
        axes.set_yscale("log")
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=columns, fontsize="small"
        )
    return figure
