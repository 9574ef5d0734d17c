"""A `State` in a checkpoint: host tensors and builtins, which load with `weights_only=True`."""

import zlib
from collections import namedtuple
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from torch import Tensor

from nhl_lightning.ladder import Link, WeightLayer
from nhl_lightning.ladder.ladder import Layer, number_of, numbered_part
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.results import Results
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.results import Latest
from nhl_lightning.tracker.state import State
from nhl_lightning.tracker.subject import Training
from nhl_lightning.tracker.weights import StartingWeights

#: Raise this with any change to the saved form, and convert the older forms in `upgraded`.
VERSION = 2

_PLAIN = ("path", "wanted", "full", "picture_step", "step", "arguments")
_SAMPLING = ("rows", "batch_size", "mask", "first_rows")


def saved(state: State, *, with_probe: bool = True) -> dict[str, Any]:
    """A copy. Without the probe it also lacks all starting values, and keeps the results."""
    if not with_probe:
        state = State(state.results, step=state.step)
    form = {"version": VERSION, **state.results.saved(), **_saved_probe(state.probe)}
    form |= {key: deepcopy(getattr(state, key)) for key in _PLAIN}
    form["training"] = deepcopy(state.training._asdict())
    weights, unmoved = state.start_weights, state.unmoved
    form["start_weights"] = weights and {name: _copy(v) for name, v in weights.values.items()}
    form["unmoved"] = unmoved and {part: _copy(sums) for part, sums in unmoved.items()}
    form["baseline"] = state.baseline and _saved_baseline(state.baseline.mapped(_copy))
    return form


def restored(form: Mapping[str, Any], name: str, speaker: str) -> State:
    """Its tensors are those of `form`, and are never written to."""
    form = upgraded(form)
    weights = form["start_weights"]
    return State(
        Results.from_saved(deepcopy(results_in(form)), name, speaker),
        training=Training(**form["training"]),
        probe=_restored_probe(form),
        start_weights=None if weights is None else StartingWeights(weights),
        baseline=form["baseline"] and _restored_baseline(form["baseline"]),
        unmoved=form["unmoved"],
        **{key: deepcopy(form[key]) for key in _PLAIN},
    )


def results_in(form: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("history", "notices", "start_step", "setup", "latest", "seconds")
    return {key: form[key] for key in keys}


def upgraded(form: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any released format as the present one."""
    if (version := form.get("version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"The checkpoint's monitor state has format {version}, and this release reads up "
            f"to {VERSION}. Upgrade nhl_lightning, or give the monitor another `name`."
        )
    return _from_format_1(form) if version == 1 else form


def checksum(tensors: Iterable[Tensor | None]) -> int:
    """Of the values alone, whatever their shape, type and device."""
    total = 0
    for tensor in (tensor for tensor in tensors if tensor is not None):
        total = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, total)
    return total


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had one input tensor, numbered layers, a thinned history and the first positions."""
    results = Results.empty("", "")
    for step, point in zip(old["history"]["steps"], old["history"]["points"], strict=True):
        results.add(step, point, Latest())
    watched = f"{literal(old['path'])}, as in the checkpoint" if old["path"] else ""
    results.describe(watched=watched, distances=old["distances"])
    results.begin_at(old["start_step"])
    inputs, baseline = old["inputs"], old["baseline"]
    sampling: dict[str, Any] = {"rows": 256, "batch_size": 1 if inputs is None else len(inputs)}
    if baseline is not None:
        sampling |= {"rows": max(rows for rows, _ in baseline["shapes"]), "first_rows": True}
        layers = {number: [*values, None] for number, values in baseline["layers"].items()}
        baseline = {**baseline, "layers": layers, "weights": {}}
    arguments: dict[str, Any] = {
        "inputs": checksum([inputs]),
        "targets": checksum([old["targets"]]),
    }
    if baseline is not None and len(baseline["layers"]) == len(baseline["shapes"]):
        arguments["layers"] = None
    added = {
        "training": Training()._asdict(),
        "unmoved": None,
        "sampling": sampling,
        "arguments": arguments,
    }
    changed = {
        "version": 2,
        "baseline": baseline,
        "step": results.history.last_step or old["start_step"],
    }
    return {**old, **results.saved(), "notices": old["notices"], **added, **changed}


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _saved_probe(probe: Probe | None) -> dict[str, Any]:
    """One batch of one tensor is saved as that tensor; anything else as a list of batches."""
    if probe is None:
        return {"inputs": None, "targets": None, "sampling": {}}
    inputs: Any = [
        {
            "args": _encoded(call.args),
            "kwargs": _encoded(call.kwargs),
            "per_sample": call.per_sample,
            "on_host": call.on_host,
        }
        for call, _ in probe.batches
    ]
    targets: Any = [_copy(batch.targets) for batch in probe.batches]
    call = probe.batches[0].call
    is_plain = len(call.leaves) == 1 and call.args and call.args[0] is call.leaves[0]
    if len(inputs) == 1 and is_plain and not call.on_host:
        inputs, targets = inputs[0]["args"][0], targets[0]
    sampling = {key: getattr(probe, key) for key in _SAMPLING}
    return {"inputs": inputs, "targets": targets, "sampling": sampling}


def _restored_probe(form: Mapping[str, Any]) -> Probe | None:
    inputs, targets = form["inputs"], form["targets"]
    if inputs is None:
        return None
    if isinstance(inputs, Tensor):
        return Probe((Batch(Call.of((inputs,), {}), targets),), **form["sampling"])
    calls = (
        Call(_decoded(call["args"]), _decoded(call["kwargs"]), call["per_sample"], call["on_host"])
        for call in inputs
    )
    return Probe(tuple(map(Batch, calls, targets)), **form["sampling"])


def _encoded(value: Any) -> Any:
    """A dict is saved under "items", and a named tuple, whose class would not load, as "fields"."""
    if isinstance(value, Mapping):
        return {"items": {key: _encoded(item) for key, item in value.items()}}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"fields": {key: _encoded(item) for key, item in value._asdict().items()}}
    if type(value) in (tuple, list):
        return type(value)(map(_encoded, value))
    return _copy(value)


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, items),) = value.items()
        items = {key: _decoded(item) for key, item in items.items()}
        return items if kind == "items" else _named_tuple(tuple(items))(*items.values())
    return type(value)(map(_decoded, value)) if type(value) in (tuple, list) else value


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Arguments", fields)


def _saved_baseline(baseline: Baseline) -> dict[str, Any]:
    layers = {
        number_of(part) or part: [layer.preactivations, layer.activations, layer.means]
        for part, layer in baseline.layers.items()
    }
    weights = {
        part: [layer.link.matrix, layer.link.bias, layer.role, layer.inputs]
        for part, layer in baseline.weights.items()
    }
    shapes = deepcopy(baseline.shapes)
    return {"shapes": shapes, "layers": layers, "tangent": baseline.tangent, "weights": weights}


def _restored_baseline(form: Mapping[str, Any]) -> Baseline:
    layers = {
        numbered_part(key) if isinstance(key, int) else key: Layer(before, after, means=means)
        for key, (before, after, means) in form["layers"].items()
    }
    weights = {
        part: WeightLayer(Link(matrix, bias), role, inputs)
        for part, (matrix, bias, role, inputs) in form["weights"].items()
    }
    return Baseline(form["shapes"], layers, form["tangent"], weights)
