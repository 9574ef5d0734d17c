"""Recognise a weight layer in its spellings: matrix products, summed products, convolutions."""

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder.parameters import Scale
from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.axis import Axis, axis_of, axis_over, varying_dims
from nhl_lightning.reader.graph.stored import scalar_step, unscaled
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind, Op

_MERGED = Op("low-rank sum", Kind.OPAQUE)


@dataclass(frozen=True, eq=False)
class Dense:
    """node = scale · matrix · source + bias_scale · bias."""

    node: Node
    source: Node
    #: The constant operand, of which `matrix` is a view. None for a plain sum over neurons.
    weight: Node | None
    matrix: Float[Tensor, "fan_out fan_in"]
    axis_in: Axis
    axis_out: Axis
    scale: Scale = 1.0
    bias: Node | None = None
    bias_scale: float = 1.0


def as_dense(node: Node) -> Dense | None:
    if node.dtype.is_complex:
        return None
    if node.kind is Kind.PRODUCT:
        dense = _matrix_product(node)
        return dense and (_with_bias_column(dense) or dense)
    if node.name == "add":
        return _with_low_rank_branch(node)
    if node.name in ("mean", "sum"):
        return _summed_product(node)
    # A scalar input needs no sum: x * z is the first layer.
    if node.name == "mul" and any(p.varies and node.size > p.size for p in node.parents):
        return _broadcast(node, node, [], 1.0)
    return None


def as_convolution(op: Node) -> Dense | None:
    """The map from one patch to one pixel."""
    if op.kind is not Kind.CONVOLUTION or op.dtype.is_complex:
        return None
    source, weight, bias = op.args[:3]
    transposed, groups = op.args[6], op.args[8]
    if (transposed and groups > 1) or weight.varies or (bias is not None and bias.varies):
        return None
    matrix = (weight.value.transpose(0, 1) if transposed else weight.value).flatten(1)
    sides = (axis_of(node.shape[1], math.prod(node.shape[2:])) for node in (source, op))
    if bias is not None:
        bias = replace(bias, value=bias.value.reshape(-1, *[1] * (len(op.shape) - 2)))
    return Dense(op, source, weight, matrix, next(sides), next(sides), bias=bias)


def as_weight_layer(op: Node, axis: Axis) -> Dense:
    """For an op that is known to be one, and whose input has this axis."""
    dense = as_dense(op) or as_convolution(op) or unit_readout(op, axis)
    assert dense is not None
    return dense


def recurrent_matrices(op: Node) -> list[tuple[Node, Node | None, bool]]:
    """Each matrix of a recurrent call, with its bias and whether it reads the call's input."""
    at = next((i for i, arg in enumerate(op.args) if i > 1 and isinstance(arg, list)), 0)
    stored = op.args[at] if at else [arg for arg in op.args[2:] if arg is not None]
    layers, ways = (op.args[at + 2], 1 + op.args[at + 5]) if at else (1, 1)
    each = len(stored) // (layers * ways)
    # The biases come two places after their matrices.
    biases = [node if len(node.shape) == 1 else None for node in stored[2:]] + [None, None]
    return [
        (node, bias, index % each == 0 and index < each * ways)
        for index, (node, bias) in enumerate(zip(stored, biases, strict=True))
        if len(node.shape) == 2
    ]


def unit_readout(node: Node, axis: Axis) -> Dense | None:
    """A sum or mean over the features, as a layer whose weights are all 1."""
    if node.name not in ("mean", "sum"):
        return None
    source = node.parents[0]
    if axis_over(source.shape, axes.acted_on(node)) != axis:
        return None
    scale = 1 / axis.width if node.name == "mean" else 1.0
    ones = torch.ones(1, axis.width, dtype=node.dtype, device=node.device)
    return Dense(node, source, None, ones, axis, Axis(1, 1), scale)


def _matrix_product(node: Node) -> Dense | None:
    *added, left, right = node.parents
    if left.varies == right.varies or any(bias.varies for bias in added):
        return None
    source, weight = (left, right) if left.varies else (right, left)
    matrix = weight.value
    if matrix.ndim == 3:
        if 0 in varying_dims(matrix):
            return None
        matrix = matrix[0]
    matrix = matrix[None] if matrix.ndim == 1 else matrix.T if left.varies else matrix
    later = source.shape[-1] if right.varies and len(source.shape) > 1 else 1
    sides = axis_of(matrix.shape[1], later), axis_of(len(matrix), later)
    beta = node.kwargs.get("beta", 1)
    bias = added[0] if added and beta else None
    return Dense(node, source, weight, matrix, *sides, node.kwargs.get("alpha", 1), bias, beta)


def _with_bias_column(dense: Dense) -> Dense | None:
    """[u, 1] Wᵀ, as a layer on u whose bias is a column of W."""
    joined, scale = unscaled(dense.source, permutes=False)
    width = dense.axis_in.width
    is_last = dense.axis_in.later == 1 and joined.shape[-1:] == (width,)
    if dense.weight is None or dense.bias or not is_last:
        return None
    varying = [parent for parent in joined.parents if parent.varies]
    if len(varying) != 1 or varying[0].shape != (*joined.shape[:-1], width - 1):
        return None
    if joined.name == "cat" and len(joined.parents) == 2:
        leads = joined.parents[1].varies
        if varying_dims(ones := joined.parents[not leads].value):
            return None
        number = ones.detach()[(0,) * ones.ndim]
    elif joined.name == "constant_pad_nd" and (number := joined.argument("value")):
        leads = bool(joined.args[1][0])
    else:
        return None
    column, rest = (0, slice(1, None)) if leads else (-1, slice(-1))
    scale = dense.scale * scale
    values = dense.matrix[:, column] * number * scale
    bias = Node(values, dense.node.order, trainable=dense.weight.trainable)
    matrix, axis = dense.matrix[:, rest], axis_of(width - 1, 1)
    return replace(dense, source=varying[0], matrix=matrix, axis_in=axis, scale=scale, bias=bias)


def _with_low_rank_branch(node: Node) -> Dense | None:
    """base(u) + up(down(u)), as one layer with their summed weight."""
    if len(node.parents) != 2 or not all(p.varies and p.shape == node.shape for p in node.parents):
        return None
    terms = [(node.parents[0], 1.0), (node.parents[1], node.argument("alpha", 1))]
    for main, side in (terms, terms[::-1]):
        up = _scaled_dense(*side)
        down = up and _scaled_dense(up.source)
        base = down and _scaled_dense(*main, branched=True)
        if not (base and up and down) or base.node is down.node:
            continue
        (source, ours), (other, theirs) = (unscaled(d.source, permutes=False) for d in (base, down))
        if source is not other or down.axis_in != base.axis_in or down.axis_out != up.axis_in:
            continue
        branch = (up.matrix * (up.scale * down.scale * theirs)) @ down.matrix
        matrix = branch.add_(base.matrix * (base.scale * ours))
        weight = _made_of(matrix, node, [dense.weight for dense in (base, down, up)])
        merged = replace(base, node=node, source=source, weight=weight, matrix=matrix, scale=1.0)
        if not (up.bias or down.bias):
            return merged
        values = _shift(base) + _shift(up) + up.matrix @ _shift(down) * up.scale
        bias = _made_of(values, node, [dense.bias for dense in (base, down, up)])
        return replace(merged, bias=bias, bias_scale=1.0)
    return None


def _made_of(values: Tensor, layer: Node, operands: list[Node | None]) -> Node:
    return Node(values, layer.order, _MERGED, parents=tuple(filter(None, operands)))


def _shift(dense: Dense) -> Tensor:
    zeros = dense.matrix.new_zeros(len(dense.matrix))
    return zeros if dense.bias is None else zeros + dense.bias.value * dense.bias_scale


def _scaled_dense(node: Node, factor: float = 1.0, *, branched: bool = False) -> Dense | None:
    """The dense layer, with its neurons last, of which a node is a multiple.

    `branched` allows one that has a low-rank branch itself.
    """
    inner, scale = unscaled(node, permutes=False)
    varying = [parent for parent in inner.parents if parent.varies]
    dense = None
    if inner.kind is Kind.PRODUCT or (branched and inner.name == "add" and len(varying) == 2):
        dense = as_dense(inner)
    elif inner.name == "add" and len(inner.parents) == 2 and len(varying) == 1 and not inner.kwargs:
        bare, bias = _scaled_dense(varying[0]), min(inner.parents, key=lambda p: p.varies)
        dense = replace(bare, bias=bias, bias_scale=1.0) if bare and not bare.bias else None
    if dense is None or dense.axis_in.later > 1 or dense.axis_out.later > 1:
        return None
    if dense.bias is not None and dense.bias.shape != dense.matrix.shape[:1]:
        return None
    scale = scale * factor
    if isinstance(scale, Tensor):
        return None if dense.bias else replace(dense, scale=dense.scale * scale)
    return replace(dense, scale=dense.scale * scale, bias_scale=dense.bias_scale * scale)


def _summed_product(node: Node) -> Dense | None:
    product = node.parents[0]
    dims = axes.acted_on(node)
    scale: Scale = 1 / math.prod(product.shape[d] for d in dims) if node.name == "mean" else 1.0
    while True:
        inner, factor = scalar_step(product)
        if inner is None or inner.shape != product.shape or axes.permutation(product):
            break
        product, scale = inner, scale * factor
    return _broadcast(node, product, dims, scale) if product.name == "mul" else None


def _broadcast(node: Node, product: Node, summed: list[int], scale: Scale) -> Dense | None:
    """`product` is a constant times a tensor, and `node` is its sum over some dimensions."""
    if sorted(parent.varies for parent in product.parents) != [False, True]:
        return None
    weight, source = sorted(product.parents, key=lambda parent: parent.varies)
    shape = product.shape
    dims = range(len(shape))
    source_shape = (1,) * (len(shape) - len(source.shape)) + tuple(source.shape)
    outputs = [dim for dim in dims if dim not in summed and source_shape[dim] < shape[dim]]
    spread = weight.value.expand(shape)
    axis_in = axis_over(source_shape, summed)
    axis_out = axis_over([1 if dim in summed else shape[dim] for dim in dims], outputs)
    own = {dim for dim in (*outputs, *summed) if shape[dim] > 1}
    if axis_in is None or axis_out is None or not own or varying_dims(spread) != own:
        return None
    if any(source_shape[dim] != shape[dim] for dim in summed):
        return None
    rows = [dim for dim in dims if dim not in outputs and dim not in summed]
    matrix = spread.permute(*rows, *outputs, *summed)[(0,) * len(rows)]
    matrix = matrix.reshape(axis_out.width, axis_in.width)
    return Dense(node, source, weight, matrix, axis_in, axis_out, scale)
