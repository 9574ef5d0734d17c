"""Build one ladder from the chunks of a probe, keeping only its rows of each."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nhl_lightning.ladder import Ladder, Rung, WeightLayer
from nhl_lightning.ladder.link import times
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.probe import Probe
from nhl_lightning.reader.layers.plan import MIXED_ROWS, Plan, Signal, dependent, signals
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.links import Links
from nhl_lightning.reader.values.replay import loop_radii, output_gradients
from nhl_lightning.reader.values.sampling import Choice, Collector, Taken, joined, most_rows

#: The most gradient values to hold for the tangent kernel: 1 GB in float32.
_MOST_GRADIENTS = 2**28

#: A part, and which of its signals.
Key = tuple[str, str]


@dataclass(frozen=True)
class Extras:
    """What only some quantities need."""

    #: What each weight layer reads, and a chain's outputs.
    inputs: bool = True
    #: The spectral radii of weight-tied loops.
    loops: bool = False
    #: The outputs' gradients, outside a chain.
    gradients: bool = False

    def signals(self, plan: Plan) -> dict[Key, Signal]:
        """Those to take rows of."""
        found = signals(plan.features, plan.weights if self.inputs else {})
        return {key: signal for key, signal in found.items() if signal in plan.layouts}

    def replays(self, plan: Plan) -> bool:
        """Whether ops will be run again, for which a tape must keep all its values."""
        has_loops = self.loops and any(site.states for site in plan.features.values())
        return has_loops or (self.gradients and isinstance(plan.logits, int))


class Assembly:
    """Holds no node, so that each chunk's tape can go before the next one is recorded."""

    def __init__(
        self, plan: Plan, nodes: Sequence[Node], links: Links, probe: Probe, extras: Extras
    ) -> None:
        """From the first chunk."""
        self._plan, self._links, self._extras = plan, links, extras
        self._device = nodes[next(iter(plan.features.values())).after.at].device
        self._samples, rows = probe.samples, most_rows(probe)
        self._collectors = {key: Collector(self._samples, rows) for key in extras.signals(plan)}
        #: What is computed for whole chunks, by the place of their first samples.
        self._computed: dict[Key, dict[int, Tensor]] = defaultdict(dict)
        self._chunks = 0
        self._no_gradients = None if extras.gradients else "none were taken"

    def add(
        self, plan: Plan, nodes: Sequence[Node], take: Callable[[Key, Signal], tuple[Choice, Taken]]
    ) -> None:
        if plan.depth != self._plan.depth:
            raise dependent(" (other samples take another path through it)")
        self._chunks, choice = self._chunks + 1, None
        for key, signal in self._extras.signals(plan).items():
            if collector := self._collectors.get(key):
                choice, (rows, means) = take(key, signal)
                means = None if means is None else self._here(means)
                collector.add(choice, self._here(rows), means)
        if choice is not None:
            self._add_derivatives(plan, nodes, choice.first, choice.samples)

    def _add_derivatives(self, plan: Plan, nodes: Sequence[Node], first: int, samples: int) -> None:
        for part, site in plan.features.items() if self._extras.loops else ():
            if site.states:
                self._computed[part, "radii"][first] = self._here(loop_radii(nodes, *site.states))
        self._no_gradients = self._no_gradients or self._why_no_gradients(plan, nodes, samples)
        if self._no_gradients or isinstance(plan.logits, str):
            return
        results = [site.outgoing[-1] for site in plan.weights.values()]
        try:
            gradients = output_gradients(nodes, nodes[plan.logits], results)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._no_gradients = f"the model cannot be differentiated ({error})"
            return
        for part, values in zip(plan.weights, gradients, strict=True):
            values = times(values, 1 / self._links[part].factor)
            self._computed[part, "gradients"][first] = self._here(values)

    @property
    def doubts(self) -> dict[str, str]:
        """What is uncertain about the feature sets' rows, by kind."""
        doubt = next(filter(None, (choice.doubt for choice in self._choices())), None)
        return {"mask": doubt} if doubt else {}

    @property
    def is_revised(self) -> bool:
        is_recurrent = any(site.matrix is not None for site in self._plan.weights.values())
        return is_recurrent or any(choice.is_remade for choice in self._choices())

    def _choices(self) -> list[Choice]:
        layers = (found for (_, use), found in self._collectors.items() if use == "after")
        return [choice for collector in layers for choice in collector.choices]

    def ladder(self, call: Call, outputs: Tensor, idle: Mapping[str, str]) -> Ladder:
        """The model's `outputs` serve where a chain's are not taken. `idle` are unused layers."""
        plan, inputs = self._plan, call.tensors[0]
        rungs = {part: rung for part in plan.features if (rung := self._rung(part))}
        lost = [part for part in plan.features if part not in rungs]
        if not rungs or any(plan.features[part].number for part in lost):
            raise dependent()
        links = {part: folded.link.to(self._device) for part, folded in self._links.items()}
        chain = [part for part, site in plan.weights.items() if site.number]
        named = {}
        for part, site in (item for item in plan.weights.items() if not item[1].number):
            rows = self._rows(part, "inputs", 1 / site.gain), self._rows(part, "gradients")
            named[part] = WeightLayer(links[part], site.role, *rows, site.is_convolution)
        seen = logits = None
        if chain:
            seen = self._rows(chain[0], "inputs")
            logits = self._rows(chain[-1], "outputs", self._links[chain[-1]].factor)
        own = inputs if self._extras.inputs and not chain else outputs.new_empty(0, 0)
        return Ladder(
            inputs,
            own if seen is None else seen,
            outputs if logits is None else logits,
            tuple(rung for part, rung in rungs.items() if plan.features[part].number),
            tuple(links[part] for part in chain),
            plan.reason,
            plan.notes,
            plan.shares_weights,
            plan.pools,
            {part: rung for part, rung in rungs.items() if not plan.features[part].number},
            named,
            {**idle, **plan.unmeasured, **dict.fromkeys(lost, MIXED_ROWS)},
            self._no_gradients,
            tuple(leaf for leaf in call.leaves if isinstance(leaf, Tensor)),
        )

    def _here(self, values: Tensor) -> Tensor:
        return values if values.device == self._device else values.to(self._device)

    def _rows(self, part: str, use: str, factor: float | Tensor = 1.0) -> Tensor | None:
        if collector := self._collectors.get((part, use)):
            factor = self._here(factor) if isinstance(factor, Tensor) else factor
            return times(collector.rows(), factor) if collector.is_whole else None
        pieces = self._computed.get((part, use), {})
        return joined([pieces[c] for c in sorted(pieces)]) if len(pieces) == self._chunks else None

    def _rung(self, part: str) -> Rung | None:
        site = self._plan.features[part]
        after = self._rows(part, "after", 1 / site.gain)
        before = after if site.before == site.after else self._rows(part, "before")
        if after is None or before is None:
            return None
        own = tuple(name for name, layer in self._plan.weights.items() if layer.op in site.own)
        collector = self._collectors[part, "after"]
        tokens = max(choice.layout.positions for choice in collector.choices)
        radii, positions = self._rows(part, "radii"), collector.positions() if tokens > 1 else None
        means = collector.means() if tokens > 1 else None
        rung = Rung(before, after, site.activation, tokens, site.tied, radii, site.name, site.kind)
        means = None if means is None else times(means, 1 / site.gain)
        rung = replace(rung, order=site.after.at, own_weights=own, is_output=site.is_output)
        return replace(rung, positions=positions, means=means)

    def _why_no_gradients(self, plan: Plan, nodes: Sequence[Node], samples: int) -> str | None:
        """Why the tangent kernel cannot be had from the gradients of the named weight layers."""
        if isinstance(plan.logits, str):
            return plan.logits
        layouts = [plan.layouts.get(site.incoming[0]) for site in plan.weights.values()]
        if any(layout is None or layout.positions > 1 for layout in layouts):
            return "a weight is used more than once for each sample, at every position"
        logits = nodes[plan.logits]
        if logits.shape[0] != samples or any(o and o.rows is not None for o in layouts):
            return "the model does not list the samples first, and in their order"
        outputs = logits.size // samples
        neurons = sum(len(folded.link.matrix) for folded in self._links.values())
        if outputs * neurons * self._samples > _MOST_GRADIENTS:
            return f"{outputs} outputs on {self._samples} rows would take over 1 GB of gradients"
        return None
