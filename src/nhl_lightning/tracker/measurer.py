"""Take a run's measurements of a model, add them to its results, and write them to the loggers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from nhl_lightning.functional.kernels import layer_kernel
from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.checks import settle
from nhl_lightning.limits.finite_width import distances_from_limit
from nhl_lightning.panels.board import panels_at
from nhl_lightning.panels.writer import Writer
from nhl_lightning.probe.guard import untracked
from nhl_lightning.probe.probe import Probe
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.rates.effective import bias_rate, rate_report
from nhl_lightning.reader import Extras, Reading
from nhl_lightning.results.causes import CAUSES, causes_of
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker import arguments, explain, held_out, judging, symptoms
from nhl_lightning.tracker.describe import describe
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.measurement import Measurement, measured
from nhl_lightning.tracker.phases import Filling, Measuring
from nhl_lightning.tracker.run import Run
from nhl_lightning.tracker.sketching import sketches
from nhl_lightning.tracker.start import Start
from nhl_lightning.tracker.subject import Subject

#: A larger probe is not compared with infinite width, for which its inputs must be kept.
_MOST_KEPT_BYTES = 2**23
_REPLACED = "The model's parameters were replaced while the probe was filling"
_HIDDEN = "The forward pass depends on something outside the model that has changed since the start"
_REBUILT = "The model's layers are no longer those of the baseline"


@dataclass
class Measurer:
    """It holds no state of its own. All is measured at `run.step`."""

    run: Run
    request: Request
    subject: Subject
    writer: Writer

    @untracked()
    def start(self) -> Measurement:
        """Take the baseline from the starting weights, and record it."""
        run = self.run
        if cause := self._why_not_the_start():
            self._restart(cause)
        with self._starting_weights():
            reading = self._read(inputs=self.request.wants("summary"))
            ladder, targets = reading.ladder, _targets_of(run.found.probe)
            self.request.check_layers(ladder)
            if self.request.wants("tangent"):
                run.use({"bias_rate": bias_rate(reading, self.subject.groups)})
            stacks = Context(ladder, self.request, targets).stacks
            arguments.check_kernels(self.request, (len(f) for s in stacks for f in s.features))
            start = Start.of(ladder, self._request, targets, self.subject.matrices())
            now = measured(reading, self._request, targets, start.baseline, start.checksums)
            if self.request.wants("summary") and ladder.links and len(ladder.inputs):
                pairs = zip(distances_from_limit(ladder), ladder.widths, strict=False)
                run.results.describe(distances=[list(pair) for pair in pairs])
            is_trained = run.results.start_step > 0 or symptoms.looks_trained(ladder)
            run.results.describe(starts_trained=is_trained)
            run.use(arguments.arguments_of(self.request))
            explain.explain_undefined(run.notices, now, run.results.start_step)
            self._introduce(now)
            run.begin(start)
            now = replace(now, held_out=self._start_held_out())
            self.record(now, step=run.results.start_step)
        return now

    @untracked()
    def hold_out(self, found: HeldOut) -> None:
        """Take rows that have come after the start, and fill in their first point."""
        run = self.run
        run.hold_out(found)
        if not isinstance(run.phase, Measuring) or found.probe is None:
            return
        if run.phase.weights is None or self._why_not_the_start():
            run.hold_out(HeldOut(reason=held_out.NO_START))
            return
        with self._starting_weights():
            if (context := self._start_held_out()) is not None:
                memo = run.found.held_out.probe.memo  # type: ignore[union-attr]
                self.add(run.results.start_step, judging.on_held_out_rows(context, memo)[1])

    @untracked()
    def measure(self, *, held_out: bool = False, thorough: bool = False) -> Measurement:
        """Without recording. `held_out` also reads those rows.

        A `thorough` one, for a step with pictures, repeats the reader's checks and makes sketches.
        """
        run = self.run
        if isinstance(run.phase, Filling):
            self.start()
        reading, start = self._read(verify=thorough), self._phase.start
        targets = _targets_of(self._phase.probe)
        if start is not None and not start.fits(reading, targets, self.subject.matrices):
            self._restart(_REBUILT)
            return self.start()
        run.place_start(reading.ladder.device)
        phase, unmoved = self._phase, run.results.latest.unmoved
        baseline = None if phase.start is None else phase.start.baseline
        sums = None if phase.start is None else phase.start.checksums
        if sums is not None and unmoved is not None:
            sums = {part: sums[part] for part in unmoved if part in sums}
        memo = phase.probe.memo if thorough and self.writer.takes_panels else None
        with self._checking(reading):
            now = measured(reading, self._request, targets, baseline, sums, memo)
        explain.explain_undefined(run.notices, now, run.step)
        reads = held_out and phase.held_out.is_ready and self.request.wants_held_out
        return replace(now, held_out=self._read_held_out()) if reads else now

    @untracked()
    def check(self) -> None:
        """Repeat the reader's checks, for the points that were measured without them."""
        # A model that has since been taken apart says nothing about those points.
        with suppress(Exception):
            reading = self._read(verify=True)
            with self._checking(reading):
                settle(reading.checks)

    def scores(self, now: Measurement) -> dict[str, float]:
        """Without recording."""
        run = self.run
        return judging.judged(now, run.step, self._phase, self.subject, run.results)[0]

    def log(self) -> dict[str, float]:
        """Measure and record a step. Returns its numbers by "quantity/part"."""
        if isinstance(self.run.phase, Filling):
            self.start()
        draws = self.run.draws_at(self.run.step)
        return self.record(self.measure(held_out=draws, thorough=draws))

    @untracked()
    def record(
        self, now: Measurement, *, step: int | None = None, last: bool = False, anew: bool = False
    ) -> dict[str, float]:
        """What a step has already stays, unless `anew`. Some steps get scores and pictures too."""
        run, results = self.run, self.run.results
        step = run.step if step is None else step
        if not results.setup.rows:
            # The state came from a checkpoint that did not describe the model.
            self._introduce(now)
        is_first, is_due = run.picture_step is None, run.draws_at(step)
        draws = is_due or (last and step != run.picture_step)
        known, numbers = not anew and bool(results.at(step)), now.numbers
        if not known:
            results.add(step, numbers, now.latest)
        fresh = {} if known else numbers
        if draws or last or now.latest.not_finite:
            numbers = numbers | self.judge(now, step)
            fresh = fresh | self._added(step, numbers)
        self._write(step, fresh)
        if is_due:
            run.drew_at(step)
        if draws and not is_first:
            self.check_rates(now.reading)
        if draws:
            self.keep_kernels(now.context, step)
        if last:
            run.notices.give_all(causes_of(results))
        if self.writer.takes_panels and (draws or last or anew):
            drawn = (
                (now.sketches or sketches(now.context, self._phase.probe.memo)[0]) if draws else {}
            )
            whole = draws or (last and bool(fresh))
            panels = panels_at(results, self.request.quantities, drawn, step, is_first, whole)
            self.writer.panels(panels, step, run.notices)
        return numbers

    @untracked()
    def judge(self, now: Measurement, step: int) -> dict[str, float]:
        """Bring the verdicts up to a measurement. Returns its scores, which it does not record."""
        results = self.run.results
        scores, evidence = judging.judged(now, step, self._phase, self.subject, results)
        results.judge(evidence)
        causes = causes_of(results)
        for kind in set(CAUSES) - causes.keys():
            results.notices.withdraw(kind)
        # The other causes often pass in a healthy run, so they wait for its end.
        results.notices.give_all({k: text for k, text in causes.items() if k == "untrained"})
        return scores

    def conclude(self, now: Measurement | None = None) -> dict[str, float]:
        """Record the last point. A run that still waits for rows goes on waiting, for a resume."""
        run, phase = self.run, self.run.found
        if isinstance(phase, Measuring) and not phase.held_out.is_awaited:
            return self.record(now or self.measure(held_out=True, thorough=True), last=True)
        twin = self.settled()
        numbers = twin.conclude(now)
        if twin.run.results.start_step == run.results.start_step:
            run.take_results(twin.run.results)
        else:
            run.become(twin.run)
        return numbers

    def settled(self, *, quiet: bool = False) -> "Measurer":
        """On a copy of the run that makes do with the rows that it has."""
        writer = Writer([]) if quiet else self.writer
        twin = replace(self, run=self.run.copy(quiet=quiet), writer=writer)
        twin.run.close_probe()
        if (waiting := twin.run.found.held_out).is_awaited:
            twin.hold_out(replace(waiting, is_awaited=False))
        if isinstance(twin.run.phase, Filling):
            twin.start()
        return twin

    def check_rates(self, reading: Reading) -> None:
        """A scheduler may have changed them since the start."""
        self.run.notices.give_all(rate_report(reading, self.subject.groups).notices)

    @property
    def _phase(self) -> Measuring:
        assert isinstance(self.run.phase, Measuring)
        return self.run.phase

    @property
    def _request(self) -> Request:
        """With the rate of the biases that the optimizer had at the start, unless one is given."""
        rate = self.run.arguments.get("bias_rate") if self.request.bias_lr is None else None
        return self.request if rate is None else replace(self.request, bias_lr=rate)

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Record and write those numbers that the step lacks."""
        self._write(step, self._added(step, numbers))

    def _added(self, step: int, numbers: Mapping[str, float]) -> dict[str, float]:
        known = self.run.results.at(step)
        if fresh := {tag: value for tag, value in numbers.items() if tag not in known}:
            self.run.results.add(step, fresh)
        return fresh

    def _write(self, step: int, numbers: Mapping[str, float]) -> None:
        results = self.run.results
        if numbers and step != results.earlier_until:
            self.writer.scalars(results.history.name, numbers, step, results.notices)

    def _introduce(self, now: Measurement) -> None:
        """Describe the model for the summary, and say what is amiss with the probe or the rates."""
        results, probe = self.run.results, self.run.found.probe
        rates = rate_report(now.reading, self.subject.groups)
        describe(results, now.context, probe, rates)
        kinds = {layer.optimizer for layer in rates.layers.values() if layer.rate}
        results.describe(optimizer=kinds.pop() if len(kinds) == 1 else None)
        results.notices.give_all(now.reading.doubts | rates.notices)
        if _targets_of(probe) and self.request.wants_targets:
            explain.explain_targets(results.notices, now.context)
        explain.explain_absent(results.notices, now)

    @contextmanager
    def _checking(self, reading: Reading) -> Iterator[None]:
        """Around settling its checks. If one fails, so may it have at the points without any."""
        run = self.run
        try:
            yield
        except LadderError:
            run.withdraw_unchecked()
            raise
        failed = {check.part for check in reading.checks if not check.has_passed}
        if failed and not failed.isdisjoint(tag.partition("/")[2] for tag in run.results.last):
            run.withdraw_unchecked()
        if reading.verified:
            run.mark_checked()

    def _read(self, *, inputs: bool = False, verify: bool = True) -> Reading:
        self.run.place_probes(self.subject.model)
        extras, probe = self.request.extras, self.run.found.probe
        inputs = inputs and probe.bytes < _MOST_KEPT_BYTES
        if inputs and all(tensor.is_floating_point() for tensor in probe.chunks[0].tensors):
            extras = replace(extras, inputs=True)
        reading = self.subject.read(probe, extras, verify=verify)
        if probe.first_rows and all(rung.tokens == 1 for rung in reading.ladder.rungs):
            # Its baseline has no positions, so convolutions can have the usual rows.
            self.run.change_probes(lambda old: replace(old, first_rows=False))
            return self._read(inputs=inputs, verify=verify)
        return reading

    def _read_held_out(self, probe: Probe | None = None) -> Context:
        self.run.place_probes(self.subject.model)
        probe = probe or self.run.found.held_out.probe
        assert probe is not None
        reading = self.subject.read(probe, Extras(inputs=False), verify=False)
        ladder = reading.ladder.without(settle(reading.checks).failed)
        return Context(ladder, self.request, _targets_of(probe))

    def _start_held_out(self) -> Context | None:
        """With the starting weights in place. Rows that do not read like the probe are dropped."""
        run, found = self.run, self.run.found.held_out
        if found.probe is None or found.is_awaited or not self.request.wants_held_out:
            run.hold_out(found)
            return None
        run.hold_out(found := held_out.sampled(found.probe, run.found.probe))
        if found.probe is None:
            return None
        try:
            trial = self._read_held_out(found.probe.thinned(2))
            run.hold_out(HeldOut(found.probe.thinned(held_out.samples_for(trial))))
            context = self._read_held_out()
            probe = run.found.held_out.probe
            assert probe is not None and self._phase.start is not None
            if not self._phase.start.has_layers_of(context):
                raise ValueError("they give other layers or targets than the probe does")
            run.hold_out(HeldOut(probe, judging.on_held_out_rows(context, probe.memo)[0]))
        except Exception as error:
            cause = literal(f"{type(error).__name__}: {error}")
            run.hold_out(HeldOut(reason=f"The held-out rows could not be measured ({cause})."))
            return None
        return context

    @untracked()
    def keep_kernels(self, context: Context, step: int) -> None:
        if not self.request.keeps_kernels:
            return
        history, stacks = self.run.results.history, context.stacks
        pairs = (pair for stack in stacks for pair in zip(stack.parts, stack.features, strict=True))
        history.kept[step] = {part: layer_kernel(features).cpu() for part, features in pairs}
        targets = {stack.targets for stack in stacks}
        if len(targets) == 1 and (shared := targets.pop()) and shared.labelled is None:
            history.row_targets = shared.values.cpu()

    def _why_not_the_start(self) -> str:
        """Why the starting weights no longer give the model as it was; empty if they do."""
        if (weights := self.run.phase.weights) is None:
            return ""
        if not weights.cover(self.subject.holder, self.subject.owner):
            return _REPLACED
        if (witness := weights.witness) is None or witness.step == self.run.step:
            return ""
        with self._starting_weights():
            ladder = self.subject.read(witness.rows, Extras(inputs=False), verify=False).ladder
        pairs = zip(symptoms.layer_sizes(ladder), witness.layer_sizes, strict=False)
        differs = any(not math.isclose(a, b, rel_tol=1e-4) for a, b in pairs if math.isfinite(b))
        return _HIDDEN * differs

    def _restart(self, cause: str) -> None:
        phase = self.run.found
        self.subject = self.subject.relearnt()
        weights = self.subject.weights_now() if phase.held_out.is_awaited else None
        self.run.restart(cause, replace(phase.watched, training=self.subject.training), weights)

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        weights = self.run.phase.weights
        with nullcontext() if weights is None else weights.swapped_into(self.subject.holder):
            yield


def _targets_of(probe: Probe) -> Targets:
    memo: dict[Any, Targets] = probe.memo
    if "targets" not in memo:
        memo["targets"] = Targets([(call.samples, targets) for call, targets in probe.batches])
    return memo["targets"]
