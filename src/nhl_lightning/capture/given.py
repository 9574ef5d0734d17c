"""The `probe` and `held_out` arguments, as batches of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nhl_lightning._compat.dispatch import pytree
from nhl_lightning.capture import batches
from nhl_lightning.capture.batches import Path, Target
from nhl_lightning.capture.loaders import is_loadable, sampled_batches
from nhl_lightning.probe.call import MAX_ROWS, Call, as_call, require_size
from nhl_lightning.probe.probe import not_finite_error
from nhl_lightning.tracker.arguments import checked_targets
from nhl_lightning.tracker.saved_probes import checksum


@dataclass(frozen=True)
class GivenBatch:
    #: The arguments and the targets, as far as they can be told without a step to go by.
    call: Call
    targets: Tensor | None
    #: All the tensors of a whole batch. Empty for (inputs, targets), which need no searching.
    tensors: Mapping[Path, Tensor]
    #: A whole batch as it was given, for the batch-transfer hooks.
    whole: Any = None


@dataclass(frozen=True)
class GivenProbe:
    name: str
    target: Target
    batches: tuple[GivenBatch, ...] = ()
    #: Whether it is a sample of a Dataset or DataLoader, and not arrays that are used whole.
    is_sampled: bool = False

    @classmethod
    def of(cls, given: Any, name: str, target: Target, size: int) -> "GivenProbe":
        """`name` is the argument's."""
        empty = cls(name, target)
        if is_loadable(given):
            found = tuple(map(empty.from_batch, sampled_batches(given, size, name)))
            require_size(len(found), name)
            return replace(empty, batches=found, is_sampled=True)
        if isinstance(given, Mapping):
            batch = empty.from_batch({key: empty.as_array(v) for key, v in given.items()})
        elif isinstance(given, tuple | list) and given and _holds_arrays(given[0]):
            batch = empty.from_pair(*given) if len(given) <= 2 else empty.from_batch(given)
        else:
            batch = empty.from_pair(given)
        return replace(empty, batches=(batch,))

    @property
    def checksums(self) -> dict[str, int]:
        return {
            "inputs": checksum(t for given in self.batches for t in given.call.tensors),
            "targets": checksum(given.targets for given in self.batches),
        }

    def from_pair(self, inputs: Any, targets: Any = None) -> GivenBatch:
        call = self._checked(inputs).mapped(lambda tensor, _: tensor.clone())
        return GivenBatch(call, checked_targets(targets, call, f"`{self.name}`"), {})

    def from_batch(self, batch: Any) -> GivenBatch:
        whole = batches.copy_of(batch)
        tensors = batches.tensors_of(whole)
        if self.target is None:
            place = batches.usual_targets(tensors)
            targets = None if place is None else tensors[place]
        else:
            targets = batches.chosen_targets(batch, self.target)
            source = None if targets is None else batches.source_of(targets, tensors)
            place = None if source is None else source.path
        call = self._checked(self._inputs_among(tensors, place))
        return GivenBatch(call, checked_targets(targets, call, f"`{self.name}`"), tensors, whole)

    def _inputs_among(self, tensors: Mapping[Path, Tensor], targets: Path | None) -> Any:
        if (path := batches.usual_inputs(tensors, targets)) is not None:
            return tensors[path]
        others = {path: tensor for path, tensor in tensors.items() if path != targets}
        if not others:
            raise ValueError(f"The batches hold no inputs. Pass {self.name}=(inputs, targets).")
        if all(isinstance(path[-1], str) for path in others):
            return {path[-1]: tensor for path, tensor in others.items()}
        return tuple(others.values())

    def as_array(self, item: Any) -> Any:
        """A list of numbers or a data frame counts as one too."""
        is_sequence = hasattr(item, "__len__") and not isinstance(item, str | Mapping)
        return self._as_call(item).tensors[0] if is_sequence else item

    def _as_call(self, inputs: Any) -> Call:
        # Held-out rows are sampled, so there may be any number of them.
        return as_call(inputs, self.name, MAX_ROWS if self.name == "probe" else None)

    def _checked(self, inputs: Any) -> Call:
        call = self._as_call(inputs)
        # Some cells may be missing, since a model may fill them.
        if not call.tensors[0].isfinite().any():
            raise not_finite_error(self.name)
        return call


def _holds_arrays(item: Any) -> bool:
    return any(hasattr(leaf, "shape") for leaf in pytree.tree_leaves(item))
