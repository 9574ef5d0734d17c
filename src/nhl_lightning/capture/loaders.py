"""Fetch a fixed sample from a Dataset or DataLoader, and leave it as it was."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nhl_lightning.capture.batches import copy_of, tensors_of
from nhl_lightning.probe.guard import forked_generators
from nhl_lightning.probe.snapshot import Snapshot
from nhl_lightning.tracker.saved_probes import checksum

#: A sampler may have no end.
_MOST_INDICES = 1_000_000


def is_loadable(probe: object) -> bool:
    indexed = hasattr(probe, "__getitem__") and hasattr(probe, "__len__")
    is_array = isinstance(probe, Mapping | tuple | list | str) or hasattr(probe, "__array__")
    return isinstance(probe, DataLoader | Dataset) or (indexed and not is_array)


def sampled_batches(probe: Any, size: int, name: str) -> list[Any]:
    """Batches as the loader would collate them, with at least `size` samples if it has so many."""
    loader = probe if isinstance(probe, DataLoader) else DataLoader(probe, batch_size=size)
    parts = [loader.dataset, loader.sampler, loader.batch_sampler, loader.collate_fn]
    snapshot = Snapshot.of_all_behind(parts)

    def fetched(count: int) -> list[Any]:
        batches = []
        with forked_generators(), snapshot.revisited():
            for batch in _batches(loader, size):
                # At once, since a loader may fill the same tensors again.
                batches.append(copy_of(batch))
                if (count := count - next(map(len, tensors_of(batch).values()), size)) <= 0:
                    break
        return batches

    batches = fetched(size)
    may_run_out = isinstance(loader.dataset, IterableDataset) and snapshot.holds_an_iterator
    if may_run_out and checksum(tensors_of(batches[:1]).values()) != checksum(
        tensors_of(fetched(1)).values()
    ):
        raise ValueError(
            f"`{name}` is a stream that does not start again, so reading it takes rows away from "
            "whatever else reads it. Pass a batch of it, or a data set of its own."
        )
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
    if loader.batch_sampler is None:
        return list(islice(sampler, size))
    served = islice(chain.from_iterable(sampler), _MOST_INDICES)
    indices = sorted({i.item() if isinstance(i, Tensor) else i for i in served})
    chosen = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))[:size]
    return [indices[position] for position in sorted(chosen.tolist())]
