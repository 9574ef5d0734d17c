"""Make sure that each row of a layer belongs to one sample, and to no other."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.probe.call import Call
from nhl_lightning.reader.graph.signal import Signal
from nhl_lightning.reader.layers.architecture import Architecture, Key
from nhl_lightning.reader.values.checks import Check, check_close, settle

_TRIAL_ROWS = 8
_TOLERANCE = 1e-4
# A solver that stops on the whole batch's residual stops elsewhere on a part of it.
_SOLVER_TOLERANCE = 5e-2

MIXED_ROWS = "its rows depend on other samples, or cannot be told apart by sample"


class Layout(NamedTuple):
    #: For each signal whose rows can be told apart by sample: whether positions come first.
    by_position: dict[Key, bool]
    checks: list[Check]


def dependent_rows(detail: str = "") -> LadderError:
    return LadderError(
        f"The model's rows depend on each other, or are random even in eval mode{detail}. Batch "
        "statistics, a batch that is split or of fixed size, and dropout that ignores `training` "
        "all do this. Put the samples on the first axis, and watch a part that treats each alone."
    )


def check_rows(
    whole: Architecture,
    call: Call,
    inspect: Callable[[Call], Architecture],
    *,
    branches: bool,
    inputs: bool,
) -> Layout:
    """Run a few samples alone and compare. `inputs` also places what the weight layers read."""
    samples, count = call.samples, max(1, min(_TRIAL_ROWS, call.samples // 2))
    # From the middle, since a recurrence along the rows would leave the first ones alone.
    chosen = slice((samples - count + 1) // 2, (samples + count + 1) // 2)
    try:
        alone = inspect(call[chosen])
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise dependent_rows(f" ({count} rows alone gave: {error})") from error
    if whole.numbering != alone.numbering:
        raise dependent_rows()
    solved = branches and any(layer.tied for layer in whole.hidden.values())
    tolerance = _SOLVER_TOLERANCE if solved else _TOLERANCE
    trials, pairs = alone.signals(inputs), {}
    for (part, use), signal in whole.signals(inputs).items():
        trial = trials.get((part, use))
        if trial and trial.rows % count == 0 and signal.rows * count == trial.rows * samples:
            pairs[part, use] = signal, trial
        elif not part or number_of(part) is not None:
            raise dependent_rows()
    layout = Layout(_by_position(whole.by_position, pairs, samples, chosen), [])
    for (part, use), (signal, trial) in pairs.items():
        if use != "inputs" and part and signal == whole.hidden[part].before:
            swapped = layout.by_position[part, use]
            values = trial.by_sample(count, swapped), signal.by_sample(samples, swapped)[chosen]
            check = check_close(*values, tolerance, dependent_rows())
            is_named = number_of(part) is None
            layout.checks.append(
                check._replace(part=part, reason=MIXED_ROWS) if is_named else check
            )
    return layout


def _by_position(
    known: dict[Key, bool], pairs: dict[Key, tuple[Signal, Signal]], samples: int, chosen: slice
) -> dict[Key, bool]:
    """Whether each signal lists positions first. Where its shape does not tell, its values do.

    Clear answers are added to `known`, which spares later readings the wait for the device.
    """
    count, distances = chosen.stop - chosen.start, {}
    for key, (signal, trial) in pairs.items():
        leading = signal.node.shape[0], trial.node.shape[0]
        if key not in known and signal.rows > samples > 1 and leading != (samples, count):
            distances[key] = [
                torch.dist(signal.by_sample(samples, way)[chosen], trial.by_sample(count, way))
                for way in (False, True)
            ]
    numbers = settle([], [distance for both in distances.values() for distance in both]).numbers
    found = {key: known.get(key, False) for key in pairs}
    for key, plain, swapped in zip(distances, numbers[::2], numbers[1::2], strict=True):
        found[key] = swapped < plain
        if min(plain, swapped) < _TOLERANCE * max(plain, swapped):
            known[key] = found[key]
    return found
