"""Where the monitor's failures stop: every hook passes through here, and the ranks stay in step."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from nhl_lightning._compat import trainer as ask
from nhl_lightning._compat.names import MissingNameError
from nhl_lightning.capture.choice import is_out_of_memory
from nhl_lightning.ladder import LadderError
from nhl_lightning.results import NHLWarning, Results
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker.arguments import WrongArgumentError

#: What one rank's error is raised as on the others. A warning comes only if it is set to raise.
_SHARED = (WrongArgumentError, NHLWarning, MissingNameError)

_Result = TypeVar("_Result")


class Boundary:
    def __init__(self, trainer: Trainer, results: Callable[[], Results], strict: bool) -> None:
        self._trainer, self._results, self._strict = trainer, results, strict
        #: The tags that must never be stale in `callback_metrics`.
        self._tags: dict[str, None] = {}
        #: Set once nothing more will be measured.
        self.is_off = False
        self.has_failed = False
        self._started, self._spent = perf_counter(), 0.0
        self._entered = self._started

    def guard(self, work: Callable[[], _Result]) -> _Result | None:
        """Turn any error into a notice, unless it is one of the user's arguments, or `strict`."""
        self._entered = perf_counter()
        try:
            return work()
        except (WrongArgumentError, NHLWarning):
            raise
        except Exception as error:
            if self._strict:
                raise
            self._fail(error)
            # The traceback holds the measurement's tensors, which training may need room for.
            traceback.clear_frames(error.__traceback__)
            return None
        finally:
            self._spent += perf_counter() - self._entered

    @property
    def seconds(self) -> tuple[float, float]:
        """The time inside the monitor's hooks, and that of the whole run."""
        now = perf_counter()
        return self._spent + now - self._entered, now - self._started

    def shared(
        self, job: Callable[[], Any], status: Callable[[], Any]
    ) -> tuple[Any, Any, Exception | None]:
        """Do a job on rank 0. Every rank gets its result, the status after it, and its error."""
        result, error, kind = None, None, None
        if self._trainer.is_global_zero:
            try:
                result = job()
            except Exception as caught:
                error = caught
                kind = next((known for known in _SHARED if isinstance(error, known)), RuntimeError)
        message = result, status(), kind, str(error)
        result, after, kind, text = self._trainer.strategy.broadcast(message)
        if kind is not None and error is None:
            error = kind(f"NHLMonitor, on rank 0: {text}")
        return result, after, error

    def expect(self, tags: Iterable[str]) -> None:
        self._tags |= dict.fromkeys(tags)

    def publish(self, numbers: Mapping[str, float]) -> None:
        """Put numbers into `callback_metrics`, and NaN for every other tag."""
        self.expect(numbers)
        values = torch.tensor([numbers.get(tag, math.nan) for tag in self._tags], device="cpu")
        # Copies, since a checkpoint that holds a view stores all that it is a view of.
        tensors = zip(self._tags, map(torch.clone, values.unbind()), strict=True)
        # In one call, since each look at `callback_metrics` makes Lightning gather its own.
        self._trainer.callback_metrics.update(tensors)

    def notify(self, kind: str, text: str) -> None:
        if self._trainer.is_global_zero:
            self._results().notices.give(kind, text)

    def give_up(self, cause: str) -> None:
        """Where nothing can be measured in this run. Every rank must call it."""
        if self._strict:
            raise LadderError(cause)
        self._switch_off("off", cause)

    def _switch_off(self, kind: str, cause: str) -> None:
        self.is_off = True
        self.publish({})
        self.notify(kind, f"{cause} Nothing is logged, and training goes on.{self._stopping()}")

    def _fail(self, error: Exception) -> None:
        if isinstance(error, MissingNameError):
            self._switch_off("version", str(error))
            return
        self.has_failed, name = True, self._results().history.name
        self._tags = self._tags or {
            f"{name}_drift/layer_1": None,
            f"{name}_alignment/layer_1": None,
        }
        self.publish({})
        detail = literal(f"{type(error).__name__}: {error}")
        goes_on = f"Training goes on, with NaN in `callback_metrics`.{self._stopping()}"
        if is_out_of_memory(error):
            fix = "Lower `probe_size`, or choose fewer `layers` or `quantities`."
            self.notify("memory", f"Measuring ran out of memory ({detail}). {goes_on} {fix}")
        else:
            fix = "Pass `strict=True` to see the traceback."
            self.notify(
                f"failed: {type(error).__name__}", f"Measuring failed ({detail}). {goes_on} {fix}"
            )

    def _stopping(self) -> str:
        stoppers = ask.callbacks_named(self._trainer, "EarlyStopping")
        tags = [stopper.monitor for stopper in stoppers if stopper.monitor in self._tags]
        text = (
            " `EarlyStopping` on {} sees NaN, and ends the fit unless it has `check_finite=False`."
        )
        return text.format(literal(tags[0])) if tags else ""
