"""The flow at time 0: whether it leaves its start, and how fast."""

import math

import torch

from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.problem import Problem

# Above the rounding of targets that were centred in float32.
_AT_REST = 1e-6
_RANDOM_BIASES = (
    "Start the hidden biases with a spread of order 1: `nn.init.normal_(bias)` in a model, or "
    "bias_std > 0 in `solve_nhl`."
)


def require_random_biases(problem: Problem) -> None:
    """Refuse the set-ups in which layers that start at exactly h = 0 never separate."""
    at_zero = [bias.starts_at_zero for bias in problem.biases[1:-1]]
    if not any(at_zero):
        return
    points = problem.inputs.new_tensor([0.0, -1e-6, 1e-6])
    value = float(problem.activation(points)[0])
    _, left, right = problem.activation.derivative(points).tolist()
    if max(abs(left), abs(right)) < 1e-4:
        cause = "is flat at 0, where the later layers start, so no gradient passes through them"
    elif abs(left - right) > 1e-3 * max(abs(left), abs(right)):
        cause = "has a kink at 0, where the later layers start, so their gradient is undefined"
    elif any(at_zero[:-1]) and value == 0:
        cause = "is 0 at 0, so no signal crosses the middle layers"
    else:
        return
    raise ValueError(
        f"Without random biases in layer {at_zero.index(True) + 2} the infinite-width limit is "
        f"degenerate: the activation ({problem.activation.name}) {cause}. Finite networks train "
        f"from their random middle weights, which vanish in the limit. {_RANDOM_BIASES}"
    )


def starting_rate(problem: Problem, start: Network) -> float:
    """Roughly the fastest rate of change at time 0. Raises if the flow would never move."""
    residuals, inputs = problem.first_residuals, problem.span.inputs
    first, *later = start.weights
    network = start._replace(weights=[first[:, : inputs.shape[1]], *later])
    fields = network.forward(inputs)
    pulled = network.pull_back(residuals, fields)
    reads = inputs, *fields.after
    pulls = list(zip((*pulled, residuals), reads, problem.weights, problem.biases, strict=True))
    speed = math.hypot(
        *(w.rate**0.5 * _rms(_condensed(g).T @ _condensed(u)) for g, u, w, _ in pulls),
        *(b.rate**0.5 * _rms(g.mean(0)) for g, _, _, b in pulls),
    )
    # The speed if every row pulled the same way.
    unopposed = math.hypot(
        *(_rms(g) * (w.rate**0.5 * _rms(u) + b.rate**0.5) for g, u, w, b in pulls)
    )
    if not math.isfinite(speed + unopposed * unopposed):
        raise FloatingPointError(
            "The flow blows up at time 0: the activation or its gradient is not finite there. "
            "Scale the inputs and targets to order 1, and use an activation defined everywhere."
        )
    if speed <= _AT_REST * unopposed:
        raise ValueError(_why_at_rest(problem))
    size = _rms(residuals)
    curvature = float(problem.loss.curvature_root(fields.outputs).square().sum(2).max())
    return (unopposed / size) ** 2 * math.sqrt(inputs.shape[1]) * (max(1, curvature) + size)


def _condensed(values: torch.Tensor) -> torch.Tensor:
    """At most as many columns as rows, such that `_condensed(g).T @ _condensed(u)` has the RMS of
    the mean outer product gᵀ u / rows, which may be too large to form."""
    triangle: torch.Tensor = torch.linalg.qr(values.T, mode="r").R
    return triangle.T * math.sqrt(len(triangle) / values.numel())


def _rms(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(values.numel())


def _why_at_rest(problem: Problem) -> str:
    opening = "The infinite-width limit is degenerate here: it never leaves its start, because"
    if problem.depth >= 4 and problem.first_residuals.any():
        return (
            f"{opening} at depth={problem.depth} only the mean residual can start it, and that is "
            "0 for centred targets or balanced classes. Finite networks escape at a time that "
            "depends on their width. Add an offset to the targets, unbalance the classes, or use "
            "depth=3."
        )
    if not problem.weights[-1].std:
        return f"{opening} the readout starts at 0. Start it at random, with RMS 1/width."
    return (
        f"{opening} the gradient is 0 at the start. Check that the targets are not all 0 and that "
        "they depend on the inputs. Without biases, an odd activation cannot fit even targets. "
        f"{_RANDOM_BIASES}"
    )
