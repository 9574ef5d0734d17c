"""Find where a model hides some of its rows from the others, which is what makes them padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nhl_lightning.probe.masks import Mask
from nhl_lightning.reader.graph.axis import acted_on, permutation
from nhl_lightning.reader.graph.ids import reshaped
from nhl_lightning.reader.graph.rows import Rows
from nhl_lightning.reader.graph.stored import is_layout
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind

#: The values by which a mask hides a row. An argument that is "named" says so itself.
Hides = Literal["zero", "true", "low", "high", "lengths", "named"]


@dataclass(frozen=True, eq=False)
class Meeting:
    """A mask, and the rows that it is laid over. Nodes are given by their orders."""

    mask: int
    hides: Hides
    #: The node that holds the rows, and their ids as they lie against the mask.
    holder: int
    ids: Tensor
    #: The arguments that the mask comes from.
    sources: frozenset[int]


def meetings(rows: Rows, arguments: Sequence[Node], named: Mapping[int, Mask]) -> list[Meeting]:
    """Those of the pass itself, and then each named mask with the arguments that it describes."""
    found = list(_in_the_pass(rows, arguments, named))
    chosen = {index for index, mask in named.items() if mask.is_chosen}
    found = [meeting for meeting in found if not chosen or meeting.sources & chosen]
    listed = [index for index, mask in named.items() if mask.is_row]
    return found + [m for index in listed for m in _with_arguments(rows, arguments, index, found)]


def _in_the_pass(
    rows: Rows, arguments: Sequence[Node], named: Mapping[int, Mask]
) -> Iterator[Meeting]:
    graph = rows.graph
    sources = {node: frozenset([index]) for index, node in enumerate(arguments)}
    #: What could be a mask: an argument or a comparison, moved or changed value by value.
    flags = set(arguments)
    #: For attention's scores: the keys, and the ids of the columns.
    keys: dict[Node, tuple[int, Tensor]] = {}
    for node, inputs in graph.inputs.items():
        if not inputs or not node.size:
            continue
        sources[node] = frozenset().union(*(sources.get(source, ()) for source in inputs))
        if node.name == "_pack_padded_sequence" and not node.slot and len(node.args[0].shape) == 3:
            yield _in_packing(rows, node, sources)
        if not graph.is_weighted(node):
            data = inputs[:1] if node.name == "div" else inputs
            keeps_flags = node.kind in Kind.MOVE | Kind.POINTWISE | Kind.RESIZE
            if node.dtype == torch.bool or (keeps_flags and flags.issuperset(data)):
                flags.add(node)
            continue
        scores = next((source for source in inputs if source in keys), None)
        if node.name == "bmm" and len(inputs) == 2 and not flags.isdisjoint(inputs):
            # The mask weighs the positions that the product sums over.
            mask, held = inputs if inputs[0] in flags else inputs[::-1]
            ids = rows.ids[held].amin(-1 if held is inputs[1] else -2, keepdim=True).mT
            yield Meeting(mask.order, "zero", held.order, ids, sources[mask])
        elif node.name in ("baddbmm", "bmm") and all(p in inputs for p in node.parents[-2:]):
            keys[node] = node.parents[-1].order, rows.ids[node.parents[-1]].amin(-2, keepdim=True)
        elif scores and scores.size == node.size and node.kind in _KEEP_COLUMNS:
            holder, ids = keys[scores]
            order, shapes = permutation(node), (scores.shape, node.shape)
            keys[node] = holder, ids.permute(order) if order else reshaped(ids, *shapes)
        for mask, hides in _masks_in(node, flags):
            own = sources[mask].intersection(named) or sources[mask]
            if node in keys and _runs_along(mask, keys[node][1], rows.ids[node]):
                yield Meeting(mask.order, hides, *keys[node], own)
            elif any(i in named and named[i].is_row for i in own) or _is_pooled(rows, node):
                yield Meeting(mask.order, hides, node.order, rows.ids[node], own)


_KEEP_COLUMNS = Kind.RESHAPE | Kind.PERMUTE | Kind.POINTWISE | Kind.SOFTMAX


def _runs_along(mask: Node, columns: Tensor, rows: Tensor) -> bool:
    """Whether a mask has an entry for each key."""
    sizes = zip(reversed(mask.shape), reversed(columns.shape), reversed(rows.shape), strict=False)
    return any(own > 1 and keys > queries for own, keys, queries in sizes)


def _in_packing(rows: Rows, node: Node, sources: Mapping[Node, frozenset[int]]) -> Meeting:
    """Packing drops the positions beyond each length."""
    padded, lengths, is_batch_first = node.args
    if lengths.name == "sort" and lengths.varies:
        # The ids of samples that are sorted by the data stay where they were.
        lengths = lengths.parents[0]
    ids = rows.ids[padded].amin(-1).expand(padded.shape[:-1])
    ids = ids if is_batch_first else ids.T
    return Meeting(lengths.order, "lengths", padded.order, ids, sources.get(lengths, frozenset()))


def _masks_in(node: Node, flags: set[Node]) -> Iterator[tuple[Node, Hides]]:
    """The operands by which an op can hide rows."""
    for place, operand in enumerate(node.args):
        if not isinstance(operand, Node) or operand not in flags:
            continue
        if node.name == "where" and not place and node.args[1].varies != node.args[2].varies:
            yield operand, "zero" if node.args[1].varies else "true"
        elif node.name in _HIDES:
            yield operand, _HIDES[node.name]


_HIDES: dict[str, Hides] = {"mul": "zero", "masked_fill": "true", "sub": "high"}
_HIDES |= {"add": "low", "baddbmm": "low"}


def _is_pooled(rows: Rows, node: Node) -> bool:
    """Whether the next thing that is done to a node is to sum up or weigh its positions."""
    for user in rows.graph.users[node]:
        dims = acted_on(user) if user.kind in Kind.REDUCTION | Kind.SOFTMAX else []
        passes_on = is_layout(user) or user.name in ("div", "mul")
        if any(rows.ids[node].shape[d] > 1 for d in dims) or (passes_on and _is_pooled(rows, user)):
            return True
    return False


def _with_arguments(
    rows: Rows, arguments: Sequence[Node], index: int, found: list[Meeting]
) -> Iterator[Meeting]:
    """For rows that a mask never meets, as when the model only counts its ones."""
    mask, met = arguments[index], [m for m in found if index in m.sources]
    partners = set().union(*(rows.arguments(meeting.ids) for meeting in met))
    length = mask.size // mask.shape[0]
    for place, argument in enumerate(arguments):
        if length in argument.shape[1:] and (place in partners or not met) and place != index:
            ids = rows.ids[argument].movedim(argument.shape.index(length, 1), 1)
            ids = ids.reshape(len(ids), length, -1).permute(2, 0, 1)
            yield Meeting(mask.order, "named", argument.order, ids, frozenset([index]))
