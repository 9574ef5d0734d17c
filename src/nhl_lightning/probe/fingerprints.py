"""One integer for each sample, by which equal samples are recognised on any device."""

from collections.abc import Sequence
from itertools import chain, repeat

import torch
from jaxtyping import Int
from torch import Tensor

from nhl_lightning.probe.call import Call

#: The odd constants of the SplitMix64 generator, as signed numbers.
_STRIDE, _FACTORS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def fingerprints(tensors: Sequence[Tensor], padding: Sequence[int] = ()) -> Int[Tensor, " samples"]:
    """They look random. With the `padding_of` a call, padding at a sample's end does not count.

    Integer sums wrap around, and so do not depend on the order in which a device adds.
    """
    total = torch.zeros(len(tensors[0]), dtype=torch.long, device=tensors[0].device)
    for tensor, blank in zip(tensors, chain(padding, repeat(0)), strict=False):
        bits = _bits(tensor)
        weights = _mixed(torch.arange(1, bits.shape[1] + 1, device=bits.device) * _STRIDE) | 1
        total = _mixed(total + ((bits - blank) * weights).sum(1).to(total.device))
    return total


def padding_of(call: Call) -> list[int]:
    """For each tensor, the value that most samples end in."""
    return [int(_bits(tensor)[:, -1].cpu().mode().values) for tensor in call.tensors]


def _bits(tensor: Tensor) -> Int[Tensor, "samples values"]:
    """As float32, so that a number's type does not count. Large integers keep all their bits."""
    flat = tensor.detach().reshape(len(tensor), -1)
    return (flat.float().view(torch.int32) if flat.is_floating_point() else flat).long()


def _mixed(values: Tensor) -> Tensor:
    for factor in _FACTORS:
        values = (values ^ ((values >> 30) & (2**34 - 1))) * factor
    return values ^ ((values >> 31) & (2**33 - 1))
