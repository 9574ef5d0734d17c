"""Sums from which CKA follows exactly, however the rows are split into batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.centred import Scalar, centre
from nhl_lightning.functional.precision import rounding_floor, widest_dtype


class Moments(NamedTuple):
    """Of features a, beside either features b or class labels."""

    rows: Scalar
    #: The `rounding_floor` of a and of b.
    floors: Float[Tensor, " 2"]
    mean_a: Float[Tensor, " a"]
    mean_b: Float[Tensor, " b"]
    #: Sums of products of the centred features.
    aa: Float[Tensor, "a a"]
    ab: Float[Tensor, "a b"]
    bb: Float[Tensor, "b b"]
    #: For each class: its label, its number of rows, and the sum of its features.
    classes: Float[Tensor, "classes 2+a"]


def moments_of(a: Float[Tensor, "rows a"], other: Tensor) -> Moments:
    """`other` is a float matrix, or a vector of integer labels."""
    is_labels = not other.is_floating_point()
    floors = [rounding_floor(a.dtype), 0.0 if is_labels else rounding_floor(other.dtype)]
    a = a.to(widest_dtype(a.device))
    b = a[:, :0] if is_labels else other.to(a)
    classes = a.new_zeros(0, 2 + a.shape[1])
    if is_labels:
        classes = _by_label(torch.column_stack([other.to(a), torch.ones_like(a[:, 0]), a]))
    x, y = centre(a), centre(b)
    sizes = a.new_tensor(len(a)), a.new_tensor(floors)
    return Moments(*sizes, a.mean(0), b.mean(0), x.T @ x, x.T @ y, y.T @ y, classes)


def pooled(parts: Sequence[Moments]) -> Moments:
    """Chan's update, which never subtracts two large sums."""
    if len({part.ab.shape for part in parts}) > 1:
        shapes = [tuple(part.ab.shape) for part in parts]
        raise ValueError(
            f"The batches have different (features, targets) widths, {shapes}; class labels count "
            "as 0. Use one metric for each layer, and one kind of target."
        )
    rows = torch.stack([part.rows for part in parts])
    means = [torch.stack(side) for side in zip(*((p.mean_a, p.mean_b) for p in parts), strict=True)]
    mean_a, mean_b = (side[0] + rows @ (side - side[0]) / rows.sum() for side in means)
    x, y = (rows.sqrt()[:, None] * offsets for offsets in (means[0] - mean_a, means[1] - mean_b))
    return Moments(
        rows.sum(),
        torch.stack([part.floors for part in parts]).amax(0),
        mean_a,
        mean_b,
        sum((part.aa for part in parts), x.T @ x),
        sum((part.ab for part in parts), x.T @ y),
        sum((part.bb for part in parts), y.T @ y),
        _by_label(torch.cat([part.classes for part in parts])),
    )


def cka_of_moments(moments: Moments) -> Scalar:
    rows, floors, mean_a, mean_b, aa, ab, bb, classes = moments
    varies = (aa.trace() / rows).sqrt() > floors[0] * mean_a.norm()
    if len(classes):
        sizes = classes[:, 1]
        ab = classes[:, 2:] - sizes[:, None] * mean_a
        others = (rows - sizes).square() + sizes.square().sum() - sizes.square()
        norm_b = (sizes.square() * others).sum().sqrt() / rows
        varies &= len(classes) > 1
    else:
        norm_b = bb.norm()
        varies &= (bb.trace() / rows).sqrt() > floors[1] * mean_b.norm()
    value: Tensor = ab.square().sum() / (aa.norm() * norm_b)
    return value.where(varies, torch.nan)


def _by_label(rows: Tensor) -> Tensor:
    """Add up the rows that have the same first entry."""
    labels, index = rows[:, 0].unique(return_inverse=True)
    sums = rows.new_zeros(len(labels), rows.shape[1] - 1).index_add_(0, index, rows[:, 1:])
    return torch.column_stack([labels, sums])
