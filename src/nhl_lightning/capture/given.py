"""The `probe` argument, as batches of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning.capture import batches
from nhl_lightning.capture.batches import Path, Target
from nhl_lightning.capture.loaders import is_loadable, sampled_batches
from nhl_lightning.probe.call import Call, as_call, require_size
from nhl_lightning.probe.probe import not_finite_error
from nhl_lightning.tracker.arguments import checked_targets
from nhl_lightning.tracker.formats import checksum


@dataclass(frozen=True)
class GivenBatch:
    #: The arguments and the targets, as far as they can be told without a step to go by.
    call: Call
    targets: Tensor | None
    #: All the tensors of a whole batch. Empty for (inputs, targets), which need no searching.
    tensors: Mapping[Path, Tensor]


@dataclass(frozen=True)
class GivenProbe:
    batches: list[GivenBatch]
    #: Whether it is a sample of a Dataset or DataLoader, and not arrays that are used whole.
    is_sampled: bool = False

    @classmethod
    def of(cls, probe: Any, target: Target, size: int) -> "GivenProbe":
        if is_loadable(probe):
            found = [_from_batch(batch, target) for batch in sampled_batches(probe, size)]
            require_size(len(found), "probe")
            return cls(found, is_sampled=True)
        if isinstance(probe, Mapping):
            return cls([_from_batch({key: _as_array(v) for key, v in probe.items()}, target)])
        if isinstance(probe, tuple | list) and probe and _holds_arrays(probe[0]):
            return cls([_from_pair(*probe) if len(probe) <= 2 else _from_batch(probe, target)])
        return cls([_from_pair(probe)])

    @property
    def checksums(self) -> dict[str, int]:
        return {
            "inputs": checksum(t for given in self.batches for t in given.call.tensors),
            "targets": checksum(given.targets for given in self.batches),
        }


def _holds_arrays(item: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in pytree.tree_leaves(item))


def _as_array(item: Any) -> Any:
    """A list of numbers or a data frame counts as one too."""
    is_sequence = hasattr(item, "__len__") and not isinstance(item, str | Mapping)
    return as_call(item, "probe").tensors[0] if is_sequence else item


def _from_pair(inputs: Any, targets: Any = None) -> GivenBatch:
    call = _checked(inputs).mapped(lambda tensor, _: tensor.clone())
    return GivenBatch(call, checked_targets(targets, call), {})


def _from_batch(batch: Any, target: Target) -> GivenBatch:
    tensors = {path: tensor.clone() for path, tensor in batches.tensors_of(batch).items()}
    if target is None:
        place = batches.usual_targets(tensors)
        targets = None if place is None else tensors[place]
    else:
        targets = batches.chosen_targets(batch, target)
        source = None if targets is None else batches.source_of(targets, tensors)
        place = None if source is None else source.path
    call = _checked(_inputs_among(tensors, place))
    return GivenBatch(call, checked_targets(targets, call), tensors)


def _inputs_among(tensors: Mapping[Path, Tensor], targets: Path | None) -> Any:
    if (path := batches.usual_inputs(tensors, targets)) is not None:
        return tensors[path]
    others = {path: tensor for path, tensor in tensors.items() if path != targets}
    if not others:
        raise ValueError("The probe's batches hold no inputs. Pass probe=(inputs, targets).")
    if all(isinstance(path[-1], str) for path in others):
        return {path[-1]: tensor for path, tensor in others.items()}
    return tuple(others.values())


def _checked(inputs: Any) -> Call:
    call = as_call(inputs, "probe")
    # Some cells may be missing, since a model may fill them.
    if not call.tensors[0].isfinite().any():
        raise not_finite_error("probe")
    return call
