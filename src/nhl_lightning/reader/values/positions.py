"""Reduce the positions of each sample, chunk by chunk, to a fixed sample of rows and to means."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from nhl_lightning.ladder.ladder import Positions
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import Probe
from nhl_lightning.reader.graph.masks import Mask, masks_of

# Multiples of these, modulo 2³², spread evenly whatever their number (the R₂ sequence).
_STRIDES, _MODULUS = (2654435769, 3242174889), 2**32


class _Choice(NamedTuple):
    """The best rows of one chunk, in their order there. All on the host."""

    places: Int[Tensor, " rows"]
    #: Lower is better, and no two in a probe are equal.
    ranks: Int[Tensor, " rows"]
    unpadded: Bool[Tensor, "samples positions"] | None
    #: What may be wrong about the padding, as a message.
    doubt: str | None


@dataclass
class Sampler:
    """Which positions of a probe become rows. It draws no random numbers, so they never change."""

    rows: int
    first_rows: bool
    #: The number of samples in each chunk.
    sizes: list[int]
    #: Those of each chunk.
    masks: list[list[Mask]]
    _choices: dict[tuple[int, int, tuple[int, ...]], _Choice] = field(default_factory=dict)

    @classmethod
    def of(cls, probe: Probe, model: Model) -> "Sampler":
        if "sampler" not in probe.memo:
            chunks, first_rows = probe.chunks, probe.first_rows
            masks = [[] if first_rows else masks_of(call, model, probe.mask) for call in chunks]
            sizes = [call.samples for call in chunks]
            probe.memo["sampler"] = cls(max(probe.rows, sum(sizes)), first_rows, sizes, masks)
        sampler: Sampler = probe.memo["sampler"]
        return sampler

    def choose(self, chunk: int, positions: int, masks: list[Mask]) -> _Choice:
        """`masks` are those of the chunk that may describe these positions."""
        key = chunk, positions, tuple(mask.argument for mask in masks)
        if key not in self._choices:
            unpadded, doubt = _unpadded(masks, positions)
            ranks = self._ranks(chunk, positions, unpadded).flatten()
            count = min(self.rows, len(ranks) if unpadded is None else int(unpadded.sum()))
            places = ranks.topk(count, largest=False).indices.sort().values
            self._choices[key] = _Choice(places, ranks[places], unpadded, doubt)
        return self._choices[key]

    def _ranks(self, chunk: int, positions: int, unpadded: Tensor | None) -> Tensor:
        """Every sample gives one position before any gives a second."""
        first = sum(self.sizes[:chunk])
        sample = torch.arange(first, first + self.sizes[chunk], device="cpu")[:, None]
        position = torch.arange(positions, device="cpu")
        if self.first_rows:
            return sample * _MODULUS + position
        key = (position * _STRIDES[0] + sample * _STRIDES[1]) % _MODULUS
        if unpadded is not None:
            key = key.masked_fill(~unpadded, _MODULUS)
        turn = torch.empty_like(key).scatter_(1, key.argsort(1), position.expand_as(key))
        if unpadded is not None:
            turn = turn.masked_fill(~unpadded, _MODULUS)
        return turn * sum(self.sizes) + sample


def _fitting(masks: list[Mask], positions: int) -> list[Mask]:
    return [m for m in masks if m.unpadded is not None and 1 < m.unpadded.shape[1] == positions]


def _unpadded(masks: list[Mask], positions: int) -> tuple[Tensor | None, str | None]:
    """Which positions are no padding, if the masks tell, and a doubt about that."""
    if not masks or positions == 1:
        return None, None
    fitting = _fitting(masks, positions)
    names = ", ".join(f"`{mask.name}`" for mask in fitting or masks)
    if not fitting:
        return None, (
            f"{names} does not fit the positions of some layers, so there padding counts as data. "
            "Name a mask of shape (samples, positions) with `mask=`."
        )
    stacked = torch.stack([mask.unpadded for mask in fitting if mask.unpadded is not None])
    unpadded, doubt = stacked.all(0), None
    if not unpadded.equal(stacked.any(0)):
        doubt = (
            f"{names} all fit the same layers, so only the positions that none of them pads are "
            "used. Name one with `mask=`."
        )
    if (empty := ~unpadded.any(1, keepdim=True)).any():
        doubt = (
            f"By {names}, some samples are all padding; all their positions are used. If it marks "
            'the padding and not the data, pass its name after a tilde, as in `mask="~mask"`.'
        )
    return unpadded | empty, doubt


class _Piece(NamedTuple):
    rows: Tensor
    places: Tensor
    ranks: Tensor


class Collector:
    """One signal's rows. It holds at most twice as many as the sampler allows."""

    def __init__(self, sampler: Sampler, device: torch.device, averages: bool) -> None:
        self._sampler, self._device = sampler, device
        self._averages = averages and not sampler.first_rows
        self.doubt: str | None = None
        self._masks: dict[int, str] = {}
        #: By chunk: how many positions a sample has, and their grid.
        self._lengths: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._pieces: dict[int, _Piece] = {}
        self._means: dict[int, Tensor] = {}
        #: The worst rank that can still be among the best.
        self._limit: Tensor | None = None

    def add(
        self,
        chunk: int,
        values: Float[Tensor, "samples positions neurons"],
        grid: tuple[int, ...],
        foreign: frozenset[int],
    ) -> None:
        """`foreign` lists the arguments that do not describe these positions."""
        positions = values.shape[1]
        masks = [mask for mask in self._sampler.masks[chunk] if mask.argument not in foreign]
        places, ranks, unpadded, doubt = self._sampler.choose(chunk, positions, masks)
        self._lengths[chunk], self.doubt = (positions, grid), self.doubt or doubt
        if unpadded is not None:
            self._masks |= {mask.argument: mask.name for mask in _fitting(masks, positions)}
        if self._averages:
            self._means[chunk] = _mean(values, unpadded).to(self._device)
        if self._limit is not None:
            places, ranks = places[ranks <= self._limit], ranks[ranks <= self._limit]
        if len(places) == len(values) * positions:
            rows = values.flatten(0, 1)
        else:
            picked = places.to(values.device)
            rows = values[picked // positions, picked % positions]
        self._pieces[chunk] = _Piece(rows.to(self._device), places, ranks)
        held = sum(len(piece.ranks) for piece in self._pieces.values())
        if held > self._sampler.rows * (1 if self.is_whole else 2):
            self._keep_the_best()

    @property
    def is_whole(self) -> bool:
        return len(self._lengths) == len(self._sampler.sizes)

    @property
    def has_mask(self) -> bool:
        return bool(self._masks)

    def rows(self) -> Float[Tensor, "rows neurons"]:
        return joined([self._pieces[chunk].rows for chunk in sorted(self._pieces)])

    def means(self) -> Float[Tensor, "samples neurons"] | None:
        return joined([self._means[c] for c in sorted(self._means)]) if self._means else None

    def positions(self, reordered: bool) -> Positions:
        chunks = range(len(self._sampler.sizes))
        lengths, grids = zip(*(self._lengths[chunk] for chunk in chunks), strict=True)
        runs = tuple(zip(self._sampler.sizes, lengths, strict=True))
        starts = accumulate((size * length for size, length in runs), initial=0)
        places = torch.cat([self._pieces[chunk].places + next(starts) for chunk in chunks])
        return Positions(runs, places, grids, tuple(sorted(self._masks.items())), reordered)

    def _keep_the_best(self) -> None:
        ranks = torch.cat([piece.ranks for piece in self._pieces.values()])
        self._limit = ranks.sort().values[self._sampler.rows - 1]
        for chunk, piece in self._pieces.items():
            kept = (piece.ranks <= self._limit).nonzero()[:, 0]
            if len(kept) < len(piece.ranks):
                rows = piece.rows[kept.to(self._device)]
                self._pieces[chunk] = _Piece(rows, piece.places[kept], piece.ranks[kept])


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _mean(values: Tensor, unpadded: Tensor | None) -> Tensor:
    if unpadded is None or unpadded.all():
        return values.mean(1)
    # Not a product, since padded positions may hold NaN.
    kept = unpadded.to(values.device)[..., None]
    return values.where(kept, 0).sum(1) / kept.sum(1)
