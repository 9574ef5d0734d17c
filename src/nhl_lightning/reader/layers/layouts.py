"""From row ids: each row's sample, the output position that it feeds, and the masks over it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from nhl_lightning.ladder.ladder import Frame
from nhl_lightning.probe.masks import Mask
from nhl_lightning.reader.graph.ids import NONE, compact, counted, reshaped, translated
from nhl_lightning.reader.graph.padding import Meeting, meetings
from nhl_lightning.reader.graph.rows import Route, Rows, carried
from nhl_lightning.reader.layers.plan import Layout, Signal, dependent
from nhl_lightning.reader.record.nodes import Node

_POOLED = "the model's outputs do not list positions sample by sample"
_UNPAIRED = "its rows do not feed one position of the outputs each"


class _Output(NamedTuple):
    node: Node
    frame: Frame
    #: With the samples first.
    ids: Tensor
    is_turned: bool


class Layouts:
    def __init__(self, rows: Rows, arguments: Sequence[Node], masks: Mapping[int, Mask]) -> None:
        self._rows, self._arguments, self._masks = rows, arguments, masks
        graph = rows.graph
        # Not an output that later layers read, as a decoder reads its encoder's.
        depths = {e: [op for op in graph.weight if graph.precedes(op, e)] for e in graph.ends}
        ends = sorted(graph.ends, key=lambda end: -len(depths[end]))
        ends = [e for e in ends if depths[e] and not graph.feeds_a_layer(depths[e][-1])] or ends[:1]
        # Of a model that returns only its loss, the last layer's result stands for the outputs.
        ends = [end if end.shape or not depths[end] else depths[end][-1] for end in ends]
        self._output = next(filter(None, map(self._framed, ends)), None)
        self.pools = self._output is None
        #: Whether the output lists every sample's first position first.
        self.is_turned = self._output is not None and self._output.is_turned

    def of(self, signals: Mapping[tuple[str, str], Signal]) -> dict[Signal, Layout]:
        """Signals with the same rows share one. Those whose samples are not known have none."""
        found: dict[Signal, Layout] = {}
        known: dict[Hashable, Layout | None] = {}
        for signal in dict.fromkeys(signals.values()):
            node = self._rows.graph.by_order[signal.at]
            ids = self._rows.of(node, signal.axis)
            routes = self._routes(node) if len(ids) > self._rows.samples else []
            key = ids.numpy().tobytes(), *(None if r is None else tuple(map(id, r)) for r in routes)
            if key not in known:
                known[key] = self._layout(ids, routes)
            if layout := known[key]:
                found[signal] = layout
        return found

    @cached_property
    def _meetings(self) -> list[Meeting]:
        return meetings(self._rows, self._arguments, self._masks)

    def _routes(self, node: Node) -> list[Route | None]:
        """To the output, and to each mask. Later rows still have the ids that a mask met."""
        rows, output = self._rows, self._output
        holders = (rows.graph.by_order.get(meeting.holder, node) for meeting in self._meetings)
        onward = [rows.route(node, holder) or () for holder in holders]
        return [rows.route(node, output.node) if output else None, *onward]

    def _layout(self, ids: Tensor, routes: list[Route | None]) -> Layout | None:
        samples, count = self._rows.sample(ids), self._rows.samples
        if not len(ids) or (samples.bincount(minlength=count) * count != len(ids)).any():
            return None
        order = samples.argsort(stable=True).view(count, -1)
        layout = Layout(order.shape[1], None if order.equal(counted(order.shape)) else order)
        if layout.positions == 1:
            return layout
        ids = ids[order]
        covers = tuple(self._covers(ids, routes[1:]))
        frame, feeds = self._feeds(ids, routes[0])
        misses = () if covers else tuple(self._misses(ids))
        return replace(layout, frame=frame, feeds=feeds, covers=covers, misses=misses)

    def _framed(self, node: Node) -> _Output | None:
        """None unless it has several positions a sample, and lists the samples in order."""
        ids, count, shape = compact(self._rows.ids[node]), self._rows.samples, tuple(node.shape)
        samples = compact(self._rows.sample(ids))
        dim = next((dim for dim, size in enumerate(samples.shape) if size > 1), 0)
        if not shape or samples.numel() != samples.shape[dim] or shape[dim] % count:
            return None
        listed, each = samples.flatten(), shape[dim] // count
        places, split = counted(listed.shape), [count, *[each] * (each > 1)]
        if is_interleaved := not listed.equal(places * count // len(listed)):
            if each == 1 and len(listed.unique()) == count:
                raise dependent(" (its outputs list the samples in another order)")
            if not listed.equal(places % count):
                return None
            split.reverse()
        at = dim + is_interleaved
        whole = (*shape[:dim], *split, *shape[dim + 1 :])
        ids = reshaped(ids, shape, whole).movedim(at, 0)
        dims = tuple(d for d, size in enumerate(ids.shape[1:]) if size > 1)
        frame = Frame(whole[:at] + whole[at + 1 :], dims)
        return _Output(node, frame, ids, at == 1) if dims and len(ids) == count else None

    def _feeds(self, ids: Tensor, route: Route | None) -> tuple[Frame | str, Tensor | None]:
        if self._output is None or route is None:
            return _POOLED if self._output is None else _UNPAIRED, None
        _, frame, own, _ = self._output
        for grid in (own, *self._rows.other_sizes(own)):
            ends = (*route, (grid, counted(grid.shape)))
            feeds, any_fed = carried(ids, ends), carried(ids, ends, only=False)
            fed = feeds[feeds != NONE]
            if len(fed) and len(fed.unique()) == len(fed) and feeds.equal(any_fed):
                # A loss may resize the outputs, so a grid of another size could have targets too.
                sizes = dict(zip(frame.dims[::-1], grid.squeeze().shape[::-1], strict=False))
                resized = tuple(sizes.get(dim, size) for dim, size in enumerate(frame.shape))
                if (found := Frame(resized, frame.dims)).size * len(ids) == grid.numel():
                    return found, feeds
        return _UNPAIRED, None

    def _covers(self, ids: Tensor, routes: list[Route | None]) -> Iterator[tuple[Meeting, Tensor]]:
        for meeting, route in zip(self._meetings, routes, strict=True):
            slots = counted(meeting.ids.shape)
            places = translated(carried(ids, route or ()), meeting.ids, slots, only=False)
            if (places != NONE).any():
                yield meeting, places

    def _misses(self, ids: Tensor) -> Iterator[int]:
        for index in self._masks:
            met = [self._rows.arguments(m.ids) for m in self._meetings if index in m.sources]
            if not met or not self._rows.arguments(ids).isdisjoint(set().union(*met)):
                yield index
