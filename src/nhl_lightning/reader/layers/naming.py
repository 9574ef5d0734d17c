"""Name the activation function between two nodes by replaying it on a grid."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from nhl_lightning.ladder import Activation, LadderError
from nhl_lightning.ladder.activations import CATALOGUE, identify
from nhl_lightning.reader.graph.axis import varying_dims
from nhl_lightning.reader.graph.graph import Graph
from nhl_lightning.reader.graph.stored import is_layout
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.ops import Kind


def _no_single_function(_: Tensor) -> NoReturn:
    raise LadderError("This layer's activation differs by neuron, so it is not one function.")


PER_NEURON = Activation("per-neuron", _no_single_function)


@dataclass(frozen=True)
class _Result:
    """An operand that an earlier step computed; 0 is the pre-activation."""

    step: int


@dataclass(frozen=True)
class _Filled:
    """An operand that is a tensor of one number."""

    number: float
    dtype: torch.dtype
    ndim: int


@dataclass(frozen=True)
class _Program:
    """Pointwise ops, free of the tape and of any shape, device or precision."""

    steps: tuple[tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]

    def __call__(self, preactivations: Tensor) -> Tensor:
        results = [preactivations]

        def resolve(operand: Any) -> Any:
            if isinstance(operand, _Result):
                return results[operand.step]
            if isinstance(operand, _Filled):
                shape = preactivations.shape if operand.ndim else ()
                return preactivations.new_full(shape, operand.number, dtype=resolve(operand.dtype))
            floating = isinstance(operand, torch.dtype) and operand.is_floating_point
            return preactivations.dtype if floating else operand

        for op, args, kwargs in self.steps:
            result = op(*map(resolve, args), **{key: resolve(item) for key, item in kwargs})
            results.append(result if isinstance(result, Tensor) else result[0])
        return results[-1]


def name_activation(graph: Graph, start: Node, end: Node) -> tuple[Activation, float]:
    """σ and the gain with end = gain · σ(start)."""
    if start is end:
        return CATALOGUE["identity"], 1.0
    between = graph.before(end, stop=start)
    constants = [parent for node in between for parent in node.parents if not parent.varies]
    has_norm = any(node.kind is Kind.BATCH_NORM for node in between)
    if has_norm or any(varying_dims(node.value) for node in constants):
        return PER_NEURON, 1.0
    results = {start: _Result(0)}

    def operand(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument.varies:
            return results[argument]
        value = argument.value
        return _Filled(value[(0,) * value.ndim].item(), value.dtype, value.ndim)

    steps = []
    for node in between:
        if is_layout(node):
            results[node] = results[node.parents[0]]
            continue
        kwargs = tuple((k, operand(v)) for k, v in node.kwargs.items() if k != "device")
        steps.append((node.op.pure, tuple(map(operand, node.args)), kwargs))
        results[node] = _Result(len(steps))
    return _identified(_Program(tuple(steps)))


# Bounded, because a trained slope gives a new program at every measurement.
_identified = lru_cache(maxsize=64)(identify)
