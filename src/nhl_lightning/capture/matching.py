"""Make the batches of a given probe into calls like the one that the training step made."""

from torch import Tensor

from nhl_lightning.capture.batches import TARGET_KEYS
from nhl_lightning.capture.given import GivenBatch
from nhl_lightning.capture.labels import by_sample
from nhl_lightning.capture.step import Example
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import Batch


def matched(
    given: GivenBatch, model: Model, example: Example, has_target: bool
) -> tuple[Batch, list[str]]:
    """The batch, and the names of the example's arguments that it lacks."""
    call, lacking = _call_like(given, model, example)
    targets = by_sample(
        given.targets if has_target else _targets_like(given, example), call.samples
    )
    return Batch(call, example.labels.like_these(targets, call.samples)), lacking


def is_prepared_alike(given: GivenBatch, example: Example) -> bool:
    """Whether `matched` does to the probe's inputs all that the step did to its own."""
    source = example.first_source
    return source is not None and (not source.shift or _has_form_of(given, example))


def _has_form_of(given: GivenBatch, example: Example) -> bool:
    return bool(given.tensors) and given.tensors.keys() == example.tensors.keys()


def _call_like(given: GivenBatch, model: Model, example: Example) -> tuple[Call, list[str]]:
    """Flags and other shared arguments are the step's, unless the probe has its own."""
    call, names = example.call, example.call.names(model)
    offered = dict.fromkeys(TARGET_KEYS, given.targets)
    offered |= {path[-1]: tensor for path, tensor in given.tensors.items() if path}
    offered |= dict(zip(given.call.names(model), given.call.leaves, strict=True))
    places = [index for index, flag in enumerate(call.per_sample) if flag]
    values = {place: offered.get(names[place]) for place in places}
    # Names cannot tell the entries of one tuple apart, and a lone tensor needs none.
    by_name = len({names[p] for p in places}) == len(places) and all(
        v is not None for v in values.values()
    )
    is_ordered = len(places) == 1 or not given.call.kwargs
    if is_ordered and not by_name and len(given.call.tensors) == len(places):
        values = dict(zip(places, given.call.tensors, strict=True))
    for place, source in example.sources.items():
        if source is not None and _has_form_of(given, example):
            values[place] = source.take(given.tensors[source.path])
        if source is not None and (value := values[place]) is not None:
            values[place] = _shaped(value, call.leaves[place])
    if lacking := [names[place] for place, value in values.items() if value is None]:
        return given.call, lacking
    shared = (
        leaf if offered.get(name) is None else offered[name]
        for name, leaf in zip(names, call.leaves, strict=True)
    )
    return call.with_leaves([values.get(index, leaf) for index, leaf in enumerate(shared)]), []


def _shaped(values: Tensor, like: Tensor) -> Tensor:
    """Flattened or cast, as the step did with its own."""
    sizes = [[size for size in tensor.shape[1:] if size > 1] for tensor in (values, like)]
    is_reshape = sizes[0] == sizes[1] or min(map(len, sizes)) == 1
    if is_reshape and values[0].numel() == like[0].numel():
        values = values.reshape(-1, *like.shape[1:])
    return (
        values if values.is_floating_point() and like.is_floating_point() else values.to(like.dtype)
    )


def _targets_like(given: GivenBatch, example: Example) -> Tensor | None:
    source, targets = example.labels.source, given.targets
    if source is not None and _has_form_of(given, example):
        return source.take(given.tensors[source.path])
    inputs = given.call.tensors[0]
    if source is None or targets is None or targets.shape != inputs.shape:
        return targets
    # Labels that are still the inputs themselves have not been shifted by the user.
    is_copy = bool(((targets == inputs) | (targets < 0)).all())
    return source.take(targets) if is_copy and is_prepared_alike(given, example) else targets
