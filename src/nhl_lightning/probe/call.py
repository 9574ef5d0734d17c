"""One call of a model: its arguments and keywords, some of which have one entry a sample."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning._compat.modules import inner_module
from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.probe.modules import Model, Modules

#: Kernels take memory that grows with the square of the rows.
MAX_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Call:
    """Its *leaves* are what is left once all tuples, lists and dicts are opened."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: For each leaf, whether its first axis lists the samples.
    per_sample: tuple[bool, ...]
    #: The leaves that stay on the CPU although the model does not, as sequence lengths do.
    on_host: tuple[int, ...] = ()

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        """The first tensor with several rows decides how many samples there are."""
        leaves = _flattened((tuple(args), dict(kwargs)))[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        first = next((t for t in tensors if len(t) > 1), tensors[0] if tensors else None)
        flags = (first is not None and _lists_samples(leaf, first) for leaf in leaves)
        return cls(tuple(args), dict(kwargs), tuple(flags))

    @cached_property
    def _opened(self) -> tuple[list[Any], Any]:
        """The leaves, and the nesting that they came from."""
        return _flattened((self.args, self.kwargs))

    @property
    def leaves(self) -> list[Any]:
        return self._opened[0]

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Those that list the samples."""
        flagged = zip(self.leaves, self.per_sample, strict=True)
        return [leaf for leaf, flag in flagged if flag and isinstance(leaf, Tensor)]

    @property
    def samples(self) -> int:
        return len(self.tensors[0]) if self.tensors else 0

    @property
    def bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves if isinstance(leaf, Tensor))

    def names(self, model: Model) -> list[str]:
        """For each leaf, its parameter's name, or the last key of the dicts that it is in."""
        parameters = parameter_names(model)
        names = []
        for path, _ in pytree.tree_leaves_with_path((self.args, self.kwargs), _is_list_of_numbers):
            keys = [getattr(step, "key", getattr(step, "name", None)) for step in path]
            if named := [key for key in keys if isinstance(key, str)]:
                names.append(named[-1])
            else:
                position = path[1].idx  # type: ignore[attr-defined]
                known = position < len(parameters)
                names.append(parameters[position] if known else f"argument {position + 1}")
        return names

    def with_leaves(self, leaves: Sequence[Any]) -> "Call":
        if all(map(is_, leaves, self.leaves)):
            return self
        args, kwargs = pytree.tree_unflatten(leaves, self._opened[1])
        return replace(self, args=args, kwargs=kwargs)

    def mapped(self, function: Callable[[Tensor, bool], Tensor]) -> "Call":
        """Apply `function(tensor, per_sample)` to every tensor."""
        flagged = zip(self.leaves, self.per_sample, strict=True)
        return self.with_leaves(
            [function(v, f) if isinstance(v, Tensor) else v for v, f in flagged]
        )

    def __getitem__(self, samples: slice | list[int]) -> "Call":
        def pick(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) or isinstance(samples, slice):
                return leaf[samples]
            return [leaf[index] for index in samples]

        flagged = zip(self.leaves, self.per_sample, strict=True)
        return self.with_leaves([pick(leaf) if flag else leaf for leaf, flag in flagged])

    def joined(self, other: "Call") -> "Call | None":
        """Both calls as one, unless they differ in more than their samples."""
        if self._opened[1] != other._opened[1] or self.per_sample != other.per_sample:
            return None
        leaves = []
        for ours, theirs, flag in zip(self.leaves, other.leaves, self.per_sample, strict=True):
            if not _alike(ours, theirs, flag):
                return None
            both = isinstance(ours, Tensor) and flag
            leaves.append(torch.cat([ours, theirs]) if both else ours + theirs if flag else ours)
        return self.with_leaves(leaves)

    def placed(self, modules: Modules) -> "Call":
        """On the model's device and, but for indices and pixels, in its type."""
        if modules.placement is None:
            return self
        dtype, devices = modules.placement
        leaves = list(self.leaves)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                stays = index in self.on_host or (not leaf.is_cpu and leaf.device in devices)
                device = leaf.device if stays else devices[0]
                leaves[index] = leaf.to(device, dtype if leaf.is_floating_point() else None)
        return self.with_leaves(leaves)


def as_call(inputs: Any, name: str, most: int | None = MAX_ROWS) -> Call:
    """From one array, a tuple of arguments or a dict of keywords. Tensors are not copied."""
    if isinstance(inputs, Call):
        return inputs
    nested = isinstance(inputs, tuple) and any(map(_is_array, pytree.tree_leaves(inputs)))
    given: tuple[tuple[Any, ...], dict[str, Any]]
    if isinstance(inputs, Mapping):
        given = (), dict(inputs)
    elif nested:
        given = tuple(inputs), {}
    else:
        given = (inputs if _is_array(inputs) else as_tensor(inputs, name),), {}
    leaves, shape = _flattened(given)
    # Refused before any copy is made.
    if most is not None and (sized := [v for v in leaves if _is_array(v) and len(v.shape)]):
        require_size(sized[0].shape[0], name)
    tensors = [as_tensor(leaf, name).detach() if _is_array(leaf) else leaf for leaf in leaves]
    call = Call.of(*pytree.tree_unflatten(tensors, shape))
    if not call.tensors:
        raise ValueError(f"`{name}` is a single number. Pass one row for each input.")
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in call.tensors):
        raise ValueError(f"`{name}` holds a sparse or jagged tensor. Pass dense, padded ones.")
    if not call.tensors[0].numel():
        require_size(0, name)
    return call


def require_size(rows: int, name: str) -> None:
    if not 0 < rows <= MAX_ROWS:
        fix = "Pass at least one." if rows < 1 else f"Pass a sample of at most {MAX_ROWS}."
        raise ValueError(f"`{name}` has {rows} rows{', so it is empty' * (rows < 1)}. {fix}")


def parameter_names(model: Model) -> list[str]:
    """The names of the parameters that can be passed by position, as far as they can be told."""
    while isinstance(model, nn.Module):
        model = inner_module(model) or model.forward
    try:
        parameters = inspect.signature(model).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _flattened(nested: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(nested, _is_list_of_numbers)


def _is_list_of_numbers(value: object) -> bool:
    return type(value) is list and bool(value) and all(isinstance(v, Number) for v in value)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _lists_samples(leaf: Any, first: Tensor) -> bool:
    if not isinstance(leaf, Tensor):
        return isinstance(leaf, list) and len(leaf) == len(first) > 1
    return leaf is first or (leaf.shape[:1] == first.shape[:1] and not _is_causal_mask(leaf))


def _is_causal_mask(tensor: Tensor) -> bool:
    """All samples share it, even where there are as many of them as positions."""
    if tensor.ndim != 2 or not 2 < len(tensor) == tensor.shape[1]:
        return False
    seen = tensor != tensor[0, -1]
    return seen.equal(torch.ones_like(seen).tril())


def _alike(ours: Any, theirs: Any, per_sample: bool) -> bool:
    if type(ours) is not type(theirs):
        return False
    if not isinstance(ours, Tensor):
        return per_sample or bool(ours == theirs)
    forms = [(t.shape[per_sample:], t.dtype, t.device) for t in (ours, theirs)]
    return forms[0] == forms[1] and (per_sample or ours.equal(theirs))
