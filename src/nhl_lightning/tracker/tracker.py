"""Measure a model at the steps of any training loop."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from time import perf_counter
from typing import Any

from torch import Tensor, nn

from nhl_lightning._compat.modules import without_process_wrappers
from nhl_lightning.functional.inputs import require_counts
from nhl_lightning.limits.finite_width import distances_from_limit
from nhl_lightning.panels.overview import layer_bars, overview
from nhl_lightning.panels.pictures import layer_pictures
from nhl_lightning.panels.summary import summary
from nhl_lightning.panels.writer import Panel, Writer
from nhl_lightning.probe.call import MAX_ROWS, as_call
from nhl_lightning.probe.guard import untracked
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.arguments import as_request
from nhl_lightning.quantities.request import Layers, Request
from nhl_lightning.rates.effective import rate_report
from nhl_lightning.reader import Reading
from nhl_lightning.results import History, Notice, Results
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.verdicts import verdicts_of
from nhl_lightning.tracker import arguments, explain, formats, paths, resuming
from nhl_lightning.tracker.checkpoints import saved_state
from nhl_lightning.tracker.describe import describe
from nhl_lightning.tracker.measurement import Measurement, checksums, lean_baseline, measured
from nhl_lightning.tracker.sketching import sketches
from nhl_lightning.tracker.state import State
from nhl_lightning.tracker.subject import Subject, groups_of

#: How many images or sequences to run at once where the training batch is not known.
_BATCH_SIZE = 32
#: A larger probe is not compared with infinite width, for which its inputs must be kept.
_MOST_KEPT_BYTES = 2**23


class Tracker:
    """`NHLMonitor` for a plain PyTorch or Fabric loop. It records step 0 when it is made.

    >>> import torch
    >>> from torch import nn
    >>> net, x = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(40, 3)
    >>> tracker = Tracker(net, x, x[:, :1])
    >>> _ = net[0].weight.data.neg_()  # Training goes here.
    >>> tracker.measure(step=10)["nhl_drift/layer_1"] > 0
    tensor(True)
    >>> tracker.history.steps, tracker.verdicts
    ([0, 10], {'layer_1': 'learning features'})

    Args:
        module: A module, or any callable.
        inputs: The probe: one array, a tuple of arguments or a dict of keywords.
        targets: One for each sample, or for each position. Integers are classes.
        quantities: "default", "all", or a list of names.
        p: The exponent of the group norms, from 2 to infinity.
        layers: The numbers, names or glob patterns of the layers to report. None reports all.
        name: The start of every tag.
        logger: A Lightning or Fabric logger, a `SummaryWriter`, or a list of them.
        optimizer: One or a list. It adds the effective rates, and tells which weights are trained.
        mask: The argument that marks the unpadded positions, if its name is not a usual one.
        probe_size: The most rows for a layer whose rows are positions. None allows 8,192.
        batch_size: The most samples to run at once. None runs 32 images or sequences.
        ignore_index: The class label that stands for no label.
        bias_lr: The rate at which the tangent kernel counts trainable biases. None stands for 1.
    """

    _state: State
    _writer: Writer
    #: The last measurement and its step, while that has no pictures.
    _undrawn: tuple[Measurement, int] | None

    def __init__(
        self,
        module: Model,
        inputs: Any,
        targets: Any = None,
        *,
        quantities: str | Sequence[str] = "default",
        p: float = 2.0,
        layers: Layers = None,
        name: str = "nhl",
        logger: Any = None,
        optimizer: Any = None,
        mask: str | None = None,
        probe_size: int | None = None,
        batch_size: int | None = None,
        ignore_index: int = -100,
        bias_lr: float | None = None,
    ) -> None:
        request = as_request(quantities, p, layers, bias_lr, panels=True)
        arguments.check_name(name)
        arguments.check_probe_size(probe_size)
        call = as_call(inputs, "inputs").mapped(lambda tensor, _: tensor.clone())
        labels = arguments.with_ignored(arguments.checked_targets(targets, call), ignore_index)
        if batch_size is None:
            is_flat = all(t.ndim <= 1 + t.is_floating_point() for t in call.tensors)
            batch_size = MAX_ROWS if is_flat else _BATCH_SIZE
        require_counts(batch_size=batch_size)
        probe = Probe((Batch(call, labels),), int(probe_size or MAX_ROWS), int(batch_size), mask)
        module = without_process_wrappers(module)
        state = State(Results.empty(name, "Tracker"), probe=probe, full=True)
        title = getattr(module, "__name__", type(module).__name__)
        state.results.describe(watched=literal(title))
        state.use({"inputs": formats.checksum(call.tensors), "targets": formats.checksum([labels])})
        groups = groups_of(_listed(optimizer))
        subject = Subject(module, None, None if optimizer is None else groups.keys(), groups)
        self._assemble(state, request, subject, Writer(_listed(logger)))
        with self._timed():
            self.start()

    @classmethod
    def from_checkpoint(
        cls,
        path: str | PathLike[str],
        lightning_module: nn.Module,
        *,
        name: str = "nhl",
        quantities: str | Sequence[str] | None = None,
        logger: Any = None,
    ) -> "Tracker":
        """Go on from a monitor's probe, baseline and history, without a fit.

        It measures the weights that `lightning_module` has when you call `measure`, so load those
        that you want. `quantities` defaults to the monitor's.
        """
        state = formats.restored(saved_state(path, name)[1], name, "Tracker")
        if state.probe is None:
            raise ValueError(
                f"'{path}' holds no probe: it was saved with `save_probe=False`, or before the "
                "monitor had found a module. `nhl-lightning report` still gives its curves."
            )
        used = state.arguments
        if quantities is None:
            measured_before = {tag.partition("/")[0] for tag in state.results.last}
            quantities = used.get("quantities") or ["default", *measured_before]
        options = used.get("p", 2.0), used.get("layers"), used.get("bias_lr")
        request = as_request(quantities, *options, panels=True)
        subject = Subject(lightning_module)
        if state.path is not None:
            subject = Subject.within(lightning_module, state.path, state.training)
        state.close_probe()
        tracker = cls.of(state, request, subject, Writer(_listed(logger)))
        if state.baseline is None:
            tracker.start()
        return tracker

    @property
    def history(self) -> History:
        """Every scalar at every measured step."""
        return self._state.results.history

    @property
    def summary(self) -> str:
        """What is watched, the verdicts and the main numbers, as Markdown."""
        return summary(self._state.results)

    @property
    def verdicts(self) -> dict[str, str]:
        """One for each layer at the last measured step, such as {"layer_1": "lazy"}."""
        return verdicts_of(self._state.results)

    @property
    def notices(self) -> list[Notice]:
        """The warnings given so far, each with a `kind` and a `text`."""
        return list(self._state.results.notices)

    def measure(self, step: int) -> dict[str, Tensor]:
        """Measure, record and log the weights as they are after `step` updates."""
        step = operator.index(step)
        with self._timed():
            now = self.evaluate(step, to_record=True)
            # A plain loop has no known end, so any summary may be the last.
            self.record(now, step, summarise=True)
        is_drawn = self._state.picture_step == step or not self._writer.takes_panels
        self._undrawn = None if is_drawn else (now, step)
        return now.scalars.tagged(self.history.name)

    def close(self) -> None:
        """Write the last measurement's pictures, if it has none yet, and flush the logger."""
        undrawn, self._undrawn = self._undrawn, None
        if undrawn is not None:
            self.record(*undrawn, scalars=False, last=True)
        self._writer.flush(self._state.results.notices)

    def state_dict(self, *, save_probe: bool = True) -> dict[str, Any]:
        """Tensors and builtins only. `save_probe=False` leaves out the rows and starting values."""
        return formats.saved(self._state, with_probe=save_probe)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from another tracker's probe, baseline and history."""
        ours, theirs = self._state, formats.restored(state, self.history.name, "Tracker")
        if theirs.probe is None:
            ours.continue_from(theirs)
            resuming.note_moved(
                ours.results.notices, "The state has no probe", "this tracker's own"
            )
        elif theirs.baseline is None:
            raise ValueError("The state's probe was still filling. Use `Tracker.from_checkpoint`.")
        else:
            resuming.compare(theirs, ours.arguments)
            self._state = theirs
        self._undrawn = None

    # What follows serves the monitor, which finds its subject and its probe during a fit.

    @classmethod
    def of(cls, state: State, request: Request, subject: Subject, writer: Writer) -> "Tracker":
        tracker = cls.__new__(cls)
        tracker._assemble(state, request, subject, writer)
        return tracker

    def start(self) -> Measurement:
        """Take the baseline from the starting weights, and record it."""
        state, request, root = self._state, self._request, self._subject.root
        if root is not None and not state.knows_start(root, paths.owner_of(root, state.path)):
            state.start_at(state.step)
            cause = "The model's parameters were replaced while the probe was filling"
            resuming.note_moved(state.results.notices, cause, f"step {state.step}")
        step = state.results.start_step
        with untracked(), self._starting_weights():
            reading = self._read(inputs=request.wants("summary"))
            request.check_layers(ladder := reading.ladder)
            baseline, sums = lean_baseline(ladder, request, state.targets), checksums(ladder)
            now = measured(reading, request, state.targets, baseline, sums)
            if request.wants("summary") and ladder.links and len(ladder.inputs):
                pairs = zip(distances_from_limit(ladder), ladder.widths, strict=False)
                state.results.describe(distances=[list(pair) for pair in pairs])
            state.set_baseline(baseline, sums)
            state.use(arguments.arguments_of(request))
            explain.explain_undefined(state.results.notices, now, step)
            self.introduce(now)
            self.record(now, step, scalars=self.history.last_step != step, summarise=True)
        return now

    def evaluate(self, step: int, *, to_record: bool = False) -> Measurement:
        """Measure without recording. While the probe is filling, on the rows that it has so far."""
        state, request = self._state, self._request
        draws = to_record and state.draws_at(step) and self._writer.takes_panels
        with untracked():
            baseline = None
            if state.baseline is None and state.start_weights is not None:
                with self._starting_weights():
                    baseline = lean_baseline(self._read().ladder, request, state.targets)
            reading = self._read()
            baseline = baseline or state.place_baseline(reading.ladder.device)
            memo = state.memo if draws else None
            now = measured(reading, request, state.targets, baseline, state.unmoved, memo)
            explain.explain_undefined(state.results.notices, now, step)
        return now

    def introduce(self, now: Measurement) -> None:
        """Describe the model for the summary, and say what is amiss with the probe or the rates."""
        state, notices = self._state, self._state.results.notices
        assert state.probe is not None
        rates = rate_report(now.reading, self._subject.groups)
        describe(state.results, now.context, state.probe, rates)
        notices.give_all(now.reading.doubts | rates.notices)
        if state.targets and self._request.wants_targets:
            explain.explain_targets(notices, now.context)
        explain.explain_absent(notices, now)

    def record(
        self,
        now: Measurement,
        step: int,
        *,
        scalars: bool = True,
        summarise: bool = False,
        last: bool = False,
    ) -> None:
        """Add a measurement to the history, and write it. Some steps get pictures too."""
        state, results, wants = self._state, self._state.results, self._request.wants
        if not results.setup.rows:
            # The state came from a checkpoint that did not describe the model.
            self.introduce(now)
        if scalars:
            state.record(step, now.numbers, now.latest)
            self._writer.scalars(self.tagged(now.numbers), step, results.notices)
        is_first = state.picture_step is None
        is_due = state.draws_at(step, last=last)
        state.picture_step = step if is_due else state.picture_step
        if is_due and not is_first:
            self.check_rates(now.reading)
        if not self._writer.takes_panels:
            return
        panels: dict[str, Panel | None] = {}
        if is_due:
            drawn = now.sketches or sketches(now.context, state.memo)[0]
            panels |= layer_pictures(drawn, self.history.labels, step)
            # TensorBoard keeps ten images a tag, and may drop the first.
            panels |= {
                f"{t}_start": p for t, p in panels.items() if is_first and t.startswith("kernel/")
            }
        if is_due and wants("overview"):
            panels |= {"overview/figure": overview(results), "overview/layers": layer_bars(results)}
        if wants("summary") and (is_due or summarise or last):
            panels["summary"] = self.summary
        present = {tag: panel for tag, panel in panels.items() if panel is not None}
        self._writer.panels(self.tagged(present), step, results.notices)

    def check_rates(self, reading: Reading) -> None:
        """A scheduler may have changed them since the start."""
        self._state.results.notices.give_all(rate_report(reading, self._subject.groups).notices)

    def tagged(self, by_part: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self.history.name}_{tag}": value for tag, value in by_part.items()}

    def _assemble(self, state: State, request: Request, subject: Subject, writer: Writer) -> None:
        self._state, self._request, self._subject, self._writer = state, request, subject, writer
        self._undrawn = None
        self._since, self._spent = perf_counter(), 0.0

    def _read(self, *, inputs: bool = False) -> Reading:
        extras, probe = self._request.extras, self._state.place_probe(self._subject.model)
        is_small = probe.bytes < _MOST_KEPT_BYTES
        if inputs and is_small and all(t.is_floating_point() for t in probe.chunks[0].tensors):
            extras = replace(extras, inputs=True)
        reading = self._subject.read(probe, extras)
        if probe.first_rows and all(rung.tokens == 1 for rung in reading.ladder.rungs):
            # Its baseline has no positions, so convolutions can have the usual rows.
            self._state.spread_rows()
            return self._read(inputs=inputs)
        return reading

    def _starting_weights(self) -> Any:
        weights, root = self._state.start_weights, self._subject.root
        return nullcontext() if weights is None or root is None else weights.swapped_into(root)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._spent += perf_counter() - start
        self._state.results.timed(self._spent, perf_counter() - self._since)


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]
