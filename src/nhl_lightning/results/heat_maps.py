"""Which rows a kernel's heat map shows, and a figure of such maps over layers and steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nhl_lightning.functional.alignment import as_targets
from nhl_lightning.functional.centred import CentredMatrix
from nhl_lightning.quantities.targets import unlabelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

Item = TypeVar("Item")

#: With more classes than this, their blocks are too small to see, so each becomes one cell.
_MOST_BLOCKS = 20
_MOST_CLASSES, _ROWS_A_CLASS = 45, 8
_MOST_ROWS_DRAWN, _DIGITS_ACROSS = 256, 12


@dataclass(frozen=True)
class Cells:
    """What stands along both axes of a heat map: rows, or the means of classes."""

    rows: Tensor
    #: In words.
    order: str = "rows, unsorted"
    #: Of each cell, where the targets are classes.
    classes: list[int] = field(default_factory=list)
    #: Where cells are classes: 1 where a row belongs to a cell.
    members: Tensor | None = None

    @classmethod
    def of(cls, targets: Tensor | None, count: int, most: int, device: torch.device) -> "Cells":
        """At most `most` of `count` rows, evenly spaced in the order of their `as_targets`."""
        spaced = torch.arange(min(count, most), device=device) * count // min(count, most)
        if targets is None:
            return cls(spaced)
        key = _sorting_key(targets)
        order = key.argsort(stable=True)
        if key.is_floating_point():
            return cls(order[spaced], "rows, by target")
        labels = key[order].tolist()
        sizes = Counter(labels)
        common = sorted(label for label, size in sizes.most_common(_MOST_CLASSES) if size > 1)
        if len(sizes) <= _MOST_BLOCKS or len(common) < 2:
            shown = [labels[index * count // len(spaced)] for index in range(len(spaced))]
            return cls(order[spaced], "rows, by class", shown)
        firsts = {label: labels.index(label) for label in common}
        places = [firsts[c] + n for c in common for n in range(min(sizes[c], _ROWS_A_CLASS))]
        rows = order[torch.tensor(places, device=device)]
        members = torch.tensor(common, device=device)[:, None] == key[rows]
        return cls(rows, "class means", common, members)

    def pooled(self, kernel: Tensor) -> Tensor:
        """From the kernel of `rows` to that of the cells. A leading axis may list layers."""
        if self.members is None:
            return kernel
        # A row is like itself whatever was learnt, which would light up the diagonal.
        members = self.members.to(kernel.dtype)
        others = 1 - torch.eye(len(self.rows), dtype=kernel.dtype, device=kernel.device)
        return members @ (kernel * others) @ members.T / (members @ others @ members.T)


def _sorting_key(targets: Tensor) -> Tensor:
    if targets.ndim == 1:
        return targets
    if not bool(((targets == 0) | (targets == 1)).all()):
        return targets[:, 0]
    return targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].long()


class KernelRow(NamedTuple):
    label: str
    #: By step.
    kernels: Mapping[int, Tensor]
    targets: Tensor | None


def draw_kernels(figure: "Figure | SubFigure", rows: Sequence[KernelRow]) -> None:
    """A heat map of each kernel, all on one scale."""
    cells = [_cells_of(row.targets, len(next(iter(row.kernels.values())))) for row in rows]
    maps = [
        {
            step: own.pooled(_centred(kernel, own.rows)).numpy()
            for step, kernel in row.kernels.items()
        }
        for row, own in zip(rows, cells, strict=True)
    ]
    entries = np.concatenate([values.ravel() for own in maps for values in own.values()])
    limit = saturation(np.nan_to_num(entries)) or 1.0
    grid, above = figure.add_gridspec(len(rows), max(map(len, maps))), None
    for line, (row, own) in enumerate(zip(rows, maps, strict=True)):
        for column, (step, values) in enumerate(own.items()):
            axes = figure.add_subplot(grid[line, column])
            picture = axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
            _mark_classes(axes, cells[line].classes)
            if np.isnan(values).any():
                axes.text(0.5, 0.5, "undefined", ha="center", size=8, transform=axes.transAxes)
            if list(own) != above:
                axes.set_title(f"step {step}", fontsize="medium")
            if not column:
                axes.set_ylabel(row.label, fontsize="small", parse_math=False)
        above = list(own)
    bar = figure.colorbar(picture, ax=figure.axes, aspect=12 * len(rows), pad=0.02, shrink=0.9)
    bar.set_label("centred kernel", fontsize="small")
    orders = "; ".join(dict.fromkeys(own.order for own in cells))
    figure.supxlabel(f"Both axes: {orders}", fontsize="small")


def spaced(items: Sequence[Item], most: int = 5) -> list[Item]:
    """Some items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), most)).round()
    return [items[int(place)] for place in places]


def saturation(values: "np.typing.NDArray[np.float64]") -> float:
    """The size from which colours saturate, so that a few strong entries do not hide the rest."""
    sizes = np.abs(values).ravel()
    strong = int(0.98 * (len(sizes) - 1))
    return float(np.partition(sizes, strong)[strong]) or float(sizes.max())


def _cells_of(targets: Tensor | None, count: int) -> Cells:
    host = torch.device("cpu")
    if targets is None or len(targets) != count:
        return Cells.of(None, count, _MOST_ROWS_DRAWN, host)
    labelled = (~unlabelled(targets.reshape(count, -1)).any(1)).nonzero()[:, 0]
    if not len(labelled):
        return _cells_of(None, count)
    cells = Cells.of(as_targets(targets[labelled]), len(labelled), _MOST_ROWS_DRAWN, host)
    return Cells(labelled[cells.rows], cells.order, cells.classes, cells.members)


def _centred(kernel: Tensor, rows: Tensor) -> Tensor:
    """Over its mean diagonal, and NaN where it varies by no more than its rounding."""
    centred = CentredMatrix(kernel)
    unit = centred.matrix.diagonal().mean().where(centred.varies, torch.nan)
    return centred.matrix[rows[:, None], rows] / unit


def _mark_classes(axes: "Axes", classes: list[int]) -> None:
    ticks: dict[float, str] = {}
    start, digit = -0.5, len(classes) / _DIGITS_ACROSS
    for label, cells in groupby(classes):
        size = len(list(cells))
        if start + size / 2 >= max(ticks, default=-len(classes)) + digit * len(str(label)):
            ticks[start + size / 2] = str(label)
        start += size
    for set_ticks in (axes.set_xticks, axes.set_yticks):
        set_ticks(list(ticks), ticks.values(), fontsize=6)
    axes.tick_params(length=0)
