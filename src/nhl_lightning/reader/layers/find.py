"""A tape in, its plan out."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.masks import Mask
from nhl_lightning.probe.modules import Modules, is_matrix
from nhl_lightning.reader.graph.graph import Graph
from nhl_lightning.reader.graph.rows import Rows
from nhl_lightning.reader.graph.stored import identity, parameters_of
from nhl_lightning.reader.layers.chain import Tail, chain_of, gives_logits, without_starting_copy
from nhl_lightning.reader.layers.features import feature_sites
from nhl_lightning.reader.layers.layouts import Layouts
from nhl_lightning.reader.layers.naming import PER_NEURON
from nhl_lightning.reader.layers.plan import FeatureSite, Plan, WeightSite, dependent, signals
from nhl_lightning.reader.layers.weights import EMBEDDING, ROUTED, doubtful_scales, weight_sites
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.ops import Kind
from nhl_lightning.reader.record.tape import Tape

_REUSED = "a weight is used more than once for each sample"


def plan_of(tape: Tape, modules: Modules, masks: Mapping[int, Mask]) -> Plan:
    """Raises `LadderError` if the model has no feature set."""
    graph = Graph(outputs_of(tape))
    tail = without_starting_copy(graph)
    graph = graph if tail.factor is None else Graph([tail.end])
    rows = Rows(graph, tape.arguments)
    names = {
        op: modules.layer_name(_stored(op, weight)) or f"weight_{count}"
        for count, (op, weight) in enumerate(graph.weight.items(), 1)
    }
    chain = chain_of(rows, tail.end)
    features = feature_sites(graph, tape, chain, names)
    if not features:
        raise _complex(tape) or LadderError(
            f"The model has no hidden layer: none of its {len(graph.weight)} weight layers is "
            "followed by an activation function. Watch a module that holds at least two."
        )
    weights, unmeasured = weight_sites(graph, features, chain, tail, names, modules)
    unmeasured = dict(_not_understood(graph, tape, modules)) | unmeasured
    layouts = Layouts(rows, tape.arguments, masks)
    drawn = [node.name for node in ancestors(graph.ends) if node.op.is_random]
    if drawn and chain.layers:
        raise dependent(f" (`{drawn[0]}` draws numbers)")
    notes = [*chain.notes, *tail.notes, *doubtful_scales(graph, features)]
    is_tied = any(site.tied for site in features.values())
    stored = [identity(dense.weight) for dense in chain.layers]
    is_bare = bool(chain.layers) and graph.root[chain.layers[0].source].kind is Kind.LEAF
    logits = _REUSED if is_tied else _logits(graph, weights, tail)
    if unmeasured and logits != _REUSED:
        logits = f"the trained weight `{next(iter(unmeasured))}` is no dense layer"
    return Plan(
        features,
        weights,
        layouts.of(signals(features, weights)),
        reason=chain.reason and "the model is a weight-tied loop, and " * is_tied + chain.reason,
        notes=tuple(notes),
        unmeasured=unmeasured,
        shares_weights=len(set(stored)) < len(stored),
        pools=layouts.pools,
        turns_outputs=layouts.is_turned,
        is_independent=is_bare and not rows.mixes and not tape.branches,
        mixes=rows.mixes,
        logits="the model is a chain" if chain.layers else logits,
        ends=tuple(node.order for node in (*tape.arguments, tape.outputs[0])),
        assumed={n.order: n.value.detach().clone() for n in _assumed(rows, features)},
    )


def outputs_of(tape: Tape) -> list[Node]:
    """Without a loss beside the logits, or a teacher's outputs beside the student's."""
    if not tape.outputs:
        raise _complex(tape) or LadderError(
            "The model returned no floating-point tensor that torch computed from its input. "
            "Watch the part that returns the logits."
        )
    outputs = [node for node in tape.outputs if node.shape]
    if len(outputs) < len(tape.outputs):
        # A loss stays if it is the only way to some weight.
        known = set(ancestors(outputs))
        outputs += [n for n in tape.outputs if not n.shape and _adds_weights(n, known)]
    outputs = outputs or tape.outputs
    return [node for node in outputs if node.trained] or outputs


def _adds_weights(output: Node, known: set[Node]) -> bool:
    fresh = (node for node in ancestors([output], known.__contains__) if node not in known)
    products = (n for n in fresh if n.varies and n.kind in Kind.PRODUCT | Kind.CONVOLUTION)
    return any(not parent.varies for node in products for parent in node.parents)


def _complex(tape: Tape) -> LadderError | None:
    if not any(node.dtype.is_complex and node.stored is not None for node in tape.nodes):
        return None
    return LadderError(
        "The model's weights are complex, and the quantities are defined for real ones. "
        "Watch a part that is real."
    )


def _stored(op: Node, weight: Node) -> list[Tensor]:
    """The parameters of a weight layer."""
    operands = [p for p in op.parents if len(p.shape) == 2 and p.stored is not None]
    is_recurrent = op.kind is Kind.RECURRENT and operands
    return [t for node in (operands if is_recurrent else [weight]) for t in parameters_of(node)]


def _not_understood(graph: Graph, tape: Tape, modules: Modules) -> Iterator[tuple[str, str]]:
    """Trained matrices that no weight layer accounts for, with the op that takes each in."""
    covered = {tensor for op, weight in graph.weight.items() for tensor in _stored(op, weight)}
    stored = ((n, n.stored) for n in tape.nodes if n.stored is not None and n.trained)
    for leaf, tensor in stored:
        if tensor in covered or not is_matrix(tensor) or not (name := modules.layer_name([tensor])):
            continue
        reached, users = {leaf}, list[Node]()
        for node in tape.nodes[leaf.order :]:
            if not reached.isdisjoint(node.parents):
                (users.append if node.varies else reached.add)(node)
        if any(node.kind is Kind.LOOKUP for node in (*reached, *users)):
            yield name, EMBEDDING
        elif user := next((node for node in users if node in graph.inputs), None):
            entered = f"it enters `{user.name}`, and not as a dense layer or a convolution"
            yield name, ROUTED if user in graph.routed else entered
        else:
            yield name, "the outputs that are measured do not depend on it"


def _logits(graph: Graph, weights: Mapping[str, WeightSite], tail: Tail) -> int | str:
    """The output before a softmax or the like, if the tangent kernel's formula holds."""
    output, sites = tail.end, list(weights.values())
    if any(op.kind in Kind.CONVOLUTION | Kind.RECURRENT or graph.twins(op) for op in graph.weight):
        return _REUSED
    if not all(graph.precedes(graph.by_order[site.op], output) for site in sites):
        return "the model returns the outputs of several readouts"
    if not output.shape or not sites:
        return "the model returns a loss, or has no weights"
    if tail.result is not None:
        return tail.result.order
    if sites[-1].role == "readout" and gives_logits(graph, graph.by_order[sites[-1].op], output):
        return sites[-1].outgoing[-1].at
    if graph.root[output].kind is Kind.SOFTMAX:
        return graph.inputs[graph.root[output]][0].order
    return graph.entry.get(output, output).order


def _assumed(rows: Rows, features: Mapping[str, FeatureSite]) -> set[Node]:
    """An activation is named by the values of its tensors, which training may change."""
    graph, found = rows.graph, set(rows.indices)
    for site in features.values():
        ends = graph.by_order[site.after.at], graph.by_order[site.before.at]
        if site.activation is not PER_NEURON:
            found |= {p for node in graph.before(*ends) for p in node.parents if not p.varies}
    return found
