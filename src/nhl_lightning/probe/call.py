"""One call of a model: its arguments and keywords, some of which have one entry a sample."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property, reduce
from itertools import islice, product
from numbers import Number
from operator import is_
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning._compat.modules import inner_module
from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.probe.modules import Model, Modules

#: Kernels take memory that grows with the square of the rows.
MAX_ROWS = 8192
#: Each costs a forward pass to try.
_MOST_LAYOUTS = 12
#: A dataclass is kept as a dict of its fields, with the name of its class under this key.
_CLASS = "__dataclass__"
#: Those met so far, since a class that is defined in a function cannot be found by its name.
_CLASSES: dict[str, type] = {}


@dataclass(frozen=True, eq=False)
class Call:
    """Its *leaves* are what is left once all tuples, lists, dicts and dataclasses are opened."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: For each leaf, whether its first axis lists the samples.
    per_sample: tuple[bool, ...]
    #: The leaves that stay on the CPU although the model does not, as sequence lengths do.
    on_host: tuple[int, ...] = ()
    #: The leaves that the model takes with their first two axes swapped, positions first.
    turned: tuple[int, ...] = ()
    #: Whether the model's outputs list every sample's first position first.
    turns_outputs: bool = False

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        """The first tensor with several rows decides how many samples there are."""
        args, kwargs = opened((tuple(args), dict(kwargs)))
        leaves = _flattened((args, kwargs))[0]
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

    @property
    def axes(self) -> tuple[int | None, ...]:
        """For each leaf as the model takes it, the axis that lists the samples; None if shared."""
        flags = enumerate(self.per_sample)
        return tuple(int(index in self.turned) if flag else None for index, flag in flags)

    def with_axes(self, axes: Sequence[int | None]) -> "Call":
        """A call that `of` made, with these `axes`. Its leaves then list samples first."""
        turned = tuple(index for index, axis in enumerate(axes) if axis)
        flags = tuple(axis is not None for axis in axes)
        return replace(self._swapped(turned), per_sample=flags, turned=turned)

    def laid_as(self, other: "Call") -> "Call":
        """A call that `of` made, laid out like one of the same form."""
        if len(self.leaves) != len(other.leaves):
            return self
        tensors = (isinstance(leaf, Tensor | list) for leaf in self.leaves)
        axes = [axis if fits else None for axis, fits in zip(other.axes, tensors, strict=True)]
        return replace(self.with_axes(axes), turns_outputs=other.turns_outputs)

    def samples_first(self, targets: Tensor, like_outputs: bool = False) -> Tensor:
        """Targets that may have their positions first, with their samples first.

        A square is laid out like the inputs, or `like_outputs`; a flat list like the outputs.
        """
        samples, rows = self.samples, len(targets) if targets.ndim else 0
        if targets.shape[1:2] == (samples,) and (self.turned or self.turns_outputs):
            first = self.per_sample.index(True) in self.turned
            is_turned = rows != samples or (self.turns_outputs if like_outputs else first)
            return targets.transpose(0, 1) if is_turned else targets
        if self.turns_outputs and rows > samples and not rows % samples:
            return torch.unflatten(targets, 0, (-1, samples)).transpose(0, 1)
        return targets

    def possible_axes(self) -> list[tuple[int | None, ...]]:
        """The `axes` that the shapes allow, the usual ones first."""
        at = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        first, found = self.tensors[0], list[tuple[int | None, ...]]()
        may_turn = first.ndim > 1 + first.is_floating_point()
        for axis, samples in enumerate(first.shape[: 1 + may_turn]):
            flagged = zip(self.leaves, self.per_sample, strict=True)
            options = [_axes_of(leaf, flag, axis, samples) for leaf, flag in flagged]
            options[next(i for i in at if self.per_sample[i])] = [axis, None]
            found += islice(product(*options), _MOST_LAYOUTS)
        found = [axes for axes in dict.fromkeys(found) if any(axes[i] is not None for i in at)]
        return sorted(found, key=lambda axes: axes.count(None))[:_MOST_LAYOUTS]

    def run(self, model: Model) -> Any:
        call = self._swapped(self.turned)
        args, kwargs = call.args, call.kwargs
        # That also copies the lists of numbers, which a model may change.
        if any(isinstance(leaf, str | list) for leaf in self.leaves):
            args, kwargs = _closed((args, kwargs))
        return model(*args, **kwargs)

    def _swapped(self, places: Sequence[int]) -> "Call":
        leaves = enumerate(self.leaves)
        return self.with_leaves(
            [v.transpose(0, 1).contiguous() if i in places else v for i, v in leaves]
        )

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
        if self._opened[1] != other._opened[1] or self.axes != other.axes:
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
                own = dtype if leaf.is_floating_point() else leaf.dtype
                is_placed = (leaf.device, leaf.dtype) == (device, own)
                leaves[index] = leaf if is_placed else leaf.to(device, own)
        return self.with_leaves(leaves)


def as_call(inputs: Any, name: str, most: int | None = MAX_ROWS) -> Call:
    """From one array, a tuple of arguments or a dict of keywords. Tensors are not copied."""
    if isinstance(inputs, Call):
        return inputs
    inputs = opened((inputs,) if _is_record(inputs) else inputs)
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


def tensors_in(returned: object, reach: int = 4) -> Iterator[Tensor]:
    if isinstance(returned, Tensor):
        yield returned
    elif reach:
        fields = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
        for item in returned if isinstance(returned, list | tuple) else fields.values():
            yield from tensors_in(item, reach - 1)


def opened(nested: Any) -> Any:
    """With a dict in place of each dataclass, so that its tensors can be cut, joined and saved."""

    def as_dict(value: Any) -> Any:
        if not _is_record(value):
            return value
        name = f"{type(value).__module__}:{type(value).__qualname__}"
        _CLASSES[name] = type(value)
        fields = {key: getattr(value, key) for key in value.__dataclass_fields__}
        return {_CLASS: name, **opened(fields)}

    if not isinstance(nested, tuple | Mapping):
        return nested
    return pytree.tree_map(as_dict, nested, is_leaf=_is_list_of_numbers)


def _closed(nested: Any) -> Any:
    """The inverse of `opened`. No `__init__` runs, since the fields are already its results."""

    def is_opened(value: Any) -> bool:
        return isinstance(value, dict) and _CLASS in value

    def as_record(value: Any) -> Any:
        if not is_opened(value):
            return value
        module, _, path = value[_CLASS].partition(":")
        loaded = reduce(
            lambda o, key: getattr(o, key, None), path.split("."), sys.modules.get(module)
        )
        kind = _CLASSES.get(value[_CLASS], loaded)
        record = object.__new__(kind) if _is_record_type(kind) else SimpleNamespace()
        for key, item in _closed({k: v for k, v in value.items() if k != _CLASS}).items():
            object.__setattr__(record, key, item)
        return record

    return pytree.tree_map(as_record, nested, is_leaf=is_opened)


def _is_record_type(kind: Any) -> TypeGuard[type]:
    return isinstance(kind, type) and is_dataclass(kind) and not issubclass(kind, Mapping)


def _is_record(value: Any) -> bool:
    return _is_record_type(type(value))


def _axes_of(leaf: Any, flag: bool, first: int, samples: int) -> list[int | None]:
    """The axes of a leaf that could list so many samples, and then None for a shared one."""
    if not isinstance(leaf, Tensor):
        return [0 if isinstance(leaf, list) and len(leaf) == samples > 1 else None]
    if _is_causal_mask(leaf) and not flag:
        return [None]
    return [*(a for a in (first, 1 - first) if leaf.shape[a : a + 1] == (samples,)), None]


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
