"""Module and probe in, checked `Ladder` out: record a tape, plan its layers, take their values."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning.ladder import Ladder, Link
from nhl_lightning.ladder.checks import Check, settle
from nhl_lightning.ladder.parameters import LayerParameters
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.guarded import guarded
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.probe.probe import Batch, as_probe
from nhl_lightning.reader.graph.graph import Graph
from nhl_lightning.reader.graph.rows import Rows
from nhl_lightning.reader.graph.stored import embeddings
from nhl_lightning.reader.layers.find import outputs_of
from nhl_lightning.reader.layers.layouts import Layouts
from nhl_lightning.reader.layers.plan import dependent
from nhl_lightning.reader.passes import Pass, Passes
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.tape import record
from nhl_lightning.reader.values.assembly import Assembly, Extras
from nhl_lightning.reader.values.checks import check_inputs, check_layers, check_samples, few_of
from nhl_lightning.reader.values.links import Links, fold
from nhl_lightning.reader.values.replay import extend_chain

#: What a model raises when it is given rows that it cannot take.
_REFUSALS = (AssertionError, IndexError, RuntimeError, ValueError)
_FEW_SAMPLES = 4
_IDLE = "the call does not use it in eval mode"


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
    #: The probe's call, or its first chunk, as the model lays it out.
    call: Call
    #: What is uncertain about the numbers, by kind.
    doubts: dict[str, str]
    #: Whether the links and the samples' independence were checked on this very pass.
    verified: bool
    #: Whether it has recurrent layers or masks of its own, which format 2 holds other rows for.
    is_revised: bool


def read_ladder(module: Model, inputs: Any, *, mask: str | None = None) -> Ladder:
    """Read any callable on some inputs, and return a detached snapshot.

    `inputs` is one array, a tuple of arguments or a dict of keywords. `mask` names the argument
    that marks the unpadded positions, where neither its name nor its use tells. The model runs in
    eval mode and is left as it was. Raises `LadderError`, with the cause, if it has no hidden
    layer or its rows depend on each other.

    >>> from torch import nn
    >>> mlp = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> read_ladder(mlp, torch.randn(5, 3))
    Ladder(rows=5, layers=[8 tanh], reason=None)
    """
    extras = Extras(loops=True, gradients=True)
    reading = read(module, as_probe(inputs, mask=mask), extras, finds_samples=True)
    ladder = reading.ladder.without(settle(reading.checks).failed)
    with torch.no_grad():
        named = ladder.named_weights.items()
        return replace(
            ladder,
            notes=(*ladder.notes, *reading.doubts.values()),
            probe=ladder.probe.clone(),
            arguments=tuple(tensor.clone() for tensor in ladder.arguments),
            links=tuple(map(Link.copied, ladder.links)),
            named_weights={part: replace(w, link=w.link.copied()) for part, w in named},
        )


def read(
    model: Model,
    inputs: Any,
    extras: Extras = Extras(),  # noqa: B008
    *,
    differentiable: bool = False,
    trained: Container[Tensor] | None = None,
    around: Sequence[nn.Module] = (),
    verify: bool = True,
    finds_samples: bool = False,
) -> Reading:
    """Read a model on a `Probe`, or on what `read_ladder` takes, without copying its weights.

    `differentiable` connects the links to the model's parameters. `trained` holds the weights that
    are being trained, if that is known. `around` lists further modules to leave as they were.
    Without `verify`, ops that were checked on this probe before are not checked again.
    `finds_samples` does the work of `laid_out`, for a probe of one chunk and only where needed.
    """
    probe = as_probe(inputs)
    with guarded(model, probe.chunks[0], around) as modules:
        passes = Passes(model, modules, probe, extras, differentiable, trained, verify)
        return _read(passes, finds_samples)


def _read(passes: Passes, finds_samples: bool) -> Reading:
    probe, modules = passes.probe, passes.modules
    # The layers are found on one chunk, which should have several samples and positions.
    starts = accumulate((chunk.samples for chunk in probe.chunks), initial=0)
    chunks = dict(zip(probe.chunks, starts, strict=False))
    call = max(chunks, key=lambda chunk: (chunk.samples > 1, chunk.bytes))
    one = passes.run(call, chunks.pop(call))
    plan, tape = one.plan, one.tape
    found = _laid_out(passes.model, modules, call) if finds_samples and plan.mixes else call
    if found.axes != call.axes:
        return _read(replace(passes, probe=replace(probe, batches=(Batch(found),))), False)

    links = _links(passes, one)
    checks, verified = _checked(passes, one, links, alone=call)
    whole = (probe.batches[0].call if len(probe.batches) == 1 else call).placed(modules)
    outputs = tape.outputs[0].value.detach()
    if not passes.extras.inputs and outputs.shape[:-1] != (call.samples,):
        outputs = outputs.new_empty(0, 0)
    is_one_tensor = chunks and whole.samples == probe.samples and len(whole.tensors) == 1
    if is_one_tensor and extend_chain(plan, tape.nodes, whole.tensors[0]):
        chunks, one.first = {}, 0
        checks += check_inputs(plan, tape) if verified else []
    used = [node.stored for node in tape.nodes if node.stored is not None]
    tables, doubts = embeddings(tape.nodes), tape.doubts
    assembly = Assembly(plan, tape.nodes, links, probe, passes.extras)
    assembly.add(plan, tape.nodes, one.take)
    # Each tape goes before the next is recorded.
    del one, tape
    for chunk, start in chunks.items():
        further = passes.run(chunk, start)
        more, is_fresh = _checked(passes, further)
        checks, verified = checks + more, verified and is_fresh
        assembly.add(further.plan, further.tape.nodes, further.take)
        del further

    idle = dict.fromkeys(modules.idle_layers(set(used), passes.trained), _IDLE)
    ladder = assembly.ladder(whole, outputs, idle)
    parameters = {part: folded.parameters for part, folded in links.items()}
    whole, doubts = replace(whole, turns_outputs=plan.turns_outputs), doubts | assembly.doubts
    is_revised = assembly.is_revised
    return Reading(ladder, checks, parameters, used, tables, whole, doubts, verified, is_revised)


def _links(passes: Passes, one: Pass) -> Links:
    with torch.set_grad_enabled(passes.differentiable):
        return {part: fold(site, one.tape.nodes) for part, site in one.plan.weights.items()}


def _checked(
    passes: Passes, one: Pass, links: Links | None = None, alone: Call | None = None
) -> tuple[list[Check], bool]:
    """A pass's checks, and whether they are its own. A few samples of `alone` are run again."""
    known, plan, tape = one.known, one.plan, one.tape
    if known.checks is not None and not passes.verify:
        known.checks = [check for check in known.checks if not check.has_passed]
        return list(known.checks), False
    checks: list[Check] = []
    if alone is not None and not plan.is_independent:
        few = alone[few_of(alone.samples)]
        try:
            trial = passes.run(few, None)
        except torch.OutOfMemoryError:
            raise
        except _REFUSALS as error:
            raise dependent(f" ({few.samples} samples alone gave: {error})") from error
        checks += check_samples(plan, tape, trial.plan, trial.tape)
    checks += check_inputs(plan, tape)
    known.checks = checks + check_layers(plan, tape.nodes, links or _links(passes, one))
    return list(known.checks), True


def ops_of(model: Model, call: Call) -> list[Node]:
    """Every node that the outputs depend on, from one pass that leaves the model as it was."""
    with guarded(model, call) as modules:
        return ancestors(record(model, call, modules).outputs)


def laid_out(
    model: Model, call: Call, around: Sequence[nn.Module] = (), most: int = _FEW_SAMPLES
) -> Call:
    """A call that `Call.of` made, with the `axes` along which the model keeps samples apart.

    These may be second, as in torch's default layout, and an argument as long as the batch may be
    shared. Later calls of the same form get them from `laid_as`. `most` samples are run at once.
    """
    if len(call.leaves) == 1 and call.tensors[0].ndim < 2 + call.tensors[0].is_floating_point():
        return call
    with guarded(model, call, around) as modules:
        return _laid_out(model, modules, call, most)


def _laid_out(model: Model, modules: Modules, call: Call, most: int = _FEW_SAMPLES) -> Call:
    for other in map(call.with_axes, call.possible_axes()):
        # Fewer than all, since a model refuses that if a shared argument is cut with them.
        few = other[: max(2, min(most, _FEW_SAMPLES, other.samples - 1))]
        try:
            tape = record(model, few, modules)
            if not (rows := Rows(Graph(outputs_of(tape)), tape.arguments)).mixes:
                return replace(other, turns_outputs=Layouts(rows, tape.arguments, {}).is_turned)
        except torch.OutOfMemoryError:
            raise
        except _REFUSALS:
            continue
    return call
