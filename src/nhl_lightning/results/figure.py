"""A run's curves as one matplotlib figure, for a notebook or a paper."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nhl_lightning.results.heat_maps import spaced
from nhl_lightning.results.scales import LARGEST_DRAWN, SCALES, scale_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^vD<>PX*"
_MOST_PLOTS, _COLUMNS = 6, 3
#: One for each colour. More layers are drawn against their depth.
_MOST_CURVES = 10
_MOST_PROFILES = 6

#: By part and step.
Curves = Mapping[str, Mapping[int, float]]


def curves_figure(
    curves: Mapping[str, Curves], labels: Mapping[str, str], quantities: str | Sequence[str] | None
) -> "Figure":
    """`curves` is by quantity and part, and `labels` by part."""
    # Not through pyplot, so that the user's backend and figures are untouched.
    from matplotlib.figure import Figure

    shown = chosen_quantities(curves, quantities, _MOST_PLOTS)
    own = [part for name in shown if name != "complexity" for part in curves[name]]
    names = {p: label_of(p, labels) for p in dict.fromkeys([*labels, *own]) if p in own}
    columns, rows = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    figure = Figure((3.9 * columns, 2.9 * rows), layout="constrained")
    plots = {name: figure.add_subplot(rows, columns, i) for i, name in enumerate(shown, 1)}
    for name, axes in plots.items():
        label_axes(axes, name)
        axes.set_title(scale_of(name).question)
    if "complexity" in plots:
        _plot_bounds(plots.pop("complexity"), {**curves["complexity"], **curves.get("bracket", {})})
    few = {axes: curves[name] for name, axes in plots.items() if len(curves[name]) <= _MOST_CURVES}
    few = few if len(_named(few, names)) <= _MOST_CURVES else {}
    many = {axes: curves[name] for name, axes in plots.items() if axes not in few}
    lines = _against_steps(few, _named(few, names))
    add_legend(figure, lines | (_against_depth(many, _named(many, names)) if many else {}))
    return figure


def chosen_quantities(
    measured: Collection[str], quantities: str | Sequence[str] | None, most: int
) -> list[str]:
    """Those that were asked for, checked; by default the `most` interesting ones."""
    if not measured:
        raise ValueError("Nothing has been measured yet, so there is nothing to plot.")
    if quantities is None:
        return ([name for name in SCALES if name in measured] or list(measured))[:most]
    names = [name.lower() for name in ([quantities] if isinstance(quantities, str) else quantities)]
    if not names or not set(measured) >= set(names):
        raise ValueError(f"`quantities` is {quantities!r}. Pass some of: {', '.join(measured)}.")
    return list(dict.fromkeys(names))


def label_of(part: str, labels: Mapping[str, str]) -> str:
    return labels.get(part, part.replace("_", " "))


def label_axes(axes: "Axes", quantity: str) -> None:
    scale = scale_of(quantity)
    axes.set(xlabel="step", ylabel=scale.label)
    axes.grid(alpha=0.3)
    axes.locator_params("x", nbins=5, integer=True)
    if scale.top is not None:
        axes.set_ylim(-0.02, scale.top)


def add_legend(figure: "Figure", lines: Mapping[str, Any], title: str | None = None) -> None:
    """One for all plots, below them. The figure grows to hold it."""
    if not lines:
        return
    abreast = max(1, int(11.5 * figure.get_figwidth()) // (8 + max(map(len, lines))))
    rows = math.ceil(len(lines) / abreast) + (title is not None)
    figure.set_figheight(figure.get_figheight() + 0.22 * rows + 0.2)
    options: dict[str, Any] = {"loc": "outside lower center", "ncols": abreast, "title": title}
    for text in figure.legend(lines.values(), lines, frameon=False, **options).get_texts():
        text.set_parse_math(False)


def drawable(values: Any) -> Any:
    """NaN, which breaks a line, in place of values that would overflow an axis."""
    return np.where(np.abs(values) < LARGEST_DRAWN, values, np.nan)


def plot_points(axes: "Axes", points: Mapping[int, float], **style: Any) -> Any:
    style = {"marker": "." if len(points) < 20 else "", **style}
    return axes.plot(list(points), drawable(list(points.values())), **style)[0]


def _named(plots: Mapping["Axes", Curves], names: Mapping[str, str]) -> dict[str, str]:
    return {part: name for part, name in names.items() if any(part in c for c in plots.values())}


def _against_steps(plots: Mapping["Axes", Curves], names: Mapping[str, str]) -> dict[str, Any]:
    """A layer has one colour in every plot, so that one legend serves them all."""
    lines = {
        part: plot_points(axes, points, color=f"C{list(names).index(part)}")
        for axes, curves in plots.items()
        for part, points in curves.items()
    }
    return {name: lines[part] for part, name in names.items()}


def _against_depth(plots: Mapping["Axes", Curves], names: Mapping[str, str]) -> dict[str, Any]:
    """A line for each of a few steps, through the layers that play one role in their blocks."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.lines import Line2D

    steps = sorted({step for curves in plots.values() for c in curves.values() for step in c})
    colours = ScalarMappable(Normalize(steps[0], max(steps[-1], steps[0] + 1)), "viridis_r")
    blocks = _blocks(names)
    roles = list(dict.fromkeys(role for role, _ in blocks.values()))
    markers = dict(zip(roles, _MARKERS, strict=False))
    for axes, curves in plots.items():
        parts = [part for part in names if part in curves]
        members = {r: [p for p in parts if blocks[p][0] == r] for r in roles}
        for step in spaced(sorted({s for own in curves.values() for s in own}), _MOST_PROFILES):
            for role, own in members.items():
                profile = {parts.index(part): curves[part].get(step, math.nan) for part in own}
                style = {"marker": markers.get(role, "."), "markersize": 3, "linewidth": 1}
                plot_points(axes, profile, color=colours.to_rgba(np.array(step)), **style)
        ticks = spaced(max(members.values(), key=len), 8)
        axes.set_xticks([parts.index(p) for p in ticks], [blocks[p][1] for p in ticks])
        axes.set_xlabel("depth")
    first = next(iter(plots))
    first.figure.colorbar(colours, ax=list(plots), label="step", aspect=40, pad=0.015)
    listed = markers.items() if len(roles) > 1 else ()
    return {role: Line2D([], [], color="0.3", marker=m, linestyle="") for role, m in listed}


def _blocks(names: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each part's role and number: `blocks.3.fc` is number 3 of the role `blocks.*.fc`."""
    found = {}
    for part, label in names.items():
        name = label.partition(": ")[2] or label
        number = re.search(r"\d+", name)
        found[part] = re.sub(r"\d+", "*", name, count=1), number[0] if number else ""
    roles = [role for role, _ in found.values()]
    return {p: (r if roles.count(r) > 1 else "other layers", n) for p, (r, n) in found.items()}


def _plot_bounds(axes: "Axes", curves: Curves) -> None:
    bounds = {part: values for part, values in curves.items() if part != "log10_upper"}
    if "log10_upper" in curves and not max(curves["upper"].values()) < LARGEST_DRAWN:
        bounds = {"log10 of upper": curves["log10_upper"]}
    for (part, values), dashes in zip(bounds.items(), _DASHES, strict=False):
        plot_points(axes, values, label=part, color="black", linestyle=dashes)
    axes.legend(fontsize="small")
