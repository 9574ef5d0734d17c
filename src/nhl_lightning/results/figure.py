"""A run's curves as one matplotlib figure, for a notebook or a paper."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nhl_lightning.results.scales import LARGEST_DRAWN, LAZY_BELOW, SCALES, Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DASHES = ("-", "--", ":", "-.")
_MOST_PLOTS, _COLUMNS, _MOST_LISTED = 6, 3, 40

#: By part and step.
Curves = Mapping[str, Mapping[int, float]]


def curves_figure(
    curves: Mapping[str, Curves],
    labels: Mapping[str, str],
    quantities: str | Sequence[str] | None,
) -> "Figure":
    """`curves` is by quantity and part, and `labels` by part."""
    # Not through pyplot, so that the user's backend and figures are untouched.
    from matplotlib.figure import Figure

    shown = _chosen(curves, quantities)
    own = [part for name in shown if name != "complexity" for part in curves[name]]
    parts = [part for part in dict.fromkeys([*labels, *own]) if part in own]
    listed = {part: labels.get(part, part.replace("_", " ")) for part in parts[:_MOST_LISTED]}
    columns, rows = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    abreast = max(1, 45 * columns // (8 + max(map(len, listed.values()), default=0)))
    height = 2.9 * rows + 0.22 * math.ceil(len(listed) / abreast) + 0.2
    figure, lines = Figure((3.9 * columns, height), layout="constrained"), {}
    for index, name in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, index)
        if name == "complexity":
            _plot_bounds(axes, {**curves[name], **curves.get("bracket", {})})
        else:
            for part, values in curves[name].items():
                lines[part] = _plot(axes, values, **_style(parts.index(part), len(parts)))
        _label(axes, name)
    if listed:
        title = f"{len(parts) - len(listed)} more are grey" if len(parts) > len(listed) else None
        handles, texts = [lines[part] for part in listed], list(listed.values())
        options: dict[str, Any] = {"loc": "outside lower center", "ncols": abreast, "title": title}
        for text in figure.legend(handles, texts, frameon=False, **options).get_texts():
            text.set_parse_math(False)
    return figure


def _chosen(curves: Mapping[str, Curves], quantities: str | Sequence[str] | None) -> list[str]:
    if not curves:
        raise ValueError("Nothing has been measured yet, so there is nothing to plot.")
    if quantities is None:
        return ([name for name in SCALES if name in curves] or list(curves))[:_MOST_PLOTS]
    names = [name.lower() for name in ([quantities] if isinstance(quantities, str) else quantities)]
    if not names or not curves.keys() >= set(names):
        raise ValueError(f"`quantities` is {quantities!r}. Pass some of: {', '.join(curves)}.")
    return names


def _style(index: int, count: int) -> dict[str, Any]:
    """A layer looks the same in every plot, so that one legend serves them all."""
    from matplotlib import colormaps

    if count <= 10:
        return {"color": f"C{index}"}
    if index >= _MOST_LISTED:
        return {"color": "0.7", "linewidth": 0.5, "zorder": 1}
    colour = colormaps["turbo"](0.05 + 0.9 * index / (min(count, _MOST_LISTED) - 1))
    return {"color": colour, "linestyle": _DASHES[index % 2], "linewidth": 1}


def _label(axes: "Axes", name: str) -> None:
    scale = SCALES.get(name, Scale("", name.replace("_", " ")))
    axes.set(title=scale.question, xlabel="step", ylabel=scale.label)
    axes.grid(alpha=0.3)
    axes.locator_params("x", nbins=5, integer=True)
    if scale.top is not None:
        axes.set_ylim(-0.02, scale.top)
    if name == "feature_change":
        axes.axhspan(-0.02, LAZY_BELOW, color="0.88", zorder=0)
        axes.text(0.98, 0.015, "lazy", ha="right", transform=axes.get_yaxis_transform())


def _plot_bounds(axes: "Axes", curves: Curves) -> None:
    bounds = {part: values for part, values in curves.items() if part != "log10_upper"}
    if "log10_upper" in curves and not max(curves["upper"].values()) < LARGEST_DRAWN:
        bounds = {"log10 of upper": curves["log10_upper"]}
    for (part, values), dashes in zip(bounds.items(), _DASHES, strict=False):
        _plot(axes, values, label=part, color="black", linestyle=dashes)
    axes.legend(fontsize="small")


def _plot(axes: "Axes", points: Mapping[int, float], **style: Any) -> Any:
    steps, values = list(points), list(points.values())
    finite = np.where(np.abs(values) < LARGEST_DRAWN, values, np.nan)
    return axes.plot(steps, finite, marker="." if len(steps) < 20 else "", **style)[0]
