"""Fetch a fixed sample from a Dataset or DataLoader, without drawing from the user's generators."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nhl_lightning.capture.batches import tensors_of
from nhl_lightning.probe.guard import forked_generators

#: A sampler may have no end.
_MOST_INDICES = 1_000_000


def is_loadable(probe: object) -> bool:
    indexed = hasattr(probe, "__getitem__") and hasattr(probe, "__len__")
    is_array = isinstance(probe, Mapping | tuple | list | str) or hasattr(probe, "__array__")
    return isinstance(probe, DataLoader | Dataset) or (indexed and not is_array)


def sampled_batches(probe: Any, size: int) -> list[Any]:
    """Batches as the loader would collate them, with at least `size` samples if it has so many."""
    loader = probe if isinstance(probe, DataLoader) else DataLoader(probe, batch_size=size)
    batches, count = [], 0
    with forked_generators():
        for batch in _batches(loader, size):
            batches.append(batch)
            count += next(map(len, tensors_of(batch).values()), size)
            if count >= size:
                break
    return batches


def _batches(loader: DataLoader[Any], size: int) -> Iterator[Any]:
    """Fetch without iterating the loader, which would draw a seed and wake its workers."""
    dataset, batch_size = loader.dataset, loader.batch_size or size
    if isinstance(dataset, IterableDataset):
        items: Iterable[Any] = dataset
    else:
        items = (dataset[index] for index in _sampled_indices(loader, size))
    if loader.batch_sampler is None:
        yield from map(loader.collate_fn, items)
        return
    rest = islice(items, size)
    while rows := list(islice(rest, batch_size)):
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
