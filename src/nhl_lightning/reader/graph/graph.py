"""What each op before a model's outputs does, and how its weight layers are connected."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import reduce
from typing import NamedTuple

import torch

from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.axis import Axis, axis_of
from nhl_lightning.reader.graph.dense import Dense, as_dense, recurrent_matrices
from nhl_lightning.reader.graph.stored import identity, is_layout, parameters_of
from nhl_lightning.reader.record.nodes import Node, in_order
from nhl_lightning.reader.record.ops import Kind


class Residual(NamedTuple):
    """A sum of a stream and a branch that was computed from it."""

    node: Node
    #: The branch's weight layers, in order.
    branch: list[Node]


class Graph:
    """The probe-dependent ancestors of some outputs. Each is affine, pointwise or a *root*."""

    def __init__(self, ends: list[Node]) -> None:
        self.ends = ends
        self.dense: dict[Node, Dense] = {}
        #: The probe-dependent inputs of each node; the keys are in tape order.
        self.inputs = self._collect(ends)
        self.by_order = {node.order: node for node in self.inputs}
        self.users: dict[Node, list[Node]] = {node: [] for node in self.inputs}
        self.affine: set[Node] = set()
        #: The nearest root before each node, or the node itself.
        self.root: dict[Node, Node] = {}
        #: For a node after a pointwise op: the last affine image of the root on every path to it.
        self.entry: dict[Node, Node] = {}
        self.axis: dict[Node, Axis | None] = {}
        #: The weight operand of each op that has one: dense or not, and embeddings too.
        self.weight: dict[Node, Node] = {}
        #: The nearest of those ops before each node, back to the last residual sum.
        self.feed: dict[Node, frozenset[Node]] = {}
        self.residuals: list[Residual] = []
        # Sets of nodes, with one bit for each order.
        self._ancestry: dict[Node, int] = {}
        self._layers = 0
        # The permutations since the root: h * h.T has one root, but is not pointwise.
        self._permuted: dict[Node, tuple[Node, ...]] = {}
        for node, inputs in self.inputs.items():
            self._label(node, inputs)
            self._connect(node, inputs)
        self._infer_axes_backwards()
        #: The part of the pass that only some rows go through, as an expert of a mixture.
        self.routed = self._routed()
        self.identity = {node: identity(weight) for node, weight in self.weight.items()}
        self._uses: dict[Hashable, list[Node]] = defaultdict(list)
        for node, own in self.identity.items():
            self._uses[own].append(node)

    def precedes(self, node: Node, later: Node) -> bool:
        """Whether `later` is computed from `node`, or is it."""
        return bool(self._ancestry[later] >> node.order & 1)

    def before(self, end: Node, stop: Node | None = None) -> list[Node]:
        """A node and its ancestors, in order; with `stop`, only those that are not its."""
        bits = self._ancestry[end] & ~(self._ancestry[stop] if stop else 0)
        orders = range(max(0, (bits & -bits).bit_length() - 1), bits.bit_length())
        return [self.by_order[order] for order in orders if bits >> order & 1]

    def is_weighted(self, node: Node) -> bool:
        """Whether it is a weight layer, or comes after one."""
        return bool(self._ancestry[node] & self._layers)

    def layers_before(self, node: Node) -> list[Node]:
        return [op for op in self.weight if op is not node and self.precedes(op, node)]

    def feeds_a_layer(self, node: Node) -> bool:
        return any(op is not node and self.precedes(node, op) for op in reversed(self.weight))

    def twins(self, op: Node) -> list[Node]:
        """The other ops that multiply by the same weight. Looking rows up in it is no use."""
        uses = self._uses[self.identity[op]]
        return [other for other in uses if other is not op and other.kind is not Kind.LOOKUP]

    def is_last_use(self, op: Node) -> bool:
        return all(other.order < op.order for other in self.twins(op))

    def origin(self, node: Node) -> Node:
        """A node without its trailing affine ops."""
        while node in self.affine:
            node = self.inputs[node][0]
        return node

    def path(self, start: Node, end: Node) -> list[Node]:
        """The affine nodes after `start`, up to `end`."""
        nodes = []
        while end is not start:
            nodes.append(end)
            end = self.inputs[end][0]
        return nodes[::-1]

    def feature_dims(self, node: Node) -> list[int] | None:
        axis = self.axis[node]
        return axes.dims_of(node.shape, axis) if axis else None

    def _collect(self, ends: list[Node]) -> dict[Node, list[Node]]:
        inputs: dict[Node, list[Node]] = {}
        found, pending = {}, list(ends)
        while pending:
            if (node := pending.pop()) not in inputs:
                found[node] = dense = as_dense(node)
                inputs[node] = [dense.source] if dense else [p for p in node.parents if p.varies]
                pending += inputs[node]
        self.dense = {node: dense for node in in_order(inputs) if (dense := found[node])}
        return {node: inputs[node] for node in in_order(inputs)}

    def _label(self, node: Node, inputs: list[Node]) -> None:
        sources = {(self.root[n], self._permuted[n], n.shape) for n in inputs}
        is_pointwise = node.kind is Kind.POINTWISE and len(sources) == 1
        follows = (_is_affine(node) or is_pointwise) and inputs[0].size == node.size
        if node in self.dense or not follows:
            self.root[node], self._permuted[node] = node, ()
            self.axis[node] = self._root_axis(node, inputs)
            return
        source = inputs[0]
        self.root[node], self.axis[node] = self.root[source], axes.forward(node, self.axis[source])
        self._permuted[node] = self._permuted[source] + ((node,) if axes.permutation(node) else ())
        if not _is_affine(node):
            self.entry[node] = reduce(self._meet, (self.entry.get(n, n) for n in inputs))
            return
        self.affine.add(node)
        if source in self.entry:
            self.entry[node] = self.entry[source]

    def _meet(self, first: Node, second: Node) -> Node:
        while first is not second:
            first, second = sorted((first, second), key=lambda node: -node.order)
            first = self.inputs[first][0]
        return first

    def _root_axis(self, node: Node, inputs: list[Node]) -> Axis | None:
        if node in self.dense:
            return self.dense[node].axis_out
        if node.kind is Kind.CONVOLUTION:
            return axis_of(node.shape[1], math.prod(node.shape[2:]))
        last = axis_of(node.shape[-1], 1) if node.shape else None
        if node.name == "embedding" or node.kind in Kind.RECURRENT | Kind.PACK:
            return last
        if node.kind is Kind.PRODUCT:
            right = node.parents[-1]
            return last if not right.varies or self.axis.get(right) == last else None
        return next(filter(None, (axes.across(node, n, self.axis[n]) for n in inputs)), None)

    def _infer_axes_backwards(self) -> None:
        """Axes that do not follow from the layer before a node may from the layer after it."""
        for node, inputs in reversed(self.inputs.items()):
            is_product = node.kind is Kind.PRODUCT
            for source in (source for source in inputs if self.axis[source] is None):
                if node in self.dense:
                    self.axis[source] = self.dense[node].axis_in
                elif node.kind is Kind.CONVOLUTION:
                    self.axis[source] = axis_of(source.shape[1], math.prod(source.shape[2:]))
                elif node in self.affine or (source.shape == node.shape and not is_product):
                    self.axis[source] = axes.backward(node, self.axis[node])

    def _connect(self, node: Node, inputs: list[Node]) -> None:
        self._ancestry[node] = 1 << node.order
        for source in inputs:
            self._ancestry[node] |= self._ancestry[source]
            self.users[source].append(node)
        if (weight := self._weight(node)) and not weight.varies and parameters_of(weight):
            self.weight[node], self.feed[node] = weight, frozenset([node])
            self._layers |= 1 << node.order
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
        if node in self.dense:
            return self.dense[node].weight
        if node.kind in Kind.CONVOLUTION | Kind.LOOKUP:
            return node.parents[node.kind is Kind.CONVOLUTION]
        if node.kind is Kind.RECURRENT:
            return recurrent_matrices(node)[0][0]
        if node.kind in Kind.PRODUCT | Kind.COMPARISON:
            operands = node.parents[-2:] if node.kind is Kind.PRODUCT else node.parents
            return min(operands, key=lambda operand: operand.varies)
        if node.name not in ("mean", "sum") or (product := node.parents[0]).name != "mul":
            return None
        # The matrix in (h · W).sum(neurons), which has a row for each member of an ensemble.
        weight = min(product.parents, key=lambda operand: operand.varies)
        over_neurons = axes.axis_over(product.shape, axes.acted_on(node)) == self.axis[product]
        is_matrix = not weight.varies and len(axes.varying_dims(weight.value)) > 1
        return weight if over_neurons and is_matrix else None

    def _branch(self, node: Node, inputs: list[Node]) -> list[Node]:
        """The weight layers of the branch, if the node is a residual sum."""
        if node.name not in ("add", "sub") or len(inputs) != 2 or self.root[node] is not node:
            return []
        first, second = (self._ancestry[source] for source in inputs)
        if not first & second or inputs[0].shape != inputs[1].shape:
            return []
        fork = self.by_order[(first & second).bit_length() - 1]
        later = [op for op in self.weight if op.order > fork.order and self.precedes(fork, op)]
        sides = ([op for op in later if side >> op.order & 1] for side in (first, second))
        skip, branch = sorted(sides, key=len)
        # The skip may have one layer of its own, to change the width.
        is_block = len(skip) <= 1 and len(branch) > len(skip)
        return branch if is_block and fork.dtype.is_floating_point else []

    def _routed(self) -> set[Node]:
        """From a selection whose size depends on the data, to where it is written back; and from
        an op that is given all experts' matrices, to where its rows are put back in order."""
        selected: set[Node] = set()
        grouped: set[Node] = set()
        for node, inputs in self.inputs.items():
            masks = (index.varies and index.dtype == torch.bool for index in node.parents[1:])
            follows = node.kind is not Kind.SCATTER and not selected.isdisjoint(inputs)
            if node.name == "nonzero" or (node.kind is Kind.GATHER and any(masks)) or follows:
                selected.add(node)
            follows = not grouped.isdisjoint(inputs) and node.kind not in Kind.GATHER | Kind.SCATTER
            if "grouped_mm" in node.name or follows:
                grouped.add(node)
        ends = [node for node in self.inputs if node.kind is Kind.SCATTER] if selected else []
        return grouped | {node for node in selected if any(self.precedes(node, e) for e in ends)}


def _is_affine(node: Node) -> bool:
    """Whether an op maps each value of its one probe-dependent input by a constant line."""
    varying = [parent for parent in node.parents if parent.varies]
    if len(varying) != 1 or varying[0].size != node.size:
        return False
    if not varying[0].dtype.is_floating_point or node.dtype.is_complex:
        return False
    if node.kind is Kind.BATCH_NORM:
        return varying[0] is node.args[0] and not node.args[5] and node.slot == 0
    if node.name == "div":
        return varying[0] is node.args[0] and not node.kwargs.get("rounding_mode")
    return node.name in ("add", "mul", "neg", "rsub", "sub") or is_layout(node)


def is_per_feature(node: Node, axis: Axis) -> bool:
    """Whether the constants of an op are the same for every row, unlike a table of positions."""
    if node.kind is Kind.BATCH_NORM:
        return node.shape[1] == 1 or axis == axis_of(node.shape[1], math.prod(node.shape[2:]))
    constants = (parent.value for parent in node.parents if not parent.varies)
    return all(axes.per_feature(value, node.shape, axis) is not None for value in constants)
