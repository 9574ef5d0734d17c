"""The fixed calls on which a model is measured, with their targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.probe.call import MAX_ROWS, Call, as_call, require_size

__all__ = ["Batch", "Probe", "as_probe", "not_finite", "not_finite_error", "require_size"]

#: Larger batches are not joined, since for a moment that takes their memory twice.
_MOST_JOINED_BYTES = 2**23


class Batch(NamedTuple):
    call: Call
    #: With one entry for each sample, or for each position of each sample.
    targets: Tensor | None = None

    def take(self, samples: slice | list[int]) -> "Batch":
        if self.targets is None:
            return Batch(self.call[samples])
        grouped = self.targets
        if len(grouped) != self.call.samples:
            grouped = grouped.unflatten(0, (self.call.samples, -1))
        return Batch(self.call[samples], grouped[samples])

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With the same change to each argument's tensors and to the targets."""
        call = self.call.mapped(lambda tensor, _: change(tensor))
        return Batch(call, None if self.targets is None else change(self.targets))


@dataclass(frozen=True, eq=False)
class Probe:
    """Batches stay apart where they differ in more than their samples, such as their padding."""

    batches: tuple[Batch, ...]
    #: The most rows that a layer gets, where rows are positions.
    rows: int = MAX_ROWS
    #: The most samples to run at once.
    batch_size: int = MAX_ROWS
    #: The argument that marks the unpadded positions, or with a leading "~" the padded ones.
    mask: str | None = None
    #: Take the first positions, padded or not, as checkpoints of format 1 did.
    first_rows: bool = False
    #: What the reader has worked out about the rows, so that it need not again.
    memo: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def samples(self) -> int:
        return sum(batch.call.samples for batch in self.batches)

    @property
    def bytes(self) -> int:
        targets = (batch.targets.nbytes for batch in self.batches if batch.targets is not None)
        return sum(batch.call.bytes for batch in self.batches) + sum(targets)

    @cached_property
    def chunks(self) -> list[Call]:
        """The calls, cut to at most `batch_size` samples each."""
        size = self.batch_size
        return [
            call if call.samples <= size else call[start : start + size]
            for call, _ in self.batches
            for start in range(0, call.samples, size)
        ]

    def extended(self, batch: Batch) -> "Probe":
        joined = _joined(self.batches[-1], batch) if self.batches else None
        batches = (*self.batches, batch) if joined is None else (*self.batches[:-1], joined)
        return replace(self, batches=batches)

    def thinned(self, samples: int) -> "Probe":
        """At most so many samples, evenly spaced."""
        if samples >= self.samples:
            return self
        kept = [index * self.samples // samples for index in range(samples)]
        batches = []
        for start, batch in self._offsets():
            if own := [i - start for i in kept if 0 <= i - start < batch.call.samples]:
                batches.append(batch.take(own))
        return replace(self, batches=tuple(batches))

    def mapped(self, function: Callable[[Batch], Batch]) -> "Probe":
        return replace(self, batches=tuple(map(function, self.batches)))

    def _offsets(self) -> Iterator[tuple[int, Batch]]:
        start = 0
        for batch in self.batches:
            yield start, batch
            start += batch.call.samples


def as_probe(inputs: Any, targets: Any = None, **options: Any) -> Probe:
    """One batch, from what a user passes as `inputs` and `targets`."""
    if isinstance(inputs, Probe):
        return inputs
    values = None if targets is None else as_tensor(targets, "targets").detach()
    return Probe((Batch(as_call(inputs, "inputs"), values),), **options)


def not_finite(values: Tensor) -> bool:
    return not values.isfinite().all()


def not_finite_error(name: str) -> ValueError:
    return ValueError(
        f"`{name}` holds values that are not finite (NaN or inf). Drop or fill those rows."
    )


def _joined(first: Batch, second: Batch) -> Batch | None:
    forms = [t if t is None else (t.shape[1:], t.dtype, t.device) for _, t in (first, second)]
    if forms[0] != forms[1] or first.call.bytes + second.call.bytes > _MOST_JOINED_BYTES:
        return None
    if (call := first.call.joined(second.call)) is None:
        return None
    targets = [t for t in (first.targets, second.targets) if t is not None]
    return Batch(call, torch.cat(targets) if targets else None)
