"""The best rate as a model grows: an MLP on digits, and a language model over width and depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.experiments.reproduce import (
    Claim,
    Finding,
    Result,
    judged,
    new_figure,
    transfer_digits,
    transfer_text,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ONE_RATE, PRESCRIBED = "one Adam rate", "mean_field_init_ and mean_field_param_groups"
UNCHANGED, TRANSFERRED = "one AdamW rate", "transfer_init_ and transfer_rates_"

#: Whether the best rates' powers, from the smallest size to the largest, bear a claim out.
Test = Callable[[list[int]], bool]
_FALLS = "falls", "by a factor of at least 4", lambda best: best[0] - best[-1] >= 2
_STAYS = "stays", "within a factor of 2", lambda best: max(best) - min(best) <= 1


@dataclass(frozen=True)
class Grid:
    """One method's final loss at each size, rate and seed."""

    method: str
    #: What the sizes are: "width" or "depth".
    axis: str
    sizes: Sequence[int]
    #: The rates are 2 to these powers.
    powers: range
    losses: Float[Tensor, "sizes rates seeds"]

    @classmethod
    def of(
        cls,
        method: str,
        axis: str,
        sizes: Sequence[int],
        powers: range,
        seeds: int,
        loss: Callable[[int, float, int], float],
    ) -> "Grid":
        runs = tqdm(list(product(sizes, powers, range(seeds))), "transfer", leave=False)
        losses = torch.tensor([loss(size, 2.0**power, seed) for size, power, seed in runs])
        return cls(method, axis, sizes, powers, losses.reshape(len(sizes), -1, seeds))

    @property
    def typical(self) -> Float[Tensor, "sizes rates"]:
        """The geometric mean over seeds; infinite where one diverged."""
        return self.losses.log().mean(2).exp().nan_to_num(torch.inf, torch.inf)

    @property
    def best(self) -> list[int]:
        return [self.powers[index] for index in self.typical.argmin(1).tolist()]

    @property
    def at_the_first_best(self) -> Float[Tensor, " sizes"]:
        """Each size's loss at the rate that is best for the smallest."""
        return self.typical[:, self.powers.index(self.best[0])]

    def numbers(self) -> dict[str, Any]:
        return {"log2_rates": self.powers, "loss": self.losses, "best_log2_rate": self.best}


def run(quick: bool, seeds: int | None = None) -> Result:
    mlp = _on_digits(quick, seeds or (2 if quick else 5))
    steps = 50 if quick else 200
    text = _on_text(quick, seeds or (1 if quick else 2), steps)
    settings = {
        "widths": mlp[0].sizes,
        "steps": transfer_digits.STEPS,
        "batch": transfer_digits.BATCH,
        "seeds": mlp[0].losses.shape[2],
        "text": {f"{plain.axis}s": plain.sizes for plain, _ in text}
        | {"steps": steps, "batch": transfer_text.BATCH, "seeds": text[0][0].losses.shape[2]},
    }
    numbers = {grid.method: grid.numbers() for grid in mlp}
    for plain, scaled in text:
        grids = {grid.method: grid.numbers() for grid in (plain, scaled)}
        numbers[f"text over {plain.axis}"] = grids | _compared(plain, scaled)
    claims = [
        _claim(mlp[0], mlp[1], *_FALLS),
        _claim(mlp[1], mlp[0], *_STAYS),
        *map(_text_claim, text),
    ]
    return Result(_draw(mlp, text), settings, numbers, claims)


def _on_digits(quick: bool, seeds: int) -> tuple[Grid, Grid]:
    widths = (16, 48, 160, 512) if quick else (32, 64, 128, 256, 512, 1024)
    plain, scaled = (
        Grid.of(
            method, "width", widths, powers, seeds, partial(transfer_digits.final_loss, scaled=on)
        )
        for method, powers, on in (
            (ONE_RATE, range(-11, -1), False),
            (PRESCRIBED, range(-5, 5), True),
        )
    )
    return plain, scaled


def _on_text(quick: bool, seeds: int, steps: int) -> list[tuple[Grid, Grid]]:
    """Without and with the two calls, over the width and then over the depth."""
    base = {"width": transfer_text.BASE_WIDTH, "depth": transfer_text.BASE_DEPTH}
    trained = cache(transfer_text.final_loss)

    def grid(method: str, axis: str, factors: Sequence[int]) -> Grid:
        def loss(size: int, lr: float, seed: int) -> float:
            # The two calls leave the base's run as it is, so all four grids share it.
            scaled = method == TRANSFERRED and size != base[axis]
            return trained(**base | {axis: size}, lr=lr, seed=seed, scaled=scaled, steps=steps)

        sizes = [base[axis] * factor for factor in factors]
        return Grid.of(method, axis, sizes, range(-10, -4), seeds, loss)

    growth = {"width": (1, 4) if quick else (1, 2, 4, 8), "depth": (1, 2) if quick else (1, 2, 4)}
    return [(grid(UNCHANGED, *item), grid(TRANSFERRED, *item)) for item in growth.items()]


def _compared(plain: Grid, scaled: Grid) -> dict[str, Tensor]:
    """Each size's loss, by how its rate was found."""
    return {
        "the base's rate, transferred": scaled.at_the_first_best,
        "the base's rate, unchanged": plain.at_the_first_best,
        "one rate, tuned again": plain.typical.amin(1),
    }


def _text_claim(pair: tuple[Grid, Grid]) -> Claim:
    """With the largest model's losses, on which the claim does not rest."""
    claim = _claim(pair[1], pair[0], *_STAYS)
    losses = "; ".join(f"{loss[-1]:.3f} with {how}" for how, loss in _compared(*pair).items())
    return replace(claim, measured=f"{claim.measured}. The largest model's loss: {losses}")


def _claim(grid: Grid, rival: Grid, change: str, criterion: str, test: Test) -> Claim:
    return judged(
        f"With {grid.method}, the best rate {change} as the {grid.axis} grows "
        f"{grid.sizes[-1] // grid.sizes[0]}-fold.",
        f"{criterion}, and inside the grid",
        _finding(grid, test),
        f"with {rival.method}",
        _finding(rival, test),
    )


def _finding(grid: Grid, test: Test) -> Finding:
    best = grid.best
    listed = ", ".join(f"2^{power}" for power in best)
    # A best rate at an end of the grid may be no minimum.
    inside = grid.powers[0] < min(best) and max(best) < grid.powers[-1]
    return f"best rates {listed}: a factor of {2 ** (max(best) - min(best))}", test(best) and inside


def _draw(mlp: tuple[Grid, Grid], text: list[tuple[Grid, Grid]]) -> "Figure":
    figure = new_figure("Loss against the rate; a dot marks each size's best", 10, 10.5)
    for panels, pair in zip(figure.subplots(3, 2, sharey="row"), (mlp, *text), strict=True):
        model = "MLP on digits" if pair is mlp else f"Language model, by {pair[0].axis}"
        for axes, grid in zip(panels, pair, strict=True):
            _draw_grid(axes, grid)
            axes.set_title(f"{model}\n{grid.method}", fontsize="medium")
        lowest = min(float(grid.typical.min()) for grid in pair)
        if pair is mlp:
            panels[0].set(yscale="log", ylabel="cross-entropy", ylim=(lowest / 1.5, 3))
        else:
            panels[0].set(ylabel="held-out cross-entropy", ylim=(lowest - 0.05, lowest + 0.55))
        panels[1].legend(title=pair[0].axis, loc="upper center", ncols=2)
    return figure


def _draw_grid(axes: "Axes", grid: Grid) -> None:
    from matplotlib import colormaps

    colours = colormaps["viridis"](torch.linspace(0.85, 0, len(grid.sizes)).numpy())
    rates = [2.0**power for power in grid.powers]
    for size, curve, power, colour in zip(
        grid.sizes, grid.typical, grid.best, colours, strict=True
    ):
        marked = [grid.powers.index(power)]
        axes.plot(rates, curve, "o-", markevery=marked, color=colour, label=str(size))
    axes.set_xscale("log", base=2)
    axes.set_xlabel("learning rate")
