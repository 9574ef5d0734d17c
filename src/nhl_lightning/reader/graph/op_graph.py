"""Label each probe-dependent node as dense, affine, pointwise or opaque."""

from functools import reduce

from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.affine import is_affine
from nhl_lightning.reader.graph.axis import Axis
from nhl_lightning.reader.graph.dense import Dense, as_dense
from nhl_lightning.reader.record.nodes import Node


class OpGraph:
    """What each ancestor of some outputs does. Dense and opaque nodes are roots."""

    def __init__(self, ends: list[Node]) -> None:
        self.dense: dict[Node, Dense] = {}
        #: The probe-dependent inputs of each node; the keys are in tape order.
        self.inputs: dict[Node, list[Node]] = {}
        self.affine: set[Node] = set()
        #: The nearest root before each node, or the node itself.
        self.root: dict[Node, Node] = {}
        #: For a node after a pointwise op: the last affine image of the root on every path to it.
        self.entry: dict[Node, Node] = {}
        self.axis: dict[Node, Axis | None] = {}
        # The permutations since the root: h * h.T has one root, but is not pointwise.
        self._layout: dict[Node, tuple[Node, ...]] = {}
        self._collect(ends)
        for node in self.inputs:
            self._label(node)

    @property
    def opaque(self) -> list[Node]:
        """The ops that are neither weight layers nor elementwise."""
        return [n for n, root in self.root.items() if n is root and n.name and n not in self.dense]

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

    def before(self, ends: list[Node], stop: Node | None = None) -> set[Node]:
        """The ends and their probe-dependent ancestors, not looking behind `stop`."""
        found, pending = set(ends), list(ends)
        while pending:
            if (node := pending.pop()) is not stop:
                fresh = set(self.inputs[node]) - found
                found |= fresh
                pending += fresh
        return found

    def _collect(self, ends: list[Node]) -> None:
        inputs: dict[Node, list[Node]] = {}
        pending = list(ends)
        while pending:
            if (node := pending.pop()) not in inputs:
                if (dense := as_dense(node)) is not None:
                    self.dense[node] = dense
                inputs[node] = [dense.source] if dense else [p for p in node.parents if p.varies]
                pending += inputs[node]
        self.inputs = dict(sorted(inputs.items(), key=lambda item: item[0].order))
        self.dense = {node: self.dense[node] for node in self.inputs if node in self.dense}

    def _label(self, node: Node) -> None:
        inputs = self.inputs[node]
        if node in self.dense:
            self._start(node, self.dense[node].axis_out)
        elif is_affine(node):
            self.affine.add(node)
            self._follow(node, inputs[0])
            if inputs[0] in self.entry:
                self.entry[node] = self.entry[inputs[0]]
        elif self._is_pointwise(node, inputs):
            self._follow(node, inputs[0])
            self.entry[node] = reduce(self._meet, (self.entry.get(n, n) for n in inputs))
        else:
            guesses = (axes.across(node, source, self.axis[source]) for source in inputs)
            self._start(node, next(filter(None, guesses), None))

    def _start(self, node: Node, axis: Axis | None) -> None:
        self.root[node], self.axis[node], self._layout[node] = node, axis, ()

    def _follow(self, node: Node, source: Node) -> None:
        self.root[node] = self.root[source]
        self.axis[node] = axes.forward(node, self.axis[source])
        self._layout[node] = self._layout[source] + ((node,) if axes.permutation(node) else ())

    def _is_pointwise(self, node: Node, inputs: list[Node]) -> bool:
        sources = {(self.root[n], self._layout[n], n.shape) for n in inputs}
        return (
            node.pointwise and len(sources) == 1 and inputs[0].value.numel() == node.value.numel()
        )

    def _meet(self, first: Node, second: Node) -> Node:
        while first is not second:
            if first.order < second.order:
                first, second = second, first
            first = self.inputs[first][0]
        return first
