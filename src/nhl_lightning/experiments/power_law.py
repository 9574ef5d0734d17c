"""Straight lines on log-log axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PowerLaw:
    """value = factor · size^exponent. All NaN by default, for a fit that could not be made."""

    exponent: float = math.nan
    standard_error: float = math.nan
    factor: float = math.nan

    def __call__(self, sizes: Tensor) -> Tensor:
        return self.factor * sizes.double() ** self.exponent

    def __str__(self) -> str:
        if math.isnan(self.exponent):
            return "no fit"
        return f"{self.exponent:+.3f} ± {self.standard_error:.3f}"


def fit_power_law(sizes: Tensor | Sequence[int], values: Tensor) -> PowerLaw:
    """Least squares on the logarithms. `values` has an entry, or a row of runs, for each size."""
    y = values.double().log().reshape(len(sizes), -1)
    x = torch.as_tensor(sizes).double().log()[:, None].expand_as(y)
    across, up = x - x.mean(), y - y.mean()
    slope = (across * up).sum() / across.square().sum()
    variance = (up - slope * across).square().sum() / (y.numel() - 2) / across.square().sum()
    return PowerLaw(float(slope), float(variance.sqrt()), float((y - slope * x).mean().exp()))
