"""Symmetric matrices, computed in strips from the diagonal down and packed into vectors."""

from itertools import pairwise

import torch
from torch import Tensor

#: The most values for a temporary on a CPU, where a larger one takes fresh pages from the system.
PIECE = 2**17
_TILE = 48


def strips(rows: int) -> list[slice]:
    """Column ranges of a symmetric matrix; each is computed from the diagonal down only."""
    # Multiples of 48 fill BLAS's tiles, and the first strip takes what is left over.
    width = _TILE * max(1, round(rows / (16 * _TILE)))
    edges = [0, *range(width + rows % width, rows, width), rows]
    return [slice(left, right) for left, right in pairwise(edges)]


def packed_gram(matrix: Tensor) -> Tensor:
    """M Mᵀ as a vector with the same inner products, for a little over half the arithmetic."""
    if len(parts := strips(matrix.shape[-2])) == 1:
        return (matrix @ matrix.mT).flatten(-2)
    return pack([matrix[..., part.start :, :] @ matrix[..., part, :].mT for part in parts])


def pack(blocks: list[Tensor]) -> Tensor:
    """Join a symmetric matrix's strips. Entries below their top squares stand for two."""
    for block in blocks[:-1]:
        block[..., block.shape[-1] :, :].mul_(2**0.5)
    return torch.cat([block.flatten(-2) for block in blocks], -1)


def packed_diagonal(packed: Tensor, rows: int) -> Tensor:
    pieces, start = [], 0
    for part in strips(rows):
        width = part.stop - part.start
        pieces.append(packed[..., start : start + width**2 : width + 1])
        start += width * (rows - part.start)
    return torch.cat(pieces, -1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis; on a CPU, in pieces. BLAS's would lose digits."""
    if a.shape[-1] <= PIECE or a.device.type != "cpu":
        return (a * b).sum(-1)
    pieces = zip(a.split(PIECE, -1), b.split(PIECE, -1), strict=True)
    return torch.stack([(x * y).sum(-1) for x, y in pieces]).sum(0)
