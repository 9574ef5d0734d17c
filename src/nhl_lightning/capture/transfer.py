"""Tell whether given rows are raw, and if so send them through the batch-transfer hooks."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nhl_lightning.capture.batches import Path, copy_of, tensors_of, usual_inputs, usual_targets
from nhl_lightning.capture.given import GivenBatch, GivenProbe

#: What a Trainer does to a batch between the loader and the step.
Transfer = Callable[[Any], Any]

#: Distances: what sampling alone may give, and one at which the spreads differ by a factor of 2.
_NOISE, _FAR = 0.1, 0.7


class Prepared(NamedTuple):
    probe: GivenProbe
    was_raw: bool = False
    #: Whether its inputs are now like the Trainer's.
    fits: bool = True


def prepared(
    given: GivenProbe,
    transfer: Transfer | None,
    tensors: Mapping[Path, Tensor],
    inputs: Path | None,
) -> Prepared:
    """`tensors` are those of a batch that the hooks have left, with its inputs at `inputs`."""
    inputs = usual_inputs(tensors, usual_targets(tensors)) if inputs is None else inputs
    if transfer is None or inputs is None:
        return Prepared(given)

    def distance(probe: GivenProbe) -> float:
        found = (batch.tensors.get(inputs, batch.call.tensors[0]) for batch in probe.batches)
        return _distance(list(found), tensors[inputs])

    as_it_is = distance(given)
    for route in (_as_given, _in_the_batchs_form):
        # The hooks may fail on a form that they do not know, or on rows that they have prepared.
        with suppress(Exception):
            sent = tuple(route(b, given, transfer, tensors, inputs) for b in given.batches)
            after = distance(probe := replace(given, batches=sent))
            if after < min(as_it_is / 2, as_it_is - _NOISE):
                return Prepared(probe, was_raw=True, fits=after < _FAR)
    return Prepared(given, fits=as_it_is < _FAR)


def _as_given(batch: GivenBatch, given: GivenProbe, transfer: Transfer, *_: Any) -> GivenBatch:
    if batch.whole is not None:
        return given.from_batch(transfer(copy_of(batch.whole)))
    items = [*batch.call.tensors, *([] if batch.targets is None else [batch.targets])]
    return given.from_batch(transfer(copy_of(items if len(items) > 1 else items[0])))


def _in_the_batchs_form(
    batch: GivenBatch,
    given: GivenProbe,
    transfer: Transfer,
    tensors: Mapping[Path, Tensor],
    inputs: Path,
) -> GivenBatch:
    """For `(inputs, targets)` where batches are dicts, and for inputs alone."""
    (values,), place = batch.call.tensors, usual_targets(tensors)
    own = {inputs: values} | ({} if None in (place, batch.targets) else {place: batch.targets})
    found = tensors_of(transfer(copy_of(_nested({**tensors, **own}))))
    return given.from_pair(found[inputs], found[place] if place in own else batch.targets)  # type: ignore[index]


def _nested(tensors: Mapping[Any, Any]) -> Any:
    """The inverse of `tensors_of`, in lists and dicts."""
    if () in tensors:
        return tensors[()]
    keys = dict.fromkeys(path[0] for path in tensors)
    items = {k: _nested({p[1:]: t for p, t in tensors.items() if p[0] == k}) for k in keys}
    return list(items.values()) if list(items) == list(range(len(items))) else items


def _distance(given: list[Tensor], batch: Tensor) -> float:
    """The gap of the means, in the batch's deviations, plus that of the deviations' logarithms."""
    (mean, spread), (other_mean, other_spread) = _moments(given), _moments([batch])
    if given[0].ndim != batch.ndim and given[0][0].numel() != batch[0].numel():
        return math.inf
    if not (spread > 0 and other_spread > 0):
        return 0.0 if (mean, spread) == (other_mean, other_spread) else math.inf
    return abs(mean - other_mean) / other_spread + abs(math.log(spread / other_spread))


def _moments(tensors: list[Tensor]) -> Iterator[float]:
    values = torch.cat([tensor.flatten().cpu().double() for tensor in tensors])
    values = values[values.isfinite()]
    yield from (float(values.mean()), float(values.std(correction=0)))
