"""Read from a loss's autograd graph which weights it trains, and which targets it was given."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nhl_lightning._compat import autograd
from nhl_lightning._compat.autograd import GradNode, SavedLoss
from nhl_lightning.capture.calls import RecordedCall
from nhl_lightning.quantities.targets import IGNORED


@dataclass(frozen=True)
class LossTargets:
    """What one of torch's loss functions compared a call's outputs with."""

    values: Tensor
    #: Whether each was traced to its own row of the outputs; if not, they are in the loss's order.
    is_traced: bool
    ignore_index: int | None


class Losses:
    """What the losses of one step show. Each must be added before its backward pass."""

    def __init__(self) -> None:
        #: The sequence numbers of the nodes that use each leaf.
        self.uses: dict[Tensor, list[int]] = defaultdict(list)
        self.targets: dict[RecordedCall, list[LossTargets]] = defaultdict(list)
        #: The class labels of all losses, whatever their predictions came from.
        self.everywhere: list[LossTargets] = []
        self._numbers: list[int] = []

    @torch.no_grad()
    def add(self, loss: Tensor, calls: Sequence[RecordedCall]) -> None:
        nodes = sorted(_walk([loss.grad_fn]), key=autograd.sequence_number)
        self._numbers = sorted([*self._numbers, *map(autograd.sequence_number, nodes)])
        for node in nodes:
            for child, _ in node.next_functions:
                if hasattr(child, "variable"):
                    self.uses[child.variable].append(autograd.sequence_number(node))
            if (saved := autograd.saved_loss(node)) is not None:
                self._add_targets(node, saved, calls)

    def reach(self, call: RecordedCall) -> bool:
        """Whether a loss depends on a call."""
        return _overlap(self._numbers, call.nodes)

    def _add_targets(self, node: GradNode, saved: SavedLoss, calls: Sequence[RecordedCall]) -> None:
        edges = node.next_functions[: 1 if saved.takes_classes else 2]
        # As in `mse_loss(y, prediction)`, the predictions may come second.
        for side, edge in enumerate(edges):
            before = sorted(map(autograd.sequence_number, _walk([edge[0]])))
            users = [c for c in calls if c.arguments is not None and _overlap(before, c.nodes)]
            values = saved.predictions if side else saved.targets
            if saved.ignore_index is not None:
                values = values.masked_fill(values == saved.ignore_index, IGNORED)
            if saved.takes_classes and values.ndim:
                self.everywhere.append(LossTargets(values.clone(), False, saved.ignore_index))
            if not users or not values.ndim:
                continue
            traced = dict(_traced(edge, saved, values, users))
            for call in users:
                found = traced.get(call)
                copy = values.clone() if found is None else found
                self.targets[call].append(LossTargets(copy, found is not None, saved.ignore_index))


def leaves_before(starts: Iterable[Any]) -> set[Tensor]:
    """The leaves that some autograd nodes come from. Tensors among `starts` are leaves."""
    starts = list(starts)
    nodes = [start for start in starts if not isinstance(start, Tensor)]
    children = (child for node in _walk(nodes) for child, _ in node.next_functions)
    found = {child.variable for child in children if hasattr(child, "variable")}
    return found | {start for start in starts if isinstance(start, Tensor)}


def _walk(starts: Iterable[GradNode]) -> set[GradNode]:
    """All nodes before these, but for the leaves'."""
    seen, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return seen


def _overlap(ordered: list[int], numbers: range) -> bool:
    index = bisect_left(ordered, numbers.start)
    return index < len(ordered) and ordered[index] < numbers.stop


def _traced(
    edge: tuple[GradNode, int], saved: SavedLoss, values: Tensor, calls: list[RecordedCall]
) -> Iterator[tuple[RecordedCall, Tensor]]:
    """Send each target's number back along the graph, to see which output it was compared with.

    So slices, flattening and masks between a model and its loss pair no row with a wrong target.
    """
    if values.numel() >= 2**24:
        return
    marks = torch.arange(1, values.numel() + 1, device=values.device).float().view(values.shape)
    marks = (marks.unsqueeze(1) if saved.takes_classes else marks).expand(saved.predictions.shape)
    classes = marks.shape[1] if saved.takes_classes else None
    waiting = list(calls)
    while waiting and (node := edge[0]) is not None and not hasattr(node, "variable"):
        for call in [call for call in waiting if edge in call.outputs]:
            waiting.remove(call)
            assert call.arguments is not None
            if (found := _at_outputs(marks, values, classes, call.arguments.samples)) is not None:
                yield call, found
        edges = [e for e in node.next_functions if e[0] is not None]
        if waiting and autograd.only_rearranges(node):
            marks = node(marks)
        elif autograd.keeps_places(node):
            edges = [e for e in edges if autograd.result_shape(*e) == marks.shape]
        else:
            return
        if not edges:
            return
        edge = edges[0]


def _at_outputs(marks: Tensor, values: Tensor, classes: int | None, samples: int) -> Tensor | None:
    """The targets in the shape of the outputs, from the number of each output's target."""
    if classes is not None:
        axes = [
            axis
            for axis in (marks.ndim - 1, 1)
            if 0 < axis < marks.ndim and marks.shape[axis] == classes
        ]
        axis = next((a for a in axes if marks.select(a, 0).equal(marks.select(a, -1))), None)
        if axis is None:
            return None
        marks = marks.select(axis, 0)
    if len(marks) != samples and marks.shape[1:2] == (samples,):
        marks = marks.transpose(0, 1)
    found = marks > 0
    if int(found.sum()) != values.numel() or len(marks) % samples:
        return None
    flat = values.flatten()[(marks.long() - 1).clamp_min(0)]
    is_picked = len(values) == len(marks) == samples and values.ndim < marks.ndim
    if is_picked and bool((found.flatten(1).sum(1) == values[0].numel()).all()):
        # One position or column of each sample was picked, so each has one target.
        return flat[found].view(values.shape)
    if classes is not None:
        return flat.masked_fill(~found, IGNORED)
    flat = flat.masked_fill(~found, torch.nan)
    return flat[..., found.flatten(0, -2).any(0)] if flat.ndim > 1 else flat
