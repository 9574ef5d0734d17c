"""Place a hidden layer between two weight layers that have no activation between them.

In `fc2(fc1(x) / m)` nothing marks whether the scale ends the first layer or starts the second. The
function is the same either way, but the layer's size is not.
"""

import math

from nhl_lightning.reader.graph.affine import Affine
from nhl_lightning.reader.graph.dense import Dense
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.stored import Scale, scalar_step, trace
from nhl_lightning.reader.record.nodes import Node


def identity_layer(graph: OpGraph, dense: Dense, following: Dense, incoming: Affine | None) -> Node:
    """The layer's node. `incoming` is the map before `dense`, and None for the first layer.

    Everything up to the bias belongs to `dense`. So does the first of two later scales. A single
    one goes to the layer whose fan-in it fits, or else to `dense` if that still lacks a scale.
    """
    path, end = graph.path(dense.node, following.source), following.source
    scales: list[Node] = []
    while path and (step := scalar_step(path[-1]))[0] is not None:
        node = path.pop()
        if not _is_one(step[1]):
            scales.insert(0, node)
    if len(scales) != 1:
        return scales[0] if scales else end
    factor = scalar_step(scales[0])[1]
    ours, theirs = (fits_fan_in(factor, layer.axis_in.width) for layer in (dense, following))
    if ours == theirs:
        earlier = [*(scalar_step(node)[1] for node in path), dense.scale]
        earlier += [stored.scale for stored in trace(dense.weight) or ()]
        ours = incoming is not None and all(map(_is_one, [*earlier, incoming.scale]))
    return end if ours else graph.inputs[scales[0]][0]


def _is_one(scale: Scale) -> bool:
    return isinstance(scale, int | float) and abs(scale) == 1


def fits_fan_in(scale: Scale, fan_in: int) -> bool:
    is_number = isinstance(scale, int | float)
    return is_number and any(math.isclose(scale, fan_in**-power) for power in (0.5, 1))
