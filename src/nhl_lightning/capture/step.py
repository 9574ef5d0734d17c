"""What one training step trained, and on which calls. While it runs, tensors are only copied."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from nhl_lightning._compat.modules import plain_name
from nhl_lightning.capture import labels
from nhl_lightning.capture.batches import (
    Path,
    Source,
    source_of,
    tensors_of,
    usual_inputs,
    usual_targets,
)
from nhl_lightning.capture.calls import CallRecorder, RecordedCall
from nhl_lightning.capture.labels import Labels
from nhl_lightning.capture.losses import Losses, leaves_before
from nhl_lightning.probe.call import MAX_ROWS, Call, parameter_names
from nhl_lightning.probe.fingerprints import fingerprints
from nhl_lightning.probe.modules import may_be_deep
from nhl_lightning.probe.probe import Batch
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.subject import named_parameters

#: Every node of a step that could not be listened to.
_ALL_NODES = range(2**63)
_FEW_ROWS = 5


class Example(NamedTuple):
    """One call of a training step, with what is known about it."""

    call: Call
    #: For each leaf that lists the samples, by its index: where in the batch it is.
    sources: dict[int, Source | None]
    #: The batch's.
    tensors: Mapping[Path, Tensor]
    labels: Labels
    #: Whether the step was not seen to make it, and it is `forward` on the batch's inputs.
    is_assumed: bool

    @property
    def batch(self) -> Batch:
        return Batch(self.call, self.labels.values)

    @property
    def first_source(self) -> Source | None:
        return next(iter(self.sources.values()))


class Step:
    def __init__(
        self,
        root: nn.Module,
        wanted: str | None,
        held: Collection[Tensor],
        batch: Any,
        chosen: Tensor | None,
    ) -> None:
        """`wanted` limits it to one path, and `target=` picked `chosen`. Optimizers hold `held`,
        which is empty for a validation step."""
        self._root, self.chosen = root, chosen
        self._all = named_parameters(root)
        self._weights = {name: p for name, p in self._all.items() if p in held}
        #: A copy, so that changes in place show like any others.
        self.tensors = {path: tensor.clone() for path, tensor in tensors_of(batch).items()}
        points = (
            (path, module, name)
            for path, module, name in paths.entry_points(root)
            if (plain_name(wanted) in (path, f"{path}.{name}") if wanted else may_be_deep(module))
        )
        self.recorder = CallRecorder(points, inner=bool(held))
        self._losses = Losses()
        self._with_gradients: set[str] = set()
        #: Gradients from before the step, which a teacher may still have.
        self._stale = {name: p.grad for name, p in self._all.items() if not wanted or p not in held}
        #: Stands for the model's own `forward`, where the step was not heard to call it.
        self._whole = RecordedCall("forward", nodes=_ALL_NODES, arguments=self._usual_call())

    def add_loss(self, loss: Tensor) -> None:
        self._losses.add(loss, [*self.recorder.calls, self._whole])

    def note_gradients(self) -> None:
        """They tell the trained weights that a graph hides, as sharding and checkpointing do."""
        present = ((name, p.grad) for name, p in self._all.items() if p.grad is not None)
        self._with_gradients |= {n for n, grad in present if grad is not self._stale.get(n)}

    def note_changes(self, start: dict[str, Any]) -> None:
        """The last resort, for a step that shows neither its loss nor any gradient."""
        if self._with_gradients.isdisjoint(self._weights) and not self._losses.uses:
            now = self._weights.items()
            self._with_gradients = {n for n, p in now if n in start and not p.equal(start[n].to(p))}

    @cached_property
    def trained(self) -> list[str]:
        """The names of the weights that the loss's gradient reaches and an optimizer holds."""
        return [name for name in self._weights if self._is_reached(name)]

    @property
    def unheld(self) -> list[str]:
        """The names of those that it reaches and no optimizer holds."""
        return [name for name in self._all if name not in self._weights and self._is_reached(name)]

    def candidates(self, named: bool) -> list[RecordedCall]:
        """One call for each path, the one with most trained weights first.

        Unless the path was `named`, those with none are left out.
        """
        sizes = {recorded: self._size(recorded) for recorded in self.recorder.calls}
        # A call whose derivative the loss takes uses some of its weights only afterwards.
        largest = {call.path: size for call, size in sorted(sizes.items(), key=itemgetter(1))}
        ranks = {
            c: (largest[c.path] * bool(size), *self._rank(c), size) for c, size in sizes.items()
        }
        best: dict[str, RecordedCall] = {}
        for recorded in sorted(ranks, key=ranks.__getitem__, reverse=True):
            # A method that returns a loss is usually the step itself, with its noise and teachers.
            if named or (ranks[recorded][0] and (recorded.outputs or recorded.is_forward)):
                best.setdefault(recorded.path, recorded)
        return list(best.values())

    @property
    def batch_size(self) -> int:
        return next(map(len, self.tensors.values()), 0) or MAX_ROWS

    def unheard(self) -> list[RecordedCall]:
        """The model's own `forward` on the batch, if it has one that the step did not call."""
        is_heard = any(recorded.path == "forward" for recorded in self.recorder.calls)
        return [] if is_heard or self._whole.arguments is None else [self._whole]

    def in_front(self, recorded: RecordedCall) -> list[str]:
        """The trained weights that a call's arguments depend on."""
        leaves = leaves_before(recorded.upstream)
        return [name for name in self.trained if self._weights[name] in leaves]

    def example(
        self, recorded: RecordedCall, has_target: bool, lay: Callable[[Call], Call]
    ) -> Example | None:
        """None if the call's arguments were not kept. `has_target` says that `target=` is given.

        `lay` finds which axes of the call list the samples.
        """
        if (made := recorded.call()) is None:
            return None
        batch, chosen = self.samples_first(made, call := lay(made))
        leaves = enumerate(zip(call.leaves, call.per_sample, strict=True))
        tensors = {i: leaf for i, (leaf, flag) in leaves if flag and isinstance(leaf, Tensor)}
        sources = {index: source_of(leaf, batch) for index, leaf in tensors.items()}
        found = self._labels(recorded, call, batch, chosen, has_target)
        if found is None:
            outputs = recorded.shapes[0].numel() // call.samples if recorded.shapes else 0
            inputs = self._inputs(tensors.values(), sources.values())
            found = labels.from_batch(
                batch, inputs, call.samples, outputs, self._teachers(recorded)
            )
        return Example(self.placed(call), sources, batch, found, recorded is self._whole)

    def samples_first(self, made: Call, call: Call) -> tuple[dict[Path, Tensor], Tensor | None]:
        """The batch's tensors and what `target=` picked, which may have come positions first."""
        if not call.turned or source_of(made.leaves[call.turned[0]], self.tensors) is None:
            return self.tensors, self.chosen
        turned = {path: call.samples_first(tensor) for path, tensor in self.tensors.items()}
        return turned, None if self.chosen is None else call.samples_first(self.chosen)

    def placed(self, call: Call) -> Call:
        """Knowing which of its tensors the step left on the host."""
        if all(parameter.is_cpu for parameter in self._all.values()):
            return call
        on_host = (i for i, v in enumerate(call.leaves) if isinstance(v, Tensor) and v.is_cpu)
        return replace(call, on_host=tuple(on_host))

    def _labels(
        self,
        recorded: RecordedCall,
        call: Call,
        batch: Mapping[Path, Tensor],
        chosen: Tensor | None,
        has_target: bool,
    ) -> Labels | None:
        """None where neither a loss nor `target=` says what they are."""
        shown = [
            replace(loss, values=call.samples_first(loss.values, like_outputs=True))
            for loss in self._losses.targets[recorded]
        ]
        true = [loss for loss in shown if not labels.lists_places(loss, batch)]
        found = labels.from_losses(true, batch, call.samples)
        if has_target:
            return labels.from_target(chosen, found, call, batch)
        found = found or labels.from_side_losses(self._losses.everywhere, batch, call.samples)
        return found or (labels.under_a_contrastive_loss() if len(true) < len(shown) else None)

    def _is_reached(self, name: str) -> bool:
        return self._all[name] in self._losses.uses or name in self._with_gradients

    def _teachers(self, recorded: RecordedCall) -> list[str]:
        """The other networks that are not trained, and give outputs of the same shape."""
        others = (o for o in self.recorder.calls if o.path != recorded.path and not o.outer)
        alike = (o for o in others if o.shapes and o.shapes[:1] == recorded.shapes[:1])
        return list(dict.fromkeys(other.path for other in alike if not self._size(other)))

    def _inputs(self, tensors: Iterable[Tensor], sources: Iterable[Source | None]) -> set[Path]:
        """The batch's tensors that go into a call: as they are or, to judge by size, changed."""
        found: set[Path] = set()
        for tensor, source in zip(tensors, sources, strict=True):
            alike = (
                p for p, t in self.tensors.items() if t.numel() == tensor.numel() > len(tensor)
            )
            found.update([source.path] if source else [p for p in alike if p not in found][:1])
        return found

    def _usual_call(self) -> Call | None:
        if not paths.has_forward(self._root):
            return None
        names = parameter_names(self._root)
        keywords = {name: self.tensors[name,] for name in names if (name,) in self.tensors}
        if len(keywords) > 1:
            return Call.of((), keywords)
        path = usual_inputs(self.tensors, usual_targets(self.tensors))
        return (
            None
            if path is None or not self.tensors[path].numel()
            else Call.of((self.tensors[path],), {})
        )

    def _rank(self, recorded: RecordedCall) -> tuple[int, ...]:
        shown = self._losses.targets[recorded]
        return (
            recorded.arguments is not None,
            bool(recorded.outputs),
            self._losses.reach(recorded),
            bool(recorded.nodes),
            not recorded.is_transformed,
            -len(recorded.outer),
            # A physics-informed step also calls the network on a few points of the boundary.
            min(distinct := self._distinct_rows(recorded), _FEW_ROWS),
            any(source_of(targets.values, self.tensors) is not None for targets in shown),
            distinct,
            any(targets.is_traced for targets in shown),
            bool(shown),
        )

    def _distinct_rows(self, recorded: RecordedCall) -> int:
        """They are counted only where the step has several calls of one path to choose from."""
        has_rival = sum(other.path == recorded.path for other in self.recorder.calls) > 1
        if recorded.arguments is None or not has_rival:
            return _FEW_ROWS
        return len(fingerprints(recorded.arguments.tensors).cpu().unique())

    def _size(self, recorded: RecordedCall) -> int:
        """How many trained weights a call has."""
        uses, owner = self._losses.uses, paths.owner_of(self._root, recorded.path)
        size = 0
        for name in self.trained:
            if (weight := self._weights[name]) in uses:
                size += weight.numel() * any(number in recorded.nodes for number in uses[weight])
            else:
                size += weight.numel() * paths.is_within(name, owner)
        return size
