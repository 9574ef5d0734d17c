"""Find in a validation step the call and the targets that correspond to the training step's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nhl_lightning.capture.batches import Path, Source, source_of
from nhl_lightning.capture.labels import Labels, by_sample
from nhl_lightning.capture.step import Example, Step
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.probe import Batch


def layout_of(example: Example) -> dict[str, Any]:
    """Where a batch has a call's inputs and targets, as builtins without their values."""
    labels, inputs = example.labels, example.first_source
    return {
        "forms": _forms(example.tensors),
        "inputs": None if inputs is None else _key(inputs),
        "targets": None if labels.source is None else _key(labels.source),
        "ignore_index": labels.ignore_index,
        "numbers": labels.numbers,
        "has_logits": labels.has_logits,
        "is_assumed": example.is_assumed,
    }


def held_out_batch(
    step: Step, path: str, layout: Mapping[str, Any], like: Call, has_target: bool
) -> Batch | None:
    """None unless the step calls `path` on rows like `like`'s, and their targets are sure."""
    recorded = [call for call in step.recorder.calls if call.path == path]
    calls = (r.call() for r in recorded or step.unheard() * layout["is_assumed"])
    for made in filter(None, calls):
        tensors, chosen = step.samples_first(made, call := made.laid_as(like))
        targets = chosen if has_target else _targets(tensors, layout)
        if targets is None or not _is_alike(call, like):
            continue
        source = source_of(call.tensors[0], tensors)
        is_same = layout["inputs"] in (None, source and _key(source))
        if not (is_same or (has_target and source is not None)):
            continue
        labels = Labels(ignore_index=layout["ignore_index"], numbers=layout["numbers"])
        if len(targets) == call.samples or source is not None:
            values = labels.like_these(by_sample(targets, call.samples), call.samples)
            return None if values is None else Batch(step.placed(call), values)
    return None


def _targets(tensors: Mapping[Path, Tensor], layout: Mapping[str, Any]) -> Tensor | None:
    if layout["targets"] is None:
        return None
    (place, shift), forms, expected = layout["targets"], _forms(tensors), layout["forms"]
    path = next((path for path in tensors if _name(path) == place), None)
    # A name says what an item is. A position does so only in a batch of the same layout.
    is_named = bool(path) and isinstance(path[-1], str)  # type: ignore[index]
    if path is None or (forms[place] != expected[place] if is_named else forms != expected):
        return None
    return Source(path, shift).take(tensors[path])


def _is_alike(call: Call, like: Call) -> bool:
    return [_form(tensor) for tensor in call.tensors] == [_form(tensor) for tensor in like.tensors]


def _forms(tensors: Mapping[Path, Tensor]) -> dict[str, list[Any]]:
    return {_name(path): _form(tensor) for path, tensor in tensors.items()}


def _form(tensor: Tensor) -> list[Any]:
    return [tensor.ndim, tensor.is_floating_point()]


def _key(source: Source) -> list[str]:
    return [_name(source.path), source.shift]


def _name(path: Path) -> str:
    return "/".join(map(str, path))
