"""How the weight layers of a graph are connected: what feeds what, and what is added back."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.axis import Axis, axis_of
from nhl_lightning.reader.graph.dense import reduced_dims
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.routing import routed_nodes
from nhl_lightning.reader.graph.stored import identity, parameters_of
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node


class Residual(NamedTuple):
    """A sum of a stream and a branch that was computed from it."""

    node: Node
    #: The branch's weight layers, in order.
    branch: list[Node]


class Topology:
    """Sets of nodes are integers, with one bit for each node's order."""

    def __init__(self, graph: OpGraph) -> None:
        self.graph = graph
        #: The weight operand of each op that has one: dense or not, and embeddings too.
        self.weight: dict[Node, Node] = {}
        self.users: dict[Node, list[Node]] = {node: [] for node in graph.inputs}
        #: Like the graph's, but also known behind convolutions and pooling.
        self.axis: dict[Node, Axis | None] = {}
        #: The nearest weight layers before each node, back to the last residual sum.
        self.feed: dict[Node, frozenset[Node]] = {}
        self.residuals: list[Residual] = []
        self.routed = routed_nodes(graph)
        self._ancestry: dict[Node, int] = {}
        self._by_order = {node.order: node for node in graph.inputs}
        for node, inputs in graph.inputs.items():
            self._add(node, inputs)
        self.identity = {node: identity(weight) for node, weight in self.weight.items()}
        self._uses: dict[Hashable, list[Node]] = defaultdict(list)
        for node, own in self.identity.items():
            self._uses[own].append(node)

    def precedes(self, node: Node, later: Node) -> bool:
        """Whether `later` is computed from `node`, or is it."""
        return bool(self._ancestry[later] >> node.order & 1)

    def layers_before(self, node: Node) -> list[Node]:
        return [op for op in self.weight if op is not node and self.precedes(op, node)]

    def feeds_a_layer(self, node: Node) -> bool:
        return any(op is not node and self.precedes(node, op) for op in reversed(self.weight))

    def twins(self, op: Node) -> list[Node]:
        """The other ops that multiply by the same weight. Looking rows up in it is no use."""
        uses = self._uses[self.identity[op]]
        return [other for other in uses if other is not op and other.name not in ops.EMBEDDINGS]

    def is_last_use(self, op: Node) -> bool:
        return all(other.order < op.order for other in self.twins(op))

    def _add(self, node: Node, inputs: list[Node]) -> None:
        ancestry = 1 << node.order
        for source in inputs:
            ancestry |= self._ancestry[source]
            self.users[source].append(node)
        self._ancestry[node] = ancestry
        self.axis[node] = self._axis(node, inputs)
        if (weight := self._weight(node)) is not None:
            self.weight[node], self.feed[node] = weight, frozenset([node])
        elif branch := self._branch(node, inputs):
            self.residuals.append(Residual(node, branch))
            self.feed[node] = frozenset()
            skip, side = sorted(inputs, key=lambda source: self.precedes(branch[-1], source))
            # A branch that mixes the tokens leaves the stream's neurons where they were.
            is_last = self.axis[skip] == axis_of(node.shape[-1], 1)
            self.axis[node] = self.axis[skip if is_last else side] or self.axis[node]
        else:
            self.feed[node] = frozenset().union(*map(self.feed.__getitem__, inputs))

    def _weight(self, node: Node) -> Node | None:
        if node in self.graph.dense:
            weight = self.graph.dense[node].weight
        elif node.name in ops.CONVOLUTIONS:
            weight = node.args[1]
        elif node.name in ops.EMBEDDINGS:
            weight = node.args[0]
        elif node.name in ops.PRODUCTS:
            weight = min(node.parents[-2:], key=lambda operand: operand.varies)
        elif node.name in ops.OTHER_LAYERS:
            weight = min(node.parents, key=lambda operand: operand.varies)
        else:
            weight = self._summed_weight(node)
        return weight if weight and not weight.varies and parameters_of(weight) else None

    def _summed_weight(self, node: Node) -> Node | None:
        """The matrix in (h · W).sum(neurons), which has a row for each member of an ensemble."""
        if node.name not in ops.REDUCTIONS or (product := node.parents[0]).name != "mul":
            return None
        weight = min(product.parents, key=lambda operand: operand.varies)
        over_neurons = axes.axis_over(product.shape, reduced_dims(node)) == self.axis[product]
        return weight if over_neurons and len(axes.varying_dims(weight.value)) > 1 else None

    def _axis(self, node: Node, inputs: list[Node]) -> Axis | None:
        if node in self.graph.dense:
            return self.graph.dense[node].axis_out
        if node.name in ops.CONVOLUTIONS:
            return axis_of(node.shape[1], math.prod(node.shape[2:]))
        if node.name == "embedding" or (
            node.name in ("baddbmm", "bmm") and not node.parents[-1].varies
        ):
            return axis_of(node.shape[-1], 1)
        if self.graph.root[node] is not node:
            return axes.forward(node, self.axis[inputs[0]])
        for source in inputs:
            axis = self.axis[source]
            if found := axes.across(node, source, axis) or _beside_pooled(node, source, axis):
                return found
        return None

    def _branch(self, node: Node, inputs: list[Node]) -> list[Node]:
        """The weight layers of the branch, if the node is a residual sum."""
        if node.name not in ("add", "sub") or len(inputs) != 2 or self.graph.root[node] is not node:
            return []
        first, second = (self._ancestry[source] for source in inputs)
        if not first & second or inputs[0].shape != inputs[1].shape:
            return []
        fork = self._by_order[(first & second).bit_length() - 1]
        later = [op for op in self.weight if op.order > fork.order and self.precedes(fork, op)]
        sides = ([op for op in later if side >> op.order & 1] for side in (first, second))
        skip, branch = sorted(sides, key=len)
        # The skip may have one layer of its own, to change the width.
        is_block = len(skip) <= 1 and len(branch) > len(skip)
        return branch if is_block and fork.value.is_floating_point() else []


def _beside_pooled(node: Node, source: Node, axis: Axis | None) -> Axis | None:
    """The axis after an op that resizes other dimensions only."""
    same_rank = len(source.shape) == len(node.shape) and node.name not in ops.PRODUCTS
    dims = axes.dims_of(source.shape, axis) if axis and same_rank else None
    if not dims or any(source.shape[dim] != node.shape[dim] for dim in dims):
        return None
    return axes.axis_over(node.shape, dims)
