"""Fold a run of elementwise affine ops into one gain and one shift for each feature."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.reader.graph.axis import Axis, per_feature
from nhl_lightning.reader.graph.stored import Scale, ScaledParameter, is_layout, trace
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node


@dataclass(frozen=True)
class Affine:
    """v ↦ scale · gains · v + shift, where `gains` and `shift` may differ by feature."""

    scale: Scale = 1.0
    gains: Tensor | None = None
    shift: Scale | None = None
    #: The stored tensors in the shift.
    biases: tuple[ScaledParameter, ...] = ()
    trainable_shift: bool = False

    def times(self, factor: Scale) -> "Affine":
        factor = self._beside(factor)
        shift = None if self.shift is None else self.shift * factor
        if isinstance(factor, Tensor) and factor.ndim:
            gains = factor if self.gains is None else self.gains * factor
            return replace(self, gains=gains, shift=shift)
        biases = tuple(bias.times(factor) for bias in self.biases)
        return Affine(self.scale * factor, self.gains, shift, biases, self.trainable_shift)

    def plus(self, shift: Scale, origin: object = None, factor: float = 1.0) -> "Affine":
        """Add factor · shift, where `origin` is the node that the shift was read from."""
        node = origin if isinstance(origin, Node) else None
        added = self._beside(shift if factor == 1 else shift * factor)
        return Affine(
            self.scale,
            self.gains,
            added if self.shift is None else self.shift + added,
            self.biases + tuple(bias.times(factor) for bias in trace(node) or ()),
            self.trainable_shift or (node is not None and node.trainable),
        )

    def to(self, device: torch.device) -> "Affine":
        fields = {"scale": self.scale, "gains": self.gains, "shift": self.shift}
        moved: dict[str, Any] = {
            k: v.to(device) for k, v in fields.items() if isinstance(v, Tensor)
        }
        return replace(self, **moved) if moved else self

    def _beside(self, value: Scale) -> Scale:
        """A constant on this map's device, since a model may move its values between two ops."""
        own = (item for item in (self.gains, self.shift) if isinstance(item, Tensor))
        like = next(own, None)
        return value.to(like.device) if like is not None and isinstance(value, Tensor) else value


class NotPerFeatureError(Exception):
    """An op's constant differs between rows, as a positional embedding does."""


def is_affine(node: Node) -> bool:
    """Whether an op maps each value of its one probe-dependent input by a constant line."""
    varying = [parent for parent in node.parents if parent.varies]
    if len(varying) != 1 or varying[0].value.numel() != node.value.numel():
        return False
    if not varying[0].value.is_floating_point() or node.value.is_complex():
        return False
    if node.name in ops.BATCH_NORMS:
        return varying[0] is node.args[0] and not node.args[5] and node.slot == 0
    if node.name == "div":
        return varying[0] is node.args[0] and not node.kwargs.get("rounding_mode")
    return node.name in ("add", "mul", "neg", "rsub", "sub") or is_layout(node)


def then(affine: Affine, node: Node, axis: Axis) -> Affine:
    """Follow a map by an affine op whose result has the given feature axis."""
    if node.name in ops.BATCH_NORMS:
        return _then_batch_norm(affine, node, axis)
    if node.name == "neg":
        return affine.times(-1.0)
    if node.name not in ("add", "div", "mul", "rsub", "sub"):
        return affine
    leads = isinstance(node.args[0], Node) and node.args[0].varies
    other = node.args[1 if leads else 0]
    value = constant(other, node, axis)
    if node.name in ("mul", "div"):
        return affine.times(value if node.name == "mul" else 1 / value)
    alpha = node.argument(2, "alpha", 1)
    first, second = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[node.name]
    own, theirs = (first, second) if leads else (second, first)
    return (affine if own == 1 else affine.times(own)).plus(value, other, theirs)


def constant(operand: Any, node: Node, axis: Axis) -> Scale:
    """An op's constant operand, as one number or one for each feature."""
    value = operand.value if isinstance(operand, Node) else operand
    if not isinstance(value, Tensor):
        return float(value)
    picked = per_feature(value, node.shape, axis)
    if picked is None:
        raise NotPerFeatureError(node.name)
    return picked.to(node.value.device, node.value.dtype)


def _then_batch_norm(affine: Affine, node: Node, axis: Axis) -> Affine:
    weight, bias, mean, variance = node.args[1:5]

    def channels(values: Tensor) -> Scale:
        return constant(values.reshape(-1, *[1] * (len(node.shape) - 2)), node, axis)

    affine = affine.plus(channels(-mean.value))
    gain = torch.rsqrt(variance.value + node.args[7])
    affine = affine.times(channels(gain if weight is None else gain * weight.value))
    if bias is None:
        return affine
    # BatchNorm's own bias trains the layer's bias, but is no parameter of the mean-field network.
    shifted = affine.plus(channels(bias.value))
    return replace(shifted, trainable_shift=shifted.trainable_shift or bias.trainable)
