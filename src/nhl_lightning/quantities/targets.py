"""Match a probe's targets to each layer's rows."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from nhl_lightning.functional.alignment import as_targets, target_kernel
from nhl_lightning.functional.centred import CentredKernel
from nhl_lightning.functional.precision import moved
from nhl_lightning.ladder import Ladder, Rung
from nhl_lightning.ladder.ladder import Frame, Positions

#: The class label that stands for no label, as in torch's losses. Among floats, NaN does.
IGNORED = -100
#: Stands for an output with no positions.
_WHOLE = Frame((), ())


@dataclass(frozen=True, eq=False)
class RowTargets:
    """The targets of those rows of a layer that have one."""

    #: Class labels as a vector, or else a float matrix.
    values: Tensor
    #: Which rows those are; None for all.
    labelled: Tensor | None
    #: The type of the layer's features.
    dtype: torch.dtype

    @cached_property
    def kernel(self) -> CentredKernel:
        return target_kernel(self.values, self.values.new_empty(0, dtype=self.dtype))

    def of(self, rows: Tensor) -> Tensor:
        """The labelled ones among a layer's rows."""
        return rows if self.labelled is None else rows[self.labelled]


class Targets:
    """Whoever measures repeatedly keeps one, and with it the kernels of the targets."""

    def __init__(
        self, batches: Sequence[tuple[int, Tensor | None]] = (), *, complete: bool = False
    ) -> None:
        """Each batch is (samples, targets). `complete` promises that no label is ignored."""
        self._batches, self._complete = list(batches), complete
        self._matches: dict[Hashable, RowTargets | None] = {}

    def __bool__(self) -> bool:
        return any(targets is not None for _, targets in self._batches)

    def averages(self, ladder: Ladder) -> bool:
        """Whether there is one target a sample, so that positions are averaged over."""
        placed = [rung for rung in ladder.feature_sets.values() if rung.means is not None]
        if not placed or not self._fits_samples(ladder):
            return False
        # An activation on the outputs has their positions even if no other layer does.
        hidden = [rung for rung in placed if not rung.is_output] or placed
        return not any(self._fits(rung.positions) for rung in hidden)

    def match(self, ladder: Ladder, rung: Rung, averaged: bool) -> RowTargets | None:
        """None if the layer's rows have no targets."""
        positions, like = None if averaged else rung.positions, rung.activations
        if (key := (positions and positions.key, like.dtype, like.device)) not in self._matches:
            fits = self._fits(positions) if positions else self._fits_samples(ladder)
            self._matches[key] = self._matched(positions, like) if fits else None
        return self._matches[key]

    def why_none(self, ladder: Ladder, rung: Rung, averaged: bool) -> str:
        """Why `match` gives None, as a clause."""
        positions = None if averaged else rung.positions
        if self._fits(positions) if positions else self._fits_samples(ladder):
            return "the targets of its rows are all ignored"
        if positions is None:
            return "it has one row a sample, and the targets are not one a sample"
        if isinstance(positions.frames, str):
            return positions.frames
        grid = " × ".join(map(str, positions.frames[0].grid))
        return f"its rows go with {grid} positions a sample, and the targets do not"

    def _by_row(self, positions: Positions | None) -> Iterator[tuple[int, Tensor | None, bool]]:
        """For each batch: its outputs' positions, its targets with those first, and if they fit."""
        frames = [_WHOLE] * sum(samples for samples, _ in self._batches)
        if positions and not isinstance(positions.frames, str):
            runs = zip(positions.runs, positions.frames, strict=True)
            frames = [frame for (samples, _), frame in runs for _ in range(samples)]
        start = 0
        for samples, targets in self._batches:
            frame, *others = set(frames[start : (start := start + samples)])
            arranged = None if targets is None else _rows_first(targets, samples, frame)
            yield (
                samples * frame.size,
                arranged,
                not others and (targets is None) == (arranged is None),
            )

    def _fits(self, positions: Positions | None) -> bool:
        """Whether there is a target for each position, or sample, and all are of one form."""
        if positions and isinstance(positions.frames, str):
            return False
        forms = set()
        for rows, targets, fits in self._by_row(positions):
            if not fits:
                return False
            if targets is not None:
                forms.add((targets.numel() // rows, targets.is_floating_point()))
        return len(forms) == 1

    def _fits_samples(self, ladder: Ladder) -> bool:
        """Several integers a sample are its indicators only if the outputs have no positions."""
        given = (targets for _, targets in self._batches if targets is not None)
        is_plain = all(t.is_floating_point() or t.numel() == len(t) for t in given)
        return self._fits(None) and (is_plain or ladder.pools_tokens)

    def _matched(self, positions: Positions | None, like: Tensor) -> RowTargets | None:
        pieces = [
            (rows, None if targets is None else moved(targets, like.device).reshape(rows, -1))
            for rows, targets, _ in self._by_row(positions)
        ]
        first = next(piece for _, piece in pieces if piece is not None)
        if first.is_floating_point():
            blank = first.new_full((1, first.shape[1]), torch.nan)
        else:
            blank = first.new_full((1, first.shape[1]), IGNORED, dtype=torch.long)
        values = torch.cat([blank.expand(n, -1) if p is None else p.to(blank) for n, p in pieces])
        is_complete = self._complete
        if positions is not None:
            # A row that feeds no output, such as a class token, gets the blank at the end.
            values = torch.cat([values, blank])[positions.feeds.to(values.device)]
            is_complete &= bool((positions.feeds >= 0).all())
        labelled = None if is_complete else (~unlabelled(values).any(1)).nonzero()[:, 0]
        if labelled is None or len(labelled) == len(values):
            return RowTargets(as_targets(values), None, like.dtype)
        if not len(labelled):
            return None
        return RowTargets(as_targets(values[labelled]), labelled, like.dtype)


def _rows_first(targets: Tensor, samples: int, frame: Frame) -> Tensor | None:
    """A view whose first axes list the outputs' positions, if the targets have those.

    This is the one place where the shapes of targets and of a model's values are compared.
    """
    grid, sizes = frame.grid, tuple(targets.shape[1:])
    if targets.shape[:1] != (samples,) or not grid:
        return targets if targets.shape[:1] == (samples * frame.size,) else None
    if len(sizes) == len(frame.shape) and tuple(sizes[dim] for dim in frame.dims) == grid:
        return targets.movedim([1 + dim for dim in frame.dims], list(range(1, 1 + len(grid))))
    if sizes[: len(grid)] == grid or sizes == (frame.size,):
        return targets
    if sizes == (1, *grid):
        return targets[:, 0]
    # A picture, for outputs that list its pixels in one row.
    columns = math.prod(frame.shape) // frame.size
    is_picture = len(grid) == 1 and frame.size in accumulate(sizes, mul)
    return targets if is_picture and math.prod(sizes) // frame.size in (1, columns) else None


def unlabelled(targets: Tensor) -> Tensor:
    return targets.isnan() if targets.is_floating_point() else targets.long() == IGNORED
