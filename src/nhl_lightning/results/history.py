"""Every scalar at every measured step."""

import csv
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np
import torch
from torch import Tensor

from nhl_lightning.results.figure import curves_figure, label_of
from nhl_lightning.results.heat_maps import KernelRow, draw_kernels, spaced
from nhl_lightning.results.markdown import as_html, embedded, literal, number, rendered, table

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

#: A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
#: A gap is a NaN with bits that no arithmetic gives, so a column needs no mask beside it.
_GAP_BITS = 0x7FF8_0000_0000_0001
_GAP_BYTES = struct.pack("q", _GAP_BITS)
_GAP: float = struct.unpack("d", _GAP_BYTES)[0]
_MOST_LISTED = 16


class History:
    """A table with a row for each measured step and a column for each tag.

    `history[tag]` lines up with `history.steps`, and is NaN where a tag was not measured.
    `history.measured(tag)` leaves those steps out.

    >>> history = History()
    >>> history.add(0, {"nhl_drift/layer_1": 0.0})
    >>> history.add(50, {"nhl_drift/layer_1": 0.7})
    >>> history.steps, history["nhl_drift/layer_1"]
    ([0, 50], [0.0, 0.7])
    """

    def __init__(self, name: str = "nhl") -> None:
        #: The start of every tag.
        self.name = name
        #: What legends call each part, in the order of the forward pass.
        self.labels: dict[str, str] = {}
        #: Under `keep_kernels`: κ by step and part, and the targets of its rows. Both describe
        #: the user's data, so they are no part of `saved`.
        self.kept: dict[int, dict[str, Tensor]] = {}
        self.row_targets: Tensor | None = None
        # Eight bytes a number, which a list of floats would quadruple.
        self._steps = array("q")
        self._columns: dict[str, array[float]] = {}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A history that was pickled without kernels has none."""
        vars(self).update(vars(History()) | dict(state))

    @property
    def steps(self) -> list[int]:
        """The measured steps, each as the number of updates before it."""
        return self._steps.tolist()

    @property
    def tags(self) -> list[str]:
        """The names of the curves, such as `nhl_drift/layer_1`."""
        return list(self._columns)

    @property
    def last_step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __contains__(self, tag: object) -> bool:
        return tag in self._columns

    def __getitem__(self, tag: str) -> list[float]:
        return self._column(tag).tolist()

    def __repr__(self) -> str:
        span = f" from {self._steps[0]} to {self._steps[-1]}" if self._steps else ""
        names = dict.fromkeys(tag[len(self.name) + 1 :].partition("/")[0] for tag in self)
        kernels = f"; kernels at {len(self.kept)} of them" * bool(self.kept)
        return f"History({len(self)} steps{span}{kernels}: {', '.join(names) or 'no curves'})"

    def _repr_html_(self) -> str:
        """Each curve's first and last value, and the plots."""
        if not (curves := self.by_quantity()):
            return as_html("Nothing has been measured yet.")
        parts = dict.fromkeys([*self.labels, *(part for own in curves.values() for part in own)])
        rows = [
            [
                literal(self.labels.get(part, part)),
                *(_ends(own.get(part)) for own in curves.values()),
            ]
            for part in parts
        ]
        header = [f"Step {self._steps[0]} → {self._steps[-1]}", *map(literal, curves)]
        lines = [header, *(row for row in rows if any(row[1:]))]
        # The longer side runs down the page.
        head, *body = lines if len(lines) > len(header) else zip(*lines, strict=True)
        ends = as_html(table(head, body))
        if len(body) > _MOST_LISTED:
            ends = f"<details><summary>The first and last values</summary>{ends}</details>"
        return ends + embedded(rendered(self.plot()), "The curves")

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Record a step, in place of any earlier record of it."""
        self.update(step, dict.fromkeys(self._columns, _GAP) | dict(numbers))

    def update(self, step: int, numbers: Mapping[str, float]) -> None:
        """Record some tags at a step, and keep the others that it has."""
        row = bisect_left(self._steps, step)
        if row == len(self) or self._steps[row] != step:
            self._steps.insert(row, step)
            for column in self._columns.values():
                column.insert(row, _GAP)
        for tag, value in numbers.items():
            if tag not in self._columns:
                self._columns[tag] = array("d", [_GAP]) * len(self)
            self._columns[tag][row] = value

    def withdraw(self, after: int) -> None:
        """Drop the rows and the kernels of all later steps, and the tags that only they had."""
        end = bisect_right(self._steps, after)
        self._steps = self._steps[:end]
        columns = {tag: column[:end] for tag, column in self._columns.items()}
        self._columns = {tag: c for tag, c in columns.items() if not _gaps(c).all()}
        self.kept = {step: kernels for step, kernels in self.kept.items() if step <= after}

    def label(self, labels: Mapping[str, str]) -> None:
        self.labels = dict(labels)

    def point(self, step: int) -> dict[str, float]:
        """The first record from a step on, by "quantity/part", without its gaps."""
        row, start = bisect_left(self._steps, step), len(self.name) + 1
        cells = {
            tag[start:]: column[row] for tag, column in self._columns.items() if row < len(self)
        }
        return {tag: value for tag, value in cells.items() if struct.pack("d", value) != _GAP_BYTES}

    def measured(self, tag: str) -> dict[int, float]:
        """A curve by step, without its gaps. A NaN here was measured: the value is undefined."""
        column = self._column(tag)
        rows = np.flatnonzero(~_gaps(column)).tolist()
        return {self._steps[row]: column[row] for row in rows}

    def kernels(self, part: str) -> dict[int, Tensor]:
        """A layer's (rows, rows) kernel κ by step, not centred. It needs `keep_kernels=True`."""
        found = {step: own[part] for step, own in sorted(self.kept.items()) if part in own}
        if not found:
            parts = ", ".join(self.kept_parts())
            raise KeyError(f"No kernel of {part!r} was kept. The layers are: {parts}")
        return found

    def curves(self, quantity: str) -> dict[str, list[float]]:
        """One quantity's columns, by part."""
        start = f"{self.name}_{quantity}/"
        return {tag[len(start) :]: self[tag] for tag in self._columns if tag.startswith(start)}

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write a row for each step and a column for each tag, in UTF-8.

        A cell is empty where its tag was not measured, and `nan` where the value is undefined.
        A tag that starts with `=`, `+`, `-` or `@` gets a leading `'`, so that a spreadsheet does
        not run it as a formula.
        """
        with Path(path).expanduser().open("w", newline="", encoding="utf-8") as file:
            self.write_csv(file)

    def write_csv(self, file: TextIO) -> None:
        header = ("'" * tag.startswith(_FORMULA_STARTS) + tag for tag in self._columns)
        writer = csv.writer(file)
        writer.writerow(["step", *header])
        writer.writerows(zip(self._steps, *map(_cells, self._columns.values()), strict=True))

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas DataFrame, indexed by step. pandas must be installed."""
        import pandas

        columns = {tag: np.array(column) for tag, column in self._columns.items()}
        return pandas.DataFrame(columns, pandas.Index(self.steps, name="step"))

    def plot(self, quantities: "str | list[str] | None" = None) -> "Figure":
        """A matplotlib figure with a plot for each of some quantities; by default the main six."""
        return curves_figure(self.by_quantity(), self.labels, quantities)

    def plot_kernels(
        self, parts: str | Iterable[str] | None = None, steps: int | Iterable[int] | None = None
    ) -> "Figure":
        """Heat maps of the centred kernels, with a row for each layer and a column for each step.

        By default, up to five of each, evenly spaced. It needs `keep_kernels=True`.
        """
        from matplotlib.figure import Figure

        known = self.kept_parts()
        parts = spaced(known) if parts is None else [parts] if isinstance(parts, str) else [*parts]
        kept = sorted({step for part in parts for step in self.kernels(part)})
        shown: Any = [steps] if isinstance(steps, Integral) else steps
        shown = spaced(kept) if shown is None else list(map(int, shown))
        if not shown or not set(shown) <= set(kept):
            raise ValueError(
                f"`parts` is {parts} and `steps` is {shown}. Pass some of the layers {known}, and "
                f"some of the steps {sorted(self.kept)}."
            )
        rows = [
            KernelRow(label_of(part, self.labels).replace(": ", "\n"), own, self.row_targets)
            for part in parts
            if (own := {step: self.kept[step][part] for step in shown if part in self.kept[step]})
        ]
        figure = Figure((1.9 * len(shown) + 1.3, 1.85 * len(rows) + 0.6), layout="constrained")
        draw_kernels(figure, rows)
        return figure

    def by_quantity(self) -> dict[str, dict[str, dict[int, float]]]:
        """All that was `measured`, by quantity and part."""
        found: dict[str, dict[str, dict[int, float]]] = {}
        for tag in self:
            quantity, _, part = tag[len(self.name) + 1 :].partition("/")
            if points := self.measured(tag):
                found.setdefault(quantity, {})[part] = points
        return found

    def saved(self) -> dict[str, Any]:
        columns = {tag: torch.from_numpy(np.array(c)) for tag, c in self._columns.items()}
        steps = torch.from_numpy(np.array(self._steps))
        return {"name": self.name, "labels": dict(self.labels), "steps": steps, "columns": columns}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], name: str) -> "History":
        """`name` replaces the saved one in the tags."""
        history, start = cls(name), len(saved["name"])
        history.labels = dict(saved["labels"])
        history._steps = array("q", saved["steps"].tolist())
        for tag, column in saved["columns"].items():
            history._columns[name + tag[start:]] = array("d", column.double().numpy().tobytes())
        if {*map(len, history._columns.values())} - {len(history)}:
            raise ValueError("The saved curves differ in length from their steps.")
        return history

    def _column(self, tag: str) -> "array[float]":
        if tag not in self._columns:
            raise KeyError(f"{tag!r} was not measured. The tags are: {', '.join(self._columns)}")
        return self._columns[tag]

    def kept_parts(self) -> list[str]:
        """The layers that have kernels."""
        if not self.kept:
            raise ValueError(
                "No kernels were kept. Pass `keep_kernels=True` to the monitor or the tracker."
            )
        return list(dict.fromkeys(part for own in self.kept.values() for part in own))


def _gaps(column: "array[float]") -> "np.typing.NDArray[np.bool_]":
    gaps: np.typing.NDArray[np.bool_] = np.frombuffer(column, np.int64) == _GAP_BITS
    return gaps


def _cells(column: "array[float]") -> Iterator[float | str]:
    return ("" if is_gap else value for value, is_gap in zip(column, _gaps(column), strict=True))


def _ends(points: Mapping[int, float] | None) -> str:
    if not points:
        return ""
    return " → ".join(number(points[step]) for step in sorted({min(points), max(points)}))
