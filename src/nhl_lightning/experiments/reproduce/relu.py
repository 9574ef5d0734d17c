"""Figure 3: a three-layer ReLU network learns sin 2x, and its second kernel follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import trange

from nhl_lightning.experiments.reproduce import Claim, Finding, Result, judged, new_figure
from nhl_lightning.experiments.reproduce.relu_training import (
    GRID,
    ROWS,
    Setting,
    Training,
    target,
    train,
)
from nhl_lightning.experiments.reproduce.spread import standard_error, stated
from nhl_lightning.functional import layer_kernel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The paper gives neither rate nor duration. Uncentred inputs make the flow stiff and slow. With
# centred ones the kernel is most often periodic near time 80, and less often later.
SETTINGS = (
    Setting("as printed", 0.0, rate=0.0025, duration=600.0),
    Setting("centred", -math.pi, rate=0.05, duration=80.0, later=150.0),
)
#: Cheap runs in which the claims are false.
CONTROLS = (
    replace(SETTINGS[1], name="centred, trained on cos x", later=None, taught=torch.cos),
    replace(SETTINGS[1], name="centred, no rate multipliers", later=None, multipliers=False),
)
#: The most training and test MSE that count as having learned the target, whose variance is 0.5.
FIT = 0.08, 0.18
FIRST, SECOND, DRIFT = "nhl_alignment/layer_1", "nhl_alignment/layer_2", "nhl_drift/layer_2"

Runs = Sequence[Training]


def run(quick: bool, seeds: int | None = None) -> Result:
    printed, centred = SETTINGS
    if quick:
        printed = replace(printed, duration=25.0)
    width, (few, many) = 128 if quick else 512, (2, 4) if quick else (3, 30)
    counts = {printed: seeds or few, centred: seeds or many} | dict.fromkeys(CONTROLS, seeds or few)
    runs = {
        setting: [
            train(setting, width, seed)
            for seed in trange(count, desc=setting.name, leave=False, disable=None)
        ]
        for setting, count in counts.items()
    }
    controls = [runs.pop(control) for control in CONTROLS]
    settings = {
        "width": width,
        "rows": ROWS,
        "grid_points": GRID,
        "inputs": {
            s.name: {"from": s.low, "to": s.low + 2 * math.pi, "rate": s.rate}
            | {"duration": s.duration, "later": s.later, "seeds": range(counts[s])}
            for s in runs
        },
    }
    numbers: dict[str, Any] = {s.name: _numbers(s, found) for s, found in runs.items()}
    numbers["controls"] = {s.name: _numbers(s, c) for s, c in zip(CONTROLS, controls, strict=True)}
    claims = [claim for s, found in runs.items() for claim in _claims(s, found, *controls)]
    return Result(_draw(runs, width), settings, numbers, claims)


def strongest_frequency(features: Tensor) -> int:
    """The k whose cos kx and sin kx hold most of the centred kernel's trace, on the grid."""
    power = torch.fft.rfft(features.double(), dim=0).abs().square().sum(1)
    return 1 + int(power[1:].argmax())


def _frequencies(runs: Runs, *, later: bool = False) -> list[int]:
    ladders = (run.later if later else run.on_grid for run in runs)
    return [strongest_frequency(ladder.activations[1]) for ladder in ladders if ladder is not None]


def _by_seed(runs: Runs, tag: str) -> Tensor:
    return torch.stack([run.curves[tag] for run in runs])


def _numbers(setting: Setting, runs: Runs) -> dict[str, Any]:
    return {tag: _by_seed(runs, tag) for tag in runs[0].curves} | {
        "times": setting.times,
        "strongest_frequency": _frequencies(runs),
        "strongest_frequency_later": _frequencies(runs, later=True),
    }


def _claims(setting: Setting, runs: Runs, other_target: Runs, lazy: Runs) -> list[Claim]:
    def claim(statement: str, criterion: str, test: Callable[[Runs], Finding]) -> Claim:
        # A network taught something else still moves.
        case, control = (CONTROLS[1], lazy) if test is _moved else (CONTROLS[0], other_target)
        statement = f"Inputs {setting.name}: {statement}"
        return judged(statement, criterion, test(runs), case.name, test(control))

    def learned(found: Runs) -> Finding:
        training, test = (_by_seed(found, tag)[:, -1] for tag in ("train_mse", "test_mse"))
        medians = [float(errors.quantile(0.5)) for errors in (training, test)]
        measured = (
            f"training MSE {stated(training)}, median {medians[0]:.3f}; "
            f"test MSE {stated(test)}, median {medians[1]:.3f}; {len(found)} seed(s)"
        )
        return measured, medians[0] <= FIT[0] and medians[1] <= FIT[1]

    clearly = "on average by two standard errors, and in more than half of the seeds"
    return [
        claim(
            f"the network has learned the target by time {setting.duration:g}.",
            "medians of at most {} in training and {} on the grid".format(*FIT),
            learned,
        ),
        claim(
            "the second layer's pre-activations move substantially.",
            "over 0.5, half their spread at the start",
            _moved,
        ),
        claim(
            "the second kernel takes on the target's periodicity.",
            "in more than half of the seeds",
            _periodic,
        ),
        claim(
            "the second kernel becomes more aligned with the target.",
            f"up {clearly}",
            lambda found: _ahead(found, _by_seed(found, SECOND)[:, 0], "at the start"),
        ),
        claim(
            "it ends more aligned than the first kernel.",
            f"ahead {clearly}",
            lambda found: _ahead(found, _by_seed(found, FIRST)[:, -1], "in layer 1"),
        ),
    ]


def _moved(runs: Runs) -> Finding:
    drift = _by_seed(runs, DRIFT)[:, -1]
    return f"RMS drift {stated(drift, '.2f')}", bool(drift.mean() > 0.5)


def _periodic(runs: Runs) -> Finding:
    count, later = _frequencies(runs).count(2), _frequencies(runs, later=True)
    measured = f"its strongest frequency is the target's in {count} of {len(runs)} seeds"
    if later:
        measured += f", and in {later.count(2)} by time {SETTINGS[1].later:g}"
    return measured, 2 * count > len(runs)


def _ahead(runs: Runs, rivals: Tensor, where: str) -> Finding:
    ends = _by_seed(runs, SECOND)[:, -1]
    gains, count = ends - rivals, int((ends > rivals).sum())
    measured = (
        f"CKA {stated(ends)} against {stated(rivals)} {where}; higher in {count} of {len(runs)}"
    )
    return measured, bool(gains.mean() > 2 * standard_error(gains)) and 2 * count > len(runs)


def _draw(runs: dict[Setting, list[Training]], width: int) -> "Figure":
    figure = new_figure(
        f"Three-layer ReLU networks of width {width} on sin 2x\n"
        "(a)-(c): the first seed. (d): the mean over the seeds, and their range",
        10,
        13,
    )
    halves = figure.subfigures(1, len(runs), squeeze=False)[0]
    for half, (setting, found) in zip(halves, runs.items(), strict=True):
        interval = "[-π, π]" if setting.low else "[0, 2π]"
        details = f"rate {setting.rate} to time {setting.duration:g}, {len(found)} seed(s)"
        half.suptitle(f"Inputs {setting.name}, {interval}\n{details}", weight="bold")
        fit, movement, kernel, curves = half.subplots(4, 1)
        _draw_fit(fit, setting, found[0])
        _draw_movement(movement, found[0])
        _draw_kernel(kernel, setting, found[0])
        _draw_curves(curves, setting.times, found)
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


def _draw_curves(axes: "Axes", times: Tensor, runs: Runs) -> None:
    for tag, label, style in (
        ("train_mse", "training MSE", "k-"),
        ("test_mse", "test MSE", "C2--"),
        (SECOND, "CKA, layer 2", "C3"),
        (FIRST, "CKA, layer 1", "C0-."),
    ):
        values = _by_seed(runs, tag)
        (line,) = axes.plot(times, values.mean(0), style, label=label)
        axes.fill_between(times, *values.aminmax(dim=0), color=line.get_color(), alpha=0.12, lw=0)
    axes.set(title="(d) Errors and alignment", xlabel="time = rate × steps", ylim=(0, 1.1))
    axes.legend(ncols=2, loc="upper center", fontsize="small")
