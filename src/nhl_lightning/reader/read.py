"""Module and probe in, checked `Ladder` out."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning._compat.modules import is_sharded
from nhl_lightning.ladder import Ladder, LadderError, Link
from nhl_lightning.ladder.ladder import numbered_part
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.guard import undisturbed
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.probe.probe import Probe, as_probe
from nhl_lightning.reader.graph.stored import LayerParameters
from nhl_lightning.reader.layers.architecture import Architecture, Key
from nhl_lightning.reader.layers.inspection import refresh
from nhl_lightning.reader.layers.memory import Memory
from nhl_lightning.reader.record.tape import Tape, record
from nhl_lightning.reader.values.assembly import Assembly, Extras
from nhl_lightning.reader.values.checks import Check, check_architecture, check_inputs, settle
from nhl_lightning.reader.values.positions import Sampler
from nhl_lightning.reader.values.replay import extend_chain
from nhl_lightning.reader.values.rows import Layout, check_rows


@dataclass
class Reading:
    """A ladder whose links are views of the model's weights, to be used before these change."""

    ladder: Ladder
    #: To be passed to `settle` before any result is used.
    checks: list[Check]
    #: Where each weight layer is stored, by part.
    parameters: dict[str, LayerParameters]
    #: Every tensor of the model that the pass used, and the embedding tables among them.
    used: list[Tensor]
    embeddings: set[Tensor]
    #: What is uncertain about the rows, by kind.
    doubts: dict[str, str] = field(default_factory=dict)


#: Makes a reading of a ladder and the doubts about its rows.
_Describer = Callable[[Ladder, dict[str, str]], Reading]
_IDLE = "the call does not use it in eval mode"


def read_ladder(module: Model, inputs: Any, *, mask: str | None = None) -> Ladder:
    """Read any callable on some inputs, and return a detached snapshot.

    `inputs` is one array, a tuple of arguments or a dict of keywords. `mask` names the argument
    that marks the unpadded positions, if its name is not a usual one. The model runs in eval mode
    and is left as it was. Raises `LadderError`, with the cause, if it has no hidden layer or its
    rows depend on each other.

    >>> from torch import nn
    >>> mlp = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> read_ladder(mlp, torch.randn(5, 3))
    Ladder(rows=5, layers=[8 tanh], reason=None)
    """
    reading = read(module, as_probe(inputs, mask=mask), Extras(loops=True, gradients=True))
    ladder = reading.ladder.without(settle(reading.checks).failed)
    ladder = replace(ladder, notes=(*ladder.notes, *reading.doubts.values()))
    with torch.no_grad():
        named = ladder.named_weights.items()
        return replace(
            ladder,
            probe=ladder.probe.clone(),
            arguments=tuple(tensor.clone() for tensor in ladder.arguments),
            links=tuple(map(copied, ladder.links)),
            named_weights={part: replace(w, link=copied(w.link)) for part, w in named},
        )


def copied(link: Link) -> Link:
    """A link that no longer follows the model."""
    bias = None if link.bias is None else link.bias.detach().clone()
    return Link(link.weight.detach(), bias, bias_lr=link.bias_lr, name=link.name)


def read(
    model: Model,
    inputs: Any,
    extras: Extras = Extras(),  # noqa: B008
    *,
    differentiable: bool = False,
    trained: Container[Tensor] | None = None,
    around: Sequence[nn.Module] = (),
) -> Reading:
    """Read a model on a `Probe`, or on what `read_ladder` takes, without copying its weights.

    `differentiable` connects the links to the model's parameters. `trained` holds the weights that
    are being trained, if that is known. `around` lists further modules to leave as they were.
    """
    if not callable(model):
        raise TypeError(f"`module` is a {type(model).__name__}. Pass a module or a function.")
    modules = Modules(model)
    if modules.has_lazy_layers:
        raise LadderError("The model has lazy layers with no weights yet. Call it once first.")
    if any(map(is_sharded, modules.all)):
        raise LadderError("The model is sharded. Read it before sharding, or use NHLMonitor.")
    probe = as_probe(inputs)
    reader = _Reader(model, modules, probe, extras, differentiable, trained)
    devices = {tensor.device for tensor in (*modules.tensors, *probe.chunks[0].tensors)}
    with undisturbed(list(dict.fromkeys([*modules.all, *around])), devices):
        return reader.read()


@dataclass
class _Reader:
    model: Model
    modules: Modules
    probe: Probe
    extras: Extras
    differentiable: bool
    trained: Container[Tensor] | None

    def __post_init__(self) -> None:
        self._checks: list[Check] = []
        self._by_position: dict[Key, bool] = {}
        self._memory: Memory = self.probe.memo.setdefault("architectures", Memory())
        self._memory.begin_reading()

    def read(self) -> Reading:
        chunks = self.probe.chunks
        # The layout is found on one chunk, which should have several samples and positions.
        first = max(range(len(chunks)), key=lambda i: (chunks[i].samples > 1, chunks[i].bytes))
        assembly, describe, is_done = self._read_first(first)
        for index, chunk in enumerate(() if is_done else chunks):
            if index != first:
                self._read_further(assembly, index, chunk)
        return describe(assembly.ladder(), assembly.doubts)

    def _inspect(self, call: Call) -> tuple[Tape, Architecture]:
        tape = record(self.model, call.placed(self.modules), self.modules.blocks, self.trained)
        with torch.set_grad_enabled(self.differentiable):
            refresh(tape, self.differentiable)
            return tape, self._memory.architecture(tape, self.modules).folded()

    def _read_first(self, index: int) -> tuple[Assembly, _Describer, bool]:
        """Also returns what makes a reading of the ladder, and whether that has all its rows."""
        probe, call = self.probe, self.probe.chunks[index]
        tape, found = self._inspect(call)
        self._by_position, self._checks = self._layout(tape, found, call)
        self._check(tape, found, call.samples)
        samples, is_done = call.samples, len(probe.chunks) == 1
        given = probe.batches[0].call.placed(self.modules) if len(probe.batches) == 1 else call
        if not is_done and given.samples == probe.samples and not tape.branches:
            is_done = len(given.tensors) == 1 and extend_chain(found, given.tensors[0])
            if is_done:
                index, samples = 0, probe.samples
                self._checks += check_inputs(found, tape.arguments)
        sampler = partial(Sampler.of, probe, self.model)
        if probe.mask is not None:
            sampler()
        counts = samples, probe.samples
        assembly = Assembly(found, self._by_position, counts, sampler, self.extras)
        assembly.add(index, found, samples)
        return assembly, self._describer(tape, found, given), is_done

    def _layout(self, tape: Tape, found: Architecture, call: Call) -> Layout:
        if found.rows_are_independent and not tape.branches:
            return Layout(dict.fromkeys(found.signals(True), False), [])
        inputs = self.extras.inputs or bool(found.chain)
        return check_rows(
            found, call, lambda some: self._inspect(some)[1], branches=tape.branches, inputs=inputs
        )

    def _read_further(self, assembly: Assembly, index: int, call: Call) -> None:
        tape, found = self._inspect(call)
        assembly.add(index, found, call.samples)
        self._check(tape, found, call.samples)

    def _check(self, tape: Tape, found: Architecture, samples: int) -> None:
        swapped = {s for key, s in found.signals(True).items() if self._by_position.get(key)}
        self._checks += check_inputs(found, tape.arguments)
        self._checks += check_architecture(found, swapped, samples)

    def _describer(self, tape: Tape, found: Architecture, call: Call) -> _Describer:
        """Takes what a reading needs from a tape, which is then let go."""
        fields: dict[str, Any] = {"probe": call.tensors[0]}
        fields["arguments"] = tuple(leaf for leaf in call.leaves if isinstance(leaf, Tensor))
        if not found.chain and self.extras.inputs:
            fields |= {"inputs": call.tensors[0], "outputs": tape.outputs[0].value.detach()}
        wired = found.weights | {numbered_part(n): w for n, w in enumerate(found.chain, 1)}
        parameters = {part: layer.folded.parameters for part, layer in wired.items()}
        used = [node.stored for node in tape.nodes if node.stored is not None]
        idle = dict.fromkeys(self.modules.idle_layers(set(used), self.trained), _IDLE)
        tables = tape.embeddings

        def describe(ladder: Ladder, doubts: dict[str, str]) -> Reading:
            ladder = replace(ladder, unmeasured={**idle, **ladder.unmeasured}, **fields)
            return Reading(ladder, self._checks, parameters, used, tables, doubts)

        return describe
