"""Rows that training has not seen: sampling them, and checking that it has not."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from nhl_lightning.functional.score import HELD_OUT_SAMPLES, SCORED_ROWS
from nhl_lightning.probe.fingerprints import fingerprints, padding_of
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.context import Context

#: Where rows are positions, they come from at least so many samples.
_FEWEST_SAMPLES = 64

NO_VALIDATION = "To find out, add a validation loader, or pass `held_out=`."
NOT_GIVEN = "To find out, pass `held_out=(inputs, targets)`."
SWITCHED_OFF = "To find out, leave `held_out` and `quantities` as they are by default."
NOT_YET = "The first validation pass will tell."
UNUSABLE = (
    "The validation step does not call the watched module on a batch like training's, with its "
    "targets in the same place. To find out, pass `held_out=(inputs, targets)`."
)
NOT_IN_THE_BATCH = (
    "The step makes its targets, so a validation batch does not hold them. To find out, make them "
    "in `target=`, or pass `held_out=(inputs, targets)`."
)
SEEN = (
    "The rows that were meant to be held out are in the training probe too. To find out, validate "
    "on other data than the probe's, or pass `held_out=`."
)
NO_START = (
    "The starting weights were no longer there when held-out rows came. To find out, pass "
    "`held_out=` from the start."
)


@dataclass(frozen=True, eq=False)
class HeldOut:
    probe: Probe | None = None
    #: By part, the row errors behind its score at the start. None until they are taken.
    errors: dict[str, Tensor] | None = None
    #: Whether validation has yet to run. The probe is then the sanity check's, to fall back on.
    is_awaited: bool = False
    #: Why there are no scores on it, if there are none, and how to get them.
    reason: str = NOT_GIVEN

    @property
    def is_ready(self) -> bool:
        return self.errors is not None


class HeldOutSample:
    """An even sample of the distinct rows that it is offered, without those of the training probe.

    It keeps the rows with the smallest fingerprints, so it draws no random number, and the order
    of the rows does not matter.
    """

    def __init__(self, training: Probe) -> None:
        self._training, self._padding = training, padding_of(training.batches[0].call)
        self._known = {key for call, _ in training.batches for key in self._keys(Batch(call))}
        self._found: set[int] = set()
        self._offered = 0
        #: By fingerprint: the kept rows of a batch, and a place among them.
        self._kept: dict[int, tuple[Batch, int]] = {}

    def add(self, batch: Batch) -> None:
        rows = {key: row for row, key in enumerate(self._keys(batch))}
        self._offered += len(rows)
        self._found |= rows.keys() & self._known
        best = sorted((rows.keys() - self._known) | self._kept.keys())[:HELD_OUT_SAMPLES]
        if new := [key for key in best if key not in self._kept]:
            taken = batch.take([rows[key] for key in new]).mapped(lambda t: t.to("cpu", copy=True))
            self._kept |= {key: (taken, place) for place, key in enumerate(new)}
        self._kept = {key: self._kept[key] for key in best}

    def held_out(self, training_rows: float = 0, ranks: int = 1) -> HeldOut:
        """`training_rows` is the size of the training set, where that is known."""
        known, found = len(self._known), len(self._found)
        # How many of the probe's rows would have come, if these were all training rows.
        expected = known * min(1.0, self._offered / max(training_rows, known))
        if 4 * found > min(known / ranks, self._offered) or found >= max(8, 0.6 * expected):
            return HeldOut(reason=SEEN)
        places: dict[int, tuple[Batch, list[int]]] = {}
        for batch, place in self._kept.values():
            places.setdefault(id(batch), (batch, []))[1].append(place)
        probe = replace(self._training, batches=(), rows=SCORED_ROWS, first_rows=False)
        # Batches of one length are joined if they follow each other.
        for batch, own in sorted(places.values(), key=lambda p: p[0].call.tensors[0].shape[1:]):
            probe = probe.extended(batch.take(own))
        return HeldOut(probe) if probe.batches else HeldOut(reason=UNUSABLE)

    def _keys(self, batch: Batch) -> list[int]:
        keys: list[int] = fingerprints(batch.call.tensors, self._padding).tolist()
        return keys


def sampled(given: Probe, training: Probe) -> HeldOut:
    sample = HeldOutSample(training)
    # In the training probe's type, in which equal rows have equal bits.
    kinds = [tensor.dtype for tensor in training.batches[0].call.tensors]
    dtype = next((kind for kind in kinds if kind.is_floating_point), None)
    for call, targets in given.batches:
        cast = call.mapped(lambda t, _: t.to(dtype) if dtype and t.is_floating_point() else t)
        sample.add(Batch(cast, targets))
    return sample.held_out()


def samples_for(trial: Context) -> int:
    """How many are needed, to judge by the layers on a few."""
    lengths = [rung.tokens for stack in trial.stacks for rung in stack.rungs if stack.targets]
    if trial.averaged or not lengths:
        return HELD_OUT_SAMPLES
    return min(HELD_OUT_SAMPLES, max(_FEWEST_SAMPLES, math.ceil(SCORED_ROWS / min(lengths))))
