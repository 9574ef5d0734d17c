"""What one training step trained, and on which calls. While it runs, tensors are only copied."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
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
from nhl_lightning.capture.labels import Labels
from nhl_lightning.capture.losses import Losses, leaves_before
from nhl_lightning.capture.taps import Heard, Taps
from nhl_lightning.probe.call import MAX_ROWS, Call, parameter_names
from nhl_lightning.probe.modules import may_be_deep
from nhl_lightning.probe.probe import Batch
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.subject import named_parameters

#: Every node of a step that could not be listened to.
_ALL_NODES = range(2**63)


class Example(NamedTuple):
    """One call of a training step, with what is known about it."""

    call: Call
    #: For each leaf that lists the samples, by its index: where in the batch it is.
    sources: dict[int, Source | None]
    #: The batch's.
    tensors: Mapping[Path, Tensor]
    labels: Labels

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
        """`wanted` limits it to one path. Optimizers hold `held`, and `target=` picked `chosen`."""
        self._root, self._chosen = root, chosen
        self._weights = {name: p for name, p in named_parameters(root).items() if p in held}
        #: A copy, so that changes in place show like any others.
        self.tensors = {path: tensor.clone() for path, tensor in tensors_of(batch).items()}
        self.taps = Taps(
            (path, module, name)
            for path, module, name in paths.entry_points(root)
            if (plain_name(wanted) in (path, f"{path}.{name}") if wanted else may_be_deep(module))
        )
        self._losses = Losses()
        self._with_gradients: set[str] = set()
        #: Gradients from before the step, which a teacher may still have.
        self._stale = {} if wanted else {name: p.grad for name, p in self._weights.items()}
        #: Stands for the model's own `forward`, where the step was not heard to call it.
        self._whole = Heard("forward", nodes=_ALL_NODES, arguments=self._usual_call())

    def add_loss(self, loss: Tensor) -> None:
        self._losses.add(loss, [*self.taps.heard, self._whole])

    def note_gradients(self) -> None:
        """They tell the trained weights that a graph hides, as sharding and checkpointing do."""
        present = ((name, p.grad) for name, p in self._weights.items() if p.grad is not None)
        self._with_gradients |= {n for n, grad in present if grad is not self._stale.get(n)}

    def note_changes(self, start: dict[str, Any]) -> None:
        """The last resort, for a step that shows neither its loss nor any gradient."""
        if not self._with_gradients and not self._losses.uses:
            now = self._weights.items()
            self._with_gradients = {n for n, p in now if n in start and not p.equal(start[n].to(p))}

    @cached_property
    def trained(self) -> list[str]:
        """The names of the weights that the loss's gradient reaches and an optimizer holds."""
        reached = self._losses.uses
        return [n for n, p in self._weights.items() if p in reached or n in self._with_gradients]

    def candidates(self, named: bool) -> list[Heard]:
        """One call for each path, the one with most trained weights first.

        Unless the path was `named`, those with none are left out.
        """
        ranks = {heard: self._rank(heard) for heard in self.taps.heard}
        best: dict[str, Heard] = {}
        for heard in sorted(ranks, key=ranks.__getitem__, reverse=True):
            # A method that returns a loss is usually the step itself, with its noise and teachers.
            if named or (ranks[heard][0] and (heard.outputs or heard.is_forward)):
                best.setdefault(heard.path, heard)
        return list(best.values())

    @property
    def batch_size(self) -> int:
        return next(map(len, self.tensors.values()), 0) or MAX_ROWS

    def unheard(self) -> list[Heard]:
        """The model's own `forward` on the batch, if it has one that the step did not call."""
        is_heard = any(heard.path == "forward" for heard in self.taps.heard)
        return [] if is_heard or self._whole.arguments is None else [self._whole]

    def in_front(self, heard: Heard) -> list[str]:
        """The trained weights that a call's arguments depend on."""
        leaves = leaves_before(heard.upstream)
        return [name for name in self.trained if self._weights[name] in leaves]

    def example(self, heard: Heard, has_target: bool) -> Example | None:
        """None if the call's arguments were not kept. `has_target` says that `target=` is given."""
        if (call := heard.call()) is None:
            return None
        leaves = enumerate(zip(call.leaves, call.per_sample, strict=True))
        tensors = {i: leaf for i, (leaf, flag) in leaves if flag and isinstance(leaf, Tensor)}
        sources = {index: source_of(leaf, self.tensors) for index, leaf in tensors.items()}
        found = labels.from_losses(self._losses.targets[heard], self.tensors, call.samples)
        if has_target:
            found = labels.from_target(self._chosen, found, call.samples)
        elif found is None:
            outputs = heard.shapes[0].numel() // call.samples if heard.shapes else 0
            inputs = self._inputs(tensors.values(), sources.values())
            found = labels.from_batch(
                self.tensors, inputs, call.samples, outputs, self._teachers(heard)
            )
        if not all(parameter.is_cpu for parameter in self._root.parameters()):
            on_host = (i for i, v in enumerate(call.leaves) if isinstance(v, Tensor) and v.is_cpu)
            call = replace(call, on_host=tuple(on_host))
        return Example(call, sources, self.tensors, found)

    def _teachers(self, heard: Heard) -> list[str]:
        """The other networks that are not trained, and give outputs of the same shape."""
        others = (o for o in self.taps.heard if o.path != heard.path and not o.outer)
        alike = (o for o in others if o.shapes and o.shapes[:1] == heard.shapes[:1])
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

    def _rank(self, heard: Heard) -> tuple[int, ...]:
        shown = self._losses.targets[heard]
        return (
            self._size(heard),
            heard.arguments is not None,
            bool(heard.outputs),
            self._losses.reach(heard),
            bool(heard.nodes),
            not heard.is_transformed,
            -len(heard.outer),
            any(targets.is_traced for targets in shown),
            bool(shown),
        )

    def _size(self, heard: Heard) -> int:
        """How many trained weights a call has."""
        uses, owner = self._losses.uses, paths.owner_of(self._root, heard.path)
        size = 0
        for name in self.trained:
            if (weight := self._weights[name]) in uses:
                size += weight.numel() * any(number in heard.nodes for number in uses[weight])
            else:
                size += weight.numel() * paths.is_within(name, owner)
        return size
