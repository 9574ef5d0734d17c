"""Measure a model at the steps of any training loop."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning._compat.modules import without_process_wrappers
from nhl_lightning.functional.inputs import require_counts
from nhl_lightning.panels.writer import Writer
from nhl_lightning.probe.call import MAX_ROWS, as_call
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.arguments import as_request
from nhl_lightning.quantities.request import Layers
from nhl_lightning.results import Results
from nhl_lightning.results.causes import causes_of
from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker import arguments, resuming
from nhl_lightning.tracker.checkpoints import saved_run
from nhl_lightning.tracker.front import Front
from nhl_lightning.tracker.held_out import HeldOut
from nhl_lightning.tracker.measurement import Measurement
from nhl_lightning.tracker.measurer import Measurer
from nhl_lightning.tracker.phases import Filling, Measuring, Searching, Watched
from nhl_lightning.tracker.run import Run
from nhl_lightning.tracker.saved_probes import checksum
from nhl_lightning.tracker.subject import Subject, groups_of

#: How many images or sequences to run at once where the training batch is not known.
_BATCH_SIZE = 32
_LABELS = ("label", "labels", "target", "targets")


class Tracker(Front):
    """`NHLMonitor` for a plain PyTorch or Fabric loop. It records step 0 when it is made.

    >>> import torch
    >>> from torch import nn
    >>> net, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)), torch.randn(1024, 8)
    >>> y, optimizer = x[:, :1] * x[:, 1:2], torch.optim.Adam(net.parameters(), 0.03)
    >>> tracker = Tracker(net, x[:256], y[:256], held_out=(x[768:], y[768:]))
    >>> for step in range(1, 201):
    ...     optimizer.zero_grad()
    ...     nn.functional.mse_loss(net(x[:768]), y[:768]).backward()
    ...     optimizer.step()
    ...     if step % 100 == 0:
    ...         numbers = tracker.measure(step)
    >>> tracker.history.steps, tracker.verdicts
    ([0, 100, 200], {'layer_1': 'learning features'})

    Args:
        module: A module, or any callable.
        inputs: The probe: one array, a tuple of arguments or a dict of keywords.
        targets: One for each sample, or for each position. Integers are classes.
        held_out: `(inputs, targets)` that training does not see, of which it takes 256 samples.
            Without them, no verdict can say whether a layer's change has helped.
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
        bias_lr: The rate at which the tangent kernel counts trainable biases. None takes that of
            mean-field SGD groups, and else 1.
        keep_kernels: Keep each layer's kernel at the steps that get pictures, in the history.
    """

    #: The last measurement, and the same while its step lacks scores.
    _last: Measurement | None = None
    _unscored: Measurement | None = None

    def __init__(
        self,
        module: Model,
        inputs: Any,
        targets: Any = None,
        *,
        held_out: tuple[Any, Any] | None = None,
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
        keep_kernels: bool = False,
    ) -> None:
        request = as_request(quantities, p, layers, bias_lr, panels=True)
        arguments.check_name(name)
        arguments.check_probe_size(probe_size)
        module = without_process_wrappers(module)
        call = Subject(module).laid_out(as_call(inputs, "inputs"), batch_size)
        call = call.mapped(lambda tensor, _: tensor.clone())
        labels = arguments.with_ignored(arguments.checked_targets(targets, call), ignore_index)
        if batch_size is None:
            is_flat = all(t.ndim <= 1 + t.is_floating_point() for t in call.tensors)
            batch_size = MAX_ROWS if is_flat else _BATCH_SIZE
        require_counts(batch_size=batch_size)
        probe = Probe((Batch(call, labels),), int(probe_size or MAX_ROWS), int(batch_size), mask)
        others = _held_out(held_out, probe, ignore_index)
        run = Run(str(name), "Tracker")
        run.watch(Watched(is_supervised=labels is not None), probe, probe.samples, others)
        run.results.describe(watched=literal(getattr(module, "__name__", type(module).__name__)))
        run.use({"inputs": checksum(call.tensors), "targets": checksum([labels])})
        run.use({"held_out": others.probe and checksum(others.probe.batches[0].call.tensors)})
        unused = [key for key in call.names(module) if key.lower() in _LABELS]
        if labels is None and unused and request.wants_targets:
            text = f"The inputs hold {literal(unused[0])}, but there are no `targets`, so there "
            fix = "Pass the labels as `targets` too, shifted as the loss shifts them."
            run.notices.give("targets", f"{text}is no alignment and no score. {fix}")
        subject = Subject(module, groups=groups_of(_listed(optimizer)))
        request = replace(request, keeps_kernels=bool(keep_kernels))
        self._begin(Measurer(run, request, subject, Writer(_listed(logger))))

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
        that you want. `quantities` defaults to the monitor's. It needs the checkpoint's probe
        files, beside it or where they were written.
        """
        saved, run = saved_run(path, name), Run(name, "Tracker")
        run.load(saved.form, saved.finder())
        if isinstance(run.phase, Searching):
            raise ValueError(
                f"'{path}' has no probe: its probe files are missing or damaged, or it was saved "
                "with `save_probe=False`, or before the monitor had found a module. "
                "`nhl-lightning report` still gives its curves."
            )
        used, watched = run.arguments, run.phase.watched
        if quantities is None:
            measured_before = {tag.partition("/")[0] for tag in run.results.last}
            quantities = used.get("quantities") or ["default", *measured_before]
        options = used.get("p", 2.0), used.get("layers"), used.get("bias_lr")
        request = as_request(quantities, *options, panels=True)
        request = replace(request, keeps_kernels=bool(run.results.history.kept))
        subject = Subject(lightning_module, watched.path, watched.training)
        tracker = cls.__new__(cls)
        tracker._begin(Measurer(run, request, subject, Writer(_listed(logger))))
        return tracker

    @property
    def results(self) -> Results:
        """A plain loop has no known end, so its last point is checked and scored on request."""
        self._score_the_last()
        self._run.notices.give_all(causes_of(self._run.results))
        return self._run.results

    def measure(self, step: int) -> dict[str, Tensor]:
        """Measure, record and log the weights as they are after `step` updates."""
        run, measurer, latest = self._run, self._measurer, self._run.step
        self._last = self._unscored = None
        with self._timed():
            run.reach(step := operator.index(step))
            now = measurer.measure(held_out=True, thorough=(draws := run.draws_at(step)))
            numbers = measurer.record(now, anew=True)
        run.reach(max(step, latest))
        if step >= latest:
            self._last, self._unscored = now, None if draws else now
        name, device = run.results.history.name, now.context.ladder.device
        scores = {f"{name}_{tag}": v for tag, v in numbers.items() if tag not in now.numbers}
        values = torch.tensor(list(scores.values()), device=device).unbind() if scores else ()
        return now.scalars.tagged(name) | dict(zip(scores, values, strict=True))

    def close(self) -> None:
        """Write the last measurement's scores and pictures if it has none, and flush the logger."""
        self._score_the_last()
        now, self._last = self._last, None
        if now is not None:
            self._measurer.record(now, last=True)
        self._measurer.writer.flush(self._run.notices)

    def state_dict(self, *, save_probe: bool = True) -> dict[str, Any]:
        """Tensors and builtins only. `save_probe=False` leaves out the rows and starting values."""
        twin = replace(self._measurer, run=self._run.copy(quiet=True))
        if self._unscored is not None:
            twin.judge(self._unscored, twin.run.step)
        return twin.run.saved(with_data=save_probe)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from another tracker's probe, baseline and history."""
        ours, theirs = self._run, self._run.copy()
        theirs.load(state)
        if isinstance(theirs.phase, Filling):
            raise ValueError("The state's probe was still filling. Use `Tracker.from_checkpoint`.")
        # The last measurement may be the state's own, and can then still be scored.
        if (theirs.step, theirs.pieces().keys()) != (ours.step, ours.pieces().keys()):
            self._last = self._unscored = None
        if isinstance(theirs.phase, Searching):
            ours.continue_from(theirs)
        else:
            resuming.compare(theirs, ours.arguments)
            ours.become(theirs)

    def __getstate__(self) -> dict[str, Any]:
        """The last measurement refers to the model's own functions, which may not pickle."""
        self._score_the_last()
        return {**vars(self), "_last": None}

    def _score_the_last(self) -> None:
        run, now, self._unscored = self._run, self._unscored, None
        if now is None:
            return
        if run.checked_step < run.step:
            self._measurer.check()
        if run.results.history.last_step == run.step:
            self._measurer.add(run.step, self._measurer.judge(now, run.step))
            self._measurer.keep_kernels(now.context, run.step)
        else:
            self._last = None

    def _begin(self, measurer: Measurer) -> None:
        self._measurer, self._run = measurer, measurer.run
        self._since, self._spent = perf_counter(), 0.0
        phase = self._run.found
        with self._timed():
            if not isinstance(phase, Measuring) or phase.held_out.is_awaited:
                self._run.become(measurer.settled().run)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._spent += perf_counter() - start
        self._run.results.timed(self._spent, perf_counter() - self._since)


def _held_out(given: Any, probe: Probe, ignore_index: int) -> HeldOut:
    if given is None or given is False:
        return HeldOut()
    if not (isinstance(given, tuple | list) and len(given) == 2 and given[1] is not None):
        raise TypeError(f"`held_out` is a {type(given).__name__}. Pass `(inputs, targets)`.")
    call = as_call(given[0], "held_out", most=None).laid_as(probe.batches[0].call)
    targets = arguments.checked_targets(given[1], call, "`held_out`")
    batch = Batch(call, arguments.with_ignored(targets, ignore_index))
    return HeldOut(replace(probe, batches=(batch,)))


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]
