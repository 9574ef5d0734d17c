"""How a forward pass uses each parameter, and which parameters can stand in for a multiplier."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model
from nhl_lightning.reader import (
    Kind,
    Node,
    ancestors,
    embeddings,
    ops_of,
    recurrent_matrices,
    scalar_step,
    unscaled,
)

#: Parameters that scale a value when they are all scaled alike, each with the constant that lies
#: between it and the value. The flag marks a matrix, since a table may serve as one too.
Fold = dict[tuple[Tensor, bool], float]

_PICKS = Kind.SELECT | Kind.SPREAD | Kind.GATHER | Kind.LOOKUP
_NORMS = Kind.BATCH_NORM | Kind.NORM


class Product(NamedTuple):
    """A parameter in its use as a matrix."""

    fan_in: int
    scale: float
    #: Whether it reads nothing that is trained.
    is_first: bool
    #: The parameters that scale its input and nothing else, with their scales.
    gains: dict[Tensor, float]


class Term(NamedTuple):
    """One term of a sum, such as the branch of a residual block."""

    #: The parameters that were first used since the term before, and the last that it depends on.
    parameters: list[Tensor]
    last: Tensor | None
    #: Those that scale it and nothing else, with their scales, and the constant that it enters by.
    gains: dict[Tensor, float]
    factor: float


@dataclass(frozen=True)
class Uses:
    #: Those that the outputs depend on, in the order of their first use.
    parameters: list[Tensor]
    products: dict[Tensor, list[Product]]
    #: Those that act entry by entry, as embeddings and learned positions do, with their scales.
    tables: dict[Tensor, float]
    looked_up: set[Tensor]
    #: The terms of each sum in their order. A sum comes before those inside its terms.
    sums: list[list[Term]]


@torch.no_grad()
def read_uses(model: Model, call: Call) -> Uses:
    """From one pass in eval mode, which leaves the model as it was."""
    nodes = ops_of(model, call)
    return _uses(_Walk(nodes), embeddings(nodes))


def _uses(walk: "_Walk", looked_up: set[Tensor]) -> Uses:
    products = dict(walk.products()) | dict(walk.recurrent())
    tables = {
        tensor: walk.scales.get((tensor, False), 1.0)
        for tensor in (*looked_up, *walk.entrywise())
        if tensor in looked_up or (tensor.ndim > 1 and tensor not in products)
    }
    return Uses(_parameters(walk.nodes), products, tables, looked_up, list(walk.sums()))


class _Walk:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for parent in node.parents:
                self.users[parent].append(node)
        self.folds: dict[Node, Fold] = {}
        self.scales: Fold = {}
        #: Of the parameters that each node depends on, the leaf of the last to be used.
        self.latest: dict[Node, Node | None] = {}
        for node in nodes:
            self.folds[node] = self._fold(node)
            if node.varies:
                constants = [] if _as_product(node) else [p for p in node.parents if not p.varies]
                # A later node has taken up more of the constants that follow a parameter.
                for each in (*constants, node):
                    self.scales |= self.folds[each]
            before = [node] if _is_parameter(node) else map(self.latest.__getitem__, node.parents)
            self.latest[node] = max(filter(None, before), key=_order, default=None)

    def products(self) -> Iterator[tuple[Tensor, list[Product]]]:
        found = defaultdict(list)
        for source, weight, _, fan_in in filter(None, map(_as_product, self.nodes)):
            gains = {key[0]: scale for key, scale in self._own(unscaled(source)[0]).items()}
            for tensor, _ in self.folds[weight]:
                scale = self.scales.get((tensor, True), 1.0)
                found[tensor].append(Product(fan_in, scale, not source.trainable, gains))
        return iter(found.items())

    def recurrent(self) -> Iterator[tuple[Tensor, list[Product]]]:
        """The matrices of torch's recurrent layers, whose products are inside one op."""
        for op in (node for node in self.nodes if node.kind is Kind.RECURRENT):
            for matrix, _, reads_input in recurrent_matrices(op):
                is_first = reads_input and not op.parents[0].trainable
                for tensor in _parameters([matrix]):
                    yield tensor, [Product(matrix.shape[1], 1.0, is_first, {})]

    def entrywise(self) -> Iterator[Tensor]:
        for node in self.nodes:
            if node.varies and node.kind in Kind.POINTWISE | Kind.JOIN | _NORMS:
                constants = ancestors(parent for parent in node.parents if not parent.varies)
                yield from _parameters(constants)

    def sums(self) -> Iterator[list[Term]]:
        inner: set[Node] = set()
        for end in reversed(self.nodes):
            if _is_sum(end) and end not in inner:
                terms, before = [], -1
                for node, factor in sorted(self._terms(end, inner), key=lambda t: t[0].order):
                    terms.append(self._term(node, factor, before))
                    before = node.order
                yield terms

    def _terms(self, end: Node, inner: set[Node]) -> Iterator[tuple[Node, float]]:
        pending, seen = [(end, 1.0)], set()
        while pending:
            node, outer = pending.pop()
            value, inner_factor = unscaled(node)
            factor = float(inner_factor) * outer
            # A stream that is scaled between its blocks is no plain sum of their branches.
            if not _is_sum(value) or (len(self.users[value]) > 1 and abs(factor) != 1):
                yield node, factor
            elif value not in seen:
                seen.add(value)
                first, second = value.parents
                pending += [(first, factor), (second, factor * value.argument("alpha", 1))]
        inner |= seen

    def _term(self, node: Node, factor: float, since: int) -> Term:
        # What lies before the first term is the whole network, and is not needed.
        own = ancestors([node], lambda other: other.order <= since or since < 0)
        last = self.latest[node]
        return Term(
            _parameters([other for other in own if other.order > since]),
            None if last is None else last.stored,
            {key[0]: self.scales.get(key, 1.0) for key in self._own(node)},
            factor,
        )

    def _own(self, node: Node) -> Fold:
        """A node's fold, unless another op reads the node too."""
        return self.folds[node] if len(self.users[node]) == 1 else {}

    def _through(self, node: Node, factor: float = 1.0) -> Fold:
        # A weight may serve at several time steps, or as a table too.
        fold = self._own(node) if node.varies else self.folds[node]
        return {key: scale * factor for key, scale in fold.items()}

    def _fold(self, node: Node) -> Fold:
        if node.stored is not None:
            return {(node.stored, False): 1.0} if _is_parameter(node) else {}
        if (product := _as_product(node)) is not None:
            source, weight, bias, _ = product
            scaled = self._through(weight, float(unscaled(source)[1]) * node.kwargs.get("alpha", 1))
            return self._joined({(tensor, True): s for (tensor, _), s in scaled.items()}, bias)
        inner, factor = scalar_step(node)
        if inner is not None and (fold := self._through(inner, float(factor))):
            return fold
        if (node.kind in _PICKS or node.name in ("mean", "sum")) and node.parents:
            return self._through(node.parents[0])
        if node.kind in _NORMS:
            gain, bias = (*(a for a in node.args[1:] if a is None or isinstance(a, Node)), None)[:2]
            return self._joined(self._own(gain) if gain else {}, bias)
        if node.name == "mul":
            operands = sorted(node.parents, key=lambda parent: not parent.varies)
            return next(filter(None, map(self._own, operands)), {})
        if node.name in ("add", "sub") and len(node.parents) == 2:
            alpha = node.argument("alpha", 1)
            return self._joined(self._through(node.parents[0]), node.parents[1], alpha)
        return {}

    def _joined(self, fold: Fold, added: Node | None, factor: float = 1.0) -> Fold:
        """A sum scales only if both of its terms do."""
        if added is None:
            return fold
        other = self._through(added, factor)
        return fold | other if fold and other else {}


def _as_product(node: Node) -> tuple[Node, Node, Node | None, int] | None:
    """The input, the weight, the bias and the fan-in."""
    if node.kind is Kind.CONVOLUTION:
        source, weight, bias = node.args[:3]
        channels = source.shape[1] // node.args[8]
        return source, weight, bias, channels * weight.shape[2:].numel()
    if node.name == "_grouped_mm" and not node.parents[1].varies:
        # The experts of a mixture.
        return node.parents[0], node.parents[1], None, node.parents[0].shape[-1]
    if node.kind is not Kind.PRODUCT:
        return None
    *added, left, right = node.parents
    if left.varies and right.varies:
        return None
    source, weight = (right, left) if right.varies else (left, right)
    return source, weight, next(iter(added), None), left.shape[-1]


def _is_sum(node: Node) -> bool:
    return node.name in ("add", "sub") and [p.varies for p in node.parents] == [True, True]


def _is_parameter(node: Node) -> bool:
    return isinstance(node.stored, nn.Parameter)


def _parameters(nodes: list[Node]) -> list[Tensor]:
    return [node.stored for node in nodes if isinstance(node.stored, nn.Parameter)]


def _order(node: Node) -> int:
    return node.order
