"""A probe's calls as tensors and builtins, whatever containers their arguments came in."""

import sys
import zlib
from collections import defaultdict, deque, namedtuple
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import fields
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nhl_lightning.probe.call import Call
from nhl_lightning.probe.probe import Batch, Probe

_SAMPLING = ("rows", "batch_size", "mask", "first_rows")
_CONSTANTS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size)


class UnsavableError(TypeError):
    """A call holds an object that could not be loaded without running code."""


def host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def plain(value: Any) -> Any:
    """A copy of nested builtins, in which NumPy's scalars and strings have become Python's."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic) else host_copy(value)


def checksum(tensors: Iterable[Tensor | None]) -> int:
    """Of the values alone, whatever their shape, type and device."""
    total = 0
    for tensor in (tensor for tensor in tensors if tensor is not None):
        total = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, total)
    return total


def saved_probe(probe: Probe) -> dict[str, Any]:
    """One batch of one tensor is saved as that tensor; anything else as a list of batches."""
    calls = [batch.call for batch in probe.batches]
    inputs: Any = [{f.name: _encoded(getattr(c, f.name)) for f in fields(c)} for c in calls]
    targets: Any = [host_copy(batch.targets) for batch in probe.batches]
    first = calls[0].args[0] if len(calls) == 1 and calls[0].args else None
    if isinstance(first, Tensor) and _is_just(calls[0], first):
        inputs, targets = inputs[0]["args"][0], targets[0]
    sampling = plain({key: getattr(probe, key) for key in _SAMPLING})
    return {"inputs": inputs, "targets": targets, "sampling": sampling}


def restored_probe(form: Mapping[str, Any]) -> Probe:
    inputs, targets = form["inputs"], form["targets"]
    if isinstance(inputs, Tensor):
        return Probe((Batch(Call.of((inputs,), {}), targets),), **form["sampling"])
    calls = (Call(**{key: _decoded(value) for key, value in call.items()}) for call in inputs)
    return Probe(tuple(map(Batch, calls, targets)), **form["sampling"])


def _is_just(call: Call, tensor: Tensor) -> bool:
    usual = Call.of((tensor,), {})
    rest = (f.name for f in fields(call) if f.name not in ("args", "kwargs"))
    is_alone = len(call.args) == 1 and not call.kwargs
    return is_alone and all(getattr(call, name) == getattr(usual, name) for name in rest)


def _encoded(value: Any) -> Any:
    """Any container but a list or a tuple becomes a dict, whose first key tells its kind."""
    if isinstance(value, Mapping):
        items = {"items": {_encoded(key): _encoded(item) for key, item in value.items()}}
        factory = getattr(value, "default_factory", None)
        return items | ({"default": _encoded(factory())} if factory else {})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        items = {name: _encoded(item) for name, item in value._asdict().items()}
        return {"fields": items, "class": [type(value).__module__, type(value).__qualname__]}
    if isinstance(value, deque):
        return {"deque": list(map(_encoded, value))}
    if type(value) in (tuple, list):
        return type(value)(map(_encoded, value))
    if isinstance(value, Tensor | np.generic) or type(value) in _CONSTANTS:
        return plain(value)
    raise UnsavableError(type(value).__name__)


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return type(value)(map(_decoded, value)) if type(value) in (tuple, list) else value
    kind, items = next(iter(value.items()))
    if kind == "deque":
        return deque(map(_decoded, items))
    items = {key: _decoded(item) for key, item in items.items()}
    if kind == "items":
        has_default = "default" in value
        return (
            defaultdict(partial(copy, _decoded(value["default"])), items) if has_default else items
        )
    return tuple.__new__(_named_tuple(tuple(items), *value.get("class", ())), items.values())


@cache
def _named_tuple(names: tuple[str, ...], module: str = "", name: str = "") -> Any:
    """The user's own class if it has been imported, and else a stand-in. No code of it is run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if getattr(found, "_fields", ()) == names else namedtuple("Arguments", names)
