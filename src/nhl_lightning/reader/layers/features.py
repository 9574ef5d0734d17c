"""Find the feature sets, and give each its part."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

from nhl_lightning.ladder.activations import CATALOGUE
from nhl_lightning.ladder.ladder import number_of, numbered_part
from nhl_lightning.probe.modules import common_name
from nhl_lightning.reader.graph.axis import Axis, acted_on, axis_of
from nhl_lightning.reader.graph.graph import Graph, Residual
from nhl_lightning.reader.graph.stored import is_layout
from nhl_lightning.reader.layers.chain import Chain, activation_at, is_numbered_loop
from nhl_lightning.reader.layers.loops import last_iterates
from nhl_lightning.reader.layers.plan import FeatureSite, Signal
from nhl_lightning.reader.record.nodes import Node, in_order
from nhl_lightning.reader.record.ops import Kind
from nhl_lightning.reader.record.tape import Scope, Tape

#: The name of each weight layer, by its op.
Names = Mapping[Node, str]

#: At a model's end these make a probability, a variance or a loss, and no features.
_LINK_FUNCTIONS = ("abs", "hardsigmoid", "hardtanh", "identity", "sigmoid", "softplus", "unknown")


def feature_sites(graph: Graph, tape: Tape, chain: Chain, names: Names) -> dict[str, FeatureSite]:
    """By part. Those after dense layers get numbers, and the others their layers' names."""
    ends = [end for end in _activations(graph) if end not in graph.routed]
    chained = {graph.by_order[site.after.at]: site for site in chain.between}
    looped = {} if chain.layers else last_iterates(graph, ends)
    sites = _recurrent_states(graph) | chained
    for end in (end for end in ends if end not in sites):
        if site := looped[end] if end in looped else _activation(graph, end, len(tape.arguments)):
            sites[end] = site
    numbered, named = [], []
    for end in in_order(sites):
        site, before = sites[end], graph.by_order[sites[end].before.at]
        own = in_order(graph.feed[before]) or graph.layers_before(before)[-1:]
        main = own[-1] if site.tied and own else _main_layer(own)
        site = replace(site, name=names[main] if main else "", own=_orders(own))
        is_dense = main is None or main in graph.dense or is_numbered_loop(main)
        if site.number or (is_dense and (site.is_output or not chain.layers)):
            # Those that only other kinds of layer read come last, so that the rest keep theirs.
            is_read = site.tied or any(graph.precedes(end, op) for op in graph.dense)
            numbered.append((site.is_output, not is_read and site.kind == "activation", site))
        elif main and (site.kind != "activation" or graph.is_last_use(main)):
            named.append(site)
    found = {
        numbered_part(number): replace(site, number=None if site.is_output else number)
        for number, (*_, site) in enumerate(sorted(numbered, key=lambda item: item[:2]), 1)
    }
    for site in named:
        found[free_part(site.name, found)] = site
    for part, site in list(found.items()):
        product = _gated_product(graph, site)
        if product and all(product.after != other.after for other in found.values()):
            found[free_part(f"{part}_gated", found)] = product
    for site in _residual_streams(graph, tape.scopes, found.values(), names):
        found[free_part(site.name, found)] = site
    return found


def free_part(name: str, taken: Container[str]) -> str:
    """A part for this name that no other has, and that cannot be taken for a numbered one."""
    base = f"{name}_module" if number_of(name) is not None else name
    part, count = base, 1
    while part in taken:
        part = f"{base}_{(count := count + 1)}"
    return part


def _orders(nodes: Iterable[Node]) -> tuple[int, ...]:
    return tuple(sorted(node.order for node in nodes))


def _main_layer(own: Iterable[Node]) -> Node | None:
    """Of the weight layers that feed an activation, the one that names it: not a conditioning."""
    return max(own, key=lambda op: (op.kind is not Kind.LOOKUP, op.size, op.order), default=None)


def _activations(graph: Graph) -> list[Node]:
    """The pointwise results that the rest of the model takes up."""
    taken = list(graph.ends)
    for node, inputs in graph.inputs.items():
        if graph.root[node] is node and inputs and not _only_summarises(graph, node, inputs[0]):
            taken += inputs
    ends = {graph.origin(node) for node in taken if node in graph.entry}
    read = {graph.origin(source) for op in graph.weight for source in graph.inputs[op]}

    def is_activation(end: Node) -> bool:
        root = graph.root[end]
        is_decay = end.name == "exp" and root not in graph.weight and end not in read
        is_spread = end.name in ("reciprocal", "rsqrt", "sqrt") and root.kind is Kind.REDUCTION
        is_blanked = end.name in ("masked_fill", "where") and graph.entry[end] in graph.inputs[end]
        is_blanked = is_blanked and len(graph.inputs[end]) == 1
        is_real = bool(graph.axis[end]) and end.dtype.is_floating_point
        return is_real and not (is_decay or is_spread or is_blanked)

    return in_order(filter(is_activation, ends))


def _only_summarises(graph: Graph, node: Node, source: Node) -> bool:
    """Whether an op is a hand-written normalisation's sum, or the softmax of attention."""
    if node in graph.dense or node in graph.weight:
        return False
    if node.kind is Kind.SOFTMAX:
        return graph.root[source].kind is Kind.PRODUCT and graph.root[source] not in graph.dense
    origin = graph.origin(source)
    is_square = origin.name == "pow" and graph.inputs[origin][0] not in graph.entry
    features = set(graph.feature_dims(source) or ())
    return node.kind is Kind.REDUCTION and (is_square or not features.isdisjoint(acted_on(node)))


def _activation(graph: Graph, end: Node, arguments: int) -> FeatureSite | None:
    """The feature set, if a weight layer comes before it and it is not just the model's link."""
    main = _main_layer(graph.feed[end])
    if main is None and graph.is_weighted(end):
        # After a residual sum of convolutions it is the stream itself.
        branch = next(r.branch for r in reversed(graph.residuals) if graph.precedes(r.node, end))
        is_layer = _main_layer(branch) in graph.dense
    elif main is None:
        # The sines and cosines of a time step or of position numbers are an input, not a layer.
        is_layer = arguments == 1 and any(graph.precedes(op, end) for op in graph.dense)
    else:
        is_layer = main.kind is not Kind.LOOKUP
    if not is_layer or not (site := activation_at(graph, end)):
        return None
    if graph.feeds_a_layer(end) or any(graph.precedes(end, op) for op in graph.dense):
        return site
    # A factor after it bounds an output, as in `30 * tanh(logits / 30)`.
    is_scaled = any(user in graph.affine and not is_layout(user) for user in graph.users[end])
    is_handed_on = any(output.shape and graph.precedes(end, output) for output in graph.ends)
    is_link = site.activation.name in _LINK_FUNCTIONS or site.after.axis.width == 1
    return replace(site, is_output=True) if is_handed_on and not (is_link or is_scaled) else None


def _recurrent_states(graph: Graph) -> dict[Node, FeatureSite]:
    """What the model takes of each recurrent layer's states, such as all steps or the last."""
    found, calls = {}, [op for op in graph.weight if op.kind is Kind.RECURRENT]
    for last in filter(graph.is_last_use, calls):
        uses = {last, *graph.twins(last)}
        # Not an LSTM's memory cell.
        states = {op for op in uses if (op.slot or 0) < 2 - op.name.endswith("cell")} or uses
        for node, inputs in graph.inputs.items():
            data = [source for source in inputs if source.dtype.is_floating_point]
            if node.kind in Kind.MOVE | Kind.PACK and data and states.issuperset(data):
                states.add(node)
        within = states | uses
        taken = [n for n in states if n in graph.ends or not within.issuperset(graph.users[n])]
        state = graph.origin(in_order(taken or states)[-1])
        axis = graph.axis[state] or axis_of(state.shape[-1], 1)
        found[state] = _whole(state, axis, "", "recurrent state", ())
    return found


def _gated_product(graph: Graph, gate: FeatureSite) -> FeatureSite | None:
    """The product of an activation with another weight layer's result, as in SwiGLU."""
    node = graph.by_order[gate.after.at]
    while len(users := graph.users[node]) == 1 and users[0] in graph.affine:
        node = users[0]
    for product in graph.users[node] if gate.kind == "activation" and not gate.tied else ():
        others = [source for source in graph.inputs[product] if source is not node]
        if product.name != "mul" or len(others) != 1 or others[0].shape != node.shape:
            continue
        if graph.feed[others[0]] and graph.feeds_a_layer(product) and (axis := graph.axis[node]):
            return _whole(product, axis, gate.name, "gated product", graph.feed[product])
    return None


def _residual_streams(
    graph: Graph, scopes: list[Scope], known: Iterable[FeatureSite], names: Names
) -> Iterator[FeatureSite]:
    """The stream after each block: a module's output, or else the sum itself."""
    by_scope: dict[int | None, list[Residual]] = defaultdict(list)
    looped = {order for site in known if site.tied for order in site.own}

    def has_stream(op: Node) -> bool:
        """Not in a loop. Of towers that share their weights, the last one stands for all."""
        is_iterated = op.order in looped or any(graph.precedes(o, op) for o in graph.twins(op))
        is_last = graph.is_last_use(op) or op.kind is Kind.RECURRENT
        return op in graph.routed or (is_last and not is_iterated)

    for residual in graph.residuals:
        if residual.node not in graph.routed and all(map(has_stream, residual.branch)):
            ends = residual.branch[0].order, residual.node.order
            around = (i for i, scope in enumerate(scopes) if all(e in scope.orders for e in ends))
            by_scope[next(around, None)].append(residual)
    for index, residuals in by_scope.items():
        block = None if index is None else _block(graph, scopes[index], residuals, names)
        yield from [block] if block else _sums(graph, residuals, names)


def _block(
    graph: Graph, scope: Scope, residuals: list[Residual], names: Names
) -> FeatureSite | None:
    """The module's output, unless the module is a loop over blocks, or goes on after them."""
    last = residuals[-1].node
    goes_on = any(last.order < op.order < scope.orders.stop for op in graph.weight)
    for node in () if goes_on or _repeat(residuals, names) else scope.outputs:
        if (axis := graph.axis.get(node)) and graph.precedes(last, node) and node.size == last.size:
            own = (op for op in graph.weight if op.order in scope.orders)
            return _whole(node, axis, scope.name, "residual stream", own)
    return None


def _sums(graph: Graph, residuals: list[Residual], names: Names) -> Iterator[FeatureSite]:
    for node, branch in residuals:
        if (axis := graph.axis[node]) and (graph.feeds_a_layer(node) or _repeat(residuals, names)):
            holder = common_name(map(names.__getitem__, branch)) if len(branch) > 1 else ""
            outside = (op for op in graph.weight if op not in branch)
            if not holder or any(names[op].startswith(f"{holder}.") for op in outside):
                holder = f"{names[branch[-1]]}_stream"
            yield _whole(node, axis, holder, "residual stream", branch)


def _repeat(residuals: list[Residual], names: Names) -> bool:
    """Whether the branches are numbered copies of one block, unlike attention and its MLP."""
    kinds = {re.sub(r"\d+", "", names[residual.branch[-1]]) for residual in residuals}
    return len(kinds) < len(residuals)


def _whole(node: Node, axis: Axis, name: str, kind: str, own: Iterable[Node]) -> FeatureSite:
    """A feature set with no activation function of its own."""
    signal, same = Signal(node.order, axis), CATALOGUE["identity"]
    return FeatureSite(signal, signal, same, kind=kind, name=name, own=_orders(own))
