"""Choose the module to watch from what a step trained, and begin its probe."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nhl_lightning._compat.names import MissingNameError
from nhl_lightning.capture import doubts
from nhl_lightning.capture.batches import Path
from nhl_lightning.capture.calls import RecordedCall
from nhl_lightning.capture.given import GivenProbe
from nhl_lightning.capture.matching import matched
from nhl_lightning.capture.settings import DEFAULT_ROWS, Settings
from nhl_lightning.capture.step import Example, Step
from nhl_lightning.capture.transfer import Prepared, Transfer, prepared
from nhl_lightning.capture.validation import layout_of
from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.ladder.checks import settle
from nhl_lightning.probe.call import MAX_ROWS
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.reader import Extras
from nhl_lightning.results.markdown import listed, literal
from nhl_lightning.tracker import paths, symptoms
from nhl_lightning.tracker.arguments import WrongArgumentError, check_kernels
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.phases import Watched
from nhl_lightning.tracker.run import Run, first_samples
from nhl_lightning.tracker.subject import Subject, Training
from nhl_lightning.tracker.weights import Witness

#: Positions of one sample are alike, so a probe of positions has at least so many samples.
FEWEST_SAMPLES = 32
_TRIAL_SAMPLES = 16


@dataclass
class Choice:
    """Between steps: try the candidates in turn, and give the first that reads to the run."""

    settings: Settings
    run: Run
    #: The whole model.
    subject: Subject
    #: None where the model has no batch-transfer hooks of its own.
    transfer: Transfer | None
    #: Why each candidate was passed over, by path.
    errors: dict[str, Exception] = field(default_factory=dict)

    def after(self, step: Step) -> Example | None:
        """Returns the call that was chosen, if it was one of the step's."""
        named = self.settings.module
        candidates = step.candidates(named=bool(named))
        if named == "forward" or (named is None and step.trained):
            candidates += step.unheard()
        for recorded in candidates:
            if (example := self._try_call(step, recorded, candidates)) is not None:
                return example
            if any(map(is_out_of_memory, self.errors.values())):
                return None
        has_entry = named or paths.has_forward(self.subject.holder)
        if self.settings.probe and not candidates and has_entry:
            self.without_step(named or "forward", step.tensors, step.batch_size)
        self._raise_if_named()
        return None

    def without_step(self, path: str, tensors: Mapping[Path, Tensor], batch_size: int) -> None:
        """Watch a path on the given probe, if it reads. `tensors` are those of some batch."""
        assert self.settings.probe is not None
        given = prepared(self.settings.probe, self.transfer, tensors, None)
        batches = [Batch(batch.call, batch.targets) for batch in given.probe.batches]
        if self._try(Watched(path), batches, batch_size):
            why = "which `module=` names" if self.settings.module else "which takes the probe"
            self.run.results.describe(watched=f"{literal(path)}, {why}")
            self._explain_given(given)
            self._doubt_targets({})
            if isinstance(others := self.settings.held_out, GivenProbe):
                others = prepared(others, self.transfer, tensors, None).probe
                self._hold_out([Batch(batch.call, batch.targets) for batch in others.batches])
        self._raise_if_named()

    def _try_call(
        self, step: Step, recorded: RecordedCall, candidates: list[RecordedCall]
    ) -> Example | None:
        settings, path = self.settings, self.settings.module or recorded.path
        has_target = settings.target is not None and not settings.probe
        example = step.example(recorded, has_target, replace(self.subject, path=path).laid_out)
        if example is None:
            self.errors[path] = LadderError(
                "Its arguments are not all dense tensors and plain values, in tuples and dicts."
            )
            return None
        if settings.probe and example.call.turned and example.first_source is not None:
            raise WrongArgumentError(
                "The batches list their positions first, and `probe` is cut along its first axis. "
                "Leave it out, so that the rows come from training."
            )
        batches, given = [example.batch], None
        if settings.probe is not None:
            batches, given = self._like(example, path, settings.probe)
        training = Training.of(self.subject.holder, step.trained, step.unheld)
        watched = Watched(path, training, layout_of(example), example.labels.is_fitted)
        if not self._try(watched, batches, example.call.samples):
            return None
        self._explain(step, recorded, candidates, example, given)
        if isinstance(settings.held_out, GivenProbe):
            self._hold_out(self._like(example, path, settings.held_out)[0])
        return example

    def _like(self, example: Example, path: str, given: GivenProbe) -> tuple[list[Batch], Prepared]:
        """Given rows, as calls like the step's."""
        source, model = example.first_source, paths.resolve(self.subject.holder, path)
        ready = prepared(given, self.transfer, example.tensors, source and source.path)
        has_target = self.settings.target is not None
        found = [matched(batch, model, example, has_target) for batch in ready.probe.batches]
        self.run.notices.give_all(doubts.about_arguments(path, found[0][1]))
        return [batch for batch, _ in found], ready

    def _hold_out(self, batches: list[Batch]) -> None:
        self.run.hold_out(HeldOut(replace(self.run.found.probe, batches=tuple(batches))))

    def _try(self, watched: Watched, batches: list[Batch], batch_size: int) -> bool:
        settings, size, path = self.settings, self.settings.probe_size or DEFAULT_ROWS, watched.path
        subject = replace(self.subject, path=path, training=watched.training)
        trial = batches[0].take(slice(min(_TRIAL_SAMPLES, batch_size)))
        names, weights = trial.call.names(subject.model), self.run.phase.weights
        if settings.mask and settings.mask.removeprefix("~") not in names:
            raise WrongArgumentError(f"`mask` is {settings.mask!r}, but {path!r} is given {names}.")
        rows = Probe((trial,), size, mask=settings.mask)
        try:
            with nullcontext() if weights is None else weights.swapped_into(subject.holder):
                reading = subject.read(rows, Extras(inputs=False))
                settle(reading.checks)
                trained = subject.trained()
            used = (t.requires_grad if trained is None else t in trained for t in reading.used)
            if not settings.module and not any(used):
                raise LadderError(f"The loss trains none of the weights of {path!r}.")
        except MissingNameError:
            raise
        except Exception as error:
            self.errors[path or ""] = (
                error.with_traceback(None) if is_out_of_memory(error) else error
            )
            return False
        probe, wanted = self._first_probe(reading.ladder, trial, batches, batch_size)
        if weights is not None:
            witness = Witness(self.run.step, rows, symptoms.layer_sizes(reading.ladder))
            self.run.keep_start(replace(weights.within(subject.owner), witness=witness))
        self.run.watch(watched, probe, wanted, HeldOut())
        return True

    def _first_probe(
        self, ladder: Ladder, trial: Batch, batches: list[Batch], batch_size: int
    ) -> tuple[Probe, int]:
        """And how many samples it is to get."""
        settings, size = self.settings, self.settings.probe_size or DEFAULT_ROWS
        try:
            settings.request.check_layers(ladder)
        except ValueError as error:
            raise WrongArgumentError(str(error)) from None
        chosen = (p for p, r in ladder.feature_sets.items() if settings.request.chooses(p, r.name))
        wanted, probe = (
            _samples_for(size, ladder, trial),
            Probe((), size, batch_size, settings.mask),
        )
        for batch in batches:
            probe = probe.extended(batch if settings.probe else first_samples(batch, wanted))
        if settings.probe is None:
            check_kernels(settings.request, (size for _ in chosen))
            return probe, wanted
        whole = replace(probe, rows=settings.probe_size or MAX_ROWS)
        probe = probe.thinned(wanted) if settings.probe.is_sampled else whole
        return probe, probe.samples

    def _explain(
        self,
        step: Step,
        recorded: RecordedCall,
        candidates: list[RecordedCall],
        example: Example,
        given: Prepared | None,
    ) -> None:
        settings, results, path = self.settings, self.run.results, self.run.found.watched.path or ""
        passed = [recorded, *recorded.outer, *step.unheard()]
        beside = [
            c.path for c in candidates if c not in passed and not set(c.outer) & {*candidates}
        ]
        why = "the outermost call that the loss trains" + " with the most weights" * bool(beside)
        if settings.module or example.is_assumed:
            why = (
                "which `module=` names" if settings.module else "as the step calls no other network"
            )
        remarks = [f"{literal(p)} could not be read: {literal(e)}" for p, e in self.errors.items()]
        remarks += [_BESIDE.format(literal(p), literal(f"module={p!r}")) for p in beside]
        owners = [paths.owner_of(self.subject.holder, own) for own in (path, *beside)]
        rest = (n for n in step.trained if not any(paths.is_within(n, own) for own in owners))
        if outside := list(dict.fromkeys(name.rpartition(".")[0] or name for name in rest)):
            remarks.append(f"The trained weights of {listed(outside)} lie outside it, unmeasured.")
        results.describe(watched=f"{literal(path)}, {why}", remarks=remarks)
        front = doubts.about_front(path, step.in_front(recorded))
        if given is None:
            origin = example.labels.origin
            results.describe(rows_from=" of the first training data", targets_from=origin)
            results.notices.give_all(front | (doubts.UNHEARD if example.is_assumed else {}))
            self._doubt_targets(doubts.about_gathered_targets(path, example))
            return
        first = given.probe.batches[0]
        results.notices.give_all(front or doubts.about_given_inputs(path, first, example))
        self._explain_given(given)
        has_target = settings.target is not None
        self._doubt_targets({} if has_target else doubts.about_given_targets(first, example))

    def _explain_given(self, given: Prepared) -> None:
        rows = " of the given probe" + ", sent through the batch-transfer hooks" * given.was_raw
        self.run.results.describe(rows_from=rows, targets_from=", from the given probe")
        self.run.notices.give_all({} if given.fits else doubts.UNLIKE_TRAINING)

    def _doubt_targets(self, found: doubts.Doubts) -> None:
        if self.settings.request.wants_targets:
            has_targets = any(targets is not None for _, targets in self.run.found.probe.batches)
            self.run.notices.give_all(found if has_targets else doubts.NO_TARGETS | found)

    def _raise_if_named(self) -> None:
        named, error = self.settings.module, next(iter(self.errors.values()), None)
        if named and error is not None and not is_out_of_memory(error):
            raise WrongArgumentError(f"`module={named!r}` cannot be watched: {error}") from error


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
    return min(rows, max(FEWEST_SAMPLES, math.ceil(rows / each)))
