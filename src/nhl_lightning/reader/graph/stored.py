"""Trace a constant operand back to the tensors that the model stores."""

from collections.abc import Hashable, Iterable

from torch import Tensor, nn

from nhl_lightning.ladder.parameters import Scale, ScaledParameter
from nhl_lightning.reader.graph.axis import permutation
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.ops import Kind

#: With one input and as many values out as in, these keep every value in its row-major place.
_IN_ORDER = Kind.RESHAPE | Kind.SELECT | Kind.SPREAD | Kind.JOIN


def scalar_step(node: Node) -> tuple[Node | None, Scale]:
    """(input, factor) if the op only casts, reshapes or multiplies by one constant number."""
    if node.name == "neg":
        return node.parents[0], -1.0
    if node.name in ("mul", "div") and not node.kwargs.get("rounding_mode"):
        main, other = _operands(node)
        if isinstance(main, Node) and (not isinstance(other, Node) or _is_number(other)):
            factor = other.value.reshape(()) if isinstance(other, Node) else other
            return main, 1 / factor if node.name == "div" else factor
    elif is_layout(node):
        return node.parents[0], 1.0
    return None, 1.0


def unscaled(node: Node, *, permutes: bool = True) -> tuple[Node, Scale]:
    """(earlier node, factor), going back over all that `scalar_step` knows."""
    scale: Scale = 1.0
    while (step := scalar_step(node))[0] is not None and (permutes or not permutation(node)):
        node, scale = step[0], scale * step[1]
    return node, scale


def trace(node: Node | None) -> tuple[ScaledParameter, ...] | None:
    """The stored tensors behind a constant; None unless it is linear in them, value by value."""
    if node is None or not node.parents:
        return () if node is None or node.stored is None else (ScaledParameter(node.stored, 1.0),)
    inner, factor = scalar_step(node)
    part = ""
    if inner is None and node.kind is Kind.JOIN:
        pieces = [trace(parent) for parent in node.parents]
        return None if None in pieces else tuple(s for piece in pieces for s in piece or ())
    if inner is None and node.kind is Kind.SELECT:
        inner, part = node.parents[0], f"{node.name}{node.args[1:]}{node.slot}"
    elif inner is None and node.kind is Kind.SPREAD:
        inner = node.parents[0]
    elif inner is None and node.name in ("add", "mul", "div") and "alpha" not in node.kwargs:
        # A fixed mask or offset leaves one tensor to train.
        trained = [parent for parent in node.parents if parent.trainable]
        if len(trained) == 1 and (node.name != "div" or trained[0] is node.args[0]):
            inner = trained[0]
    found = None if inner is None else trace(inner)
    if found is None:
        return None
    return tuple(ScaledParameter(s.tensor, s.scale * factor, s.part + part) for s in found)


def identity(weight: Node | None) -> Hashable:
    """Equal for two operands made from the same stored values."""
    if weight is None:
        return None
    if found := trace(weight):
        return frozenset((id(item.tensor), item.part) for item in found)
    leaves = [node for node in ancestors([weight]) if not node.parents]
    return frozenset(node.order for node in leaves if node.size > 1)


def parameters_of(weight: Node) -> list[Tensor]:
    """The parameters that a constant operand is made of, but for single numbers that scale it."""
    while len(weight.parents) == 1:
        weight = weight.parents[0]
    leaves = [node for node in ancestors([weight]) if node.stored is not None]
    own = [node for node in leaves if node.trainable or isinstance(node.stored, nn.Parameter)]
    large = [node for node in own if node.size > 1 or weight.size == 1]
    return [node.stored for node in large if node.stored is not None]


def embeddings(nodes: Iterable[Node]) -> set[Tensor]:
    """The tables that rows are looked up in."""
    tables = (node.parents[0] for node in nodes if node.kind is Kind.LOOKUP)
    return {tensor for table in tables for tensor in parameters_of(table)}


def _is_number(node: Node) -> bool:
    return not node.varies and node.size == 1


def _operands(node: Node) -> tuple[Node | float, Node | float]:
    """The operand that is scaled, and the one that scales it."""
    first, second = node.args[:2]
    if node.name == "mul" and isinstance(first, Node) and isinstance(second, Node):
        ranks = [(node.varies, node.size, node.trainable) for node in (first, second)]
        return (second, first) if ranks[1] > ranks[0] else (first, second)
    return first, second


def is_layout(node: Node) -> bool:
    """Whether an op only casts or rearranges its one input."""
    if len(node.parents) != 1:
        return False
    (before,) = node.parents
    if node.name == "_to_copy":
        return before.dtype.is_floating_point and node.dtype.is_floating_point
    keeps_order = node.kind in _IN_ORDER or node.name in ("mean", "sum")
    is_whole = before.size == node.size and before.dtype == node.dtype
    return node.kind is Kind.PERMUTE or (keeps_order and is_whole)
