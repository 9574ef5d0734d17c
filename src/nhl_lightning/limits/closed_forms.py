"""E φ(u) φ(v) in closed form, from the standard deviations of u and v and their correlation."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nhl_lightning.ladder.activations import Activation

ClosedForm = Callable[[Tensor, Tensor, Tensor], Tensor]


def closed_form(activation: Activation) -> ClosedForm | None:
    """The activation's formula, where it has one."""
    if activation.homogeneous:
        right, left = activation(torch.tensor([1.0, -1.0], dtype=torch.float64)).tolist()
        return partial(_homogeneous, (right - left) / 2, (right + left) / 2)
    return {"erf": _erf, "gelu": _gelu, "sin": _sin, "cos": _cos}.get(activation.name)


def _homogeneous(odd: float, even: float, s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    """φ(h) = odd · h + even · |h|, which covers ReLU and leaky ReLU."""
    folded = (1 - rho.square()).sqrt_().addcmul_(rho, rho.asin())
    return folded.mul_(2 / math.pi * even**2).add_(rho, alpha=odd**2).mul_(s).mul_(t)


def _erf(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    return (
        2 / math.pi * torch.atan2(2 * s * t * rho, _root_determinant(2**0.5 * s, 2**0.5 * t, rho))
    )


def _gelu(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    covariance, root = s * t * rho, _root_determinant(s, t, rho)
    damping = s.square() / (1 + s.square()) * (t.square() / (1 + t.square()))
    curved = damping * (root + rho.square() / root) + covariance * torch.atan2(covariance, root)
    return covariance / 4 + curved / (2 * math.pi)


def _sin(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    return -rho.sign() * _envelope(s, t, rho) * torch.expm1(-2 * s * t * rho.abs())


def _cos(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    return _envelope(s, t, rho) * (1 + torch.exp(-2 * s * t * rho.abs()))


def _envelope(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    """exp(|covariance| - (s² + t²) / 2) / 2, without subtracting large numbers."""
    return torch.exp(-(s - t).square() / 2 - s * t * (1 - rho.abs())) / 2


def _root_determinant(s: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    """√det(I + covariance), without subtracting large numbers."""
    return torch.hypot((1 + s.square() + t.square()).sqrt(), s * t * (1 - rho.square()).sqrt())
