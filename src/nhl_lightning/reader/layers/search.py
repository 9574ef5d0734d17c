"""Find the hidden layers of a model that is not a chain."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.axis import Axis, axis_over
from nhl_lightning.reader.graph.dense import reduced_dims
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.graph.stored import identity
from nhl_lightning.reader.layers.architecture import HiddenLayer, hidden_layer_at
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node, ancestors

#: Ops that show a solver mixing iterates, so that one iteration is not the model's own map.
_SOLVER_OPS = {"bmm", "cat", "stack", "write into a slice"}


def find_hidden_layers(graph: OpGraph, outputs: list[Node]) -> list[HiddenLayer]:
    """Every activation between two weight layers; of a weight-tied loop, the last iterate."""
    return _Search(graph, outputs).hidden()


def activation_ends(
    graph: OpGraph, outputs: list[Node], axis: Mapping[Node, Axis | None]
) -> list[Node]:
    """The pointwise results that the rest of the model takes up."""
    taken = list(outputs)
    for node, inputs in graph.inputs.items():
        if graph.root[node] is node and not _only_summarises(graph, node, axis):
            taken += inputs
    ends = {graph.origin(node) for node in taken if node in graph.entry}
    real = [node for node in ends if axis[node] and node.value.is_floating_point()]
    return sorted(real, key=lambda node: node.order)


def _only_summarises(graph: OpGraph, node: Node, axis: Mapping[Node, Axis | None]) -> bool:
    """Whether an op is a hand-written normalisation's sum, or the softmax of attention."""
    if node in graph.dense or not node.parents:
        return False
    source = node.parents[0]
    if node.name in ops.SOFTMAXES:
        return graph.root[source].name == "bmm" and graph.root[source] not in graph.dense
    return (
        node.name in ops.REDUCTIONS and axis_over(source.shape, reduced_dims(node)) == axis[source]
    )


class _Search:
    def __init__(self, graph: OpGraph, outputs: list[Node]) -> None:
        self.graph = graph
        self.outputs = outputs
        self.axis = self._all_axes()
        self.weight = {node: identity(dense.weight) for node, dense in graph.dense.items()}
        #: The weights of the nearest layers before each node.
        self.feed: dict[Node, frozenset[Hashable]] = {}
        for node, inputs in graph.inputs.items():
            nearest = [{self.weight[node]}] if node in self.weight else map(self.feed.get, inputs)
            self.feed[node] = frozenset().union(*filter(None, nearest))
        self.tied = self._tied_weights()

    def hidden(self) -> list[HiddenLayer]:
        graph = self.graph
        feeds_a_layer = graph.before([dense.source for dense in graph.dense.values()])
        iterates: list[list[Node]] = []
        for end in activation_ends(graph, self.outputs, self.axis):
            if not (feed := self.feed[end]):
                continue
            earlier = [run for run in iterates if feed & self.tied and self.feed[run[-1]] <= feed]
            iterates = [run for run in iterates if run not in earlier]
            iterates.append([*(earlier[-1] if earlier else []), end])
        hidden = []
        for run in iterates:
            layer = hidden_layer_at(graph, run[-1], self.axis)
            if layer is not None and len(run) > 1:
                hidden.append(replace(layer, tied=True, states=self._states(*run[-2:])))
            elif layer is not None and run[-1] in feeds_a_layer:
                hidden.append(layer)
        return hidden

    def _all_axes(self) -> dict[Node, Axis | None]:
        """Axes that do not follow from the layer before a node may from the layer after it."""
        graph, found = self.graph, dict(self.graph.axis)
        for node, inputs in reversed(graph.inputs.items()):
            for source in inputs:
                if found[source] is None and node in graph.dense:
                    found[source] = graph.dense[node].axis_in
                elif found[source] is None and (node in graph.affine or source.shape == node.shape):
                    found[source] = axes.backward(node, found[node])
        return found

    def _tied_weights(self) -> set[Hashable]:
        """Weights that are applied to what they gave earlier, or to a constant first state."""
        uses = defaultdict(list)
        for node in ancestors(self.outputs):
            if node in self.weight:
                uses[self.weight[node]].append(node)
            elif node.name in ops.PRODUCTS and not node.varies:
                for operand in node.parents[-2:]:
                    uses[identity(operand)].append(node)
        return {
            weight
            for weight, nodes in uses.items()
            if len(nodes) > 1
            and nodes[-1] in self.weight
            and not set(nodes[:-1]).isdisjoint(ancestors([self.graph.dense[nodes[-1]].source]))
        }

    def _states(self, previous: Node, last: Node) -> tuple[Signal, Signal] | None:
        """The loop's state before and after an iteration, given its last two activations."""
        graph = self.graph
        reached = graph.before([last])
        loop = [d for n, d in graph.dense.items() if n in reached and self.weight[n] in self.tied]
        opening = next((dense for dense in loop if dense.node.order > previous.order), None)
        if opening is None:
            return None
        state, result = graph.origin(opening.source), last
        handed_on = [*self.outputs, *(d.source for d in graph.dense.values() if d not in loop)]
        if state is not previous and last not in map(graph.origin, handed_on):
            # The state is more than the activation, as in a residual or damped loop.
            same = [d for d in loop if self.weight[d.node] == self.weight[opening.node]]
            earlier = [dense for dense in same if dense.node.order < opening.node.order]
            if not earlier:
                return None
            state, result = graph.origin(earlier[-1].source), state
            step = [node for node in graph.before([result]) if node.order > state.order]
            if any(node.name in _SOLVER_OPS and node not in graph.dense for node in step):
                return None
        axis = self.axis[state]
        if axis is None or (state.shape, axis) != (result.shape, self.axis[result]):
            return None
        return Signal(state, axis), Signal(result, axis)
