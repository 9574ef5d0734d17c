"""Find the weight layers, each with the constant factors around it that belong to it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nhl_lightning.ladder.ladder import numbered_part
from nhl_lightning.ladder.link import Role
from nhl_lightning.probe.modules import Modules
from nhl_lightning.reader.graph import axis as axes
from nhl_lightning.reader.graph.axis import Axis
from nhl_lightning.reader.graph.dense import Dense, as_convolution, recurrent_matrices
from nhl_lightning.reader.graph.graph import Graph, is_per_feature
from nhl_lightning.reader.graph.stored import parameters_of, scalar_step
from nhl_lightning.reader.layers.chain import Chain, Tail, fits_fan_in, has_plain_bias, is_one
from nhl_lightning.reader.layers.features import Names, free_part
from nhl_lightning.reader.layers.plan import FeatureSite, Path, Signal, WeightSite
from nhl_lightning.reader.record.nodes import Node, in_order
from nhl_lightning.reader.record.ops import Kind

EMBEDDING = "it is an embedding table, which has no group norm"
ROUTED = "only some rows are routed to it, and which ones changes with the weights"


def weight_sites(
    graph: Graph,
    features: Mapping[str, FeatureSite],
    chain: Chain,
    tail: Tail,
    names: Names,
    modules: Modules,
) -> tuple[dict[str, WeightSite], dict[str, str]]:
    """By part; and by name, why a trained weight layer has none."""
    hidden = [site for site in features.values() if not site.is_output]
    activations = [site for site in hidden if site.kind == "activation"]
    gains = {graph.by_order[site.after.at]: site.gain for site in activations}
    results = [graph.by_order[site.before.at] for site in activations]
    until = {graph.root[node]: node for node in [*results, *filter(None, [chain.logits])]}

    def site_of(dense: Dense, role: Role) -> WeightSite:
        op, (incoming, gain) = dense.node, _incoming(graph, dense, gains, role)
        outgoing = _outgoing(graph, dense, until.get(op))
        site = WeightSite(role, names.get(op, ""), op.order, incoming, outgoing, gain)
        site = replace(site, is_convolution=op.kind is Kind.CONVOLUTION)
        if tail.factor is None or outgoing[-1].at != tail.end.order:
            return site
        return replace(site, difference=(tail.factor, _along(outgoing[-1], tail.after)))

    found: dict[str, WeightSite] = {}
    unmeasured: dict[str, str] = {}
    # Of a weight that is used several times, the last use.
    uses = {(own, op.kind is Kind.LOOKUP): op for op, own in graph.identity.items()}
    for op in in_order(set(uses.values()) - {dense.node for dense in chain.layers}):
        dense = graph.dense.get(op) or as_convolution(op)
        if op.kind is Kind.RECURRENT:
            for site in _recurrent(graph, op, names[op], modules):
                found[free_part(site.name, found)] = site
        elif dense and op not in graph.routed and has_plain_bias(dense):
            found[free_part(names[op], found)] = site_of(dense, _role(graph, op, hidden))
        elif graph.weight[op].trained:
            unmeasured[names[op]] = _why_not(graph, op, dense)
    for number, dense in enumerate(chain.layers, 1):
        later: Role = "readout" if dense is chain.layers[-1] else "middle"
        site = site_of(dense, "first" if number == 1 else later)
        found[numbered_part(number)] = replace(site, number=number)
    # An embedding may also be the readout.
    return found, {name: reason for name, reason in unmeasured.items() if name not in found}


def doubtful_scales(graph: Graph, features: Mapping[str, FeatureSite]) -> list[str]:
    """In `softplus(5 * h) / 5` the factor could as well be the activation's."""
    parts = []
    for part, site in features.items():
        before = graph.by_order[site.before.at]
        (inner, factor), dense = scalar_step(before), graph.dense.get(graph.root[before])
        is_plain = inner is None or site.activation.homogeneous or is_one(factor)
        if dense and not is_plain and not fits_fan_in(factor, dense.axis_in.width):
            parts.append(f"`{part}`")
    note = (
        f"The scale just before the activation of {', '.join(parts)} is counted as the weight "
        "layer's, and any just after it as the next layer's. If they belong to the activation, "
        "drift, kernel scale and group norms differ by those factors."
    )
    return [note] * bool(parts)


def _role(graph: Graph, op: Node, hidden: list[FeatureSite]) -> Role:
    if not graph.layers_before(op):
        return "first"
    is_hidden = any(graph.precedes(op, graph.by_order[site.after.at]) for site in hidden)
    return "middle" if is_hidden or graph.feeds_a_layer(op) else "readout"


def _recurrent(graph: Graph, op: Node, name: str, modules: Modules) -> Iterator[WeightSite]:
    earlier = set(graph.layers_before(op)).difference(graph.twins(op))
    for index, (weight, _, reads_input) in enumerate(recurrent_matrices(op)):
        own = modules.layer_name(parameters_of(weight)) or name
        role: Role = "first" if reads_input and not earlier else "middle"
        yield WeightSite(role, own, op.order, matrix=index)


def _why_not(graph: Graph, op: Node, dense: Dense | None) -> str:
    if op in graph.routed:
        return ROUTED
    if dense is not None:
        return "its bias differs between rows"
    if op.kind is Kind.LOOKUP:
        return EMBEDDING
    if op.dtype.is_complex:
        return "its weights are complex, and group norms are defined for real ones"
    if op.kind is Kind.CONVOLUTION and op.argument("transposed"):
        return "it is a transposed convolution in groups"
    if op.name in ("baddbmm", "bmm", "mean", "sum") and graph.weight[op].value.stride(0):
        return "it holds separate weights for each member or head"
    return f"it is used in `{op.name}`, and not as a matrix on one input"


def _along(start: Signal, nodes: Iterable[Node]) -> Path:
    """For as long as the ops treat every row alike."""
    path = [start]
    for node in nodes:
        if (axis := axes.forward(node, path[-1].axis)) is None or not is_per_feature(node, axis):
            break
        path.append(Signal(node.order, axis))
    return tuple(path)


def _outgoing(graph: Graph, dense: Dense, until: Node | None) -> Path:
    """Up to the layer's activation, or else for as long as nothing else takes its result."""
    start = Signal(dense.node.order, dense.axis_out)
    if until is not None:
        return _along(start, graph.path(dense.node, until))
    nodes, node = [], dense.node
    while len(users := graph.users[node]) == 1 and users[0] in graph.affine:
        if not _keeps_rows(users[0], graph.axis[node]) or _is_attentions(graph, users[0]):
            break
        nodes.append(node := users[0])
    return _along(start, nodes)


def _is_attentions(graph: Graph, node: Node) -> bool:
    """Whether an op splits a layer into heads, or is the factor that attention puts on q and k."""
    if len(graph.feature_dims(node) or ()) > 1:
        return True
    factor = scalar_step(node)[1]
    if not isinstance(factor, float) or factor == 1:
        return False
    while len(users := graph.users[node]) == 1 and users[0].kind is not Kind.PRODUCT:
        node = users[0]
    if len(users) != 1 or users[0] in graph.dense:
        return False
    head = users[0].parents[-2].shape[-1]
    return any(math.isclose(factor, head**-power, rel_tol=1e-6) for power in (0.25, 0.5))


def _keeps_rows(node: Node, axis: Axis | None) -> bool:
    """Whether an op leaves the rows in their order; `axis` is that of its input."""
    if (order := axes.permutation(node)) is None:
        return True
    shape = node.parents[0].shape
    neurons = (axis and axes.dims_of(shape, axis)) or ()
    others = [dim for dim in order if shape[dim] > 1 and dim not in neurons]
    return others == sorted(others)


def _incoming(
    graph: Graph, dense: Dense, gains: Mapping[Node, float], role: Role
) -> tuple[Path, float]:
    """The path from what a layer reads to its product, and the gain of an activation."""
    node = start = dense.source
    while start in graph.affine and start not in gains:
        start = graph.inputs[start][0]
    path = [Signal(node.order, dense.axis_in)]
    if start in graph.weight and start not in gains and role != "first":
        # With no activation between two layers, the earlier one has taken the scales.
        return tuple(path), 1.0
    # All that follows an activation or the input belongs to a dense layer. After a normalisation
    # only plain factors do, however the gains are spelled.
    is_whole = dense.node.kind is not Kind.CONVOLUTION and (start in gains or role == "first")
    while node is not start and is_per_feature(node, path[0].axis):
        axis = axes.backward(node, path[0].axis)
        is_factor = scalar_step(node)[0] is not None and _keeps_rows(node, axis)
        if axis is None or not (is_whole or is_factor):
            break
        node = graph.inputs[node][0]
        path.insert(0, Signal(node.order, axis))
    return tuple(path), 1.0 if role == "first" or node is not start else gains.get(start, 1.0)
