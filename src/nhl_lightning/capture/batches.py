"""Find the inputs and the targets in a batch."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.probe.guard import forked_generators
from nhl_lightning.probe.snapshot import Snapshot
from nhl_lightning.quantities.targets import IGNORED

Target = str | int | Callable[[Any], Any] | None
#: The keys and indices that lead to one tensor of a batch.
Path = tuple[Any, ...]

TARGET_KEYS = ("y", "target", "targets", "label", "labels")
_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features", "data")


def _next_labels(tokens: Tensor) -> Tensor:
    return torch.cat([tokens[:, 1:].long(), torch.full_like(tokens[:, :1].long(), IGNORED)], 1)


#: What steps do to sequences, so that each position predicts the next.
_SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "without its last position": lambda values: values[:, :-1],
    "without its first position": lambda values: values[:, 1:],
    "shifted by one position": _next_labels,
}


class Source(NamedTuple):
    """Where in a batch a tensor comes from."""

    path: Path
    shift: str = ""

    def take(self, values: Tensor) -> Tensor:
        return _SHIFTS[self.shift](values) if self.shift else values

    def __str__(self) -> str:
        return "batch" + "".join(f"[{key!r}]" for key in self.path)


def tensors_of(batch: Any, path: Path = (), reach: int = 4) -> dict[Path, Tensor]:
    """Every dense tensor and numeric array in a batch."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        return {path: as_tensor(batch, "batch")}
    if isinstance(batch, Tensor):
        return {path: batch.detach()} if is_dense(batch) and batch.ndim else {}
    items = _fields(batch).items() if reach else ()
    return {
        p: t for key, item in items for p, t in tensors_of(item, (*path, key), reach - 1).items()
    }


def copy_of(batch: Any) -> Any:
    """For a user's function, which may take items out of a batch or write into them."""
    tensors = (leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor))
    # `deepcopy` refuses a tensor with a gradient function, and copies all that a view is part of.
    return deepcopy(batch, {id(tensor): tensor.detach().clone() for tensor in tensors})


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def chosen_targets(batch: Any, target: Target) -> Tensor | None:
    """What `target=` picks, which may be None. Raises `ValueError` where it does not fit."""
    if callable(target):
        try:
            with forked_generators(), Snapshot.of_all_behind(target).revisited():
                found = target(copy_of(batch))
        except Exception as error:
            raise ValueError(
                f"`target` failed on a batch: {error!r}. Return its targets."
            ) from error
    else:
        fields = _fields(batch)
        named = batch._asdict() if hasattr(batch, "_asdict") else {}
        from_end = {key - len(fields): item for key, item in fields.items() if isinstance(key, int)}
        if target not in (options := from_end | named | fields):
            raise ValueError(f"`target` is {target!r}, but the batch has {list(fields)}. Pass one.")
        found = options[target]
    values = None if found is None else as_tensor(found, "target").detach()
    return values.clone() if values is not None and is_dense(values) else None


def usual_targets(tensors: Mapping[Path, Tensor]) -> Path | None:
    """An item with a usual name, or else the second one."""
    return _first(tensors, (*TARGET_KEYS, 1))


def usual_inputs(tensors: Mapping[Path, Tensor], targets: Path | None) -> Path | None:
    """The batch itself, its first item, an item with a usual name, or the only one left."""
    others = [path for path in tensors if path != targets]
    return others[0] if len(others) == 1 else _first(tensors, (0, *_INPUT_KEYS))


def source_of(
    values: Tensor, tensors: Mapping[Path, Tensor], ignored: int | None = None
) -> Source | None:
    """The tensor that holds just these values, whatever its shape and type.

    Labels equal to `ignored` may have been marked as IGNORED.
    """
    return next((s for s, found in _variants(tensors) if _holds(found, values, ignored)), None)


def _variants(tensors: Mapping[Path, Tensor]) -> Iterator[tuple[Source, Tensor]]:
    yield from ((Source(path), tensor) for path, tensor in tensors.items())
    # Labels before inputs, which they often equal.
    for path in sorted(tensors, key=lambda path: not is_target_key(path)):
        if tensors[path].ndim > 1 and not tensors[path].is_complex():
            yield from (
                (Source(path, name), shift(tensors[path])) for name, shift in _SHIFTS.items()
            )


def _holds(tensor: Tensor, values: Tensor, ignored: int | None) -> bool:
    if tensor.numel() != values.numel() or tensor.is_complex() != values.is_complex():
        return False
    if tensor.is_floating_point() and not values.is_floating_point():
        values = values.to(tensor.dtype)
    found = tensor.to(values).reshape(values.shape)
    if ignored is not None:
        found = found.masked_fill(found == ignored, IGNORED)
    return bool(((found == values) | (found.isnan() & values.isnan())).all())


def is_target_key(path: Path) -> bool:
    return bool(path) and str(path[-1]).lower() in TARGET_KEYS


def _fields(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(enumerate(batch))
    return {name: getattr(batch, name) for name in getattr(batch, "__dataclass_fields__", ())}


def _first(tensors: Mapping[Path, Tensor], keys: tuple[Any, ...]) -> Path | None:
    top = {p[0].lower() if isinstance(p[0], str) else p[0]: p for p in tensors if len(p) == 1}
    return next((top[key] for key in keys if key in top), None)
