"""Find the layers that hold their positions in another order than the inputs or the outputs."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from nhl_lightning.reader.graph.axis import dims_of
from nhl_lightning.reader.graph.topology import Topology
from nhl_lightning.reader.record.nodes import Node

#: The ops that can reorder values, and which argument holds those.
_MOVED = dict.fromkeys(("flip", "gather", "index", "index_select", "roll"), 0)
_MOVED |= {"index_copy": 3, "index_put": 2, "scatter": 3}


class Reordered(NamedTuple):
    """The parts whose positions are moved on every path, and not provably moved back."""

    #: A mask is in the inputs' order.
    since_inputs: frozenset[str] = frozenset()
    #: The targets are in the outputs' order.
    before_outputs: frozenset[str] = frozenset()


class _Move(NamedTuple):
    #: Equal for equal reorderings.
    key: Hashable
    #: The key of the move that undoes it, if that is known.
    inverse: Hashable = None


def reordered(topology: Topology, layers: Mapping[str, Node]) -> Reordered:
    inputs = topology.graph.inputs
    moves = {node: move for node in inputs if (move := _move(topology, node))}
    if not moves:
        return Reordered()

    def moved(walk: Iterable[Node], earlier: Mapping[Node, list[Node]]) -> frozenset[str]:
        pending: dict[Node, tuple[_Move, ...]] = {}
        for node in walk:
            path = min((pending[other] for other in earlier[node]), key=len, default=())
            if move := moves.get(node):
                path = path[:-1] if path and path[-1].inverse == move.key else (*path, move)
            pending[node] = path
        return frozenset(part for part, node in layers.items() if pending[node])

    return Reordered(moved(inputs, inputs), moved(reversed(inputs), topology.users))


def _move(topology: Topology, node: Node) -> _Move | None:
    source = node.args[_MOVED[node.name]] if node.name in _MOVED else None
    if not isinstance(source, Node) or not source.varies or source.shape != node.shape:
        return None
    rank, axis = len(node.shape), topology.axis[source]
    neurons = dims_of(node.shape, axis) if axis else None
    if neurons is None:
        neurons = [rank - 1] if node.value.is_floating_point() else []
    dims = tuple(dim % rank for dim in _dims(node)) if rank else ()
    if all(dim in neurons or node.shape[dim] == 1 for dim in dims):
        return None
    if node.name == "flip":
        return _Move(frozenset(dims), frozenset(dims))
    if node.name == "roll":
        return _Move((dims, tuple(node.args[1])), (dims, tuple(-shift for shift in node.args[1])))
    return _Move(node)


def _dims(node: Node) -> list[int]:
    """Those along which the op moves values."""
    if node.name == "flip":
        return list(node.args[1])
    if node.name == "roll":
        return list(node.argument(2, "dims") or range(len(node.shape)))
    if node.name in ("index", "index_put"):
        indices = enumerate(node.args[1])
    else:
        indices = enumerate([node.args[2]], node.args[1])
    # One list that depends on the data sorts the samples, as packed sequences do by length.
    return [dim for dim, at in indices if at is not None and not (at.varies and len(at.shape) == 1)]
