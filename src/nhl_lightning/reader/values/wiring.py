"""A weight layer on a tape: the ops that belong to it, and the link that their constants make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nhl_lightning.ladder import Link
from nhl_lightning.ladder.link import Role, times
from nhl_lightning.reader.graph.affine import Affine, constant, then
from nhl_lightning.reader.graph.dense import Dense, as_convolution, as_dense, unit_readout
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.graph.stored import LayerParameters, Scale, trace
from nhl_lightning.reader.record.nodes import Node

#: A signal, and then the result of each affine op that follows it.
Path = Sequence[Signal]


class Folded(NamedTuple):
    link: Link
    parameters: LayerParameters
    #: One number, or one for each output.
    factor: Scale = 1.0


@dataclass(frozen=True)
class WiredLink:
    """factor · result = link(source / gain). Its fields hold no weights, which `folded` reads."""

    role: Role
    #: From the source to the product's operand, and from the product to the result.
    incoming: Path
    outgoing: Path
    gain: float = 1.0
    name: str = ""
    #: For the readout of f in f(x) - f₀(x): the sign of f, and the path from the difference on.
    difference: tuple[float, Path] | None = None

    @property
    def op(self) -> Node:
        """The op that multiplies by the weight."""
        return self.outgoing[0].node

    @property
    def source(self) -> Signal:
        return self.incoming[0]

    @property
    def result(self) -> Signal:
        return self.outgoing[-1]

    @property
    def link(self) -> Link:
        return self.folded.link

    @cached_property
    def folded(self) -> Folded:
        """Raises `NotPerFeatureError` if a constant differs between rows."""
        op = self.op
        dense = as_dense(op) or as_convolution(op) or unit_readout(op, self.incoming[-1].axis)
        assert dense is not None
        incoming = along(Affine(self.gain), self.incoming)
        plain = _fold(dense, incoming, along(bare_map(dense), self.outgoing), self.name)
        if self.difference is None:
            return plain
        sign, path = self.difference
        return _rescaled(plain, along(Affine(sign), path))

    def on(self, nodes: Sequence[Node]) -> "WiredLink":
        def moved(path: Path) -> Path:
            return [signal.on(nodes) for signal in path]

        paths = moved(self.incoming), moved(self.outgoing)
        difference = self.difference and (self.difference[0], moved(self.difference[1]))
        return WiredLink(self.role, *paths, self.gain, self.name, difference)

    def inputs(self, values: Tensor) -> Tensor:
        return values if self.gain == 1 else values / self.gain

    def outputs(self, values: Tensor) -> Tensor:
        factor = self.folded.factor
        return times(values, factor.to(values.device) if isinstance(factor, Tensor) else factor)


def along(affine: Affine, path: Path) -> Affine:
    """Follow a map to the start of a path by the ops on it."""
    for node, axis in path[1:]:
        affine = then(affine, node, axis)
    return affine


def bare_map(dense: Dense) -> Affine:
    """The map from a layer's bare product to its op's result."""
    affine = Affine(dense.scale)
    if dense.bias is None:
        return affine
    bias = constant(dense.bias, dense.node, dense.axis_out)
    return affine.plus(bias, dense.bias, dense.bias_scale)


def _fold(dense: Dense, incoming: Affine, outgoing: Affine, name: str) -> Folded:
    """Fold outgoing(matrix · incoming(u)) into A u + b."""
    fan_out, fan_in = dense.matrix.shape
    device = dense.matrix.device
    incoming, outgoing = incoming.to(device), outgoing.to(device)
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


def _rescaled(plain: Folded, affine: Affine) -> Folded:
    """With the factor that f(x) - f₀(x), and what follows it, put on f."""
    link, stored = plain.link, plain.parameters
    factor = _vector(affine.scale, len(link.matrix), link.matrix)
    factor = factor if affine.gains is None else factor * affine.gains.to(factor.device)
    bias = None if link.bias is None else link.bias * factor
    link = replace(link, bias=bias, row_scale=times(factor, link.row_scale))
    weights, biases = (
        tuple(item.times(affine.scale) for item in items or ())
        for items in (stored.weights, stored.biases)
    )
    return Folded(
        link, LayerParameters(None if stored.weights is None else weights, biases), factor
    )


def _vector(values: float | Tensor, size: int, like: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(like.device).expand(size)
    return torch.full((size,), values, dtype=like.dtype, device=like.device)
