"""Cut a labelled tape into a chain: weight layers with one activation function between them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

from nhl_lightning.ladder.ladder import numbered_part
from nhl_lightning.ladder.link import Role
from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.affine import Affine, NotPerFeatureError, then
from nhl_lightning.reader.graph.axis import Axis
from nhl_lightning.reader.graph.dense import Dense
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.graph.stored import identity
from nhl_lightning.reader.layers.architecture import Architecture, HiddenLayer, hidden_layer_at
from nhl_lightning.reader.layers.identity import identity_layer
from nhl_lightning.reader.layers.naming import PER_NEURON
from nhl_lightning.reader.layers.outline import BrokenChainError, Tail, outline
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.wiring import Path, WiredLink, along


def cut_chain(graph: OpGraph, tail: Tail, names: Mapping[Node, str]) -> Architecture:
    """Read the model as one chain, or raise `BrokenChainError`. `names` goes by the layers' ops."""
    try:
        return _cut(graph, outline(graph, tail.end), tail, names).folded()
    except NotPerFeatureError as error:
        raise BrokenChainError(f"`{error}` uses a constant that differs between rows") from None


def _cut(
    graph: OpGraph, layers: list[Dense], tail: Tail, names: Mapping[Node, str]
) -> Architecture:
    incoming, gain = inputs_of(graph, layers[0]), 1.0
    hidden: list[HiddenLayer] = []
    chain: list[WiredLink] = []

    def add_link(dense: Dense, result: Node, role: Role) -> None:
        outgoing = _path(Signal(dense.node, dense.axis_out), graph.path(dense.node, result))
        chain.append(WiredLink(role, incoming, outgoing, gain, names.get(dense.node, "")))

    for dense, following in pairwise(layers):
        end = graph.origin(following.source)
        if following.source not in graph.entry:
            before = along(Affine(gain), incoming) if hidden else None
            end = identity_layer(graph, dense, following, before)
        layer = _hidden_layer(graph, end, following)
        add_link(dense, layer.before.node, "middle" if hidden else "first")
        hidden.append(layer)
        incoming, gain = _path(layer.after, graph.path(end, following.source)), layer.gain
    logits, notes = _logits(graph, layers[-1], tail.end)
    add_link(layers[-1], logits, "readout")
    chain[-1] = with_difference(chain[-1], tail)
    front = [node.name for node in graph.before([chain[0].source.node]) if node.name]
    if telling := sorted(set(front) - ops.RESHAPES - ops.PERMUTATIONS - {"_to_copy"}):
        listed = ", ".join(f"`{name}`" for name in telling)
        notes.insert(0, f"The bounds are for the MLP head, which starts after {listed}.")
    if any(layer.before == layer.after for layer in hidden):
        notes.append("A scale between two layers with no activation could be either's: check them.")
    weights = [identity(dense.weight) for dense in layers]
    return Architecture(
        {numbered_part(number): layer for number, layer in enumerate(hidden, 1)},
        chain=chain,
        notes=notes,
        shares_weights=len(set(weights)) < len(weights),
        rows_are_independent=_rows_are_independent(graph, layers),
    )


def with_difference(readout: WiredLink, tail: Tail) -> WiredLink:
    """With the ops that f(x) - f₀(x) adds, if this is the readout of f."""
    if tail.factor is None or readout.result.node is not tail.end:
        return readout
    return replace(readout, difference=(tail.factor, _path(readout.result, tail.after)))


def _path(start: Signal, nodes: Iterable[Node]) -> Path:
    path = [start]
    for node in nodes:
        if (axis := axes.forward(node, path[-1].axis)) is None:
            raise BrokenChainError(f"`{node.name}` shuffles a layer's neurons")
        path.append(Signal(node, axis))
    return path


def inputs_of(
    graph: OpGraph, dense: Dense, belongs: Callable[[Node, Axis], bool] | None = None
) -> Path:
    """The path from a layer's inputs, as far before it as per-feature ops reach.

    `belongs` may stop earlier; it gets an op and the axis of its input.
    """
    signals = [Signal(dense.source, dense.axis_in)]
    while (node := signals[0].node) in graph.affine:
        axis = axes.backward(node, signals[0].axis)
        try:
            then(Affine(), node, signals[0].axis)
        except NotPerFeatureError:
            break
        if axis is None or (belongs and not belongs(node, axis)):
            break
        signals.insert(0, Signal(graph.inputs[node][0], axis))
    return signals


def _hidden_layer(graph: OpGraph, end: Node, following: Dense) -> HiddenLayer:
    """The one whose activations are `end`."""
    if graph.axis[following.source] != following.axis_in:
        raise BrokenChainError(f"`{following.node.name}` mixes more than one layer's neurons")
    layer = hidden_layer_at(graph, end, graph.axis)
    if layer is None or layer.activation is PER_NEURON:
        raise BrokenChainError(f"the activation `{end.name}` differs from neuron to neuron")
    return layer


def _logits(graph: OpGraph, readout: Dense, end: Node) -> tuple[Node, list[str]]:
    """The last affine image of the readout on every path to the end."""
    tail = graph.before([end], stop=readout.node)
    node, axis = readout.node, readout.axis_out
    while node is not end:
        users = [user for user in tail if node in graph.inputs[user]]
        onward = axes.forward(users[0], axis)
        if len(users) > 1 or users[0] not in graph.affine or onward is None:
            name = min(users, key=lambda user: user.order).name
            return node, [f"Norms and bounds are for the logits, before `{name}`."]
        node, axis = users[0], onward
    return node, []


def _rows_are_independent(graph: OpGraph, layers: list[Dense]) -> bool:
    """Whether the ops alone prove that row i of every layer comes from input i, and no other."""
    probe = graph.root[layers[0].source]
    nodes = graph.before([layers[-1].source])
    moves = [node for node in nodes if axes.permutation(node)]
    if probe.name or any(sum(size > 1 for size in node.shape) > 2 for node in moves):
        return False
    node, axis = layers[0].source, layers[0].axis_in
    while node is not probe and (earlier := axes.backward(node, axis)) is not None:
        node, axis = graph.inputs[node][0], earlier
    if not probe.shape:
        return False
    size = probe.value.numel() // len(probe.value)
    whole_tokens = not moves and axis.later == 1 and size % axis.width == 0
    return node is probe and (whole_tokens or axis == axes.axis_of(size, 1))
