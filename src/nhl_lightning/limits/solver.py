"""The NHL-ODE: gradient flow of a mean-field network at infinite width."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from nhl_lightning.functional.inputs import Array
from nhl_lightning.functional.precision import full_precision
from nhl_lightning.ladder.activations import Pointwise
from nhl_lightning.limits.dynamics.problem import Probe, Problem, Times, read_problem
from nhl_lightning.limits.dynamics.run import Run
from nhl_lightning.limits.dynamics.sizes import particle_counts, solve_bytes
from nhl_lightning.limits.dynamics.start import require_random_biases
from nhl_lightning.limits.memory import MEMORY_LIMIT, require_memory
from nhl_lightning.limits.solution import NHLSolution

#: The relative error past which a solution is called rough.
_ROUGH = 0.1


def solve_nhl(
    inputs: Array,
    targets: Array,
    times: Times,
    *,
    depth: int = 3,
    activation: str | Pointwise = "relu",
    bias_std: float = 1.0,
    bias_lr: float = 0.0,
    probe: Probe | None = None,
    loss: str = "mse",
    particles: int | Sequence[int] | None = None,
    seed: int = 0,
    memory_limit: float = MEMORY_LIMIT,
) -> NHLSolution:
    """Train an infinitely wide `MeanFieldMLP` by gradient flow, and read it at each of `times`.

    These are the dynamics of Section 7 of "Neural Hilbert Ladders", in the form of Appendix D.1:
    the middle weights start at zero, and quasi-random particles stand for each layer's Gaussian
    start. Flow time is rate × steps. The identity activation is solved exactly. The cost does not
    grow with the features beyond the number of rows. A `RuntimeWarning` says when the result is
    likely over 10% off.

    Args:
        inputs: (rows, features). The solver runs on their device, in float64 where it has that.
        targets: For "mse", floats, or class numbers, which become one-hot rows. Labels or
            probabilities for the other losses.
        times: Increasing, from 0 or later.
        depth: The number of weight layers.
        activation: A name or a pointwise callable.
        bias_std: The hidden biases start N(0, bias_std²).
        bias_lr: Their rate relative to the weights'; 0 leaves them untrained.
        probe: Where to read the network: inputs, or (inputs, targets). Default: the training set.
        loss: "mse", which is ½‖f - y‖², "logistic" or "cross_entropy".
        particles: One count, or one for each hidden layer. More lower the error.
        seed: Scrambles the particles, which changes the result only within its error.
        memory_limit: In bytes. A request that would need more is refused before it starts.

    Raises:
        ValueError: For bad data, and for a set-up whose limit never moves.
        FloatingPointError: If the flow blows up.
        MemoryError: Past `memory_limit`.

    >>> inputs = torch.linspace(-1, 1, 8)
    >>> solution = solve_nhl(inputs, inputs.sin(), [0, 5, 10], activation="tanh")
    >>> solution.outputs.shape, solution.kernels.shape
    (torch.Size([3, 8, 1]), torch.Size([3, 2, 8, 8]))
    >>> [round(value, 2) for value in solution.loss.tolist()]
    [0.17, 0.07, 0.01]
    """
    with torch.no_grad(), full_precision():
        problem = read_problem(
            inputs,
            targets,
            times,
            depth=depth,
            activation=activation,
            bias_std=bias_std,
            bias_lr=bias_lr,
            probe=probe,
            loss=loss,
            memory_limit=memory_limit,
        )
    return solved(problem, particles, seed, memory_limit)


def solved(
    problem: Problem,
    particles: int | Iterable[int] | None,
    seed: int,
    memory_limit: float,
) -> NHLSolution:
    with torch.no_grad(), full_precision():
        require_random_biases(problem)
        counts = particle_counts(problem, particles)
        require_memory(
            solve_bytes(problem, counts),
            memory_limit,
            f"Solving on {len(problem.inputs)} rows with {counts} particles, and keeping kernels "
            f"on {len(problem.probe)} probe rows at {len(problem.times)} times,",
            "Pass a smaller `probe`, or fewer times, rows or `particles`",
        )
        run = Run(problem, counts, int(seed))
        rough = [] if problem.linear else (run.roughness() > _ROUGH).tolist()
    if any(rough):
        warnings.warn(
            f"The solution is rough by time {problem.times[rough.index(True)]:.3g}: its error may "
            f"pass {_ROUGH:.0%}. `output_error` and `kernel_error` estimate it at each time. To "
            "lower it, centre and scale the inputs, or pass "
            f"particles={tuple(2 * count for count in counts)}.",
            RuntimeWarning,
            stacklevel=3,
        )
    # Copies, since the error is estimated later from the originals.
    outputs, kernels, losses = (curve.clone() for curve in run.curves)
    lr = None if problem.sgd is None else problem.sgd.lr
    moments = problem.inputs.new_tensor(problem.times)
    return NHLSolution(
        moments, outputs, kernels, losses, problem.probe_targets, lr, run, memory_limit
    )
