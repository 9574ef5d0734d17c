"""Find the inputs and the targets in a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nhl_lightning.functional.inputs import as_tensor

Target = str | int | Callable[[Any], Any] | None

_TARGET_KEYS = ("y", "target", "targets", "label", "labels")
_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features", "data")


def targets_in(batch: Any, target: Target) -> Tensor | None:
    """Raises `ValueError` where a given `target` does not fit the batch."""
    fields = _fields(batch)
    if target is None:
        return _first(fields, (1, *_TARGET_KEYS))
    if not callable(target):
        named = batch._asdict() if hasattr(batch, "_asdict") else {}
        from_end = {key - len(fields): item for key, item in fields.items() if isinstance(key, int)}
        if target not in (options := from_end | named | fields):
            raise ValueError(f"`target` is {target!r}, but the batch has {list(fields)}. Pass one.")
        return as_tensor(options[target], "target")
    try:
        return as_tensor(target(batch), "target")
    except Exception as error:
        raise ValueError(f"`target` failed on a batch: {error!r}. Return its targets.") from error


def inputs_in(batch: Any, targets: Tensor | None) -> Tensor | None:
    """The batch itself, its first item, an item with a usual name, or the only one left."""
    if isinstance(batch, Tensor):
        return batch
    fields = _fields(batch)
    found = _first(fields, (0, *_INPUT_KEYS))
    others = [item for item in fields.values() if isinstance(item, Tensor) and item is not targets]
    return others[0] if found is None and len(others) == 1 else found


def source_in(batch: Any, rows: Tensor) -> Tensor | None:
    """The batch's tensor that holds just these values, if one does."""
    if isinstance(batch, Tensor):
        same = batch.numel() == rows.numel() and batch.to(rows).reshape(rows.shape).equal(rows)
        return batch if same else None
    found = (source_in(item, rows) for item in _fields(batch).values())
    return next((tensor for tensor in found if tensor is not None), None)


def _fields(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    return {name: getattr(batch, name) for name in getattr(batch, "__dataclass_fields__", ())}


def _first(fields: dict[Any, Any], keys: tuple[Any, ...]) -> Tensor | None:
    folded = {key.lower() if isinstance(key, str) else key: item for key, item in fields.items()}
    for item in map(folded.get, keys):
        if isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biuf"):
            return as_tensor(item, "batch")
    return None
