"""Follow the feature axis through reshapes and permutations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind


class Axis(NamedTuple):
    """In row-major order, value i belongs to feature (i // later) % width.

    A reshape leaves both numbers as they are. Sizes cannot tell which axis it is: rows, inputs
    and neurons may be equal in number.
    """

    width: int
    later: int


def axis_of(width: int, later: int) -> Axis:
    return Axis(width, later if width > 1 else 1)


def axis_over(shape: Sequence[int], dims: Sequence[int]) -> Axis | None:
    """The axis made of these dimensions, if they are in order with nothing between them."""
    real = [dim for dim in dims if shape[dim] > 1]
    if not real:
        return Axis(1, 1)
    if real != [dim for dim in range(real[0], real[-1] + 1) if shape[dim] > 1]:
        return None
    return Axis(math.prod(shape[dim] for dim in real), math.prod(shape[real[-1] + 1 :]))


def dims_of(shape: Sequence[int], axis: Axis) -> list[int] | None:
    """The dimensions that make up an axis, if it starts and ends with one."""
    inside = range(axis.later, axis.later * axis.width)
    dims = [d for d, size in enumerate(shape) if size > 1 and math.prod(shape[d + 1 :]) in inside]
    return dims if axis_over(shape, dims) == axis else None


def permutation(node: Node) -> list[int] | None:
    """The input dimension of each output dimension, if the op changes the order of values."""
    if node.kind is not Kind.PERMUTE or len(node.shape) < 2:
        return None
    order = list(range(len(node.shape)))
    if node.name == "permute":
        order = [order[dim] for dim in node.args[1]]
    else:
        first, second = node.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    real = [dim for dim, size in zip(order, node.shape, strict=True) if size > 1]
    return None if real == sorted(real) else order


def forward(node: Node, axis: Axis | None) -> Axis | None:
    """The axis of an elementwise or layout op's result, given that of its input."""
    if axis is None or (order := permutation(node)) is None:
        return axis
    dims = dims_of(node.parents[0].shape, axis)
    return None if dims is None else axis_over(node.shape, [order.index(dim) for dim in dims])


def backward(node: Node, axis: Axis | None) -> Axis | None:
    """The inverse of `forward`."""
    if axis is None or (order := permutation(node)) is None:
        return axis
    dims = dims_of(node.shape, axis)
    return None if dims is None else axis_over(node.parents[0].shape, [order[dim] for dim in dims])


def across(node: Node, source: Node, axis: Axis | None) -> Axis | None:
    """The axis after an op that keeps its input's shape, takes a part of it, or resizes others."""
    if axis is None or source.shape == node.shape:
        return axis
    dims = dims_of(source.shape, axis) if len(source.shape) == len(node.shape) else None
    is_kept = bool(dims) and all(source.shape[dim] == node.shape[dim] for dim in dims or ())
    is_cut = dims is not None and node.kind is Kind.SELECT
    return axis_over(node.shape, dims or []) if is_kept or is_cut else None


def acted_on(node: Node) -> list[int]:
    """The dimensions of its input along which a reduction, a softmax or a scan works."""
    dims, named = range(len(node.parents[0].shape)), node.argument("dim")
    named = -1 if named is None and node.kind is Kind.SCAN else named
    listed = [named] if isinstance(named, int) else named or dims
    return sorted(dims[dim] for dim in listed) if dims else []


def features(values: Tensor, axis: Axis) -> Float[Tensor, "rows width"]:
    if axis.later == 1 and values.shape[1:] == (axis.width,):
        return values
    if axis.later > 1:
        values = values.reshape(-1, *axis).transpose(1, 2)
    return values.reshape(-1, axis.width)


def varying_dims(constant: Tensor) -> set[int]:
    return {d for d, size in enumerate(constant.shape) if size > 1 and constant.stride(d) != 0}


def per_feature(constant: Tensor, shape: Sequence[int], axis: Axis) -> Tensor | None:
    """A constant broadcast to `shape`, as one number or one a feature; None if it is neither."""
    if constant.ndim == 1 and axis == (len(constant), 1) and shape[-1] == axis.width > 1:
        return constant if constant.stride(0) else constant[0]
    spread = constant.expand(*shape) if shape else constant
    varying = varying_dims(spread)
    dims = dims_of(shape, axis) if varying else []
    if dims is None or not varying <= set(dims):
        return None
    picked = spread[tuple(slice(None) if dim in dims else 0 for dim in range(len(shape)))]
    return picked.reshape(-1) if dims else picked
