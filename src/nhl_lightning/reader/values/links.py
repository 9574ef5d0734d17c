"""Fold a weight layer's constants into its link, afresh on each tape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nhl_lightning.ladder import Link
from nhl_lightning.ladder.link import times
from nhl_lightning.ladder.parameters import LayerParameters, Scale, ScaledParameter
from nhl_lightning.reader.graph.axis import Axis, per_feature
from nhl_lightning.reader.graph.dense import Dense, as_weight_layer, recurrent_matrices
from nhl_lightning.reader.graph.stored import trace
from nhl_lightning.reader.layers.plan import Path, WeightSite
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind


class Folded(NamedTuple):
    link: Link
    parameters: LayerParameters
    #: What the link gives is this multiple of the site's result: one number, or one an output.
    factor: Scale = 1.0


#: By part.
Links = Mapping[str, Folded]


def fold(site: WeightSite, nodes: Sequence[Node]) -> Folded:
    op = nodes[site.op]
    if site.matrix is not None:
        weight, bias, _ = recurrent_matrices(op)[site.matrix]
        rate = float(bias is not None and bias.trainable)
        link = Link(weight.value[:], bias.value[:] if bias else None, bias_lr=rate, name=site.name)
        return Folded(link, LayerParameters(trace(weight), trace(bias) or ()))
    dense = as_weight_layer(op, site.incoming[-1].axis)
    # A model may move its values between two ops.
    start = _Affine(dense.matrix.device)
    bare = start.times(dense.scale)
    if dense.bias is not None:
        bare = bare.plus(_constant(dense.bias, op, dense.axis_out), dense.bias, dense.bias_scale)
    incoming = _along(start.times(site.gain), site.incoming, nodes)
    plain = _fold(dense, incoming, _along(bare, site.outgoing, nodes), site.name)
    if site.difference is None:
        return plain
    return _rescaled(plain, _along(start.times(site.difference[0]), site.difference[1], nodes))


@dataclass(frozen=True)
class _Affine:
    """v ↦ scale · gains · v + shift, where `gains` and `shift` may differ by feature."""

    device: torch.device
    scale: Scale = 1.0
    gains: Tensor | None = None
    shift: Scale | None = None
    #: The stored tensors in the shift.
    biases: tuple[ScaledParameter, ...] = ()
    trainable_shift: bool = False

    def times(self, factor: Scale) -> "_Affine":
        if isinstance(factor := self._here(factor), int | float) and factor == 1:
            return self
        shift = None if self.shift is None else self.shift * factor
        if isinstance(factor, Tensor) and factor.ndim:
            gains = factor if self.gains is None else self.gains * factor
            return replace(self, gains=gains, shift=shift)
        biases = tuple(bias.times(factor) for bias in self.biases)
        return replace(self, scale=self.scale * factor, shift=shift, biases=biases)

    def plus(self, shift: Scale, origin: object = None, factor: float = 1.0) -> "_Affine":
        """Add factor · shift, where `origin` is the node that the shift was read from."""
        node = origin if isinstance(origin, Node) else None
        added = self._here(shift if factor == 1 else shift * factor)
        biases = self.biases + tuple(bias.times(factor) for bias in trace(node) or ())
        trains = self.trainable_shift or (node is not None and node.trainable)
        total = added if self.shift is None else self.shift + added
        return replace(self, shift=total, biases=biases, trainable_shift=trains)

    def _here(self, value: Scale) -> Scale:
        is_here = not isinstance(value, Tensor) or value.device == self.device
        return value if is_here else torch.as_tensor(value, device=self.device)


def _along(affine: _Affine, path: Path, nodes: Sequence[Node]) -> _Affine:
    """Follow a map to the start of a path by the ops on it."""
    for at, axis in path[1:]:
        affine = _then(affine, nodes[at], axis)
    return affine


def _then(affine: _Affine, node: Node, axis: Axis) -> _Affine:
    """Follow a map by an affine op whose result has the given feature axis."""
    if node.kind is Kind.BATCH_NORM:
        return _then_batch_norm(affine, node, axis)
    if node.name == "neg":
        return affine.times(-1.0)
    if node.name not in ("add", "div", "mul", "rsub", "sub"):
        return affine
    leads = isinstance(node.args[0], Node) and node.args[0].varies
    other = node.args[1 if leads else 0]
    value = _constant(other, node, axis)
    if node.name in ("mul", "div"):
        return affine.times(value if node.name == "mul" else 1 / value)
    alpha = node.argument("alpha", 1)
    first, second = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[node.name]
    own, theirs = (first, second) if leads else (second, first)
    return affine.times(own).plus(value, other, theirs)


def _constant(operand: Any, node: Node, axis: Axis) -> Scale:
    """An op's constant operand, as one number or one for each feature."""
    value = operand.value if isinstance(operand, Node) else operand
    if not isinstance(value, Tensor):
        return float(value)
    picked = per_feature(value, node.shape, axis)
    assert picked is not None
    return picked if picked.dtype == node.dtype else picked.to(node.dtype)


def _then_batch_norm(affine: _Affine, node: Node, axis: Axis) -> _Affine:
    weight, bias, mean, variance = node.args[1:5]

    def channels(values: Tensor) -> Scale:
        return _constant(values.reshape(-1, *[1] * (len(node.shape) - 2)), node, axis)

    affine = affine.plus(channels(-mean.value))
    gain = torch.rsqrt(variance.value + node.args[7])
    affine = affine.times(channels(gain if weight is None else gain * weight.value))
    if bias is None:
        return affine
    # BatchNorm's own bias trains the layer's bias, but is no parameter of the mean-field network.
    shifted = affine.plus(channels(bias.value))
    return replace(shifted, trainable_shift=shifted.trainable_shift or bias.trainable)


def _fold(dense: Dense, incoming: _Affine, outgoing: _Affine, name: str) -> Folded:
    """Fold outgoing(matrix · incoming(u)) into A u + b."""
    fan_out, fan_in = dense.matrix.shape
    scale, rows, bias = incoming.scale * outgoing.scale, outgoing.gains, outgoing.shift
    if incoming.shift is not None:
        carried = dense.matrix @ _vector(incoming.shift, fan_in, dense.matrix) * outgoing.scale
        carried = carried if rows is None else carried * rows
        bias = carried if bias is None else bias + carried
    found = trace(dense.weight)
    stored = None if found is None else tuple([item.times(scale) for item in found])
    if isinstance(scale, Tensor):
        rows, scale = (scale.expand(fan_out) if rows is None else rows * scale), 1.0
    bias = None if bias is None else _vector(bias, fan_out, dense.matrix)
    rate = float(outgoing.trainable_shift)
    link = Link(dense.matrix, bias, float(scale), rows, incoming.gains, rate, name)
    return Folded(link, LayerParameters(stored, outgoing.biases))


def _rescaled(plain: Folded, affine: _Affine) -> Folded:
    """With the factor that f(x) - f₀(x), and what follows it, put on f."""
    link, stored = plain.link, plain.parameters
    factor = _vector(affine.scale, len(link.matrix), link.matrix)
    factor = factor if affine.gains is None else factor * affine.gains
    bias = None if link.bias is None else link.bias * factor
    link = replace(link, bias=bias, row_scale=times(factor, link.row_scale))
    weights, biases = (
        tuple(item.times(affine.scale) for item in items or ())
        for items in (stored.weights, stored.biases)
    )
    return Folded(link, LayerParameters(stored.weights and weights, biases), factor)


def _vector(values: float | Tensor, size: int, like: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        # A view, since a forward pass may have assigned to `.data`, which the guard undoes.
        return values.expand(size)
    return torch.full((size,), values, dtype=like.dtype, device=like.device)
