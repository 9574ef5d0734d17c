"""Find a chain's weight layers on a labelled tape, or the ops that keep it from being one."""

from dataclasses import dataclass

from nhl_lightning.reader.graph.dense import Dense, unit_readout
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node

_SOFTMAX_PARTS = {"amax", "div", "max", "sub", "sum"}


class BrokenChainError(Exception):
    """The model is no chain. The message says why, as a clause."""


@dataclass(frozen=True)
class Tail:
    """What lies between the readout and the returned tensor."""

    #: The node whose value is a function of the readout alone.
    end: Node
    #: Affine ops after a starting copy has been subtracted, and the sign of our side.
    after: tuple[Node, ...] = ()
    factor: float | None = None
    #: The difference from the starting copy, after those ops.
    result: Node | None = None


def deepest(graph: OpGraph, outputs: list[Node]) -> Node:
    """The output that has the most weight layers before it."""
    if len(outputs) == 1:
        return outputs[0]
    return max(outputs, key=lambda node: len(graph.before([node]) & graph.dense.keys()))


def outline(graph: OpGraph, end: Node) -> list[Dense]:
    """The weight layers from first to last."""
    if graph.dense.keys() - graph.before([end]):
        raise BrokenChainError("the model returns the outputs of several readouts")
    return _layers(graph, end)


def _dense_before(graph: OpGraph, end: Node) -> list[Dense]:
    reached = graph.before([end])
    return [dense for node, dense in graph.dense.items() if node in reached]


def _trains(dense: Dense) -> bool:
    return dense.weight is not None and dense.weight.trainable


def without_starting_copy(graph: OpGraph, output: Node) -> Tail:
    """In f(x) - f₀(x), where f₀ is a twin that is not trained, keep f."""
    join = graph.root[output]
    if join.name not in ("add", "sub") or len(graph.inputs[join]) != 2:
        return Tail(output)
    first, second = graph.inputs[join]
    sides = [_dense_before(graph, side) for side in (first, second)]
    twins = [d.matrix.shape for d in sides[0]] == [d.matrix.shape for d in sides[1]]
    apart = bool(sides[0]) and set(sides[0]).isdisjoint(sides[1])
    if not twins or not apart or first.trained == second.trained:
        return Tail(output)
    result = graph.entry.get(output, output)
    after = tuple(graph.path(join, result))
    if first.trained:
        return Tail(first, after, 1.0, result)
    alpha = join.argument(2, "alpha", 1)
    return Tail(second, after, alpha if join.name == "add" else -alpha, result)


def _layers(graph: OpGraph, end: Node) -> list[Dense]:
    """Raises unless each layer takes the one before it and nothing else."""
    found = _dense_before(graph, end)
    last = graph.origin(end)
    if found and last not in graph.dense and graph.inputs[last]:
        summed = graph.inputs[last][0]
        if summed in graph.entry and graph.root[summed] is found[-1].node:
            axis = graph.axis[summed]
            if axis and axis.width > 1 and (readout := unit_readout(last, axis)):
                found.append(readout)
    if len(found) < 2:
        raise BrokenChainError("it has fewer than two weight layers")
    layers = [found.pop()]
    while found and graph.root[layers[0].source] is found[-1].node:
        layers.insert(0, found.pop())
    # Fixed features in front, such as a frozen backbone, are the chain's inputs.
    fixed_front = not any(map(_trains, found)) and any(map(_trains, layers))
    if (
        len(layers) < 2
        or (found and not fixed_front)
        or not gives_logits(graph, layers[-1].node, end)
    ):
        raise BrokenChainError(f"the chain of layers is broken by {_breaking_ops(graph, end)}")
    return layers


def gives_logits(graph: OpGraph, readout: Node, end: Node) -> bool:
    """Whether `end` comes from the readout alone, by elementwise ops and at most a softmax."""
    tail = graph.before([end], stop=readout) - {readout}
    if any(node.order < readout.order for node in tail):
        return False
    names = {node.name for node in tail.intersection(graph.opaque)}
    written_out = any(node.name in ("exp", "logsumexp") for node in tail)
    return names <= ops.SOFTMAXES | (_SOFTMAX_PARTS if written_out else set())


def _breaking_ops(graph: OpGraph, end: Node) -> str:
    downstream = set(graph.dense)
    for node, inputs in graph.inputs.items():
        if not downstream.isdisjoint(inputs):
            downstream.add(node)
    names = [node.name for node in graph.opaque if node in downstream]
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))
