"""A run as host tensors and builtins, which load with `weights_only=True`.

The *pieces* are its parts that hold the user's data, or values computed on it. The saved form
always lists their digests, and holds the pieces themselves only on request.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nhl_lightning.ladder import Link, WeightLayer
from nhl_lightning.ladder.ladder import Layer, number_of, numbered_part
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.results import Results
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.migrations import VERSION, upgraded
from nhl_lightning.tracker.phases import Filling, Measuring, Phase, Searching, Watched
from nhl_lightning.tracker.saved_probes import (
    UnsavableError,
    host_copy,
    plain,
    restored_probe,
    saved_probe,
)
from nhl_lightning.tracker.start import Start
from nhl_lightning.tracker.subject import Training
from nhl_lightning.tracker.weights import StartingWeights

Form = dict[str, Any]
#: From a piece's name and digest to its form, or to None if it is nowhere to be found.
Finder = Callable[[str, str], Form | None]

#: The run's own fields, which are builtins.
OWN = ("step", "picture_step", "checked_step", "arguments")
KERNELS = "kernels-"
#: No piece is ever changed, so each is hashed once.
_DIGESTS = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Piece:
    name: str
    value: Any

    def form(self) -> Form:
        """A copy."""
        if self.name.startswith(KERNELS):
            return {self.name: self.value}
        return _CODECS[self.name][0](self.value)

    @property
    def digest(self) -> str:
        """Empty if the piece holds an object that a checkpoint cannot."""
        # A step's kernels are made together, and a tuple has no weak references.
        key = next(iter(self.value[0].values())) if self.name.startswith(KERNELS) else self.value
        if key not in _DIGESTS:
            _DIGESTS[key] = ""
            with suppress(UnsavableError):
                _DIGESTS[key] = digest_of(self.form())
        return str(_DIGESTS[key])


def pieces(results: Results, phase: Phase) -> list[Piece]:
    values: dict[str, Any] = {"weights": phase.weights}
    if not isinstance(phase, Searching):
        values |= {"rows": phase.probe, "held-out": phase.held_out.probe and phase.held_out}
        values["start"] = phase.start if isinstance(phase, Measuring) else None
    history = results.history
    values |= {f"{KERNELS}{s}": (own, history.row_targets) for s, own in history.kept.items()}
    return [Piece(name, value) for name, value in values.items() if value is not None]


def saved(results: Results, phase: Phase, own: Form, with_data: bool) -> Form:
    found = pieces(results, phase)
    form: Form = {"version": VERSION, **results.saved(), **own, "path": None, "wanted": None}
    form["pieces"] = {piece.name: piece.digest for piece in found}
    if not isinstance(phase, Searching):
        watched, held_out = phase.watched, phase.held_out
        form |= vars(watched) | {"training": watched.training._asdict()}
        form["wanted"] = phase.wanted if isinstance(phase, Filling) else None
        form |= {"awaits_held_out": held_out.is_awaited, "no_held_out": held_out.reason}
    form = dict(plain(form))
    form["holds"] = [piece.name for piece in found if with_data and piece.digest]
    for piece in found:
        form |= piece.form() if piece.name in form["holds"] else {}
    return form


def restored(
    form: Mapping[str, Any], name: str, speaker: str, known: Mapping[str, Piece], find: Finder
) -> tuple[Results, Phase, Form]:
    """Its tensors are those of `form`, and are never written to."""
    form = upgraded(form)
    results, values = Results.from_saved(form, name, speaker), {}
    for piece, digest in form["pieces"].items():
        if digest and digest in known:
            values[piece] = known[digest].value
        elif (source := form if piece in form["holds"] else find(piece, digest)) is not None:
            is_kernels = piece.startswith(KERNELS)
            values[piece] = source[piece] if is_kernels else _CODECS[piece][1](source)
    lost = form["pieces"].keys() - values.keys()
    own = deepcopy({key: form[key] for key in OWN})
    if any(not piece.startswith(KERNELS) for piece in lost):
        return results, Searching(loss=_LOST), own
    for piece in filter(lambda piece: piece.startswith(KERNELS), values):
        step, history = int(piece.removeprefix(KERNELS)), results.history
        history.kept[step], history.row_targets = values[piece]
    if lost:
        results.notices.give("kernels", f"The files of {len(lost)} steps' kept kernels are gone.")
    return results, _phase(form, values), own


_LOST = "The checkpoint's probe was not saved, or its probe files are missing or damaged"


def _phase(form: Mapping[str, Any], values: Form) -> Phase:
    weights = values.get("weights")
    if "rows" not in values:
        return Searching(weights)
    training = Training(**deepcopy(form["training"]))
    watched = Watched(form["path"], training, deepcopy(form["layout"]), form["is_supervised"])
    held_out, status = values.get("held-out"), (form["awaits_held_out"], form["no_held_out"])
    if held_out is None or (held_out.is_awaited, held_out.reason) != status:
        held_out = replace(held_out or HeldOut(), is_awaited=status[0], reason=status[1])
    if form["wanted"] is not None:
        return Filling(watched, values["rows"], form["wanted"], weights, held_out)
    return Measuring(watched, values["rows"], values.get("start"), weights, held_out)


def digest_of(form: Any) -> str:
    """Of the contents, and so the same whichever release of torch writes the file."""
    digest = hashlib.sha256()
    for chunk in _chunks(form):
        digest.update(chunk)
    return digest.hexdigest()[:32]


def _chunks(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    elif isinstance(value, dict | list | tuple):
        yield f"[{len(value)}".encode()
        for item in value.items() if isinstance(value, dict) else value:
            yield from _chunks(item)
    else:
        yield f"{value!r},".encode()


def _saved_weights(weights: StartingWeights) -> Form:
    values = {str(name): host_copy(value) for name, value in weights.values.items()}
    return {"start_weights": values, "start_counters": dict(weights.counters)}


def _restored_weights(form: Mapping[str, Any]) -> StartingWeights:
    return StartingWeights(form["start_weights"], form["start_counters"])


def _saved_held_out(held_out: HeldOut) -> Form:
    assert held_out.probe is not None
    return {"held_out": saved_probe(held_out.probe), "held_out_errors": plain(held_out.errors)}


def _restored_held_out(form: Mapping[str, Any]) -> HeldOut:
    return HeldOut(restored_probe(form["held_out"]), form["held_out_errors"])


def _saved_start(start: Start) -> Form:
    start = start.mapped(host_copy)
    layers = {
        number_of(part) or str(part): [layer.preactivations, layer.activations, layer.means]
        for part, layer in start.baseline.layers.items()
    }
    weights = {
        str(part): [layer.link.matrix, layer.link.bias, layer.role, layer.inputs]
        for part, layer in start.baseline.weights.items()
    }
    baseline = {"shapes": deepcopy(start.baseline.shapes), "layers": layers, "weights": weights}
    return {
        "baseline": baseline | {"tangent": start.baseline.tangent},
        "unmoved": plain(start.checksums),
        "start": plain([start.widths, start.matrices, start.spread]),
    }


def _restored_start(form: Mapping[str, Any]) -> Start:
    baseline = form["baseline"]
    layers = {
        numbered_part(key) if isinstance(key, int) else key: Layer(before, after, means=means)
        for key, (before, after, means) in baseline["layers"].items()
    }
    weights = {
        part: WeightLayer(Link(matrix, bias), role, inputs)
        for part, (matrix, bias, role, inputs) in baseline["weights"].items()
    }
    found = Baseline(baseline["shapes"], layers, baseline["tangent"], weights)
    return Start(found, form["unmoved"], *form["start"])


_CODECS: dict[str, tuple[Callable[[Any], Form], Callable[[Mapping[str, Any]], Any]]] = {
    "rows": (saved_probe, restored_probe),
    "weights": (_saved_weights, _restored_weights),
    "start": (_saved_start, _restored_start),
    "held-out": (_saved_held_out, _restored_held_out),
}
