"""Tell whether the weight layers form a chain, with one activation function between each two."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from nhl_lightning.ladder.parameters import Scale
from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.dense import Dense, unit_readout
from nhl_lightning.reader.graph.graph import Graph, is_per_feature
from nhl_lightning.reader.graph.rows import Rows
from nhl_lightning.reader.graph.stored import is_layout, scalar_step, trace
from nhl_lightning.reader.layers.naming import PER_NEURON, name_activation
from nhl_lightning.reader.layers.plan import FeatureSite, Signal
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind

_SOFTMAX_PARTS = {"amax", "div", "max", "sub", "sum"}


class _BrokenError(Exception):
    """The model is no chain. The message says why, as a clause."""


@dataclass(frozen=True)
class Chain:
    """Empty, with a `reason`, where there is none."""

    layers: Sequence[Dense] = ()
    #: The feature set between each two layers.
    between: Sequence[FeatureSite] = ()
    #: The last affine image of the readout.
    logits: Node | None = None
    notes: Sequence[str] = ()
    reason: str | None = None


@dataclass(frozen=True)
class Tail:
    """What lies between the readout and the returned tensor."""

    #: The node whose value is a function of the readout alone.
    end: Node
    #: The sign of our side where a starting copy is subtracted, and the affine ops after that.
    factor: float | None = None
    after: Sequence[Node] = ()
    #: The difference from the starting copy, after those ops.
    result: Node | None = None
    notes: Sequence[str] = ()


def without_starting_copy(graph: Graph) -> Tail:
    """The deepest output. In f(x) - f₀(x), where f₀ is a twin that is not trained, it is f."""
    output = max(graph.ends, key=lambda end: len(_dense_before(graph, end)))
    join = graph.root[output]
    if join.name not in ("add", "sub") or len(graph.inputs[join]) != 2:
        return Tail(output)
    first, second = graph.inputs[join]
    sides = [_dense_before(graph, side) for side in (first, second)]
    twins = [d.matrix.shape for d in sides[0]] == [d.matrix.shape for d in sides[1]]
    apart = bool(sides[0]) and set(sides[0]).isdisjoint(sides[1])
    if not twins or not apart or first.trained == second.trained:
        return Tail(output)
    result, alpha = graph.entry.get(output, output), join.argument("alpha", 1)
    end, sign = (first, 1.0) if first.trained else (second, alpha if join.name == "add" else -alpha)
    note = "A starting copy of the network is subtracted; all is for the trained one."
    return Tail(end, sign, graph.path(join, result), result, [note])


def activation_at(graph: Graph, end: Node) -> FeatureSite | None:
    """The feature set whose activations are `end`, if its feature axis is known."""
    start = graph.entry.get(end, end)
    if not (before := graph.axis[start]) or not (after := graph.axis[end]):
        return None
    signals = Signal(start.order, before), Signal(end.order, after)
    return FeatureSite(*signals, *name_activation(graph, start, end))


def chain_of(rows: Rows, end: Node) -> Chain:
    graph = rows.graph
    try:
        layers = _layers(graph, end)
        between: list[FeatureSite] = []
        for dense, following in pairwise(layers):
            site = _between(rows, dense, following, between[-1] if between else None)
            between.append(replace(site, number=len(between) + 1))
        logits, notes = _logits(graph, layers[-1], end)
        _require_folding(graph, layers[-1], graph.path(layers[-1].node, logits))
    except _BrokenError as broken:
        return Chain(reason=str(broken))
    quiet = Kind.LEAF | Kind.RESHAPE | Kind.PERMUTE | Kind.SELECT | Kind.SPREAD | Kind.JOIN
    front = graph.before(graph.origin(layers[0].source))
    if telling := sorted({n.name for n in front if n.kind not in quiet and not is_layout(n)}):
        listed = ", ".join(f"`{name}`" for name in telling)
        notes.insert(0, f"The bounds are for the MLP head, which starts after {listed}.")
    if any(site.before == site.after for site in between):
        notes.append("A scale between two layers with no activation could be either's: check them.")
    return Chain(layers, between, logits, notes)


def _dense_before(graph: Graph, end: Node) -> list[Dense]:
    return [dense for node, dense in graph.dense.items() if graph.precedes(node, end)]


def _layers(graph: Graph, end: Node) -> list[Dense]:
    """From first to last. Raises unless each takes the one before it and nothing else."""
    found, last = _dense_before(graph, end), graph.origin(end)
    if len(found) < len(graph.dense):
        raise _BrokenError("the model returns the outputs of several readouts")
    if loop := next((op for op in graph.weight if is_numbered_loop(op) and op.trainable), None):
        raise _BrokenError(f"`{loop.name}` is a recurrent layer")
    if found and last not in graph.dense and graph.inputs[last]:
        summed = graph.inputs[last][0]
        if summed in graph.entry and graph.root[summed] is found[-1].node:
            axis = graph.axis[summed]
            if axis and axis.width > 1 and (readout := unit_readout(last, axis)):
                found.append(readout)
    if len(found) < 2:
        raise _BrokenError("it has fewer than two dense layers")
    layers = [found.pop()]
    while found and graph.root[layers[0].source] is found[-1].node:
        layers.insert(0, found.pop())
    # Fixed features in front, such as a frozen backbone, are the chain's inputs.
    trains = [any(d.weight and d.weight.trainable for d in side) for side in (found, layers)]
    is_head = not found or trains == [False, True]
    if len(layers) < 2 or not is_head or not gives_logits(graph, layers[-1].node, end):
        later = [n for n in _unknown(graph, graph.inputs) if _dense_before(graph, n)]
        names = ", ".join(dict.fromkeys(f"`{node.name}`" for node in later))
        raise _BrokenError(f"the chain of layers is broken by {names}")
    return layers


def is_numbered_loop(op: Node) -> bool:
    """A GRU or a cell counts as a loop of dense layers, and a whole LSTM as a front."""
    return op.kind is Kind.RECURRENT and op.name != "lstm"


def _unknown(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """Those that are neither dense layers nor elementwise."""
    return [n for n in nodes if graph.root[n] is n and n.parents and n not in graph.dense]


def gives_logits(graph: Graph, readout: Node, end: Node) -> bool:
    """Whether `end` comes from the readout alone, by elementwise ops and at most a softmax."""
    tail = graph.before(end, stop=readout)
    if any(source.order < readout.order for node in tail for source in graph.inputs[node]):
        return False
    allowed = _SOFTMAX_PARTS if any(node.name in ("exp", "logsumexp") for node in tail) else ()
    others = (node for node in _unknown(graph, tail) if node.kind is not Kind.SOFTMAX)
    return all(node.name == "logsumexp" or node.name in allowed for node in others)


def _between(rows: Rows, dense: Dense, following: Dense, last: FeatureSite | None) -> FeatureSite:
    graph, source = rows.graph, following.source
    is_linear = source not in graph.entry
    end = _identity(graph, dense, following, last) if is_linear else graph.origin(source)
    for node in graph.before(source, stop=dense.node):
        if axes.forward(node, graph.axis[graph.inputs[node][0]]) is None:
            raise _BrokenError(f"`{node.name}` shuffles a layer's neurons")
    if graph.axis[source] != following.axis_in:
        raise _BrokenError(f"`{following.node.name}` mixes more than one layer's neurons")
    site = activation_at(graph, end)
    if site is None or site.activation is PER_NEURON:
        raise _BrokenError(f"the activation `{end.name}` differs from neuron to neuron")
    before = graph.by_order[site.before.at]
    _require_folding(graph, dense, [*graph.path(dense.node, before), *graph.path(end, source)])
    ids = [rows.of(*at) for at in ((dense.node, dense.axis_out), (source, following.axis_in))]
    if not torch.equal(*(own[rows.sample(own).argsort(stable=True)] for own in ids)):
        raise _BrokenError("it reorders its positions between two layers")
    return site


def _require_folding(graph: Graph, dense: Dense, path: list[Node]) -> None:
    odd = [node for node in path if not is_per_feature(node, graph.axis[node] or dense.axis_out)]
    if odd or not has_plain_bias(dense):
        name = (odd or [dense.node])[0].name
        raise _BrokenError(f"`{name}` uses a constant that differs between rows")


def has_plain_bias(dense: Dense) -> bool:
    bias, shape = dense.bias, dense.node.shape
    return bias is None or axes.per_feature(bias.value, shape, dense.axis_out) is not None


def _identity(graph: Graph, dense: Dense, following: Dense, last: FeatureSite | None) -> Node:
    """Where the hidden layer is between two weight layers that have no activation between them.

    In `fc2(fc1(x) / m)` nothing marks whether the scale ends the first layer or starts the second.
    Everything up to the bias belongs to `dense`. So does the first of two later scales. A single
    one goes to the layer whose fan-in it fits, or else to `dense` if that still lacks a scale.
    """
    path, end = graph.path(dense.node, following.source), following.source
    scales: list[Node] = []
    while path and (step := scalar_step(path[-1]))[0] is not None:
        node = path.pop()
        if not is_one(step[1]):
            scales.insert(0, node)
    if len(scales) != 1:
        return scales[0] if scales else end
    factor = scalar_step(scales[0])[1]
    ours, theirs = (fits_fan_in(factor, layer.axis_in.width) for layer in (dense, following))
    if ours == theirs:
        path += graph.path(graph.by_order[last.after.at], dense.source) if last else []
        earlier = [*(scalar_step(node)[1] for node in path), dense.scale]
        earlier += [stored.scale for stored in trace(dense.weight) or ()]
        ours = last is not None and all(map(is_one, [*earlier, last.gain]))
    return end if ours else graph.inputs[scales[0]][0]


def is_one(scale: Scale) -> bool:
    return isinstance(scale, int | float) and abs(scale) == 1


def fits_fan_in(scale: Scale, fan_in: int) -> bool:
    is_number = isinstance(scale, int | float)
    return is_number and any(math.isclose(scale, fan_in**-power) for power in (0.5, 1))


def _logits(graph: Graph, readout: Dense, end: Node) -> tuple[Node, list[str]]:
    """The last affine image of the readout on every path to the end."""
    node, axis = readout.node, readout.axis_out
    while node is not end:
        users = [user for user in graph.users[node] if graph.precedes(user, end)]
        onward = axes.forward(users[0], axis)
        if len(users) > 1 or users[0] not in graph.affine or onward is None:
            return node, [f"Norms and bounds are for the logits, before `{users[0].name}`."]
        node, axis = users[0], onward
    return node, []
