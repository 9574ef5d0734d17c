"""Of a weight-tied loop, keep the last iterate."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from nhl_lightning.reader.graph.graph import Graph
from nhl_lightning.reader.graph.stored import identity
from nhl_lightning.reader.layers.chain import activation_at
from nhl_lightning.reader.layers.plan import FeatureSite, Signal
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.ops import Kind


def last_iterates(graph: Graph, ends: list[Node]) -> dict[Node, FeatureSite | None]:
    """For each of these activations that is in a loop: its feature set, or None if it repeats."""
    weight = {node: identity(dense.weight) for node, dense in graph.dense.items()}
    if not (tied := _tied_weights(graph, weight)):
        return {}
    # The weights of the nearest dense layers before each node.
    feed: dict[Node, frozenset[Hashable]] = {}
    for node, inputs in graph.inputs.items():
        nearest = [{weight[node]}] if node in weight else [feed[source] for source in inputs]
        feed[node] = frozenset().union(*nearest)
    runs: list[list[Node]] = []
    found: dict[Node, FeatureSite | None] = {}
    for end in filter(feed.get, ends):
        earlier = [run for run in runs if feed[end] & tied and feed[run[-1]] <= feed[end]]
        found |= dict.fromkeys(run[-1] for run in earlier)
        runs = [run for run in runs if run not in earlier]
        runs.append([*(earlier[-1] if earlier else []), end])
    loop = {node: own for node, own in weight.items() if own in tied}
    for run in (run for run in runs if len(run) > 1):
        site = activation_at(graph, run[-1])
        found[run[-1]] = site and replace(site, tied=True, states=_states(graph, loop, *run[-2:]))
    return found


def _tied_weights(graph: Graph, weight: dict[Node, Hashable]) -> set[Hashable]:
    """Weights that are applied to what they gave earlier, or to a constant first state."""
    uses = defaultdict(list)
    for node in ancestors(graph.ends):
        if node in weight:
            uses[weight[node]].append(node)
        elif node.kind is Kind.PRODUCT and not node.varies:
            for operand in node.parents[-2:]:
                uses[identity(operand)].append(node)
    return {
        own
        for own, nodes in uses.items()
        if len(nodes) > 1
        and nodes[-1] in weight
        and not set(nodes[:-1]).isdisjoint(ancestors([graph.dense[nodes[-1]].source]))
    }


def _states(
    graph: Graph, tied: dict[Node, Hashable], previous: Node, last: Node
) -> tuple[Signal, Signal] | None:
    """The loop's state before and after an iteration, given its last two activations."""
    loop = [op for op in tied if graph.precedes(op, last)]
    if (opening := next((op for op in loop if op.order > previous.order), None)) is None:
        return None
    state, result = graph.origin(graph.dense[opening].source), last
    handed_on = [*graph.ends, *(d.source for op, d in graph.dense.items() if op not in loop)]
    if state is not previous and last not in map(graph.origin, handed_on):
        # The state is more than the activation, as in a residual or damped loop.
        earlier = [op for op in loop if tied[op] == tied[opening] and op.order < opening.order]
        if not earlier:
            return None
        state, result = graph.origin(graph.dense[earlier[-1]].source), state
        step = (n for n in graph.before(result) if n.order > state.order and n not in graph.dense)
        # A solver that mixes iterates, so that one iteration is not the model's own map.
        if any(node.kind in Kind.JOIN | Kind.SHUFFLE or node.name == "bmm" for node in step):
            return None
    axis = graph.axis[state]
    if axis is None or (state.shape, axis) != (result.shape, graph.axis[result]):
        return None
    return Signal(state.order, axis), Signal(result.order, axis)
