"""Tensors of ids, on the host. An axis along which the ids do not vary is kept with size 1."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

import torch
from torch import Tensor

#: The id of a constant, and of what has no partner or several.
NONE = -1


def counted(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(tuple(shape))


def compact(ids: Tensor) -> Tensor:
    for dim, size in enumerate(ids.shape):
        if size > 1:
            first = ids.narrow(dim, 0, 1)
            ids = first if not ids.stride(dim) or ids.equal(first.expand_as(ids)) else ids
    return ids.contiguous()


def with_rank(ids: Tensor, rank: int) -> Tensor:
    return ids[(None,) * (rank - ids.ndim)]


def reshaped(ids: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """The ids of a tensor of shape `old` after a reshape, without spreading them over all of it."""
    cuts = sorted({1, *accumulate(reversed(old), mul), *accumulate(reversed(new), mul)})
    if any(outer % inner for inner, outer in pairwise(cuts)):
        return compact(ids.expand(tuple(old)).reshape(tuple(new)))
    # Both shapes are made of these axes, and to split an axis copies nothing.
    finest = [outer // inner for inner, outer in pairwise(cuts)][::-1]
    ids = compact(ids.expand(tuple(old)).reshape(finest))
    spread, sizes, at = list[int](), [], 0
    for size in new:
        end = next(end for end in range(at, len(finest) + 1) if math.prod(finest[at:end]) == size)
        varies = math.prod(ids.shape[at:end]) > 1
        spread += finest[at:end] if varies else [1] * (end - at)
        sizes.append(size if varies else 1)
        at = end
    return ids.expand(spread).reshape(sizes)


def translated(ids: Tensor, before: Tensor, after: Tensor, *, only: bool = True) -> Tensor:
    """For each id, what stands in `after` where it stands in `before`.

    Where that is not one thing the result is NONE, unless `only` is False.
    """
    before, after = (side.flatten() for side in torch.broadcast_tensors(before, after))
    keys, slots = before.unique(return_inverse=True)
    low, high = (
        torch.zeros_like(keys).scatter_reduce_(0, slots, after, way, include_self=False)
        for way in ("amin", "amax")
    )
    at = torch.searchsorted(keys, ids.contiguous()).clamp_max(len(keys) - 1)
    return low[at].where((keys[at] == ids) & ((low == high)[at] | (not only)), NONE)
