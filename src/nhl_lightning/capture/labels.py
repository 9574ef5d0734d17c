"""Decide what the targets of a call are, and say so where that is a guess."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul

from torch import Tensor

from nhl_lightning.capture.batches import Path, Source, is_target_key, source_of, usual_targets
from nhl_lightning.capture.losses import LossTargets
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.fingerprints import fingerprints
from nhl_lightning.results.markdown import listed, literal
from nhl_lightning.tracker.arguments import with_ignored

#: A teacher's classes for a very small batch may count up by chance.
_FEWEST_PLACES = 8


@dataclass
class Labels:
    #: With one entry for each sample, or for each position of each.
    values: Tensor | None = None
    #: Where they come from, as the end of the summary's sentence.
    origin: str = ""
    #: Their place in the batch, if they have one.
    source: Source | None = None
    #: Whether they are known to belong to the call's rows, whatever the step did to those.
    is_paired: bool = False
    ignore_index: int | None = None
    #: How many numbers the step regresses on for each sample; 0 if they are classes.
    numbers: int = 0
    #: Whether the loss was given other values than any in the batch.
    is_made: bool = False
    #: Whether a loss is known to fit the call's outputs to targets from the batch.
    is_fitted: bool = False
    #: Whether the call's own outputs are known to be the scores of these classes.
    has_logits: bool = False
    #: Notices, by kind.
    doubts: dict[str, str] = field(default_factory=dict)

    def like_these(self, values: Tensor | None, samples: int) -> Tensor | None:
        """Other targets, read as the step reads its own."""
        if (
            values is not None
            and not values.is_floating_point()
            and values.numel() == self.numbers * samples
        ):
            return values.float()
        return with_ignored(values, self.ignore_index)


def from_losses(
    shown: Sequence[LossTargets], tensors: Mapping[Path, Tensor], samples: int
) -> Labels | None:
    """The first targets that a loss compared the call with; None if none fit its samples."""
    fitting = [(loss, v) for loss in shown if (v := by_sample(loss.values, samples)) is not None]
    if not fitting:
        return None
    # A loss against a constant is a penalty, unless there is no other.
    fitting = [(loss, v) for loss, v in fitting if (v != v.flatten()[0]).any()] or fitting[:1]
    loss, values = fitting[0]
    source = source_of(values, tensors, loss.ignore_index)
    if source is None and values.ndim > 1 and values.is_floating_point():
        # One-hot, and perhaps smoothed.
        source = source_of(values.argmax(-1), tensors) if len(values.unique()) == 2 else None
    origin = ", those that the loss is given"
    if source is not None:
        origin += f" ({' '.join([literal(source), source.shift]).strip()})"
    numbers = values[0].numel() * values.is_floating_point()
    labels = Labels(
        values, origin, source, loss.is_traced, loss.ignore_index, numbers, source is None
    )
    labels.has_logits = loss.is_traced and not numbers
    labels.is_fitted = source is not None or labels.has_logits
    if any(source_of(other, {(): values}) != Source(()) for _, other in fitting[1:]):
        labels.doubts["several_targets"] = (
            "The loss has several sets of targets, as under mixup or with several tasks, and "
            "alignment is against the first. Choose with `target=`, or pass "
            "`probe=(inputs, targets)`."
        )
    return labels


def lists_places(loss: LossTargets, tensors: Mapping[Path, Tensor]) -> bool:
    """Whether a loss's labels only say where each sample's match is, as a contrastive one's do."""
    values = loss.values.flatten()
    if values.is_floating_point() or source_of(values, tensors, loss.ignore_index) is not None:
        return False
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) == 1:
        # The match comes first among each sample's candidates.
        return not loss.is_traced
    is_range = int(distinct[-1] - distinct[0]) + 1 == len(distinct)
    is_even = int(counts.min()) == int(counts.max()) <= 2
    return is_range and is_even and (not loss.is_traced or len(distinct) >= _FEWEST_PLACES)


def from_side_losses(
    shown: Iterable[LossTargets], tensors: Mapping[Path, Tensor], samples: int
) -> Labels | None:
    """The batch's labels that another loss of the step is given, as an online classifier's is."""
    for loss in shown:
        found = from_losses([loss], tensors, samples)
        if found and found.source and found.values is not None and not found.numbers:
            origin = f", those that a side loss is given ({literal(found.source)})"
            return replace(found, origin=origin, is_paired=False, is_fitted=False)
    return None


def under_a_contrastive_loss() -> Labels:
    text = (
        "The loss is contrastive: its labels are places in the batch, and no classes, so there is "
        "no alignment and no score. If the batch has labels, name them with `target=`."
    )
    return Labels(doubts={"targets": text})


def from_target(
    chosen: Tensor | None, shown: Labels | None, call: Call, tensors: Mapping[Path, Tensor]
) -> Labels:
    """What `target=` picked, read as the loss reads its own targets if it shows them."""
    like, joined = shown or Labels(), None
    if chosen is not None and chosen.ndim and len(chosen) < call.samples:
        joined = _for_each_view(chosen, call.tensors[0], tensors)
    values = by_sample(chosen if joined is None else joined, call.samples)
    return Labels(
        like.like_these(values, call.samples),
        ", which `target=` picks",
        is_paired=joined is not None,
        ignore_index=like.ignore_index,
        numbers=like.numbers,
        is_fitted=like.is_fitted,
        has_logits=like.has_logits,
    )


def _for_each_view(values: Tensor, inputs: Tensor, tensors: Mapping[Path, Tensor]) -> Tensor | None:
    """A batch's targets for each row of a call that joins several views of its samples."""
    places: dict[int, int] = {}
    for tensor in (t for t in tensors.values() if len(t) == len(values) and t.ndim > 1):
        # Views may also be stacked, behind the samples.
        for view in tensor.unbind(1) if tensor.shape[2:] == inputs.shape[1:] else [tensor]:
            places |= {key: row for row, key in enumerate(fingerprints([view]).tolist())}
    keys = fingerprints([inputs]).tolist()
    return values[[places[key] for key in keys]] if places.keys() >= set(keys) else None


def from_batch(
    tensors: Mapping[Path, Tensor],
    inputs: set[Path],
    samples: int,
    outputs: int,
    teachers: Sequence[str],
) -> Labels:
    """Where the loss does not show its targets. `outputs` counts the call's results for a sample.

    `teachers` names the other networks whose outputs could be the targets.
    """
    options = [
        path
        for path, tensor in tensors.items()
        if (path not in inputs or is_target_key(path)) and _lists(tensor, samples)
    ]
    usual = usual_targets(tensors)
    path = usual if usual in options else options[0] if len(options) == 1 else None
    labels = Labels()
    if path is not None:
        values, source = by_sample(tensors[path], samples), Source(path)
        assert values is not None
        # One output cannot choose among classes.
        numbers = outputs if values[0].numel() == outputs else 0
        origin = f", from {literal(source)}, since the loss does not show its own"
        labels = Labels(None, origin, source, numbers=numbers, is_fitted=bool(numbers))
        labels.values = labels.like_these(values, samples)
    if path is not None and tensors[path].numel() != outputs * samples:
        # An autoencoder's loss may not use the labels at all.
        options += [own for own in inputs if tensors[own].numel() == outputs * samples]
    others = [str(Source(option)) for option in options if option != path]
    if others or teachers:
        used = "left out" if path is None else f"against {literal(Source(path))}"
        could = [listed(others)] * bool(others) + [f"the output of {listed(teachers)}"] * bool(
            teachers
        )
        labels.doubts["targets"] = (
            f"The loss does not show its targets, and alignment is {used}, but they could be "
            f"{' or '.join(could)}. Say which they are with `target=`."
        )
    return labels


def by_sample(targets: Tensor | None, samples: int) -> Tensor | None:
    """With one entry a sample, also where the step has folded positions into the samples or out."""
    if targets is None or not targets.numel() or not targets.ndim:
        return None
    sizes = list(accumulate(targets.shape, mul))
    if samples in sizes:
        return targets.flatten(0, sizes.index(samples))
    return None if len(targets) % samples else targets.unflatten(0, (samples, -1))


def _lists(tensor: Tensor, samples: int) -> bool:
    return bool(tensor.numel()) and samples in accumulate(tensor.shape, mul)
