"""Turn the `probe` argument into tensors, without drawing from the user's generators."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nhl_lightning.callbacks.batches import Target, inputs_in, targets_in
from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.reader.guard import forked_generators
from nhl_lightning.reader.probe import as_probe, not_finite, not_finite_error, require_size

#: A sampler may have no end.
_MOST_INDICES = 1_000_000


class Probe(NamedTuple):
    inputs: Tensor
    targets: Tensor | None


def load_probe(probe: Any, target: Target, size: int) -> Probe:
    """Arrays are used whole; a Dataset or DataLoader is sampled to `size` rows."""
    if isinstance(probe, DataLoader | Dataset) or _is_plain_dataset(probe):
        loader = probe if isinstance(probe, DataLoader) else DataLoader(probe, batch_size=size)
        with forked_generators(torch.device("cpu")):
            inputs, targets = _joined(_batches(loader, size), target, size)
    elif isinstance(probe, Mapping):
        arrays = {key: as_probe(item, "probe") for key, item in probe.items()}
        inputs, targets = _split(arrays, target)
    elif isinstance(probe, tuple | list) and probe and hasattr(probe[0], "shape"):
        if len(probe) > 2:
            raise ValueError(f"`probe` has {len(probe)} items. Pass (inputs, targets), or inputs.")
        inputs, targets = probe[0], probe[1] if len(probe) == 2 else None
    else:
        inputs, targets = probe, None
    return _checked(as_probe(inputs, "probe"), targets)


def _is_plain_dataset(probe: object) -> bool:
    indexed = hasattr(probe, "__getitem__") and hasattr(probe, "__len__")
    is_array = isinstance(probe, Mapping | tuple | list | str) or hasattr(probe, "__array__")
    return indexed and not is_array


def _checked(inputs: Tensor, targets: Any) -> Probe:
    if not_finite(inputs):
        raise not_finite_error("probe")
    if targets is None:
        return Probe(inputs.clone(), None)
    values = as_tensor(targets, "targets").detach()
    if values.shape[:1] != inputs.shape[:1]:
        raise ValueError(
            f"The probe's inputs have {len(inputs)} rows but its targets have "
            f"{len(values) if values.ndim else 0}. Pass both from the same batch."
        )
    if not_finite(values):
        raise not_finite_error("targets")
    return Probe(inputs.clone(), values.clone())


def _batches(loader: DataLoader[Any], size: int) -> Iterator[Any]:
    """Fetch without iterating the loader, which would draw a seed and wake its workers."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        items: Iterable[Any] = dataset
    else:
        items = (dataset[index] for index in _sampled_indices(loader, size))
    if loader.batch_sampler is None:
        yield from map(loader.collate_fn, items)
    elif rows := list(islice(items, size)):
        yield loader.collate_fn(rows)


def _sampled_indices(loader: DataLoader[Any], size: int) -> list[Any]:
    """A fixed random sample of what the loader serves, since a data set may be sorted by class."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    with ExitStack() as stack:
        for holder in (sampler, getattr(sampler, "sampler", None)):
            if (generator := getattr(holder, "generator", None)) is not None:
                stack.callback(generator.set_state, generator.get_state())
        if loader.batch_sampler is None:
            return list(islice(sampler, size))
        served = islice(chain.from_iterable(sampler), _MOST_INDICES)
        indices = sorted({i.item() if isinstance(i, Tensor) else i for i in served})
    chosen = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))[:size]
    return [indices[position] for position in sorted(chosen.tolist())]


def _joined(batches: Iterator[Any], target: Target, size: int) -> Probe:
    parts: list[Probe] = []
    for batch in batches:
        parts.append(_split(batch, target))
        if sum(len(part.inputs) for part in parts) >= size:
            break
    require_size(len(parts), "probe")
    targets = [part.targets for part in parts if part.targets is not None]
    inputs = torch.cat([part.inputs for part in parts])
    return Probe(inputs[:size], torch.cat(targets)[:size] if targets else None)


def _split(batch: Any, target: Target) -> Probe:
    targets = targets_in(batch, target)
    if (inputs := inputs_in(batch, targets)) is None:
        raise ValueError(
            f"The inputs in the probe's {type(batch).__name__} could not be told from the rest. "
            "Pass probe=(inputs, targets)."
        )
    return Probe(inputs, targets)
