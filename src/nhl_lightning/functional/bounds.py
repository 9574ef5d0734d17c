"""Bounds that follow from the weights' sizes alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nhl_lightning.functional.centred import Scalar
from nhl_lightning.functional.precision import frobenius_norm, widest_dtype

_SWEEPS = 40


def balanced_product(weights: Sequence[Tensor]) -> Scalar:
    """The least Π ‖Aₗ‖_F over all rescalings of the neurons between the matrices Aₗ.

    For a 1-homogeneous activation a rescaling leaves the function as it is (Lemma 25 of "Neural
    Hilbert Ladders"). Each sweep gives one layer after another its best factors, and every iterate
    is a valid bound.
    """
    dtype = weights[0].dtype
    # The factors of dying neurons span twice the range of their weights.
    weights = [weight.to(widest_dtype(weight.device)) for weight in weights]
    sizes = [frobenius_norm(weight) for weight in weights]
    squares = [(w * _inverse(size)).square() for w, size in zip(weights, sizes, strict=True)]
    # Each layer's squared factors. Starting from rows of equal norm makes every iterate
    # independent of how the neurons were scaled.
    factors = [squares[0].new_ones(squares[0].shape[1])]
    for square in squares[:-1]:
        factors.append(_inverse(square @ _inverse(factors[-1])))
    factors.append(squares[-1].new_ones(len(squares[-1])))
    for _ in range(_SWEEPS if len(weights) > 2 else 1):
        for layer in range(len(weights) - 1, 0, -1):
            incoming = squares[layer - 1] @ _inverse(factors[layer - 1])
            best = (factors[layer + 1] @ squares[layer]).sqrt() * _inverse(incoming).sqrt()
            factors[layer] = best * _inverse((best * incoming).sum())
    gains = [
        after @ (square @ _inverse(before))
        for square, before, after in zip(squares, factors, factors[1:], strict=False)
    ]
    return (torch.stack(sizes).prod() * torch.stack(gains).prod().sqrt().clamp_max(1)).to(dtype)


def rademacher_factor(*, depth: int, rows: int) -> float:
    """(√(2 L log 2) + 1) / √n of Theorem 10, for an activation whose slope is at most 1."""
    return (math.sqrt(2 * depth * math.log(2)) + 1) / math.sqrt(rows)


def _inverse(values: Tensor) -> Tensor:
    """1 / x, and 0 for a neuron with no input or no output."""
    zero = values < torch.finfo(values.dtype).tiny ** 0.5
    return values.masked_fill(zero, 1).reciprocal().masked_fill(zero, 0)
