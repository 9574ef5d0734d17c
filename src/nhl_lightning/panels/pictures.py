"""Shrink each layer to a few numbers on its device, move them at once, and draw them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nhl_lightning.functional.centred import Centred
from nhl_lightning.functional.precision import frobenius_norm, full_precision
from nhl_lightning.panels import drawing
from nhl_lightning.panels.writer import Histogram, Panel
from nhl_lightning.quantities.context import Context

_HEAT_MAP_ROWS = 96
_BINS = 64


@torch.inference_mode()
@full_precision()
def layer_pictures(context: Context, names: Sequence[str], step: int) -> dict[str, Panel]:
    """By "quantity/part". A layer whose values are not finite has none."""
    small: dict[tuple[str, int], Tensor] = {}
    is_sorted = {layer for stack in context.stacks if stack.targets for layer in stack.layers}
    for stack in context.stacks if "kernel" in names else ():
        kernels = _sorted_kernels(stack.centred, context.row_targets(stack.rungs[0]))
        small |= {("kernel", n): kernel for n, kernel in zip(stack.layers, kernels, strict=True)}
    for layer, rung in context.rungs():
        if "preactivation" in names:
            small["preactivation", layer] = _binned(rung.preactivations)
        if "spectrum" in names:
            small["spectrum", layer] = context.spectrum(rung)
    panels: dict[str, Panel] = {}
    for (name, layer), values in zip(small, _on_host(list(small.values())), strict=True):
        if not np.isfinite(values).all():
            continue
        tag = f"{name}/layer_{layer}"
        if name == "kernel":
            panels[tag] = drawing.heat_map(values, layer, step, layer in is_sorted)
        elif name == "spectrum":
            panels[tag] = drawing.spectrum(values, layer, step)
        else:
            panels[tag] = _bars(values)
    return panels


def _on_host(tensors: list[Tensor]) -> list[NDArray[np.float64]]:
    if not tensors:
        return []
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu().double()
    pieces = joined.split([tensor.numel() for tensor in tensors])
    return [piece.reshape(t.shape).numpy() for piece, t in zip(pieces, tensors, strict=True)]


def _sorted_kernels(centred: Centred, targets: Tensor | None) -> Tensor:
    """Each layer's centred kernel of evenly spaced rows, in units of its mean diagonal."""
    count = min(centred.rows, _HEAT_MAP_ROWS)
    rows = torch.arange(count, device=centred.features.device) * centred.rows // count
    if targets is not None:
        rows = _sort_key(targets.to(rows.device)).argsort(stable=True)[rows]
    features = centred.features[:, rows]
    kernels = features @ features.mT / centred.diagonal.mean(1)[:, None, None]
    return kernels.where(centred.varies[:, None, None], 0.0)


def _sort_key(targets: Tensor) -> Tensor:
    if targets.ndim == 1:
        return targets
    indicators = ((targets == 0) | (targets == 1)).all() & (targets.shape[1] > 1)
    return targets.argmax(1).float().where(indicators, targets[:, 0].float())


def _binned(values: Tensor) -> Tensor:
    """The range, two sums, and the counts. `histc` would raise in CUDA's deterministic mode."""
    low, high = torch.aminmax(values)
    position = (values - low).mul_(_BINS / (high - low)).nan_to_num_(0).clamp_(0, _BINS - 1)
    bins = position.flatten().long()
    counts = bins.new_zeros(_BINS).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))
    return torch.cat([torch.stack([low, high, values.sum(), frobenius_norm(values) ** 2]), counts])


def _bars(binned: NDArray[np.float64]) -> Histogram:
    low, high, total, total_of_squares = binned[:4]
    edges = np.linspace(low, high if high > low else low + max(1e-3, 1e-3 * abs(low)), _BINS + 1)
    return Histogram(edges, binned[4:], total, total_of_squares)
