"""The starting network: each layer's law as equal-weight particles, and middle weights zero."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor
from torch.quasirandom import SobolEngine

from nhl_lightning.limits.dual import dual
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.sizes import dimensions, is_factored

Cloud = Float[Tensor, "particles coordinates"]

_MATCHING_STEPS = 6


def starting_network(problem: Problem, counts: Sequence[int], seed: int) -> Network:
    """The network on `span.probe` at time 0."""
    # Always on the CPU in float64, so that every device starts from the same particles.
    generator, like = torch.Generator().manual_seed(seed), problem.inputs
    seeds = torch.randint(2**31, (len(counts),), generator=generator, device="cpu").tolist()
    clouds = list(map(partial(_cloud, problem), range(len(counts)), counts, seeds))
    biases = [
        bias.mean + bias.std * cloud[:, : int(bias.std > 0)].sum(1)
        for bias, cloud in zip(problem.biases, clouds, strict=False)
    ]
    offset = int(problem.biases[0].std > 0)
    first = problem.weights[0].std * clouds[0][:, offset : offset + len(problem.span.axes)]
    readout = clouds[-1][:, -problem.out_features :]
    if problem.depth > 2:
        features = problem.activation(biases[-1].to(like)).cpu().double()
        readout = _silent(readout, torch.stack([torch.ones_like(features), biases[-1], features]))
    basis = like.new_zeros(0, counts[0]) if is_factored(problem, counts) else None
    shapes = [[fan_out, fan_in] for fan_in, fan_out in pairwise(counts)]
    if basis is not None:
        shapes[0][1] = 0
    readout = problem.weights[-1].std * readout.T
    weights = [first.to(like), *map(like.new_zeros, shapes), readout.to(like)]
    biases = [*(bias.to(like) for bias in biases), problem.first_outputs]
    return Network(
        weights, biases, problem.activation, tuple(counts), basis, problem.weights[0].std
    )


def _cloud(problem: Problem, layer: int, count: int, seed: int) -> Cloud:
    """A hidden layer's (b, z), b, (b, a) or (b, z, a), with mean 0 and spread 1."""
    bias, z, a = problem.biases[layer], problem.weights[0], problem.weights[-1]
    is_first, is_last = layer == 0, layer == problem.depth - 2
    dimension, has_bias = dimensions(problem)[layer], bias.std > 0
    if not all(own.is_centred_normal for own in (bias, *[z] * is_first, *[a] * is_last)):
        # Only a normal z looks the same along any axes; another is drawn whole and projected.
        axes = problem.span.axes.cpu().double()
        sizes = [int(has_bias), axes.shape[z.uniform] * is_first, problem.out_features * is_last]
        blocks = _sobol(count, max(1, sum(sizes)), seed)[:, : sum(sizes)].split(sizes, dim=1)
        drawn = [
            12**0.5 * (block - 0.5) if own.uniform else torch.special.ndtri(block)
            for own, block in zip((bias, z, a), blocks, strict=True)
        ]
        drawn[1] = drawn[1] @ axes.T if is_first and z.uniform else drawn[1]
        points = torch.cat(drawn, dim=1)
        return _whitened(points - points.mean(0))
    rays = problem.activation.homogeneous
    if rays and has_bias and is_last and not is_first and problem.out_features > 1:
        return _mirrored_cloud(count, dimension, seed)
    cloud = _gaussian_cloud(count, dimension, seed, rays=rays)
    return _matched(cloud, problem) if is_first else cloud


def _gaussian_cloud(count: int, dimension: int, seed: int, *, rays: bool) -> Cloud:
    """Quasi-random points with the exact mean and covariance of N(0, I).

    Exact moments make the identity activation exact, and help most where the dimension is high.
    """
    if dimension == 0:
        return torch.zeros(count, 0, dtype=torch.float64, device="cpu")
    if dimension == 1:
        return _gaussian_line(count)[:, None]
    uniform = _sobol(count, dimension, seed)
    points = _gaussian_rays(uniform) if rays and dimension == 2 else torch.special.ndtri(uniform)
    return _whitened(points - points.mean(0))


def _sobol(count: int, dimension: int, seed: int) -> Cloud:
    with torch.device("cpu"):
        uniform = SobolEngine(dimension, scramble=True, seed=seed).draw(count, dtype=torch.float64)
    # A Sobol coordinate can be exactly 0, whose quantile is infinite.
    return uniform.clamp(2.0**-30, 1 - 2.0**-30)


def _mirrored_cloud(count: int, dimension: int, seed: int) -> Cloud:
    """(b, a), where a has its exact covariance on each side of b = 0.

    A homogeneous activation treats the sides apart, and an error there favours some outputs.
    """
    uniform = _sobol(count // 2, dimension, seed)
    biases, readout = (torch.special.ndtri(u) for u in (0.5 + uniform[:, :1] / 2, uniform[:, 1:]))
    readout = readout - readout.mean(0)
    halves = [torch.cat([sign * biases, readout], dim=1) for sign in (1, -1)]
    return _whitened(torch.cat([*halves, uniform.new_zeros(count % 2, dimension)]))


def _gaussian_rays(uniform: Float[Tensor, "particles 2"]) -> Cloud:
    """Points in the plane, each amid a sector whose angle is in proportion to its radius².

    Under a homogeneous activation a particle counts with its radius², so this is the midpoint rule.
    """
    order = uniform[: len(uniform) // 2, 0].argsort().argsort().double()
    masses = -((order + 0.5) / len(order)).log()
    # A sector ends where the first coordinate, a bias if there is one, meets the kink.
    angles = math.pi * ((masses.cumsum(0) - masses / 2) / masses.sum() + 0.5)
    half = (2 * masses[:, None]).sqrt() * torch.stack([angles.cos(), angles.sin()], dim=1)
    return torch.cat([half, -half, half.new_zeros(len(uniform) % 2, 2)])


def _matched(cloud: Cloud, problem: Problem) -> Cloud:
    """Nudge layer 1's particles toward its kernel on the training rows, which is known at time 0.

    This acts as a control variate, but leaves an ordinary network. In few dimensions there is
    little to gain, and with many rows the nudges would distort the cloud.
    """
    spread, bias, activation = problem.weights[0].std, problem.biases[0].std, problem.activation
    rows = spread * problem.span.inputs.cpu().double()
    few = rows.shape[1] < 4 or len(cloud) < 32 * len(rows) or not spread
    if few or problem.linear or activation.name == "unknown":
        return cloud
    if bias:
        rows = torch.cat([torch.full_like(rows[:, :1], bias), rows], dim=1)
    exact = dual(activation, rows @ rows.T)
    # Errors count relative to the kernel's eigenvalues, down to a thousandth of the largest.
    values, vectors = torch.linalg.eigh(exact)
    metric = vectors / (values + 1e-3 * values[-1]) @ vectors.T
    points, least, best = cloud[:, : rows.shape[1]], math.inf, cloud[:, : rows.shape[1]]
    for _ in range(_MATCHING_STEPS):
        before = rows @ points.T
        features = activation(before)
        gap = features @ features.T / len(points) - exact
        weighted = metric @ gap @ metric
        if (miss := float((weighted * gap).sum())) < least:
            least, best = miss, points
        gradient = activation.linearised(before)(weighted @ features).T @ rows * (2 / len(points))
        # Polyak's step, since the least miss is known to be 0.
        points = points - miss / gradient.square().sum() * gradient
    return torch.cat([best, cloud[:, rows.shape[1] :]], dim=1)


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
