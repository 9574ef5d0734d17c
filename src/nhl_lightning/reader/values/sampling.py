"""Reduce the positions of each sample, chunk by chunk, to a fixed sample of rows and to means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from nhl_lightning.ladder.ladder import Positions
from nhl_lightning.probe.masks import Mask
from nhl_lightning.probe.probe import Probe
from nhl_lightning.reader.graph.axis import Axis, features
from nhl_lightning.reader.graph.ids import NONE, counted, with_rank
from nhl_lightning.reader.graph.padding import Meeting
from nhl_lightning.reader.layers.plan import Layout
from nhl_lightning.reader.record.tape import Tape

# Multiples of these, modulo 2³², spread evenly whatever their number (the R₂ sequence).
_STRIDES, _MODULUS = (2654435769, 3242174889), 2**32
#: A score that is lowered by this much has no weight left after a softmax.
_HIDING = 100


def by_sample(values: Tensor, axis: Axis, layout: Layout) -> Float[Tensor, "samples positions m"]:
    if layout.rows is not None:
        return features(values, axis)[layout.rows.to(values.device)]
    if axis.later == layout.positions:
        # Channels before pixels, as a view.
        return values.reshape(-1, *axis).mT
    return features(values, axis).reshape(-1, layout.positions, axis.width)


def rows_at(values: Tensor, axis: Axis, rows: Tensor | slice) -> Float[Tensor, "rows neurons"]:
    """Picked before they are rearranged, which would copy them all."""
    if axis.later == 1:
        return features(values, axis)[rows]
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, rows.step, device=values.device)
    return values.reshape(-1, *axis)[rows // axis.later, :, rows % axis.later]


class Taken(NamedTuple):
    rows: Float[Tensor, "rows neurons"]
    means: Float[Tensor, "samples neurons"] | None


@dataclass(frozen=True, eq=False)
class Choice:
    """The best rows of one layout in one chunk. No random number is drawn, so they never change."""

    layout: Layout
    #: How many samples come before the chunk, and how many it has.
    first: int
    samples: int
    #: In order, and on the host. A lower rank is better, and no two in a probe are equal.
    places: Int[Tensor, " rows"]
    ranks: Int[Tensor, " rows"]
    device: torch.device
    #: Whether feature sets also get each sample's mean.
    averages: bool
    #: None where nothing is padded.
    unpadded: Bool[Tensor, "samples positions"] | None = None
    masks: tuple[str, ...] = ()
    #: What may be wrong about the padding, as a message.
    doubt: str | None = None
    #: Whether the padding is no argument's as it stands, but the model's own.
    is_remade: bool = False

    @property
    def is_whole(self) -> bool:
        return len(self.places) == self.samples * self.layout.positions

    def take(self, values: Tensor, axis: Axis, *, is_layer: bool) -> Taken:
        averages = is_layer and self.averages
        values = values.detach() if values.requires_grad else values
        if self.is_whole and self.layout.rows is None:
            rows = features(values, axis)
        else:
            rows = rows_at(values, axis, self._picked.to(values.device))
        if not averages or self.layout.positions == 1:
            return Taken(rows, rows if averages else None)
        table = by_sample(values, axis, self.layout)
        if self.unpadded is None:
            return Taken(rows, table.mean(1))
        # Not a product, since padded positions may hold NaN.
        kept = self.unpadded.to(values.device)[..., None]
        return Taken(rows, table.where(kept, 0).sum(1) / kept.sum(1))

    @cached_property
    def _picked(self) -> Tensor:
        rows = self.layout.rows
        return (self.places if rows is None else rows.flatten()[self.places]).to(self.device)


@dataclass
class Sampler:
    """Makes the choices for one chunk, from a tape that holds its masks."""

    probe: Probe
    first: int
    tape: Tape
    #: Those of the call's `tensors`, and the masks among them.
    names: Sequence[str]
    masks: Mapping[int, Mask]

    def __post_init__(self) -> None:
        self._hidden: dict[Meeting, Tensor] = {}

    def choose(self, layout: Layout, samples: int) -> Choice:
        covers = () if self.probe.first_rows else layout.covers
        padded = torch.zeros(samples, layout.positions, dtype=torch.bool, device="cpu")
        applied: set[int] = set()
        for cover, slots in covers:
            # A mask's name counts only where the model was not seen to hide rows by it.
            if cover.hides != "named" or applied.isdisjoint(cover.sources):
                padded |= (hidden := self._hides(cover)[slots] & (slots != NONE))
                applied |= cover.sources if hidden.any() else set()
        sources = sorted(applied.union(*(self.masks.keys() & cover.sources for cover, _ in covers)))
        masks = tuple(self.masks[i].name if i in self.masks else self.names[i] for i in sources)
        doubt, is_empty = self._misses(layout), padded.all(1, keepdim=True)
        if is_empty.any():
            doubt = (
                f"By `{'`, `'.join(masks)}`, some samples are all padding; all their positions are "
                "used. If it marks the padding and not the data, pass its name after a tilde, as "
                'in `mask="~mask"`.'
            )
        padded &= ~is_empty
        ranks = self._ranks(padded).flatten()
        count = min(most_rows(self.probe), int((~padded).sum()))
        places = ranks.topk(count, largest=False).indices.sort().values
        device, averages = self.tape.outputs[0].device, not self.probe.first_rows
        choice = Choice(layout, self.first, samples, places, ranks[places], device, averages)
        choice = replace(choice, masks=masks, doubt=doubt)
        if not padded.any():
            return choice
        is_plain = any(padded.equal(self._padding(index)) for index in self.masks)
        return replace(choice, unpadded=~padded.to(device), is_remade=not is_plain)

    def _padding(self, index: int) -> Tensor:
        return self.masks[index].padding(self.tape.arguments[index].value.cpu())

    def _hides(self, cover: Meeting) -> Tensor:
        """For each of a cover's ids, whether the mask hides all that has it."""
        if cover not in self._hidden:
            values = self.tape.nodes[cover.mask].value
            if cover.hides == "named":
                hidden = self._padding(*cover.sources)
            elif cover.hides == "lengths":
                hidden = counted(cover.ids.shape[1:]) >= values.cpu()[:, None]
            elif cover.hides in ("low", "high"):
                hidden = values <= -_HIDING if cover.hides == "low" else values >= _HIDING
            else:
                hidden = (values == 0) ^ (cover.hides == "true")
            hidden = with_rank(hidden, len(cover.ids.shape))
            for dim in (dim for dim, size in enumerate(cover.ids.shape) if size == 1):
                hidden = hidden.all(dim, keepdim=True)
            self._hidden[cover] = hidden.cpu().expand(cover.ids.shape).flatten()
        return self._hidden[cover]

    def _misses(self, layout: Layout) -> str | None:
        names = [self.masks[index].name for index in layout.misses if self._padding(index).any()]
        if not names or self.probe.first_rows:
            return None
        return (
            f"`{'`, `'.join(names)}` does not fit the positions of some layers, and the model lays "
            "no mask over them, so any padding there counts as data. Use a probe without padding, "
            "or name a mask of shape (samples, positions) with `mask=`."
        )

    def _ranks(self, padded: Tensor) -> Tensor:
        """Every sample gives one position before any gives a second."""
        sample, position = counted([len(padded), 1]) + self.first, counted(padded.shape[1:])
        if self.probe.first_rows:
            return sample * _MODULUS + position
        key = (position * _STRIDES[0] + sample * _STRIDES[1]) % _MODULUS
        key = key.masked_fill(padded, _MODULUS)
        turn = torch.empty_like(key).scatter_(1, key.argsort(1), position.expand_as(key))
        return turn.masked_fill(padded, _MODULUS) * self.probe.samples + sample


def most_rows(probe: Probe) -> int:
    return max(probe.rows, probe.samples)


class _Piece(NamedTuple):
    choice: Choice
    rows: Tensor
    means: Tensor | None
    places: Tensor
    ranks: Tensor


class Collector:
    """One signal's rows from all chunks. It holds at most twice as many as a layer gets."""

    def __init__(self, samples: int, rows: int) -> None:
        self._missing, self._most = samples, rows
        self._pieces: list[_Piece] = []

    def add(self, choice: Choice, rows: Tensor, means: Tensor | None) -> None:
        self._pieces.append(_Piece(choice, rows, means, choice.places, choice.ranks))
        self._pieces.sort(key=lambda piece: piece.choice.first)
        self._missing -= choice.samples
        if sum(len(piece.ranks) for piece in self._pieces) > self._most * (2 - self.is_whole):
            self._keep_the_best()

    @property
    def is_whole(self) -> bool:
        return not self._missing

    @property
    def choices(self) -> list[Choice]:
        return [piece.choice for piece in self._pieces]

    def rows(self) -> Float[Tensor, "rows neurons"]:
        return joined([piece.rows for piece in self._pieces])

    def means(self) -> Float[Tensor, "samples neurons"] | None:
        means = [piece.means for piece in self._pieces if piece.means is not None]
        return joined(means) if means else None

    def positions(self) -> Positions:
        layouts = [choice.layout for choice in self.choices]
        runs = tuple((choice.samples, choice.layout.positions) for choice in self.choices)
        starts = accumulate((samples * length for samples, length in runs), initial=0)
        index = torch.cat([piece.places + next(starts) for piece in self._pieces])
        masks = tuple(dict.fromkeys(name for choice in self.choices for name in choice.masks))
        frames = tuple(layout.frame for layout in layouts if not isinstance(layout.frame, str))
        if len(frames) < len(layouts):
            reason = next(layout.frame for layout in layouts if isinstance(layout.frame, str))
            return Positions(runs, index, torch.full_like(index, NONE), reason, masks)
        feeds, start = [], 0
        for (choice, *_, places, _), frame in zip(self._pieces, frames, strict=True):
            assert choice.layout.feeds is not None
            own = choice.layout.feeds.flatten()[places]
            feeds.append((own + start).masked_fill(own == NONE, NONE))
            start += choice.samples * frame.size
        return Positions(runs, index, torch.cat(feeds), frames, masks)

    def _keep_the_best(self) -> None:
        limit = torch.cat([piece.ranks for piece in self._pieces]).sort().values[self._most - 1]
        for index, (choice, rows, means, places, ranks) in enumerate(self._pieces):
            if len(kept := (ranks <= limit).nonzero()[:, 0]) < len(ranks):
                rows = rows[kept.to(rows.device)]
                self._pieces[index] = _Piece(choice, rows, means, places[kept], ranks[kept])


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
