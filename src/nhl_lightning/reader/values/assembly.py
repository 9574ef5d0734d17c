"""Build one ladder from the chunks of a probe, keeping only its rows of each."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nhl_lightning.ladder import Ladder, Rung, WeightLayer
from nhl_lightning.ladder.ladder import number_of, numbered_part
from nhl_lightning.ladder.link import times
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.layers.architecture import Architecture, Key
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.values.positions import Collector, Sampler, joined
from nhl_lightning.reader.values.replay import loop_radii, output_gradients
from nhl_lightning.reader.values.rows import MIXED_ROWS, dependent_rows

#: The most gradient values to hold for the tangent kernel: 1 GB in float32.
_MOST_GRADIENTS = 2**28


@dataclass(frozen=True)
class Extras:
    """What only some quantities need."""

    #: What each weight layer reads, and a chain's outputs.
    inputs: bool = True
    #: The spectral radii of weight-tied loops.
    loops: bool = False
    #: The outputs' gradients, outside a chain.
    gradients: bool = False


class Assembly:
    """Holds no node, so that each chunk's tape can go before the next one is recorded."""

    def __init__(
        self,
        found: Architecture,
        by_position: dict[Key, bool],
        samples: tuple[int, int],
        sampler: Callable[[], Sampler],
        extras: Extras,
    ) -> None:
        """`samples` counts those of the first chunk, and those of the whole probe."""
        self._by_position, self._extras = by_position, extras
        self._device = device = next(iter(found.hidden.values())).after.node.value.device
        signals = found.signals(extras.inputs)
        keys = [key for key in signals if key in by_position]
        self._collectors: dict[Key, Collector] = {}
        if any(signals[key].rows > samples[0] for key in keys):
            self._collectors = {k: Collector(sampler(), device, k[1] == "after") for k in keys}
        #: By chunk: rows where each sample has just one, and what is computed for whole chunks.
        self._plain: dict[Key, dict[int, Tensor]] = defaultdict(dict)
        self._chunks, self._numbering, self._reordered = 0, found.numbering, found.reordered
        self._no_gradients = (
            _no_gradients(found, samples) if extras.gradients else "none were taken"
        )
        parts = {wired.op: part for part, wired in found.weights.items()}
        parts |= {wired.op: numbered_part(n) for n, wired in enumerate(found.chain, 1)}
        nothing = torch.empty(0, 0, device=device)
        self._gains = {part: layer.gain for part, layer in found.hidden.items()}
        self._rungs = {
            part: Rung(
                nothing,
                nothing,
                layer.activation,
                tied=layer.tied,
                name=layer.name,
                kind=layer.kind,
                order=layer.after.node.order,
                own_weights=tuple(parts[op] for op in layer.own if op in parts),
            )
            for part, layer in found.hidden.items()
        }
        self._weights = {
            part: WeightLayer(
                wired.link.to(device), wired.role, is_convolution=wired.op.name in ops.CONVOLUTIONS
            )
            for part, wired in found.weights.items()
        }
        links = tuple(wired.link.to(device) for wired in found.chain)
        self._ladder = Ladder(
            *(nothing, nothing, nothing, (), links, found.reason, tuple(found.notes)),
            shares_weights=found.shares_weights,
            pools_tokens=bool(self._collectors) and found.output_rows <= samples[0],
            unmeasured=found.unmeasured,
        )

    def add(self, chunk: int, found: Architecture, samples: int) -> None:
        if found.numbering != self._numbering:
            raise dependent_rows(" (other samples take another path through it)")
        self._chunks += 1
        for key, signal in found.signals(self._extras.inputs).items():
            if key in self._by_position and signal.rows % samples == 0:
                self._add_rows(chunk, found, key, signal, samples)
        for part, layer in found.hidden.items() if self._extras.loops else ():
            if layer.states:
                self._plain[part, "radii"][chunk] = loop_radii(*layer.states).to(self._device)
        if self._no_gradients is None and isinstance(found.logits, Node):
            self._add_gradients(chunk, found, found.logits)

    @property
    def doubts(self) -> dict[str, str]:
        """What is uncertain about the feature sets' rows, by kind."""
        layers = {part: c for (part, use), c in self._collectors.items() if use == "after"}
        doubt = next((c.doubt for c in layers.values() if c.doubt), None)
        moved = [p for p, c in layers.items() if c.has_mask and p in self._reordered.since_inputs]
        if moved and not doubt:
            doubt = (
                f"The model reorders its positions before `{'`, `'.join(moved)}`, and the mask is "
                "applied there in the inputs' order. If the padding moves too, those layers' "
                "numbers are wrong: use a probe without padding."
            )
        return {"mask": doubt} if doubt else {}

    def ladder(self) -> Ladder:
        rungs = {part: self._rung(part) for part in self._rungs}
        lost = [part for part, rung in rungs.items() if rung is None]
        if any(number_of(part) is not None for part in lost) or len(lost) == len(rungs):
            raise dependent_rows()
        kept = {part: rung for part, rung in rungs.items() if rung is not None}
        weights = {
            part: replace(
                w, inputs=self._rows(part, "inputs"), gradients=self._rows(part, "gradients")
            )
            for part, w in self._weights.items()
        }
        inputs, outputs = (self._rows("", use) for use in ("inputs", "outputs"))
        return replace(
            self._ladder,
            inputs=self._ladder.inputs if inputs is None else inputs,
            outputs=self._ladder.outputs if outputs is None else outputs,
            rungs=tuple(rung for part, rung in kept.items() if number_of(part) is not None),
            named_rungs={part: rung for part, rung in kept.items() if number_of(part) is None},
            named_weights=weights,
            unmeasured={**self._ladder.unmeasured, **dict.fromkeys(lost, MIXED_ROWS)},
            no_gradients=self._no_gradients,
        )

    def _add_gradients(self, chunk: int, found: Architecture, logits: Node) -> None:
        try:
            gradients = output_gradients(logits, [wired.result for wired in found.weights.values()])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._no_gradients = f"the model cannot be differentiated ({error})"
            return
        for (part, wired), values in zip(found.weights.items(), gradients, strict=True):
            self._plain[part, "gradients"][chunk] = times(values, 1 / wired.folded.factor).to(
                self._device
            )

    def _add_rows(
        self, chunk: int, found: Architecture, key: Key, signal: Signal, samples: int
    ) -> None:
        part, use = key
        if self._collectors:
            values = signal.by_sample(samples, self._by_position[key])
        else:
            values = signal.features()
        if use == "outputs":
            values = found.chain[-1].outputs(values)
        elif use == "inputs" and part:
            values = found.weights[part].inputs(values)
        elif use == "after" and self._gains[part] != 1:
            values = values / self._gains[part]
        if self._collectors:
            foreign = found.foreign.get(signal.node, frozenset())
            self._collectors[key].add(chunk, values, signal.grid(samples), foreign)
        elif len(values) == samples:
            self._plain[key][chunk] = values.to(self._device)

    def _rows(self, part: str, use: str) -> Tensor | None:
        if collector := self._collectors.get((part, use)):
            return collector.rows() if collector.is_whole else None
        pieces = self._plain.get((part, use), {})
        return joined([pieces[c] for c in sorted(pieces)]) if len(pieces) == self._chunks else None

    def _rung(self, part: str) -> Rung | None:
        if (after := self._rows(part, "after")) is None:
            return None
        before = self._rows(part, "before")
        rung = replace(
            self._rungs[part],
            preactivations=after if before is None else before,
            activations=after,
            radii=self._rows(part, "radii"),
        )
        if (collector := self._collectors.get((part, "after"))) is None:
            return rung
        positions = collector.positions(part in self._reordered.before_outputs)
        if (tokens := max(length for _, length in positions.runs)) == 1:
            return rung
        return replace(rung, tokens=tokens, positions=positions, means=collector.means())


def _no_gradients(found: Architecture, samples: tuple[int, int]) -> str | None:
    """Why the tangent kernel cannot be had from the gradients of the named weight layers."""
    if not isinstance(found.logits, Node):
        return found.logits or "the model is a chain"
    if any(wired.result.rows != samples[0] for wired in found.weights.values()):
        return "a weight is used more than once for each sample, at every position"
    if found.logits.shape[0] != samples[0]:
        return "the outputs do not list the samples first"
    outputs = found.logits.value.numel() // samples[0]
    neurons = sum(len(wired.link.matrix) for wired in found.weights.values())
    if outputs * neurons * samples[1] > _MOST_GRADIENTS:
        return f"{outputs} outputs on {samples[1]} rows would take over 1 GB of gradients"
    return None
