"""Tell the user about each cause of trouble once."""

import math
import warnings
from collections.abc import Mapping

import torch

from nhl_lightning.callbacks.state import State
from nhl_lightning.functional.centred import Centred
from nhl_lightning.panels.markdown import literal
from nhl_lightning.quantities.context import Context
from nhl_lightning.reader.probe import not_finite


def notify(state: State, cause: str, text: str) -> None:
    """Warn, and keep the text for the summary."""
    if cause not in state.notices:
        state.notices[cause] = text
        warnings.warn(f"NHLMonitor: {text}", stacklevel=2)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or any(phrase in str(error).lower() for phrase in phrases)


def notify_failure(state: State, error: Exception) -> None:
    detail = literal(f"{type(error).__name__}: {error}")
    if is_out_of_memory(error):
        fix = "Lower `probe_size`, or choose fewer `layers` or `quantities`."
        notify(state, "memory", f"Measuring ran out of memory ({detail}). Training goes on. {fix}")
    else:
        fix = "Training goes on without these points. Pass `strict=True` to see the traceback."
        notify(state, f"failed: {type(error).__name__}", f"Measuring failed ({detail}). {fix}")


def explain_undefined(
    state: State, context: Context, numbers: Mapping[str, float], step: int
) -> None:
    """Name the cause of any NaN: divergence, or a layer that does not vary."""
    if all(map(math.isfinite, numbers.values())) or "diverged" in state.notices:
        return
    values = [*context.ladder.preactivations, *context.ladder.activations]
    values += [link.row_norms for link in context.ladder.links]
    if any(map(math.isinf, numbers.values())) or any(map(not_finite, values)):
        text = f"The weights or activations are not finite (NaN or inf) at step {step}"
        notify(state, "diverged", f"{text}: the run has diverged. Lower the learning rate.")
        return
    for layer, rung in context.rungs() if "constant" not in state.notices else ():
        if not (centred := Centred(rung.activations)).varies:
            where = f"Layer {layer} at step {step}"
            if centred.features.any():
                cause = f"{where} varies less across the probe than its rounding error"
                fix = "Deep mean-field layers start so; `precision='64-true'` resolves them."
            else:
                cause = f"{where} is dead: it is constant on every row of the probe"
                fix = "Check its initialisation and the learning rate."
            notify(state, "constant", f"{cause}, so its CKA values are undefined (NaN). {fix}")


def check_probe_targets(state: State, context: Context) -> None:
    """Say why alignment will be absent or undefined."""
    found = [t for _, rung in context.rungs() if (t := context.row_targets(rung)) is not None]
    if context.targets is None:
        text = "There are no targets for the probe's rows, so alignment is left out."
        fix = "Pass `target=` to say where they are in a batch, or `probe=(inputs, targets)`."
    elif not found:
        text = "The rows are tokens and the targets are not one a token, so alignment is left out."
        fix = "Watch the layers after the pooling, with `module=`."
    elif not_finite(found[0]):
        text = "The targets are not finite, or are several columns of integers: alignment is NaN."
        fix = "Pass `target=` a function that gives one column of classes, or finite floats."
    elif bool((found[0] == found[0][0]).all()):
        text = "The probe's targets are constant (one class), so alignment is undefined (NaN)."
        fix = "Shuffle the data, or pass `probe=` rows with different targets."
    else:
        return
    notify(state, "targets", f"{text} {fix}")
