"""Figure 3: a three-layer ReLU network learns sin 2x, and its second kernel follows."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import trange

from nhl_lightning.experiments.reproduce import Claim, Result, new_figure
from nhl_lightning.experiments.reproduce.relu_training import (
    GRID,
    POINTS,
    ROWS,
    Setting,
    Training,
    target,
    train,
)
from nhl_lightning.functional import layer_kernel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The paper gives no rate. Uncentred inputs make the flow stiffer, and need the smaller one.
SETTINGS = (Setting("as printed", 0.0, 0.025), Setting("centred", -math.pi, 0.05))
FIRST, SECOND, DRIFT = "nhl_alignment/layer_1", "nhl_alignment/layer_2", "nhl_drift/layer_2"


def run(quick: bool) -> Result:
    width, seeds, duration = (128, 2, 60.0) if quick else (512, 10, 150.0)
    runs = {
        setting: [
            train(setting, width, duration, seed)
            for seed in trange(seeds, desc=setting.name, leave=False, disable=None)
        ]
        for setting in SETTINGS
    }
    times = torch.linspace(0, duration, POINTS + 1)
    settings = {
        "width": width,
        "rows": ROWS,
        "grid_points": GRID,
        "seeds": range(seeds),
        "duration": duration,
        "inputs": {
            s.name: {"from": s.low, "to": s.low + 2 * math.pi, "rate": s.rate} for s in runs
        },
    }
    numbers = {"times": times} | {setting.name: _numbers(found) for setting, found in runs.items()}
    claims = [claim for setting, found in runs.items() for claim in _claims(setting, found)]
    return Result(_draw(runs, times, width), settings, numbers, claims)


def strongest_frequency(features: Tensor) -> int:
    """The k whose cos kx and sin kx hold most of the centred kernel's trace, on the grid."""
    power = torch.fft.rfft(features.double(), dim=0).abs().square().sum(1)
    return 1 + int(power[1:].argmax())


def _frequencies(runs: Sequence[Training]) -> list[int]:
    return [strongest_frequency(run.on_grid.activations[1]) for run in runs]


def _by_seed(runs: Sequence[Training], tag: str) -> Tensor:
    return torch.stack([run.curves[tag] for run in runs])


def _numbers(runs: Sequence[Training]) -> dict[str, Any]:
    curves = {tag: _by_seed(runs, tag) for tag in runs[0].curves}
    return curves | {"strongest_frequency": _frequencies(runs)}


def _claims(setting: Setting, runs: Sequence[Training]) -> list[Claim]:
    first, second, drift = (_by_seed(runs, tag) for tag in (FIRST, SECOND, DRIFT))
    start, end, rival = second[:, 0].mean(), second[:, -1].mean(), first[:, -1].mean()
    periodic, seeds = _frequencies(runs).count(2), len(runs)
    rose, ahead = (int((second[:, -1] > other).sum()) for other in (second[:, 0], first[:, -1]))
    most, label = "in more than half of the seeds", f"Inputs {setting.name}:"
    training, test = (_by_seed(runs, tag).mean(0) for tag in ("train_mse", "test_mse"))
    return [
        Claim(
            f"{label} the network has learned the target by the end of the run.",
            f"mean training MSE {training[0]:.2f} at the start and {training[-1]:.3f} at the end; "
            f"test MSE {test[-1]:.3f}",
            "the training MSE under a fifth of its start",
            bool(training[-1] < training[0] / 5),
        ),
        Claim(
            f"{label} the second layer's pre-activations move substantially.",
            f"RMS drift {drift[:, -1].mean():.2f}",
            "over 0.5, half their spread at the start",
            bool(drift[:, -1].mean() > 0.5),
        ),
        Claim(
            f"{label} the second kernel takes on the target's periodicity.",
            f"its strongest frequency is the target's in {periodic} of {seeds} seeds",
            most,
            2 * periodic > seeds,
        ),
        Claim(
            f"{label} the second kernel becomes more aligned with the target.",
            f"mean CKA {start:.3f} at the start and {end:.3f} at the end; up in {rose} of {seeds}",
            f"up on average, and {most}",
            bool(end > start) and 2 * rose > seeds,
        ),
        Claim(
            f"{label} it ends more aligned than the first kernel.",
            f"mean CKA {end:.3f} against {rival:.3f}; ahead in {ahead} of {seeds}",
            f"ahead on average, and {most}",
            bool(end > rival) and 2 * ahead > seeds,
        ),
    ]


def _draw(runs: dict[Setting, list[Training]], times: Tensor, width: int) -> "Figure":
    seeds = len(runs[SETTINGS[0]])
    figure = new_figure(
        f"Three-layer ReLU networks of width {width} on sin 2x, at time {times[-1]:g}\n"
        f"(a)-(c): the first seed. (d): mean of {seeds} seeds, with the range of layer 2's CKA",
        10,
        13,
    )
    halves = figure.subfigures(1, len(runs), squeeze=False)[0]
    for half, (setting, found) in zip(halves, runs.items(), strict=True):
        interval = "[-π, π]" if setting.low else "[0, 2π]"
        half.suptitle(f"Inputs {setting.name}, {interval}; rate {setting.rate}", weight="bold")
        fit, movement, kernel, curves = half.subplots(4, 1)
        _draw_fit(fit, setting, found[0])
        _draw_movement(movement, found[0])
        _draw_kernel(kernel, setting, found[0])
        _draw_curves(curves, times, found)
    return figure


def _draw_fit(axes: "Axes", setting: Setting, run: Training) -> None:
    axes.plot(setting.grid, target(setting.grid), "--", color="grey", label="target")
    axes.plot(setting.grid, run.on_grid.outputs, label="learned")
    axes.plot(run.inputs, target(run.inputs), "k.", label="training rows")
    axes.set(title="(a) Target and learned function", xlabel="x", ylabel="f(x)", ylim=(-2, 2))
    axes.legend(ncols=3, loc="upper center", fontsize="small")


def _draw_movement(axes: "Axes", run: Training) -> None:
    values = target(run.inputs)
    high, low = int(values.argmax()), int(values.argmin())
    for label, ladder in (("after training", run.after), ("before", run.before)):
        axes.plot(*ladder.preactivations[1][[high, low]], ".", markersize=3, label=label)
    axes.set(
        title="(b) Layer 2's pre-activations, one dot a neuron",
        xlabel=f"at x = {run.inputs[high, 0]:.2f}, the highest target",
        ylabel=f"at x = {run.inputs[low, 0]:.2f}, the lowest",
    )
    axes.legend(fontsize="small", markerscale=3)


def _draw_kernel(axes: "Axes", setting: Setting, run: Training) -> None:
    low, high = setting.low, setting.low + 2 * math.pi
    kernel = layer_kernel(run.on_grid.activations[1]).numpy()
    image = axes.imshow(kernel, cmap="coolwarm", origin="lower", extent=(low, high, low, high))
    axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
    axes.set(title="(c) Layer 2's kernel after training", xlabel="x", ylabel="x'")


def _draw_curves(axes: "Axes", times: Tensor, runs: Sequence[Training]) -> None:
    for tag, label, style in (
        ("train_mse", "training MSE", "k-"),
        ("test_mse", "test MSE", "k--"),
        (FIRST, "CKA, layer 1", "C0"),
        (SECOND, "CKA, layer 2", "C3"),
    ):
        axes.plot(times, _by_seed(runs, tag).mean(0), style, label=label)
    axes.fill_between(times, *_by_seed(runs, SECOND).aminmax(dim=0), color="C3", alpha=0.15)
    axes.set(title="(d) Errors and alignment", xlabel="time = rate × steps", ylim=(0, 1.1))
    axes.legend(ncols=2, loc="upper center", fontsize="small")
