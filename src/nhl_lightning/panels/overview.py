"""One labelled figure of a whole run."""

import math
from typing import TYPE_CHECKING

import numpy as np

from nhl_lightning.panels.drawing import new_figure, rendered
from nhl_lightning.panels.history import History
from nhl_lightning.panels.writer import Image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_MOST_PLOTS = 6
_COLUMNS = 3


def overview(history: History, title: str) -> Image | None:
    """None if the run logged nothing that the figure shows."""
    shown = [name for name in _PLOTS if history.curves(name)][:_MOST_PLOTS]
    if not shown:
        return None
    columns, rows = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    figure = new_figure(3.8 * columns + 0.3, 2.9 * rows + 0.4, left=0.9, top=0.7)
    figure.suptitle(title, parse_math=False)
    for index, name in enumerate(shown, 1):
        curves = history.curves(name) | (history.curves("bracket") if name == "complexity" else {})
        _plot(figure.add_subplot(rows, columns, index), history.steps, curves, *_PLOTS[name])
    return rendered(figure)


def _plot(
    axes: "Axes", steps: list[int], curves: dict[str, list[float]], title: str, label: str
) -> None:
    for index, (part, values) in enumerate(curves.items()):
        # Past 1e30 a run has diverged, and matplotlib's axes overflow.
        finite = np.where(np.abs(values) < 1e30, values, np.nan)
        style = ("-", "--", ":", "-.")[index // 10 % 4]
        marker = "." if len(steps) < 20 else ""
        axes.plot(steps, finite, linestyle=style, marker=marker, label=part.replace("_", " "))
    axes.set(title=title, xlabel="step", ylabel=label)
    axes.grid(alpha=0.3)
    axes.locator_params(nbins=4)
    crowded = len(curves) > 5
    axes.legend(fontsize="xx-small" if crowded else "small", ncols=math.ceil(len(curves) / 7))
