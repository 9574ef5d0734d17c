"""Row ids: each element of the arguments gets a number, and the recorded ops move the numbers.

An id also tells its sample and its argument. An element that is made of several, as a layer's row
is of its features, has the least of their ids.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.reader.graph.axis import Axis, acted_on
from nhl_lightning.reader.graph.graph import Graph
from nhl_lightning.reader.graph.ids import NONE, compact, counted, reshaped, translated, with_rank
from nhl_lightning.reader.graph.stored import is_layout
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind

_INDICES = ("index", "indices", "mask")
_PACK = "_pack_padded_sequence"


#: The ids of an input, and those that its elements have in an op's result.
Change = tuple[Tensor, Tensor]
Route = tuple[Change, ...]


class Rows:
    """The ids of every node of a graph."""

    def __init__(self, graph: Graph, arguments: Sequence[Node]) -> None:
        self.graph, self.samples = graph, arguments[0].shape[0]
        self.ids: dict[Node, Tensor] = {}
        #: The constant indices that the ids depend on.
        self.indices: set[Node] = set()
        #: Whether an op in front of a weight layer was seen to combine different samples.
        self.mixes = False
        self._kinds, self._count = self.samples * len(arguments), 0
        # For each node: the inputs whose rows go on in it, the last op that moved its rows, and
        # the most ops on a way to it.
        self._edges: dict[Node, dict[Node, Change | None]] = {}
        self._since: dict[Node, int] = {}
        self._depth = dict.fromkeys(arguments, 0)
        self._routes: dict[Node, dict[Node, Route]] = {}
        # Each grid of pixels, with all grids of its origin by size, and whether it was resized.
        self._grids: list[tuple[Tensor, dict[torch.Size, Tensor], bool]] = []
        for index, node in enumerate(arguments):
            own = counted([self.samples, *[1] * (len(node.shape) - 1)]) + index * self.samples
            self.ids[node], self._since[node] = self._fresh(own.expand(node.shape)), node.order
        for node, inputs in graph.inputs.items():
            self._node, self._edges[node] = node, {}
            self._depth[node] = 1 + max(map(self._depth.__getitem__, inputs), default=0)
            if inputs := [source for source in inputs if source.size]:
                self._since[node] = self._since.get(inputs[0], node.order)
                self.ids[node] = self._follow(node, inputs) if node.size else counted(node.shape)
            elif node not in self.ids:
                self.ids[node] = counted([1] * len(node.shape))

    def of(self, node: Node, axis: Axis) -> Tensor:
        """One id for each row, in the order in which `features` lists them."""
        outer = node.size // (axis.width * axis.later)
        ids = reshaped(self.ids[node], node.shape, (outer, *axis))
        return ids.amin(1).expand(outer, axis.later).flatten()

    def sample(self, ids: Tensor) -> Tensor:
        return ids % self.samples

    def arguments(self, ids: Tensor) -> set[int]:
        return set((ids % self._kinds // self.samples).unique().tolist())

    def route(self, node: Node, goal: Node) -> Route | None:
        """The fewest changes of ids on a way by which a node's rows reach a later one."""
        if goal not in self._routes:
            routes = self._routes.setdefault(goal, {goal: ()})
            for later in (later for later in reversed(self._edges) if later in routes):
                for source, change in self._edges[later].items():
                    route = routes[later] if change is None else (change, *routes[later])
                    routes[source] = min(routes.get(source, route), route, key=len)
        return self._routes[goal].get(node)

    def other_sizes(self, ids: Tensor) -> list[Tensor]:
        """The grids of pixels that have one origin with this one."""
        return [*self._family(ids)[0].values()]

    def _follow(self, node: Node, inputs: list[Node]) -> Tensor:
        source, kind = inputs[0], node.kind
        if node in self.graph.dense:
            return self._through_layer(node)
        if kind is Kind.PRODUCT and len(node.shape) > 1:
            return self._through_product(node)
        if kind is not Kind.PERMUTE and (kind is Kind.RESHAPE or is_layout(node)):
            return reshaped(self._taken(source), source.shape, node.shape)
        if kind is Kind.POINTWISE:
            return self._joined(node, {n: self.ids[n] for n in inputs})
        if kind is Kind.JOIN and (ids := self._joined_features(node, inputs)) is not None:
            return ids
        if kind in Kind.MOVE and (ids := self._moved(node)) is not None:
            return ids
        if kind in Kind.LOOKUP | Kind.GATHER and not node.parents[0].varies:
            if node.shape[: len(source.shape)] == source.shape:
                return self._taken(source)[(..., *[None] * (len(node.shape) - len(source.shape)))]
        elif kind in Kind.REDUCTION | Kind.SOFTMAX | Kind.SCAN:
            return self._along(node, source, acted_on(node))
        elif kind is Kind.CONVOLUTION and source is node.args[0]:
            return self._resized(node, source, self._merged(source, [1]), 2)
        elif kind in Kind.RECURRENT | Kind.PACK and source is node.args[0]:
            return self._through_recurrence(node, source)
        return self._through_unknown(node, source)

    def _taken(self, source: Node, before: Tensor | None = None, after: Any = None) -> Tensor:
        """Note that an input's rows go on in the present node, with the ids `after` if given."""
        ids = self.ids[source] if before is None else before
        is_same = after is None or (after.shape == ids.shape and after.equal(ids))
        self._edges[self._node][source] = None if is_same else (ids, after)
        return ids if after is None else after

    def _fresh(self, like: Tensor) -> Tensor:
        """New ids, with the samples and arguments of these."""
        serials = counted(like.shape) + self._count
        self._count += like.numel()
        return serials.mul_(self._kinds).add_(compact(like) % self._kinds)

    def _note_mixing(self, ids: Tensor, other: Tensor) -> None:
        node, graph = self._node, self.graph
        # Integers are sorted and compared across samples to pack them.
        counts = not self.mixes and node.dtype.is_floating_point and node not in graph.routed
        if counts and (self.sample(ids) != self.sample(other)).any():
            self.mixes = node in graph.weight or node in graph.dense or graph.feeds_a_layer(node)

    def _least(self, ids: Tensor, dims: Sequence[int]) -> Tensor:
        if not (dims := [dim for dim in dims if ids.shape[dim] > 1]):
            return ids
        self._note_mixing(ids, least := ids.amin(dims, keepdim=True))
        return least

    def _merged(self, source: Node, dims: Sequence[int]) -> Tensor:
        return self._taken(source, None, self._least(self.ids[source], dims))

    def _through_layer(self, node: Node) -> Tensor:
        dense = self.graph.dense[node]
        (width, later), source = dense.axis_in, dense.source
        outer = source.size // (width * later)
        before = reshaped(self.ids[source], source.shape, (outer, width, later))
        rows = self._least(before, [1]).expand(outer, 1, later)
        if len(rows.unique()) < outer * later:
            # Copies of a row that have come to differ, such as the members of an ensemble.
            rows, self._since[node] = self._fresh(rows), node.order
        width, later = dense.axis_out
        rows = self._taken(source, before, rows).reshape(-1, 1, later)
        return reshaped(rows, (len(rows), width, later), node.shape)

    def _through_product(self, node: Node) -> Tensor:
        """Attention has the rows of its queries, or of its keys if it has only one query."""
        sides = zip(node.parents[-2:], (-1, -2), strict=True)
        found = [(n, self._least(self.ids[n], [dim])) for n, dim in sides if n in self.ids]
        if not found:
            return self._through_unknown(node, node.parents[0])
        self._note_mixing(found[0][1], found[-1][1])
        source, ids = next((pair for pair in found if pair[1].shape[-2:].numel() > 1), found[0])
        self._since[node] = self._since.get(source, node.order)
        return self._taken(source, None, ids)

    def _joined(self, node: Node, operands: dict[Node, Tensor]) -> Tensor:
        """The finest ids of some operands. Of equals, those that were moved longest ago, as a
        token's own beside its neighbour's; then the shallowest, as a step's beside a state's."""
        graph, rank = self.graph, len(node.shape)
        operands = {source: with_rank(ids, rank) for source, ids in operands.items()}
        choice = dict(operands)
        weighted = [source for source in operands if graph.is_weighted(source)]
        if weighted and len(weighted) < len(operands):
            # An argument has an id for each feature, and a mask is no row's origin.
            dims, bare = graph.feature_dims(node), operands.keys() - weighted
            for source in bare:
                choice[source] = self._least(operands[source], dims or [])
                if not dims or (*[1] * rank, *source.shape)[dims[0] - rank] == 1:
                    del choice[source]
        spans = {n: {d for d in range(rank) if ids.shape[d] > 1} for n, ids in choice.items()}
        finest = [n for n in choice if not any(spans[n] < other for other in spans.values())]
        finest = [n for n in finest if n in weighted] or finest
        # Upsampling repeats ids.
        counts = {n: len(choice[n].unique()) if finest[1:] else 0 for n in finest}
        best = min(finest, key=lambda n: (-counts[n], self._since.get(n, 0), self._depth[n]))
        self._since[node] = self._since.get(best, node.order)
        for source, ids in operands.items():
            self._taken(source, ids, choice[best])
            if source is not best:
                self._note_mixing(ids, choice[best])
        return choice[best]

    def _joined_features(self, node: Node, inputs: list[Node]) -> Tensor | None:
        dim = node.argument("dim", 0) % len(node.shape)
        if node.name == "cat" and any(self.graph.feature_dims(n) == [dim] for n in inputs):
            return self._joined(node, {n: self._least(self.ids[n], [dim]) for n in inputs})
        return None

    def _moved(self, node: Node) -> Tensor | None:
        """Run the op itself on the ids. None if it also computes, or goes by the data."""
        given = [node.argument(name) for name in _INDICES]
        listed = [item for arg in given for item in (arg if isinstance(arg, list) else [arg])]
        indices = {index for index in listed if isinstance(index, Node)}
        data = [n for n in node.parents if n not in indices and n.varies and n.size]
        by_data = [index for index in indices if index.varies]
        adds = node.name.endswith(("add", "reduce")) or node.argument("accumulate")
        is_plain = not (by_data or adds) and node.parents[-1] in data
        if not data or (node.kind is Kind.SCATTER and not is_plain):
            return None
        if by_data and node.name == "index_select" and node.shape == data[0].shape:
            samples = compact(self.sample(self.ids[data[0]]))
            if samples.shape[node.args[1]] == node.shape[node.args[1]] == self.samples:
                # It sorts the samples, as for packing. The run of a few samples tests that.
                return self._taken(data[0])

        def run(zeroed: bool) -> Tensor:
            def resolve(arg: Any) -> Any:
                if not isinstance(arg, Node):
                    return NONE if arg is node.argument("value", node) else arg
                if arg in indices:
                    return arg.value.cpu() * (not zeroed or not arg.varies)
                return self.ids.get(arg, counted([]) + NONE).expand(arg.shape)

            if node.name == "constant_pad_nd":
                return compact(node.op.pure(resolve(node.args[0]), node.args[1], NONE))
            return compact(node.rerun(resolve))

        ids = run(False)
        if by_data and not (ids.shape == (other := run(True)).shape and ids.equal(other)):
            self._since[node] = node.order
            keeps_samples = compact(self.sample(ids)).equal(compact(self.sample(other)))
            return self._fresh(ids) if keeps_samples else None
        self.indices |= indices.difference(by_data)
        known, *_ = map(self._taken, data)
        keeps_order = node.kind in Kind.PERMUTE | Kind.SPREAD or node.name in ("select", "unbind")
        if keeps_order or ids.flatten().equal(known.flatten()):
            return ids
        self._since[node] = node.order
        return self._regridded(node, known, self._filled(ids))

    def _filled(self, ids: Tensor) -> Tensor:
        """A constant row, such as a class token, gets a new id and the sample of its neighbours."""
        if not (is_new := ids == NONE).any():
            return ids
        like = ids
        for dim in reversed(range(ids.ndim)):
            high = like.amax(dim, keepdim=True)
            if ((self.sample(like) == self.sample(high)) | (like == NONE)).all():
                like = high
        return self._fresh(like.expand(ids.shape)).where(is_new, ids)

    def _along(self, node: Node, source: Node, dims: list[int]) -> Tensor:
        ids = self.ids[source]
        least = self._least(ids, dims)
        if least is ids or (node.shape == source.shape and node.name not in ("sort", "topk")):
            ids = self._taken(source)
        elif self.graph.is_weighted(source):
            # A mean over positions is none of them.
            ids, self._since[node] = self._taken(source, ids, self._fresh(least)), node.order
        else:
            ids = self._taken(source, ids, least)
        return ids if ids.ndim == len(node.shape) else ids.squeeze(dims)

    def _through_recurrence(self, node: Node, source: Node) -> Tensor:
        """A state has the row of its step's input. Packing is taken to be undone."""
        if node.name.endswith("cell"):
            return self._merged(source, [-1])
        steps, is_batch_first = source, node.args[-1]
        if node.kind is Kind.PACK or len(source.shape) == 2:
            packs = (n for n in reversed(self.graph.before(node)) if n.name == _PACK)
            if (pack := next(packs, None)) is None or len(pack.args[0].shape) != 3:
                return self._guessed(source, node.shape, 0)
            steps, _, is_batch_first = pack.args
        ids = self.ids[steps].amin(-1, keepdim=True)
        by_time = ids.transpose(0, 1) if is_batch_first else ids
        first = self._least(by_time, [0])
        if node.slot and node.kind is Kind.RECURRENT:
            # The last states, as (layers, samples, neurons).
            return self._fresh(first.expand(node.shape[0], -1, -1))
        if steps is source and node.kind is Kind.RECURRENT:
            return self._taken(source, None, ids)
        self._taken(source)
        if node.name != "_pad_packed_sequence" or node.slot:
            return first.amin().view([1] * len(node.shape))
        length = node.shape[node.args[2]]
        beyond = first.expand(max(0, length - len(by_time)), -1, -1)
        ids = torch.cat([by_time[:length], self._fresh(beyond)])
        return ids.transpose(0, 1) if node.args[2] else ids

    def _through_unknown(self, node: Node, source: Node) -> Tensor:
        """An op is taken to leave alone the axes whose sizes it keeps."""
        ids, old, new = self.ids[source], source.shape, node.shape
        if node.kind is Kind.BATCH_NORM and node.args[5]:
            self._least(ids, [0])
        if len(old) == len(new) and node.kind not in Kind.GATHER | Kind.PRODUCT:
            changed = [dim for dim in range(len(old)) if old[dim] != new[dim]]
            if all(ids.shape[dim] == 1 for dim in changed):
                return self._taken(source)
            if node.kind is Kind.RESIZE:
                return self._resized(node, source, self._taken(source), changed[0])
        same = max(d for d in range(min(len(old), len(new)) + 1) if old[:d] == new[:d])
        if ids.shape[same:].numel() == 1 and node.kind is not Kind.GATHER:
            return self._taken(source).view([*ids.shape[:same], *[1] * (len(new) - same)])
        samples = compact(self.sample(ids)).shape
        dim = next((dim for dim in range(same) if samples[dim] > 1), 0)
        return self._guessed(source, new, dim)

    def _guessed(self, source: Node, shape: Sequence[int], dim: int) -> Tensor:
        """New ids, whose samples are taken to lie in order along `dim`."""
        self._since[self._node] = self._node.order
        first = self.ids[source].amin()
        like = first - self.sample(first)
        if shape:
            samples = counted([shape[dim]]) * self.samples // shape[dim]
            like = like + samples.view(-1, *[1] * (len(shape) - dim - 1))
        # The last of several axes is taken for the features.
        dims = self.graph.feature_dims(self._node) or [len(shape) - 1] * (len(shape) > dim + 1)
        rows = [1 if d in dims and d != dim else size for d, size in enumerate(shape)]
        return self._fresh(like.expand(rows))

    def _resized(self, node: Node, source: Node, ids: Tensor, first: int) -> Tensor:
        """Grids of one origin and one size have the same ids. `first` is their first axis."""
        # Pooling may take the features for one more axis of a picture, and leave it alone.
        sizes = zip(ids.shape, source.shape, node.shape, strict=True)
        kept = [own if old == new and node.kind is Kind.RESIZE else new for own, old, new in sizes]
        shape = torch.Size([*ids.shape[:first], *kept[first:]])
        if shape == ids.shape and source.shape[first:] == node.shape[first:]:
            return ids
        family, _ = self._family(ids)
        size = torch.Size([n for n in shape if n > 1])
        like = self._least(ids, range(first, ids.ndim)).expand(shape)
        if size not in family:
            family[size] = self._fresh(like).squeeze()
            self._grids.append((family[size], family, True))
        return family[size].view(shape)

    def _family(self, ids: Tensor) -> tuple[dict[torch.Size, Tensor], bool]:
        ids = ids.squeeze()
        for known, family, is_resized in self._grids:
            if known.shape == ids.shape and known.equal(ids):
                return family, is_resized
        self._grids.append((ids, {ids.shape: ids}, False))
        return self._grids[-1][1:]

    def _regridded(self, node: Node, before: Tensor, ids: Tensor) -> Tensor:
        """Padding before a convolution, and a crop after it, belong to the convolution."""
        grows = node.kind is Kind.PAD or (node.name == "cat" and len(self.graph.inputs[node]) == 1)
        if not grows and node.name != "slice":
            return ids
        dims = self.graph.feature_dims(node) or []
        family, is_resized = self._family(before.amin(dims, keepdim=True) if dims else before)
        if not grows and is_resized and (size := ids.squeeze().shape) in family:
            return family[size].view(ids.shape)
        if grows or is_resized:
            rows = ids.amin(dims, keepdim=True) if dims else ids
            self._grids.append((rows.squeeze(), family, not grows))
        return ids


def carried(ids: Tensor, route: Route, *, only: bool = True) -> Tensor:
    """What these ids have become at the end of a route. `only` is as for `translated`."""
    for change in route:
        ids = translated(ids, *change, only=only)
    return ids
