"""A tape in, its feature sets and weight layers out."""

from dataclasses import replace

from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.ladder import numbered_part
from nhl_lightning.probe.modules import Modules, is_matrix
from nhl_lightning.reader.graph.masks import foreign_arguments
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.reordering import reordered
from nhl_lightning.reader.graph.stored import parameters_of, scalar_step
from nhl_lightning.reader.graph.topology import Topology
from nhl_lightning.reader.layers.architecture import Architecture, HiddenLayer
from nhl_lightning.reader.layers.chain import cut_chain, with_difference
from nhl_lightning.reader.layers.feature_sets import (
    Namer,
    free_part,
    further_activations,
    gated_product,
    main_layer,
    residual_streams,
)
from nhl_lightning.reader.layers.identity import fits_fan_in
from nhl_lightning.reader.layers.outline import (
    BrokenChainError,
    Tail,
    deepest,
    gives_logits,
    without_starting_copy,
)
from nhl_lightning.reader.layers.search import find_hidden_layers
from nhl_lightning.reader.layers.weight_layers import EMBEDDING, wire
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import HALF, Node, ancestors, recompute
from nhl_lightning.reader.record.tape import Tape
from nhl_lightning.reader.values.rows import dependent_rows


def refresh(tape: Tape, differentiable: bool) -> None:
    """Evaluate a tape again in float32 if it is in half precision; else its weights, if wanted."""
    if not differentiable and not any(node.value.dtype in HALF for node in tape.nodes):
        return
    nodes = ancestors(_outputs(tape))
    # Half precision would bury the deep layers' variation, and inflate a small drift.
    if any(node.value.dtype in HALF for node in nodes):
        recompute(nodes)
    elif differentiable:
        recompute(node for node in nodes if not node.varies)


def inspect_tape(tape: Tape, modules: Modules) -> Architecture:
    """Raises `LadderError` if the model has no feature set."""
    outputs = _outputs(tape)
    nodes = ancestors(outputs)
    graph = OpGraph(outputs)
    tail = without_starting_copy(graph, deepest(graph, outputs))
    if tail.factor is not None:
        outputs, graph = [tail.end], OpGraph([tail.end])
    topology = Topology(graph)
    names = {
        op: modules.layer_name(parameters_of(weight)) or f"weight_{count}"
        for count, (op, weight) in enumerate(topology.weight.items(), 1)
    }
    try:
        found = cut_chain(graph, tail, names)
        if drawn := [node.name for node in nodes if node.name in ops.RANDOM]:
            raise dependent_rows(f" (`{drawn[0]}` draws numbers)")
    except BrokenChainError as broken:
        found = _without_chain(topology, tape, outputs, str(broken))
    if tail.factor is not None:
        found.notes.append(
            "A starting copy of the network is subtracted; all is for the trained one."
        )
    _add_feature_sets(found, topology, tape, outputs, names.__getitem__)
    if not found.hidden:
        raise _no_hidden_layer(tape, len(topology.weight))
    _add_weight_layers(found, topology, tail, names)
    _list_unmeasured(found, topology, tape, modules, names)
    found.notes += _doubtful_scales(graph, found.hidden)
    found.output_rows = _output_rows(found, topology, tail.end)
    if not found.chain:
        found.logits = _logits(found, topology, tail)
    found.foreign = foreign_arguments(topology, tape.arguments)
    found.reordered = reordered(topology, {p: h.after.node for p, h in found.hidden.items()})
    return found


def _outputs(tape: Tape) -> list[Node]:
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
    return any(node.varies and node.name in ops.PRODUCTS | ops.CONVOLUTIONS for node in fresh)


def _complex(tape: Tape) -> LadderError | None:
    if not any(node.value.is_complex() and node.stored is not None for node in tape.nodes):
        return None
    return LadderError(
        "The model's weights are complex, and the quantities are defined for real ones. "
        "Watch a part that is real."
    )


def _no_hidden_layer(tape: Tape, count: int) -> LadderError:
    return _complex(tape) or LadderError(
        f"The model has no hidden layer: among its {count} weight layers, no activation "
        "function lies between two. Watch a module that holds at least two."
    )


def _without_chain(
    topology: Topology, tape: Tape, outputs: list[Node], reason: str
) -> Architecture:
    hidden = find_hidden_layers(topology.graph, outputs)
    hidden = [layer for layer in hidden if layer.after.node not in topology.routed]
    if len(tape.arguments) > 1:
        # The sines and cosines of a time step or of position numbers are an input, not a layer.
        hidden = [layer for layer in hidden if topology.layers_before(layer.after.node)]
    if any(layer.tied for layer in hidden):
        reason = f"the model is a weight-tied loop, and {reason}"
    numbered = {numbered_part(number): layer for number, layer in enumerate(hidden, 1)}
    return Architecture(numbered, reason=reason)


def _add_feature_sets(
    found: Architecture, topology: Topology, tape: Tape, outputs: list[Node], name: Namer
) -> None:
    hidden = found.hidden
    for part, layer in hidden.items():
        feed = topology.feed[layer.before.node] or topology.layers_before(layer.before.node)[-1:]
        own = tuple(sorted(feed, key=lambda op: op.order))
        named = own[-1:] if layer.tied else own
        hidden[part] = replace(layer, name=name(main_layer(named)) if own else "", own=own)
    if found.chain and len(found.chain) >= len(topology.weight):
        return
    further = list(further_activations(topology, outputs, found, name))
    for layer in further:
        # A dense layer gets the next number, so that the others keep theirs.
        if main_layer(layer.own) in topology.graph.dense and not found.chain:
            hidden[numbered_part(found.numbering[0] + 1)] = layer
        else:
            hidden[free_part(layer.name, hidden)] = layer
    for part, layer in list(hidden.items()):
        product = None if layer.tied else gated_product(topology, layer)
        if product and all(product.after != other.after for other in hidden.values()):
            hidden[free_part(f"{part}_gated", hidden)] = product
    for layer in residual_streams(topology, tape.scopes, list(hidden.values()), name):
        hidden[free_part(layer.name, hidden)] = layer


def _add_weight_layers(
    found: Architecture, topology: Topology, tail: Tail, names: dict[Node, str]
) -> None:
    chained = {wired.op for wired in found.chain}
    # Of a weight that is used several times, the last use.
    uses = {(own, op.name in ops.EMBEDDINGS): op for op, own in topology.identity.items()}
    for op in sorted(set(uses.values()) - chained, key=lambda op: op.order):
        layer = wire(topology, op, list(found.hidden.values()), names[op])
        if not isinstance(layer, str):
            found.weights[free_part(names[op], found.weights)] = with_difference(layer, tail)
        elif topology.weight[op].trained:
            found.unmeasured[names[op]] = layer
    for name in found.unmeasured.keys() & found.weights.keys():
        # An embedding that is also the readout.
        del found.unmeasured[name]


def _list_unmeasured(
    found: Architecture, topology: Topology, tape: Tape, modules: Modules, names: dict[Node, str]
) -> None:
    """Trained matrices that no weight layer accounts for."""
    covered = {tensor for op in names for tensor in parameters_of(topology.weight[op])}
    for node in tape.nodes:
        if node.stored is None or not node.trained or node.stored in covered:
            continue
        if is_matrix(node.stored) and (name := modules.layer_name([node.stored])):
            reason = "no dense layer or convolution that is measured multiplies by it"
            reason = EMBEDDING if node.stored in tape.embeddings else reason
            found.unmeasured.setdefault(name, reason)


def _doubtful_scales(graph: OpGraph, hidden: dict[str, HiddenLayer]) -> list[str]:
    """In `softplus(5 * h) / 5` the factor could as well be the activation's."""
    parts = []
    for part, layer in hidden.items():
        inner, factor = scalar_step(layer.before.node)
        dense = graph.dense.get(graph.root[layer.before.node])
        if inner is None or dense is None or layer.activation.homogeneous:
            continue
        is_one = isinstance(factor, int | float) and abs(factor) == 1
        if not is_one and not fits_fan_in(factor, dense.axis_in.width):
            parts.append(f"`{part}`")
    if not parts:
        return []
    return [
        f"The scale just before the activation of {', '.join(parts)} is counted as the weight "
        "layer's, and any just after it as the next layer's. If they belong to the activation, "
        "drift, kernel scale and group norms differ by those factors."
    ]


def _output_rows(found: Architecture, topology: Topology, output: Node) -> int:
    """The rows of the last weight layer; 0 if the model's result is smaller than that layer's."""
    last = found.chain[-1].op if found.chain else next(reversed(topology.weight), output)
    axis, size = topology.axis[last], last.value.numel()
    return 0 if not axis or (output.shape and output.value.numel() < size) else size // axis.width


def _logits(found: Architecture, topology: Topology, tail: Tail) -> Node | str:
    """The output before a softmax or the like, if the tangent kernel's formula holds."""
    graph, output = topology.graph, tail.end
    reused = (op.name in ops.CONVOLUTIONS or topology.twins(op) for op in topology.weight)
    if any(reused) or any(layer.tied for layer in found.hidden.values()):
        return "a weight is used more than once for each sample"
    if found.unmeasured:
        return f"the trained weight `{next(iter(found.unmeasured))}` is no dense layer"
    if not all(topology.precedes(wired.op, output) for wired in found.weights.values()):
        return "the model returns the outputs of several readouts"
    if not output.shape or not found.weights:
        return "the model returns a loss, or has no weights"
    if tail.result is not None:
        return tail.result
    readout = next(reversed(found.weights.values()))
    if readout.role == "readout" and gives_logits(graph, readout.op, output):
        return readout.result.node
    if graph.root[output].name in ops.SOFTMAXES:
        return graph.inputs[graph.root[output]][0]
    return graph.entry.get(output, output)
