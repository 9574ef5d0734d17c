"""Shrink each layer to a few numbers on its device, and move them to the host at once."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nhl_lightning.functional.centred import Centred
from nhl_lightning.functional.precision import frobenius_norm, full_precision, moved
from nhl_lightning.quantities.context import Context
from nhl_lightning.results.heat_maps import Cells
from nhl_lightning.results.sketches import Histogram, Sketch, Values

#: Each takes three pixels. Writing a picture takes time in proportion to its cells.
_HEAT_MAP_ROWS = 60
_BINS = 64


@torch.inference_mode()
@full_precision()
def sketches(
    context: Context, memo: dict[Hashable, Any], *along: Tensor
) -> tuple[dict[str, Sketch], list[Values]]:
    """By part; and the tensors that go `along` in the transfer. `memo` keeps the rows' order."""
    wants, found = context.request.wants, {part: Sketch() for part in context.feature_sets}
    small: dict[tuple[str, str], Tensor] = {}
    for stack in context.stacks if wants("kernel") else ():
        centred = stack.against_targets[1] if stack.targets else stack.centred
        if (key := (stack.targets, centred.rows)) not in memo:
            targets = None if stack.targets is None else stack.targets.values
            memo[key] = Cells.of(targets, centred.rows, _HEAT_MAP_ROWS, centred.features.device)
        cells = memo[key]
        for part, kernel in zip(stack.parts, _kernels(centred, cells), strict=True):
            small[part, "kernel"] = kernel
            found[part].order, found[part].classes = cells.order, cells.classes
    for part, rung in context.feature_sets.items() if wants("preactivation") else ():
        small[part, "preactivations"] = _binned(rung.preactivations)
    for part, (eigenvalues, shares) in context.spectra.items() if wants("spectrum") else ():
        small[part, "eigenvalues"] = eigenvalues
        small |= {} if shares is None else {(part, "target_shares"): shares}
    arrays = _on_host([*along, *small.values()])
    for (part, name), values in zip(small, arrays[len(along) :], strict=True):
        if np.isfinite(values).all():
            setattr(found[part], name, _bars(values) if name == "preactivations" else values)
    return found, arrays[: len(along)]


def _on_host(tensors: list[Tensor]) -> list[Values]:
    if not tensors:
        return []
    device = tensors[-1].device
    joined = torch.cat([moved(tensor, device).flatten() for tensor in tensors]).cpu().double()
    pieces = joined.split([tensor.numel() for tensor in tensors])
    return [piece.reshape(t.shape).numpy() for piece, t in zip(pieces, tensors, strict=True)]


def _kernels(centred: Centred, cells: Cells) -> Tensor:
    """Each layer's centred kernel of some cells, in units of its mean diagonal."""
    features = centred.features[:, cells.rows]
    kernels = cells.pooled(features @ features.mT) / centred.diagonal.mean(1)[:, None, None]
    return kernels.where(centred.varies[:, None, None], 0.0)


def _binned(values: Tensor) -> Tensor:
    """The range, two sums, and the counts. `histc` would raise in CUDA's deterministic mode."""
    low, high = torch.aminmax(values)
    position = (values - low).mul_(_BINS / (high - low)).nan_to_num_(0).clamp_(0, _BINS - 1)
    bins = position.flatten().long()
    counts = bins.new_zeros(_BINS).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))
    return torch.cat([torch.stack([low, high, values.sum(), frobenius_norm(values) ** 2]), counts])


def _bars(binned: Values) -> Histogram:
    low, high, total, total_of_squares = binned[:4]
    edges = np.linspace(low, high if high > low else low + max(1e-3, 1e-3 * abs(low)), _BINS + 1)
    return Histogram(edges, binned[4:], total, total_of_squares)
