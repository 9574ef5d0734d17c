"""Choose the module to watch from what a step trained, and begin its probe."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from nhl_lightning._compat.names import MissingNameError
from nhl_lightning.capture import doubts
from nhl_lightning.capture.given import GivenProbe
from nhl_lightning.capture.matching import matched
from nhl_lightning.capture.step import Example, Step
from nhl_lightning.capture.taps import Heard
from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.probe.call import MAX_ROWS
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.reader import Extras, settle
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.state import State, first_samples
from nhl_lightning.tracker.subject import Subject, Training

DEFAULT_ROWS = 256
_TRIAL_SAMPLES = 16
#: Positions of one sample are alike, so a probe of positions has at least so many samples.
_FEWEST_SAMPLES = 32


class WrongArgumentError(LadderError):
    """An argument of the monitor does not fit the model. It ends a fit even without `strict`."""


@dataclass(frozen=True)
class Wishes:
    """The monitor's arguments that bear on what is watched."""

    request: Request
    module: str | None = None
    has_target: bool = False
    probe: GivenProbe | None = None
    probe_size: int | None = None
    mask: str | None = None


@dataclass
class Choice:
    """Between steps: try the candidates in turn, and give the first that reads to the state."""

    wishes: Wishes
    state: State
    #: The model itself, unless that is sharded.
    plain: nn.Module
    #: Why each candidate was passed over, by path.
    errors: dict[str, Exception] = field(default_factory=dict)

    def after(self, step: Step) -> Example | None:
        """Returns the call that was chosen, if it was one of the step's."""
        named = self.wishes.module
        candidates = step.candidates(named=bool(named))
        if named == "forward" or (named is None and step.trained):
            candidates += step.unheard()
        for heard in candidates:
            if (example := self._try_call(step, heard)) is not None:
                self._explain(step, heard, candidates, example)
                return example
            if any(map(is_out_of_memory, self.errors.values())):
                return None
        if self.wishes.probe and not candidates and (named or paths.has_forward(self.plain)):
            self.without_step(named or "forward", step.batch_size)
        self._raise_if_named()
        return None

    def without_step(self, path: str, batch_size: int) -> None:
        """Watch a path on the given probe as it is, if it reads."""
        assert self.wishes.probe is not None
        batches = [Batch(given.call, given.targets) for given in self.wishes.probe.batches]
        if self._try(path, batches, batch_size, Training()):
            why = "which `module=` names" if self.wishes.module else "which takes the probe"
            self.state.results.describe(watched=f"{literal(path)}, {why}", **_GIVEN)
            self._doubt_targets({})
        self._raise_if_named()

    def _try_call(self, step: Step, heard: Heard) -> Example | None:
        wishes, path = self.wishes, self.wishes.module or heard.path
        example = step.example(heard, wishes.has_target and not wishes.probe)
        if example is None:
            self.errors[path] = LadderError(
                "Its arguments are not all dense tensors and plain values, in tuples and dicts."
            )
            return None
        batches = [example.batch]
        if wishes.probe is not None:
            model = paths.resolve(self.plain, path)
            found = [matched(b, model, example, wishes.has_target) for b in wishes.probe.batches]
            batches = [batch for batch, _ in found]
            self.state.results.notices.give_all(doubts.about_arguments(path, found[0][1]))
        training = Training.of(self.plain, step.trained)
        return example if self._try(path, batches, example.call.samples, training) else None

    def _try(self, path: str, batches: list[Batch], batch_size: int, training: Training) -> bool:
        wishes, size = self.wishes, self.wishes.probe_size or DEFAULT_ROWS
        subject = Subject.within(self.plain, path, training)
        trial = batches[0].take(slice(min(_TRIAL_SAMPLES, batch_size)))
        names = trial.call.names(subject.model)
        if wishes.mask and wishes.mask.removeprefix("~") not in names:
            raise WrongArgumentError(f"`mask` is {wishes.mask!r}, but {path!r} is given {names}.")
        try:
            reading = subject.read(Probe((trial,), size, mask=wishes.mask), Extras(inputs=False))
            settle(reading.checks)
            if not wishes.module and not any(map(subject.trains, reading.used)):
                raise LadderError(f"The loss trains none of the weights of {path!r}.")
        except MissingNameError:
            raise
        except Exception as error:
            self.errors[path] = error.with_traceback(None) if is_out_of_memory(error) else error
            return False
        try:
            wishes.request.check_layers(reading.ladder)
        except ValueError as error:
            raise WrongArgumentError(str(error)) from None
        wanted = _samples_for(size, reading.ladder, trial)
        probe = Probe((), size, batch_size, wishes.mask)
        for batch in batches:
            probe = probe.extended(batch if wishes.probe else first_samples(batch, wanted))
        if wishes.probe is not None:
            whole = replace(probe, rows=wishes.probe_size or MAX_ROWS)
            probe = probe.thinned(wanted) if wishes.probe.is_sampled else whole
        self.state.watch(path, training, probe, probe.samples if wishes.probe else wanted)
        return True

    def _explain(self, step: Step, heard: Heard, candidates: list[Heard], example: Example) -> None:
        wishes, results, path = self.wishes, self.state.results, self.state.path or ""
        is_unheard = heard in step.unheard()
        passed = [heard, *heard.outer, *step.unheard()]
        beside = [
            c.path for c in candidates if c not in passed and not set(c.outer) & {*candidates}
        ]
        why = "the outermost call that the loss trains" + " with the most weights" * bool(beside)
        if wishes.module or is_unheard:
            why = "which `module=` names" if wishes.module else "as the step calls no other network"
        remarks = [f"{literal(p)} could not be read: {literal(e)}" for p, e in self.errors.items()]
        remarks += [_BESIDE.format(literal(p), literal(f"module={p!r}")) for p in beside]
        results.describe(watched=f"{literal(path)}, {why}", remarks=remarks)
        front = doubts.about_front(path, step.in_front(heard))
        if wishes.probe is None:
            results.describe(
                rows_from=" of the first training data", targets_from=example.labels.origin
            )
            results.notices.give_all(front | (doubts.UNHEARD if is_unheard else {}))
            self._doubt_targets(doubts.about_gathered_targets(path, example))
        else:
            given = wishes.probe.batches[0]
            results.describe(**_GIVEN)
            results.notices.give_all(front or doubts.about_given_inputs(path, given, example))
            self._doubt_targets(
                {} if wishes.has_target else doubts.about_given_targets(given, example)
            )

    def _doubt_targets(self, found: doubts.Doubts) -> None:
        if self.wishes.request.wants_targets:
            self.state.results.notices.give_all(
                found if self.state.targets else doubts.NO_TARGETS | found
            )

    def _raise_if_named(self) -> None:
        named, error = self.wishes.module, next(iter(self.errors.values()), None)
        if named and error is not None and not is_out_of_memory(error):
            raise WrongArgumentError(f"`module={named!r}` cannot be watched: {error}") from error


_GIVEN = {"rows_from": " of the given probe", "targets_from": ", from the given probe"}
_BESIDE = "The loss also trains {}; watch it with {}."


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or any(phrase in str(error).lower() for phrase in phrases)


def _samples_for(rows: int, ladder: Ladder, trial: Batch) -> int:
    """How many samples a probe needs for so many rows."""
    samples = trial.call.samples
    if Targets([(samples, trial.targets)]).averages(ladder):
        return rows
    each = min(len(rung.activations) for rung in ladder.feature_sets.values()) / samples
    return min(rows, max(_FEWEST_SAMPLES, math.ceil(rows / each)))
