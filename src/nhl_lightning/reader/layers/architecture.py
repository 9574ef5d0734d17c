"""Where a tape's feature sets and weight layers are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nhl_lightning.ladder import Activation
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.reader.graph.axis import Axis
from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.graph.reordering import Reordered
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.layers.naming import name_activation
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.wiring import WiredLink

#: A part, and which of its signals.
Key = tuple[str, str]


@dataclass(frozen=True)
class HiddenLayer:
    """A feature set: after = gain · activation(before)."""

    before: Signal
    after: Signal
    activation: Activation
    gain: float = 1.0
    tied: bool = False
    #: The loop's state before and after one iteration, where they can be told.
    states: tuple[Signal, Signal] | None = None
    name: str = ""
    kind: str = "activation"
    #: The ops of its own weight layers.
    own: tuple[Node, ...] = ()

    def on(self, nodes: Sequence[Node]) -> "HiddenLayer":
        states = self.states and (self.states[0].on(nodes), self.states[1].on(nodes))
        own = tuple([nodes[op.order] for op in self.own])
        ends = self.before.on(nodes), self.after.on(nodes)
        return HiddenLayer(
            *ends, self.activation, self.gain, self.tied, states, self.name, self.kind, own
        )


@dataclass
class Architecture:
    """Feature sets and weight layers are by part, as in a `Ladder`."""

    hidden: dict[str, HiddenLayer]
    weights: dict[str, WiredLink] = field(default_factory=dict)
    #: The numbered weight layers, if they form a chain.
    chain: list[WiredLink] = field(default_factory=list)
    reason: str | None = None
    notes: list[str] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)
    shares_weights: bool = False
    #: How many positions the outputs have, in all samples together; 0 if they are pooled.
    output_rows: int = 0
    #: Whether the ops alone prove it; if not, it is tested on the values.
    rows_are_independent: bool = False
    #: Outside a chain: the function f of the tangent kernel, or why there is none.
    logits: Node | str | None = None
    #: For each node, the call's tensors that go with another sequence; empty if there is just one.
    foreign: dict[Node, frozenset[int]] = field(default_factory=dict)
    reordered: Reordered = field(default_factory=Reordered)
    #: Whether a signal lists positions first, where its values have shown it. Shared by `on`.
    by_position: dict[Key, bool] = field(default_factory=dict)

    def on(self, nodes: Sequence[Node]) -> "Architecture":
        """The same layers on another tape of the same ops."""
        return replace(
            self,
            hidden={part: layer.on(nodes) for part, layer in self.hidden.items()},
            weights={part: wired.on(nodes) for part, wired in self.weights.items()},
            chain=[wired.on(nodes) for wired in self.chain],
            logits=nodes[self.logits.order] if isinstance(self.logits, Node) else self.logits,
            foreign={nodes[node.order]: own for node, own in self.foreign.items()},
        )

    def folded(self) -> "Architecture":
        """Read every link's weights now, under the caller's gradient mode."""
        for wired in (*self.chain, *self.weights.values()):
            _ = wired.folded
        return self

    @property
    def numbering(self) -> tuple[int, int]:
        """How many feature sets and weight layers have numbers."""
        return sum(number_of(part) is not None for part in self.hidden), len(self.chain)

    def signals(self, inputs: bool) -> dict[Key, Signal]:
        """What a ladder takes rows of, by part and use. `inputs` adds what weight layers read."""
        found = {}
        for part, layer in self.hidden.items():
            found[part, "after"] = layer.after
            if layer.before != layer.after:
                found[part, "before"] = layer.before
        for part, wired in self.weights.items() if inputs else ():
            if wired.op.name not in ops.CONVOLUTIONS:
                found[part, "inputs"] = wired.source
        if inputs and self.chain:
            found["", "inputs"], found["", "outputs"] = self.chain[0].source, self.chain[-1].result
        return found


def hidden_layer_at(
    graph: OpGraph, end: Node, axes: Mapping[Node, Axis | None]
) -> HiddenLayer | None:
    """The hidden layer whose activations are `end`, if its feature axis is known."""
    start = graph.entry.get(end, end)
    before, after = axes[start], axes[end]
    if before is None or after is None:
        return None
    signals = Signal(start, before), Signal(end, after)
    return HiddenLayer(*signals, *name_activation(graph, start, end))
