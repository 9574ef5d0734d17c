"""How many particles each layer gets, the tolerances to match, and the memory that they take."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

from nhl_lightning.limits.dynamics.problem import Problem

#: Damping takes an eigendecomposition of this many rows × outputs now and then.
_MOST_DAMPED = 2048
#: The multiplications in one velocity past which the default counts are cut.
_MOST_WORK = 1.6e9
#: The size that the basis tends to reach, for each training row.
_RANK_PER_ROW = 4


def dimensions(problem: Problem) -> list[int]:
    """How many Gaussian values a neuron of each hidden layer starts with: (b, z), b, (b, a)."""
    sizes = [int(bias.std > 0) for bias in problem.biases[:-1]]
    sizes[0] += len(problem.span.axes)
    sizes[-1] += problem.out_features
    return sizes


def can_damp(problem: Problem) -> bool:
    return problem.loss.shape.numel() <= _MOST_DAMPED


def is_factored(problem: Problem, counts: Sequence[int]) -> bool:
    """Whether W₁ is cheaper as two factors. A linear network is small, and must stay exact."""
    if problem.depth == 2 or problem.linear:
        return False
    dense, factored = _work(problem, counts)
    # The basis has its own overhead, and costs a little accuracy.
    return factored + 2e6 < dense


def _work(problem: Problem, counts: Sequence[int]) -> tuple[float, float]:
    """The multiplications that W₁ costs in one velocity, when dense and when factored."""
    rows, (first, second) = len(problem.inputs), counts[:2]
    factored = _RANK_PER_ROW * rows**2 * (2 * first + 3 * second)
    # What the basis misses is a small difference of large numbers, which float32 cannot resolve.
    return 3 * rows * first * second, factored if problem.inputs.element_size() == 8 else math.inf


def particle_counts(problem: Problem, particles: int | Iterable[int] | None) -> tuple[int, ...]:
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


def pilot_counts(problem: Problem, counts: Sequence[int]) -> tuple[int, ...]:
    """Fewer particles, with about three times the error."""
    triples = zip(counts, dimensions(problem), _fewest(problem), strict=True)
    return tuple(max(count // (8 if size > 4 else 4), least) for count, size, least in triples)


def check_counts(problem: Problem, counts: Sequence[int]) -> tuple[int, ...]:
    """The counts of the error checks. No seed moves particles on a line, so those are doubled."""
    pairs = zip(counts, dimensions(problem), strict=True)
    return tuple(2 * count if dimension == 1 else count for count, dimension in pairs)


class Tolerances(NamedTuple):
    #: A step's error, as a share of the movement so far.
    step: float
    #: The share of an update to W₁ that the basis may miss.
    basis: float
    #: As shares of the time so far: the floor on a step, the longest step, and the longest that is
    #: put down to kinks.
    floor: float
    longest: float
    kinked: float
    #: The reading of the clock before which errors count less, since they are soon outgrown.
    early: float
    #: The largest step × rate for four Euler steps. They are stable up to 8, but their error grows
    #: with it unseen, so the error checks must lower it.
    sliding: float = 4.0


def tolerances(problem: Problem, counts: Sequence[int], slack: float) -> Tolerances:
    """Such that they add little to the particles' error, and then times `slack`.

    That error falls like 1 / count in two dimensions, and like its square root in many.
    """
    if problem.linear:
        return Tolerances(1e-8 * slack, basis=0.0, floor=1e-7, longest=0.5, kinked=0.0, early=1.0)
    sizes = dimensions(problem)
    # A line's particles are far more accurate, and do not count.
    errors = [
        0.4 / count if size == 2 else 0.75 / count ** (0.5 + 1 / size)
        for count, size in zip(counts, sizes, strict=True)
        if size > 1
    ]
    step = min(0.02, max(errors, default=0.4 / max(counts)))
    floor, sliding = min(0.004, 4 * step) * slack, 4 * min(1.0, slack)
    if problem.activation.homogeneous and max(sizes) <= 2:
        # Here a step that overshoots a kink can switch a small particle off for good. No norm
        # shows it, but such particles grow into the features of later times.
        basis, longest = min(0.2, 100 * step * slack), min(0.5, 10 * step * slack)
        return Tolerances(
            step * slack, basis, floor, longest, math.inf, early=0.01, sliding=sliding
        )
    basis, kinked = min(0.04, 6 * step) * slack, min(0.004, 25 * step)
    return Tolerances(step * slack, basis, floor, 0.5, kinked, min(4.0, 1000 * step), sliding)


def _default_counts(problem: Problem) -> list[int]:
    """Chosen for an error of a few parts in a thousand."""
    sizes = dimensions(problem)
    if problem.linear:
        return [64] * len(sizes)
    if problem.depth == 2:
        return [4096 if sizes[0] <= 4 else 16384]
    # Equal-weight particles cover the Gaussian tails worst. A bounded activation mutes the tails,
    # and a homogeneous one sees only angles.
    far = problem.activation(problem.inputs.new_tensor([-1e3, 1e3]))
    bounded = bool((far.abs() < 10).all())
    flat = sizes == [2, 2] and (bounded or problem.activation.homogeneous)
    first = 8192 if sizes[0] > 4 else 512 if flat and bounded else 1024
    last = 4096 if sizes[-1] > 4 else 2048 if sizes[0] > 4 else 512 if flat else 1024
    # A middle layer's particles differ only in their bias, so a few cover them. Homogeneous ones
    # differ only in its sign.
    middle = 16 if problem.activation.homogeneous else 64
    counts = [first, *[middle] * (problem.depth - 3), last]
    if problem.depth > 3:
        # Narrow middle layers make the outer ones cheap.
        counts = [count * (2 if size > 4 else 1) for count, size in zip(counts, sizes, strict=True)]
    while min(_work(problem, counts)) > _MOST_WORK and max(counts) > 1024:
        counts = [count // 2 if count > 1024 else count for count in counts]
    return counts


def _fewest(problem: Problem) -> list[int]:
    """Powers of two, as Sobol points prefer, with room to match the covariance."""
    return [1 << (dimension + dimension // 4 + 7).bit_length() for dimension in dimensions(problem)]


def solve_bytes(problem: Problem, counts: Sequence[int]) -> int:
    """An upper estimate of the peak memory of a solve, and of then asking for a ladder."""
    rows, probe, outputs = len(problem.inputs), len(problem.probe), problem.out_features
    sizes = [len(problem.span.axes), *counts, outputs]
    state = dense = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
    if is_factored(problem, counts):
        state += 2 * _RANK_PER_ROW * rows * (counts[0] + counts[1]) - counts[0] * counts[1]
    ladder = 2 * dense + 4 * counts[0] * problem.inputs.shape[1]
    damped = rows * outputs * can_damp(problem)
    layers = (
        sum(counts) * (3 * damped + 8 * (rows + probe + len(problem.span.held_out))) + 6 * damped**2
    )
    curves = 4 * len(problem.times) * probe * (len(counts) * probe + outputs)
    return (12 * state + ladder + layers + curves) * problem.inputs.element_size()
