"""Find the feature sets that lie outside the numbered layers, and name them."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from nhl_lightning.ladder.activations import CATALOGUE
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.probe.modules import common_name
from nhl_lightning.reader.graph.axis import Axis, forward
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.graph.topology import Residual, Topology
from nhl_lightning.reader.layers.architecture import Architecture, HiddenLayer, hidden_layer_at
from nhl_lightning.reader.layers.search import activation_ends
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.tape import Scope

#: Gives the name of a weight layer, from its op.
Namer = Callable[[Node], str]


def free_part(name: str, taken: Container[str]) -> str:
    """A part for this name that no other has, and that cannot be taken for a numbered one."""
    base = f"{name}_module" if number_of(name) is not None else name
    part, count = base, 1
    while part in taken:
        part = f"{base}_{(count := count + 1)}"
    return part


def further_activations(
    topology: Topology, outputs: list[Node], found: Architecture, name: Namer
) -> Iterator[HiddenLayer]:
    """Those that follow a convolution, or that only a layer that is not dense takes up."""
    graph, seen = topology.graph, {layer.after.node for layer in found.hidden.values()}
    summed = (op.parents[0] for op in topology.weight if op.name in ops.REDUCTIONS)
    taken = [*outputs, *(product for product in summed if product in graph.inputs)]
    for end in activation_ends(graph, taken, topology.axis):
        own = tuple(sorted(topology.feed[end], key=lambda op: op.order))
        if end in seen or end in topology.routed or not own or not topology.feeds_a_layer(end):
            continue
        op = main_layer(own)
        # Between two dense layers it has a number already, or is an earlier iterate of a loop.
        searched = op in graph.dense and any(topology.precedes(end, d) for d in graph.dense)
        if (searched and not found.chain) or op.name in ops.EMBEDDINGS:
            continue
        layer = hidden_layer_at(graph, end, topology.axis)
        if layer is not None and topology.is_last_use(op):
            yield replace(layer, name=name(op), own=own)


def main_layer(own: Sequence[Node]) -> Node:
    """Of the weight layers that feed an activation, the one that names it: not a conditioning."""
    return max(own, key=lambda op: (op.value.numel(), op.order))


def gated_product(topology: Topology, gate: HiddenLayer) -> HiddenLayer | None:
    """The product of an activation with another weight layer's result, as in SwiGLU."""
    graph, node = topology.graph, gate.after.node
    axis: Axis | None = gate.after.axis
    while len(users := topology.users[node]) == 1 and users[0] in graph.affine:
        node, axis = users[0], forward(users[0], axis)
    for product in topology.users[node]:
        others = [source for source in graph.inputs[product] if source is not node]
        if product.name != "mul" or len(others) != 1 or others[0].shape != node.shape:
            continue
        if topology.feed[others[0]] and topology.feeds_a_layer(product):
            own = tuple(sorted(topology.feed[product], key=lambda op: op.order))
            return _whole(Signal(product, axis), gate.name, "gated product", own) if axis else None
    return None


def residual_streams(
    topology: Topology, scopes: list[Scope], known: list[HiddenLayer], name: Namer
) -> Iterator[HiddenLayer]:
    """The stream after each block: a module's output, or else the sum itself."""
    by_scope: dict[int | None, list[Residual]] = defaultdict(list)
    looped = {op for layer in known if layer.tied for op in layer.own}

    def has_stream(op: Node) -> bool:
        """Not in a loop. Of towers that share their weights, the last one stands for all."""
        if op in topology.routed:
            return True
        is_iterated = op in looped or any(topology.precedes(o, op) for o in topology.twins(op))
        return topology.is_last_use(op) and not is_iterated

    for residual in topology.residuals:
        if residual.node not in topology.routed and all(map(has_stream, residual.branch)):
            ends = residual.branch[0].order, residual.node.order
            around = (i for i, scope in enumerate(scopes) if all(e in scope.orders for e in ends))
            by_scope[next(around, None)].append(residual)
    for index, residuals in by_scope.items():
        block = None if index is None else _block(topology, scopes[index], residuals, name)
        yield from [block] if block else _sums(topology, residuals, name)


def _block(
    topology: Topology, scope: Scope, residuals: list[Residual], name: Namer
) -> HiddenLayer | None:
    """The module's output, unless the module is a loop over blocks, or goes on after them."""
    last = residuals[-1].node
    if _repeat(residuals, name) or any(
        last.order < op.order < scope.orders.stop for op in topology.weight
    ):
        return None
    for node in scope.outputs:
        axis = topology.axis.get(node)
        if axis and topology.precedes(last, node) and node.value.numel() == last.value.numel():
            own = tuple(op for op in topology.weight if op.order in scope.orders)
            return _whole(Signal(node, axis), scope.name, "residual stream", own)
    return None


def _sums(topology: Topology, residuals: list[Residual], name: Namer) -> Iterator[HiddenLayer]:
    for node, branch in residuals:
        axis = topology.axis[node]
        if axis and (topology.feeds_a_layer(node) or _repeat(residuals, name)):
            holder = common_name(map(name, branch)) if len(branch) > 1 else ""
            outside = (op for op in topology.weight if op not in branch)
            if not holder or any(name(op).startswith(f"{holder}.") for op in outside):
                holder = f"{name(branch[-1])}_stream"
            yield _whole(Signal(node, axis), holder, "residual stream", tuple(branch))


def _repeat(residuals: list[Residual], name: Namer) -> bool:
    """Whether the branches are numbered copies of one block, unlike attention and its MLP."""
    kinds = {re.sub(r"\d+", "", name(residual.branch[-1])) for residual in residuals}
    return len(kinds) < len(residuals)


def _whole(signal: Signal, name: str, kind: str, own: tuple[Node, ...]) -> HiddenLayer:
    """A feature set with no activation function of its own."""
    return HiddenLayer(signal, signal, CATALOGUE["identity"], name=name, kind=kind, own=own)
