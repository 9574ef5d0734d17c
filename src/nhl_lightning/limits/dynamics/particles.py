"""The starting network: Gaussian expectations as equal-weight particles, middle weights zero."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor
from torch.quasirandom import SobolEngine

from nhl_lightning.limits.dynamics.problem import Problem

Cloud = Float[Tensor, "particles coordinates"]


def dimensions(problem: Problem) -> list[int]:
    """How many Gaussian values a neuron of each hidden layer starts with: (b, z), b, (b, a)."""
    sizes = [int(problem.bias_std > 0)] * (problem.depth - 1)
    sizes[0] += problem.inputs.shape[1]
    sizes[-1] += problem.out_features
    return sizes


def starting_network(
    problem: Problem, counts: Sequence[int], seed: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The weights (z, W₁, ..., a) and hidden biases at time 0."""
    # Always on the CPU in float64, so that every device starts from the same particles.
    generator = torch.Generator().manual_seed(seed)
    seeds = torch.randint(2**31, (len(counts),), generator=generator, device="cpu").tolist()
    clouds = list(map(_gaussian_cloud, counts, dimensions(problem), seeds))
    offset = int(problem.bias_std > 0)
    biases = [problem.bias_std * cloud[:, :offset].sum(1) for cloud in clouds]
    first = clouds[0][:, offset : offset + problem.inputs.shape[1]]
    readout = clouds[-1][:, -problem.out_features :]
    if problem.depth > 2:
        features = problem.activation(biases[-1].to(problem.inputs)).cpu().double()
        readout = _silent(readout, torch.stack([torch.ones_like(features), biases[-1], features]))
    middle = [problem.inputs.new_zeros(fan_out, fan_in) for fan_in, fan_out in pairwise(counts)]
    weights = [first.to(problem.inputs), *middle, readout.T.to(problem.inputs)]
    return weights, [bias.to(problem.inputs) for bias in biases]


def _gaussian_cloud(count: int, dimension: int, seed: int) -> Cloud:
    """Scrambled Sobol points with the exact mean and covariance of N(0, I).

    Exact moments make the identity activation exact, and help most where the dimension is high.
    """
    if dimension == 0:
        return torch.zeros(count, 0, dtype=torch.float64, device="cpu")
    if dimension == 1:
        return _gaussian_line(count)[:, None]
    with torch.device("cpu"):
        uniform = SobolEngine(dimension, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    # A Sobol coordinate can be exactly 0, whose quantile is infinite.
    points = torch.special.ndtri(uniform.clamp(2.0**-30, 1 - 2.0**-30))
    return _whitened(points - points.mean(0))


def _gaussian_line(count: int) -> Float[Tensor, " particles"]:
    """The mean of each of `count` equally likely slices: far more accurate in one dimension."""
    edges = torch.special.ndtri(torch.linspace(0, 1, count + 1, dtype=torch.float64, device="cpu"))
    points: Tensor = -count * (-edges.square() / 2).exp().diff() / math.sqrt(2 * math.pi)
    # The variance lost inside the slices is mostly the tails', so it goes back there.
    points[-1] = ((count - points[1:-1].square().sum()) / 2).sqrt()
    points[0] = -points[-1]
    return points


def _whitened(points: Cloud) -> Cloud:
    """The nearest points whose second moment is the identity."""
    variances, axes = torch.linalg.eigh(points.T @ points / len(points))
    inverse_root: Tensor = (axes * variances.rsqrt()) @ axes.T
    return points @ inverse_root


def _silent(readout: Cloud, others: Float[Tensor, "functions particles"]) -> Cloud:
    """Make the readout uncorrelated with the last layer's features, so that f starts at 0.

    A deep flow starts near a saddle, where a quadrature error in f would set the time of escape.
    """
    others = others.nan_to_num(0.0, 0.0, 0.0)
    return _whitened(readout - others.T @ (torch.linalg.pinv(others.T, rtol=1e-12) @ readout))
