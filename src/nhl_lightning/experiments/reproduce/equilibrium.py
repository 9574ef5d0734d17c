"""Wide equilibrium networks are Gaussian processes.

After "Wide Neural Networks as Gaussian Processes: Lessons from Deep Equilibrium Models".
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nhl_lightning.experiments.power_law import fit_power_law
from nhl_lightning.experiments.reproduce import Claim, Result, new_figure, seeded
from nhl_lightning.experiments.reproduce.equilibrium_outputs import (
    Outputs,
    sample_outputs,
    sampling_floor,
)
from nhl_lightning.functional import layer_kernel
from nhl_lightning.limits import equilibrium_kernel, is_positive_definite
from nhl_lightning.limits.quadrature import density
from nhl_lightning.models.equilibrium import EquilibriumNetwork

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: Figure 5's KS statistic at each width. Its p-values imply 50,000 samples.
PAPER = {10: 0.02641, 50: 0.00677, 100: 0.00550, 200: 0.00321, 1000: 0.00302}
SAMPLES, WEIGHT_STD, ROWS, FEATURES = 50_000, 0.6, 16, 3
DEPTHS = (2, 3, 4, 5, 6, 8, 10)
GAINS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.3)
_TYINGS = {"tied": True, "untied": False}


@dataclass(frozen=True)
class Numbers:
    ks_sampled: list[float]
    ks_readout_averaged: list[float]
    #: Relative distances from the kernel at infinite width and depth, one for each run.
    error_by_width: dict[str, Tensor]
    error_by_depth: dict[str, Tensor]
    #: For each case, one entry for each of `GAINS`.
    smallest_eigenvalue: dict[str, list[float]]
    positive_definite: dict[str, list[bool]]


def run(quick: bool) -> Result:
    widths, runs = ((32, 64, 128, 256), 20) if quick else ((32, 64, 128, 256, 512, 1024), 100)
    with seeded(0):
        # Unit rows in three dimensions have Σ¹ = 1/3.
        inputs = torch.nn.functional.normalize(torch.randn(ROWS, FEATURES, dtype=torch.float64))
        outputs = _outputs(inputs[:1])
        numbers = Numbers(
            [sample.sampled_ks() for sample in outputs],
            [sample.averaged_ks() for sample in outputs],
            _errors(inputs, [(width, DEPTHS[-1]) for width in widths], runs),
            _errors(inputs, [(widths[-1], depth) for depth in DEPTHS], runs)
            | {"infinite width": torch.stack([_limit_error(inputs, d) for d in DEPTHS])[:, None]},
            *_spectra(inputs),
        )
    settings = {
        "activation": "relu",
        "weight_std": WEIGHT_STD,
        "samples": SAMPLES,
        "output_widths": list(PAPER),
        "rows": ROWS,
        "features": FEATURES,
        "kernel_widths": widths,
        "depths": DEPTHS,
        "runs": runs,
        "weight_stds": GAINS,
    }
    recorded = asdict(numbers)
    recorded.update(ks_paper=PAPER, ks_floor=sampling_floor(SAMPLES))
    for key in ("error_by_width", "error_by_depth"):
        recorded[key] = {name: _rms(errors) for name, errors in recorded[key].items()}
    return Result(_draw(outputs, numbers, widths), settings, recorded, _claims(numbers, widths))


def _limit(inputs: Tensor, depth: int | None = None) -> Tensor:
    return equilibrium_kernel(inputs, activation="relu", weight_std=WEIGHT_STD, depth=depth)


def _outputs(row: Tensor) -> list[Outputs]:
    injected, limit = float(_limit(row, depth=1)), float(_limit(row))
    return [
        sample_outputs(width, SAMPLES, weight_std=WEIGHT_STD, injected=injected, limit=limit)
        for width in tqdm(PAPER, desc="outputs", leave=False, disable=None)
    ]


def _distance(kernels: Tensor, limit: Tensor) -> Tensor:
    return (kernels - limit).square().sum((-2, -1)).sqrt() / limit.square().sum().sqrt()


def _rms(errors: Tensor) -> Tensor:
    return errors.square().mean(1).sqrt()


def _limit_error(inputs: Tensor, depth: int) -> Tensor:
    return _distance(_limit(inputs, depth), _limit(inputs))


@torch.no_grad()
def _errors(inputs: Tensor, shapes: list[tuple[int, int]], runs: int) -> dict[str, Tensor]:
    """For tied and untied networks, a (shape, run) table of errors. A shape is (width, depth)."""

    def kernel(width: int, depth: int, tied: bool) -> Tensor:
        network = EquilibriumNetwork(
            FEATURES, width, depth=depth, tied=tied, activation="relu", weight_std=WEIGHT_STD
        )
        return WEIGHT_STD**2 * layer_kernel(network.hidden_state(inputs.float()))

    limit = _limit(inputs)
    return {
        name: torch.stack(
            [
                _distance(torch.stack([kernel(*shape, tied) for _ in range(runs)]), limit)
                for shape in tqdm(shapes, desc=f"{name} kernels", leave=False, disable=None)
            ]
        )
        for name, tied in _TYINGS.items()
    }


def _spectra(inputs: Tensor) -> tuple[dict[str, list[float]], dict[str, list[bool]]]:
    paired = torch.cat([inputs[:-1], -inputs[:1]])
    kernels = {
        name + suffix: [equilibrium_kernel(rows, activation=name, weight_std=g) for g in GAINS]
        for suffix, rows in (("", inputs), (", with x and -x", paired))
        for name in ("relu", "tanh")
    }
    return (
        {case: [float(torch.linalg.eigvalsh(k)[0]) for k in row] for case, row in kernels.items()},
        {case: [is_positive_definite(k) for k in row] for case, row in kernels.items()},
    )


def _claims(numbers: Numbers, widths: Sequence[int]) -> list[Claim]:
    sampled, averaged = numbers.ks_sampled, numbers.ks_readout_averaged
    critical = 1.628 / SAMPLES**0.5
    slopes = [fit_power_law(widths, runs).exponent for runs in numbers.error_by_width.values()]
    tied, untied = (float(_rms(runs)[-1]) for runs in numbers.error_by_width.values())
    definite = numbers.positive_definite
    return [
        Claim(
            "The output becomes Gaussian as the width grows (Figure 5).",
            f"KS at widths {_listed(list(PAPER), 'd')}: sampled {_listed(sampled)}; readout "
            f"averaged {_listed(averaged)}; paper {_listed(list(PAPER.values()))}; "
            f"sampling floor {sampling_floor(SAMPLES):.4f}",
            f"averaged KS falls at every width; sampled KS passes the 1% test ({critical:.4f}) "
            "at the widest and fails it at the narrowest",
            averaged == sorted(averaged, reverse=True) and sampled[-1] < critical < sampled[0],
        ),
        Claim(
            "Tied and untied networks approach the same kernel, at the rate 1/√width.",
            f"slopes {_listed(slopes, '.2f')}; "
            f"errors {tied:.3f}, {untied:.3f} at width {widths[-1]}",
            "each slope between -0.65 and -0.35",
            all(-0.65 < slope < -0.35 for slope in slopes),
        ),
        Claim(
            "Σ* is strictly positive definite on distinct unit rows in general position.",
            f"so at {sum(definite['relu'])} (relu) and {sum(definite['tanh'])} (tanh) "
            f"of {len(GAINS)} values of σ_w",
            "so at every σ_w",
            all(definite["relu"] + definite["tanh"]),
        ),
        Claim(
            "Contrary to the paper, an odd activation makes Σ* singular on antipodal rows.",
            "with x and -x, tanh's smallest eigenvalue is within "
            f"{max(map(abs, numbers.smallest_eigenvalue['tanh, with x and -x'])):.0e} of 0",
            "singular at every σ_w for tanh, and at none for relu",
            not any(definite["tanh, with x and -x"]) and all(definite["relu, with x and -x"]),
        ),
    ]


def _listed(values: Sequence[float], style: str = ".4f") -> str:
    return ", ".join(format(value, style) for value in values)


def _draw(outputs: list[Outputs], numbers: Numbers, widths: Sequence[int]) -> "Figure":
    figure = new_figure(f"Equilibrium networks at initialisation (ReLU, σ_w = {WEIGHT_STD})", 14, 7)
    grid = figure.add_gridspec(2, 1, height_ratios=(2, 3))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_histograms(top.subplots(1, len(PAPER), sharey=True), outputs, numbers.ks_sampled)
    normality, by_width, by_depth, spectra = bottom.subplots(1, 4)
    _draw_ks(normality, numbers)
    _draw_errors(by_width, widths, numbers.error_by_width)
    guide = _rms(numbers.error_by_width["tied"])[0] * (widths[0] / torch.tensor(widths)) ** 0.5
    by_width.plot(widths, guide / 1.5, ":", color="grey", label="slope -1/2")
    by_width.set(xscale="log", xlabel="width", title=f"Kernel error at depth {DEPTHS[-1]}")
    by_width.set_xticks(widths, map(str, widths))
    by_width.set_xticks([], minor=True)
    _draw_errors(by_depth, DEPTHS, numbers.error_by_depth)
    by_depth.set(xlabel="depth", title=f"Kernel error at width {widths[-1]}")
    _draw_spectra(spectra, numbers)
    for axes in (normality, by_width, by_depth, spectra):
        axes.legend(fontsize="small")
    return figure


def _draw_histograms(panels: Any, outputs: list[Outputs], statistics: list[float]) -> None:
    grid = torch.linspace(-4, 4, 81)
    for axes, width, sample, statistic in zip(panels, PAPER, outputs, statistics, strict=True):
        heights = torch.histogram(sample.values, grid).hist / SAMPLES / grid.diff()
        axes.stairs(heights, grid, fill=True, alpha=0.6, label="networks")
        axes.plot(grid, density(grid), color="black", linewidth=1, label="limit")
        axes.set(title=f"width {width}: KS {statistic:.4f}", xlabel="output / √Σ*")
    panels[0].set_ylabel("density")
    panels[-1].legend(fontsize="small")


def _draw_ks(axes: "Axes", numbers: Numbers) -> None:
    axes.loglog(list(PAPER), numbers.ks_sampled, "o-", label="sampled")
    axes.loglog(list(PAPER), numbers.ks_readout_averaged, "s-", label="readout averaged exactly")
    axes.loglog(list(PAPER), list(PAPER.values()), "kx--", label="paper")
    floor = sampling_floor(SAMPLES)
    axes.axhline(floor, color="grey", linestyle=":", label=f"noise of {SAMPLES:,} samples")
    axes.set(xlabel="width", ylabel="KS statistic", title="Distance from Gaussian")


def _draw_errors(axes: "Axes", sizes: Sequence[int], errors: dict[str, Tensor]) -> None:
    for (name, runs), style in zip(errors.items(), ("o-", "x--", "k.-"), strict=False):
        axes.semilogy(sizes, _rms(runs), style, label=name)
    axes.set_ylabel("‖kernel - Σ*‖ / ‖Σ*‖")


def _draw_spectra(axes: "Axes", numbers: Numbers) -> None:
    styles = ("C0o-", "C1o-", "C0x--", "C1x--")
    for (case, values), style in zip(numbers.smallest_eigenvalue.items(), styles, strict=True):
        definite = torch.tensor(numbers.positive_definite[case])
        label = case if definite.all() else f"{case}: 0, off the scale"
        axes.semilogy(GAINS, torch.tensor(values).where(definite, torch.nan), style, label=label)
    axes.set(
        xlabel="σ_w", ylabel=f"eigenvalue, on {ROWS} unit rows", title="Smallest eigenvalue of Σ*"
    )
    # Room for the legend.
    axes.set_ylim(bottom=axes.get_ylim()[0] / 100)
