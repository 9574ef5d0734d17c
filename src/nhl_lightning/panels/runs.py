"""Several groups of runs in one figure, with the infinite-width limit over them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nhl_lightning.limits.solution import NHLSolution
from nhl_lightning.results import History
from nhl_lightning.results.figure import (
    add_legend,
    chosen_quantities,
    drawable,
    label_axes,
    label_of,
    plot_points,
)
from nhl_lightning.results.heat_maps import KernelRow, draw_kernels, spaced

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

#: By quantity, part and step.
_Measured = dict[str, dict[str, dict[int, float]]]

_HELD_OUT, _KERNEL, _LIMIT = "_held_out", "kernel", "infinite width"
_USUAL, _MOST_PARTS = ("alignment", "drift", _KERNEL), 4


def compare(
    runs: Mapping[Any, History | Iterable[History]],
    quantities: str | Sequence[str] | None = None,
    *,
    limit: NHLSolution | History | None = None,
    parts: str | Sequence[str] | None = None,
) -> "Figure":
    """A matplotlib figure of each group's mean curve and range, with `limit` as a dashed line.

    `runs` maps a label to the histories of its seeds. Each layer gets a row, and each quantity a
    column, with its held-out curves beside it. The quantity "kernel" adds heat maps of the last
    layer over time, for each group's first run. The default is alignment, drift and any kernels,
    for up to four layers; `parts` names others.

    A group's runs are interpolated to each other's steps. Its mean is drawn where all of them have
    a value; elsewhere, as after one has ended or diverged, each is a thin line.

    >>> runs = {"seeds": [History(), History()]}
    >>> for history, end in zip(runs["seeds"], (0.2, 0.4)):
    ...     history.add(0, {"nhl_drift/layer_1": 0.0})
    ...     history.add(10, {"nhl_drift/layer_1": end})
    >>> compare(runs, "drift").axes[0].lines[0].get_ydata().round(2).tolist()
    [0.0, 0.3]
    """
    from matplotlib.figure import Figure

    groups, theory = _groups(runs), _history_of(limit)
    curves = {label: [run.by_quantity() for run in own] for label, own in groups.items()}
    every = [run for own in curves.values() for run in own]
    wanted = [parts] if isinstance(parts, str) else parts
    with_kernels = {
        label: kept[0] for label, own in groups.items() if (kept := [r for r in own if r.kept])
    }
    names = _quantities(every, quantities, bool(with_kernels))
    columns = {name: _parts(every, name, wanted) for name in names if name != _KERNEL}
    if theory is not None and theory.kept:
        with_kernels[_LIMIT] = theory
    maps = _kernel_rows(with_kernels, wanted) if _KERNEL in names else []
    rows = max(map(len, columns.values()), default=0)
    if not (rows or maps):
        raise ValueError(
            f"`parts` is {parts!r}. Pass some of: {', '.join(_parts(every, names[0], None))}."
        )
    widths = {"curves": 3.3 * len(columns) * bool(rows), "maps": 6.6 * bool(maps)}
    widths = {name: width for name, width in widths.items() if width}
    figure = Figure(
        (sum(widths.values()), max(2.7 * rows, 1.2 * len(maps) + 0.7)), layout="constrained"
    )
    found = figure.subfigures(1, len(widths), squeeze=False, width_ratios=list(widths.values()))
    panels = dict(zip(widths, found[0], strict=True))
    if maps:
        draw_kernels(panels["maps"], maps)
    if rows:
        labels = _shared_labels([run for own in groups.values() for run in own])
        lines = _draw_curves(panels["curves"], columns, labels, curves, theory)
        add_legend(figure, lines, "mean and range over runs" if len(every) > len(groups) else None)
    return figure


def _groups(runs: Any) -> dict[str, list[History]]:
    if not isinstance(runs, Mapping) or not runs:
        raise ValueError('`runs` must map labels to histories, as in {"width 64": [history, ...]}.')
    groups = {}
    for label, given in runs.items():
        is_many = isinstance(given, Iterable) and not isinstance(given, History)
        own = [getattr(run, "history", run) for run in (given if is_many else [given])]
        if not own or not all(isinstance(run, History) for run in own):
            raise ValueError(f"`runs[{label!r}]` is {given!r:.80}. Pass a list of histories.")
        groups[str(label)] = own
    return groups


def _history_of(limit: NHLSolution | History | None) -> History | None:
    if not isinstance(limit, NHLSolution):
        if not isinstance(limit, History | None):
            raise TypeError(
                f"`limit` is a {type(limit).__name__}. Pass an `infinite_width` result."
            )
        return limit
    if limit.lr is None:
        raise ValueError(
            "A solution of `solve_nhl` has times and no steps. Pass "
            "`limit=solution.to_history(lr=...)`, with the runs' mean-field rate."
        )
    return limit.history


def _quantities(runs: list[_Measured], asked: str | Sequence[str] | None, kept: bool) -> list[str]:
    measured = [*dict.fromkeys(name for run in runs for name in run), *[_KERNEL] * kept]
    usual = [name for name in _USUAL if name in measured] or None
    names = chosen_quantities(measured, usual if asked is None else asked, 2)
    both = (name + ending for name in names for ending in ("", _HELD_OUT))
    return [name for name in dict.fromkeys(both) if name in measured]


def _parts(runs: list[_Measured], quantity: str, wanted: Sequence[str] | None) -> list[str]:
    own = list(dict.fromkeys(part for run in runs for part in run.get(quantity, ())))
    return spaced(own, _MOST_PARTS) if wanted is None else [part for part in wanted if part in own]


def _shared_labels(runs: list[History]) -> dict[str, str]:
    """Of the parts that no two runs name differently."""
    pairs = {pair for run in runs for pair in run.labels.items()}
    return {part: label for part, label in pairs if sum(other == part for other, _ in pairs) == 1}


def _kernel_rows(runs: Mapping[str, History], wanted: Sequence[str] | None) -> list[KernelRow]:
    """The last layer that all have, at the steps that all have, or else at each one's own."""
    kept = [run.kept_parts() for run in runs.values()]
    shared = [part for part in wanted or kept[0] if all(part in own for own in kept)]
    if not shared:
        raise ValueError(
            "The runs have kept the kernels of none of these layers. Pass other `parts`."
        )
    kernels = [run.kernels(shared[-1]) for run in runs.values()]
    steps = sorted(set(kernels[0]).intersection(*kernels))
    rows = []
    for (label, run), own in zip(runs.items(), kernels, strict=True):
        shown = spaced(steps if len(steps) >= min(3, *map(len, kernels)) else list(own))
        title = f"{label}\n{label_of(shared[-1], {})}"
        rows.append(KernelRow(title, {step: own[step] for step in shown}, run.row_targets))
    return rows


def _draw_curves(
    panel: "SubFigure",
    columns: Mapping[str, list[str]],
    labels: Mapping[str, str],
    groups: Mapping[str, list[_Measured]],
    limit: History | None,
) -> dict[str, Any]:
    """Returns a line for each entry of the legend."""
    grid = panel.add_gridspec(max(map(len, columns.values())), len(columns))
    theory, lines = {} if limit is None else limit.by_quantity(), {}
    plots: dict[tuple[str, str], Axes] = {}
    for column, (name, parts) in enumerate(columns.items()):
        for row, part in enumerate(parts):
            training = plots.get((name.removesuffix(_HELD_OUT), part))
            axes = plots[name, part] = panel.add_subplot(grid[row, column], sharey=training)
            label_axes(axes, name)
            axes.set_title(label_of(part, labels), fontsize="medium", parse_math=False)
            for index, (label, runs) in enumerate(groups.items()):
                if own := [run[name][part] for run in runs if part in run.get(name, ())]:
                    lines[label] = _plot_group(axes, own, f"C{index}")
            if points := theory.get(name, {}).get(part):
                lines[_LIMIT] = plot_points(axes, points, color="black", linestyle="--", marker="")
    return lines


def _plot_group(axes: "Axes", runs: list[dict[int, float]], colour: str) -> Any:
    steps = np.array(sorted({step for run in runs for step in run}))
    values = np.stack(
        [np.interp(steps, list(run), drawable(list(run.values())), np.nan, np.nan) for run in runs]
    )
    mean = values.mean(0)
    marker = "." if np.isfinite(mean).sum() < 2 else ""
    (line,) = axes.plot(steps, mean, color=colour, marker=marker)
    if len(runs) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
    # With its neighbours, so that the thin lines start where the mean ends.
    alone = np.convolve(np.isnan(mean), np.ones(3))[1:-1] > 0
    for own in values if np.isfinite(values[:, np.isnan(mean)]).any() else ():
        axes.plot(steps, np.where(alone, own, np.nan), color=colour, linewidth=0.6)
    return line
