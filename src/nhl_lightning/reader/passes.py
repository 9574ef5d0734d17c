"""Record the chunks of a probe, and remember what cannot change from one reading to the next.

While a chunk's ops stay the same, so do its plan and its rows. No weight or feature is remembered:
each pass reads its scales afresh.
"""

from collections import deque
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.ladder.checks import Check
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.masks import Mask, masks_of, tensor_names
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.probe.probe import Probe
from nhl_lightning.reader.layers.find import outputs_of, plan_of
from nhl_lightning.reader.layers.plan import Layout, Plan, Signal
from nhl_lightning.reader.record.nodes import HALF, ancestors, evaluate, widen
from nhl_lightning.reader.record.tape import Needs, Tape, record
from nhl_lightning.reader.values.assembly import Extras, Key
from nhl_lightning.reader.values.sampling import Choice, Sampler, Taken


@dataclass
class Known:
    """About one chunk."""

    signature: Hashable
    plan: Plan
    #: The names of the call's `tensors`, and the masks among them.
    names: list[str]
    masks: dict[int, Mask]
    #: Whether the next pass will probably have these ops, and need no replay in float32.
    is_steady: bool
    #: By layout and number of samples.
    choices: dict[tuple[Layout, int], Choice] = field(default_factory=dict)
    #: Those of the last pass that was checked; None before the first.
    checks: list[Check] | None = None

    def fits(self, tape: Tape) -> bool:
        alike = (tape.nodes[at].value.equal(values) for at, values in self.plan.assumed.items())
        return self.signature == tape.signature and all(alike)


#: A plan follows from its signature, so repeated calls of `measure` and two probes can share it.
_RECENT: deque[Known] = deque(maxlen=4)


class _Memory(dict[Hashable, Known]):
    def __reduce__(self) -> tuple[Any, ...]:
        # ATen's ops cannot be pickled.
        return _Memory, ()


@dataclass
class Pass:
    probe: Probe
    tape: Tape
    known: Known
    #: The rows that were taken while the tape was recorded.
    taken: dict[Key, Taken]
    #: How many of the probe's samples come before this pass's.
    first: int

    @property
    def plan(self) -> Plan:
        return self.known.plan

    def take(self, key: Key, signal: Signal) -> tuple[Choice, Taken]:
        place = self.plan.layouts[signal], self.tape.arguments[0].shape[0]
        if (choice := self.known.choices.get(place)) is None:
            choice = self.known.choices[place] = self._sampler.choose(*place)
        if key not in self.taken:
            _tap(self.taken, choice, key, signal, self.tape.nodes[signal.at].value)
        return choice, self.taken.pop(key)

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.probe, self.first, self.tape, self.known.names, self.known.masks)


@dataclass
class Passes:
    """The arguments are those of `read`."""

    model: Model
    modules: Modules
    probe: Probe
    extras: Extras
    differentiable: bool
    trained: Container[Tensor] | None
    verify: bool

    def run(self, call: Call, first: int | None) -> Pass:
        """On the samples from `first` on, or with None on a few for a trial."""
        memory: _Memory = self.probe.memo.setdefault("plans", _Memory())
        known, taken = memory.get(first), dict[Key, Taken]()
        recorded = partial(record, self.model, call, self.modules, self.trained)
        if known and (needs := self._needs(known, call.samples, taken)):
            if known.fits(tape := recorded(needs=needs, checks_indices=False)):
                return Pass(self.probe, tape, known, taken, first or 0)
            del tape
        tape = recorded(checks_indices=known is None)
        signature, is_half = tape.signature, self._refresh(tape)
        if known and known.fits(tape):
            known.is_steady = not is_half
        else:
            names = tensor_names(call, self.model)
            masks = masks_of(call, names, self.probe.mask)
            alike = (other for other in (*memory.values(), *_RECENT) if other.masks == masks)
            if (plan := next((other.plan for other in alike if other.fits(tape)), None)) is None:
                plan = plan_of(tape, self.modules, masks)
                _RECENT.append(Known(signature, plan, names, masks, False))
            known = memory[first] = Known(signature, plan, names, masks, not (known or is_half))
        return Pass(self.probe, tape, known, {}, first or 0)

    def _needs(self, known: Known, samples: int, taken: dict[Key, Taken]) -> Needs | None:
        """What a pass with known ops must keep; None if that may be everything."""
        plan, is_ready = known.plan, known.is_steady and known.checks is not None
        if not is_ready or self.differentiable or self.extras.replays(plan):
            return None
        kept = set(plan.ends)
        taps: list[tuple[int, Callable[[Tensor], None]]] = []
        for key, signal in self.extras.signals(plan).items():
            choice = known.choices.get((layout := plan.layouts[signal], samples))
            if choice is None and layout.positions > 1:
                return None
            if self.verify or choice is None or choice.is_whole:
                kept.add(signal.at)
            else:
                taps.append((signal.at, partial(_tap, taken, choice, key, signal)))
        for site in plan.features.values() if self.verify else ():
            kept |= {site.before.at, site.after.at}
        for layer in plan.weights.values() if self.verify else ():
            kept.update(signal.at for signal in (*layer.incoming[:1], *layer.outgoing[-1:]))
        return Needs(kept, taps)

    def _refresh(self, tape: Tape) -> bool:
        """Evaluate a tape in half precision again, and say so; else its weights, if wanted."""
        if not self.differentiable and not any(node.dtype in HALF for node in tape.nodes):
            return False
        nodes = ancestors(outputs_of(tape))
        with torch.set_grad_enabled(self.differentiable):
            # Half precision would bury the deep layers' variation, and inflate a small drift.
            if is_half := any(node.dtype in HALF for node in nodes):
                tape.is_rounded = widen(nodes)
            for node in nodes if self.differentiable and not is_half else ():
                if node.parents and not node.varies:
                    node.hold(evaluate(node, {}))
        return is_half


def _tap(taken: dict[Key, Taken], choice: Choice, key: Key, signal: Signal, values: Tensor) -> None:
    # Other ops than those expected may have put anything here.
    size = choice.samples * choice.layout.positions * signal.axis.width
    if values.numel() == size and values.is_floating_point():
        taken[key] = choice.take(values, signal.axis, is_layer=key[1] == "after")
