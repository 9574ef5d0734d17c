"""How many particles each layer gets, and the memory that they take."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral

from nhl_lightning.limits.dynamics.particles import dimensions
from nhl_lightning.limits.dynamics.problem import Problem

#: Capping the rates costs an eigendecomposition of this many rows × outputs at every stage.
_MOST_CAPPED = 512


def can_cap(problem: Problem) -> bool:
    return problem.loss.targets.numel() <= _MOST_CAPPED


def particle_counts(problem: Problem, particles: int | Sequence[int] | None) -> tuple[int, ...]:
    """The counts that were asked for, checked; or the default ones."""
    layers = problem.depth - 1
    if particles is None:
        return tuple(map(max, _default_counts(problem), _fewest(problem)))
    counts = list(particles) if isinstance(particles, Iterable) else [particles] * layers
    fewest = _fewest(problem)
    if len(counts) != layers or not all(
        isinstance(count, Integral) and count >= least
        for count, least in zip(counts, fewest, strict=True)
    ):
        raise ValueError(
            f"`particles` is {particles!r}. Pass one whole number, or one for each of the "
            f"{layers} hidden layers, of at least {fewest}."
        )
    return tuple(map(int, counts))


def thinned(problem: Problem, counts: Sequence[int], factor: int) -> tuple[int, ...]:
    """The counts divided by `factor`, as far as that leaves enough."""
    pairs = zip(counts, _fewest(problem), strict=True)
    return tuple(max(count // factor, least) for count, least in pairs)


def check_counts(problem: Problem, counts: Sequence[int]) -> tuple[int, ...]:
    """The counts of the error checks. No seed moves particles on a line, so those are doubled."""
    pairs = zip(counts, dimensions(problem), strict=True)
    return tuple(2 * count if dimension == 1 else count for count, dimension in pairs)


def _default_counts(problem: Problem) -> list[int]:
    """Chosen for an error of a few parts in a thousand on inputs of low dimension."""
    if problem.linear:
        return [64] * (problem.depth - 1)
    if problem.depth == 2:
        return [4096]
    # Bounded activations mute the Gaussian tails, which equal-weight particles cover worst.
    far = problem.activation(problem.inputs.new_tensor([-1e3, 1e3]))
    if dimensions(problem) == [2, 2] and bool((far.abs() < 10).all()):
        return [512, 256]
    # A middle layer's particles differ only in their bias, so a few cover them.
    return [1024, *[64] * (problem.depth - 3), 1024]


def _fewest(problem: Problem) -> list[int]:
    """Powers of two, as Sobol points prefer, with room to match the covariance."""
    return [1 << (dimension + dimension // 4 + 7).bit_length() for dimension in dimensions(problem)]


def solve_bytes(problem: Problem, counts: Sequence[int]) -> int:
    """An upper estimate of the peak memory of a solve."""
    rows, probe, outputs = len(problem.inputs), len(problem.probe), problem.out_features
    sizes = [problem.inputs.shape[1], *counts, outputs]
    state = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
    fixed = can_cap(problem) and not problem.linear
    stepping = (16 if fixed else 48) * state
    layers = 8 * sum(counts) * (rows * (outputs if can_cap(problem) else 1) + probe)
    curves = 4 * len(problem.times) * probe * (len(counts) * probe + outputs)
    return (stepping + layers + curves) * problem.inputs.element_size()


def require_memory(needed: int, limit: float, request: str, remedy: str) -> None:
    if not needed <= limit:
        raise MemoryLimitError(
            f"{request} would take about {needed / 1e9:.3g} GB, over the memory limit of "
            f"{limit / 1e9:.3g} GB. {remedy}, or raise `memory_limit` (in bytes)."
        )


class MemoryLimitError(MemoryError, ValueError):
    """Raised before anything is allocated."""
