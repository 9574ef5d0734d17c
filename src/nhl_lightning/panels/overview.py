"""One labelled figure of a whole run."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from nhl_lightning.panels.drawing import new_figure, rendered
from nhl_lightning.panels.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

#: In order of interest: each quantity's title and the label of its axis.
_PLOTS = {
    "alignment": ("Does the kernel match the targets?", "alignment (CKA)"),
    "drift": ("Do the features move?", "pre-activation drift (RMS)"),
    "kernel_change": ("Does the kernel change?", "1 - CKA with the start"),
    "participation_ratio": ("How many directions are used?", "participation ratio"),
    "group_norm": ("How large are the weights?", "group norm"),
    "complexity": ("How complex is the function?", "bound on the NHL complexity"),
    "contraction": ("Does the loop contract?", "spectral radius"),
    "kernel_scale": ("How large are the features?", "mean squared activation"),
}
_DASHES = ("-", "--", ":", "-.")
_MOST_PLOTS = 6
_COLUMNS, _LEGEND_COLUMNS = 3, 3

Curves = dict[str, list[float]]


def overview(history: History, title: str) -> Image | None:
    """None if the run logged nothing that the figure shows."""
    found = ((name, curves) for name in _PLOTS if (curves := history.curves(name)))
    shown = dict(islice(found, _MOST_PLOTS))
    if not shown:
        return None
    layers = _layers(curves for name, curves in shown.items() if name != "complexity")
    columns, rows = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    legend = 0.25 * math.ceil(len(layers) / (_LEGEND_COLUMNS * columns))
    size = 3.8 * columns + 0.3, 2.9 * rows + 0.5 + legend
    figure = new_figure(*size, left=0.9, top=0.7, bottom=0.6 + legend)
    figure.suptitle(title, parse_math=False)
    lines: dict[str, Line2D] = {}
    for index, (name, curves) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        _label(axes, *_PLOTS[name])
        if name == "complexity":
            _plot_bounds(axes, history.steps, curves | history.curves("bracket"))
        else:
            for part, values in curves.items():
                lines[part] = _plot(axes, history.steps, values, part, **_style(layers.index(part)))
    if layers:
        handles = [lines[part] for part in layers]
        figure.legend(
            handles=handles, loc="lower center", ncols=_LEGEND_COLUMNS * columns, frameon=False
        )
    return rendered(figure)


def _layers(plots: Iterable[Curves]) -> list[str]:
    parts = {part for curves in plots for part in curves}
    return sorted(parts, key=lambda part: int(part.removeprefix("layer_")))


def _style(index: int) -> dict[str, str]:
    """A layer looks the same in every plot, so that one legend serves them all."""
    return {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % len(_DASHES)]}


def _label(axes: "Axes", title: str, label: str) -> None:
    # With a position given, matplotlib does not lay out every tick to find one.
    axes.set_title(title, y=1)
    axes.set(xlabel="step", ylabel=label)
    axes.xaxis.set_label_coords(0.5, -0.12)
    axes.grid(alpha=0.3)
    axes.locator_params(nbins=4)


def _plot_bounds(axes: "Axes", steps: list[int], curves: Curves) -> None:
    for (part, values), dashes in zip(curves.items(), _DASHES, strict=False):
        _plot(axes, steps, values, part, color="black", linestyle=dashes)
    if len(curves) > 1:
        axes.legend(fontsize="small")


def _plot(axes: "Axes", steps: list[int], values: list[float], part: str, **style: Any) -> "Line2D":
    # Past 1e30 a run has diverged, and matplotlib's axes overflow.
    finite = np.where(np.abs(values) < 1e30, values, np.nan)
    marker = "." if len(steps) < 20 else ""
    return axes.plot(steps, finite, marker=marker, label=part.replace("_", " "), **style)[0]
