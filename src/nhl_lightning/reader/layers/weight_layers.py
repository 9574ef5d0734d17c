"""Read the weight layers that are in no chain, each with the scales around it."""

import math
from collections.abc import Sequence

from nhl_lightning.ladder.link import Role
from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.affine import NotPerFeatureError, then
from nhl_lightning.reader.graph.dense import Dense, as_convolution
from nhl_lightning.reader.graph.routing import ROUTED
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.graph.stored import scalar_step
from nhl_lightning.reader.graph.topology import Topology
from nhl_lightning.reader.layers.architecture import HiddenLayer
from nhl_lightning.reader.layers.chain import inputs_of
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.wiring import Path, WiredLink, bare_map

EMBEDDING = "it is an embedding table, which has no group norm"


def wire(topology: Topology, op: Node, hidden: Sequence[HiddenLayer], name: str) -> WiredLink | str:
    """The weight layer around an op, or the reason why it is none, as a clause."""
    if op in topology.routed:
        return ROUTED
    dense = topology.graph.dense.get(op) or as_convolution(op)
    if dense is None:
        return _why_not(op)
    try:
        outgoing = _outgoing(topology, dense)
    except NotPerFeatureError:
        return "its bias differs between rows"
    incoming, gain = _incoming(topology, dense, hidden)
    role: Role = "middle"
    if not topology.layers_before(op):
        role = "first"
    elif not topology.feeds_a_layer(op):
        is_hidden = any(topology.precedes(op, layer.after.node) for layer in hidden)
        role = "middle" if is_hidden else "readout"
    return WiredLink(role, incoming, outgoing, gain, name)


def _why_not(op: Node) -> str:
    if op.name in ops.EMBEDDINGS:
        return EMBEDDING
    if op.value.is_complex():
        return "its weights are complex, and group norms are defined for real ones"
    if op.name in ops.CONVOLUTIONS:
        return "it is a transposed convolution in groups"
    if op.name in ("baddbmm", "bmm", *ops.REDUCTIONS):
        return "it holds separate weights for each member or head"
    return f"it is used in `{op.name}`, and not as a matrix on one input"


def _outgoing(topology: Topology, dense: Dense) -> Path:
    """Follow the per-feature ops after a product, for as long as nothing else takes its result."""
    path, affine = [Signal(dense.node, dense.axis_out)], bare_map(dense)
    while len(users := topology.users[path[-1].node]) == 1 and users[0] in topology.graph.affine:
        node, before = users[0], path[-1].axis
        axis = axes.forward(node, before)
        if axis is None or not _keeps_rows(node, before) or _is_attentions(topology, node, axis):
            break
        try:
            affine = then(affine, node, axis)
        except NotPerFeatureError:
            break
        path.append(Signal(node, axis))
    return path


def _is_attentions(topology: Topology, node: Node, axis: axes.Axis) -> bool:
    """Whether an op splits a layer into heads, or is the factor that attention puts on q and k."""
    if len(axes.dims_of(node.shape, axis) or ()) > 1:
        return True
    factor = scalar_step(node)[1]
    if not isinstance(factor, float) or factor == 1:
        return False
    while len(users := topology.users[node]) == 1 and users[0].name not in ops.PRODUCTS:
        node = users[0]
    if len(users) != 1 or users[0] in topology.graph.dense:
        return False
    head = users[0].parents[-2].shape[-1]
    return any(math.isclose(factor, head**-power, rel_tol=1e-6) for power in (0.25, 0.5))


def _keeps_rows(node: Node, axis: axes.Axis) -> bool:
    """Whether an op leaves the rows in their order; `axis` is that of its input."""
    if (order := axes.permutation(node)) is None:
        return True
    shape = node.parents[0].shape
    neurons = axes.dims_of(shape, axis) or ()
    others = [dim for dim in order if shape[dim] > 1 and dim not in neurons]
    return others == sorted(others)


def _incoming(
    topology: Topology, dense: Dense, hidden: Sequence[HiddenLayer]
) -> tuple[Path, float]:
    """The path from what a layer reads to its product, and the gain of an activation."""
    graph = topology.graph
    origin = graph.origin(dense.source)
    gain = next((layer.gain for layer in hidden if layer.after.node is origin), None)
    # As in a chain, all that follows an activation or the input belongs to the layer. After a
    # normalisation only plain factors do, however the gains are spelled.
    whole = dense.node in graph.dense and (
        gain is not None or not topology.layers_before(dense.node)
    )

    def belongs(node: Node, axis: axes.Axis) -> bool:
        return _keeps_rows(node, axis) and (whole or scalar_step(node)[0] is not None)

    if origin in topology.weight:
        # With no activation between two layers, the earlier one has taken the scales.
        return [Signal(dense.source, dense.axis_in)], 1.0
    return inputs_of(graph, dense, belongs), gain or 1.0
