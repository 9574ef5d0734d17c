"""The kernels of infinitely wide networks at initialisation."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.inputs import Array, as_rows, as_tensor, require_nonnegative
from nhl_lightning.functional.precision import widened, widest_dtype
from nhl_lightning.ladder.activations import Pointwise
from nhl_lightning.limits.dual import TOLERANCE, Kernel, dual, standardise
from nhl_lightning.limits.fixed_point import fixed_point
from nhl_lightning.limits.memory import MEMORY_LIMIT, require_memory
from nhl_lightning.limits.placement import float64_device, placed_activation

#: How many float64 matrices one `dual` holds at its peak.
_WORKING = 4


def nngp_kernels(
    inputs: Array,
    *,
    depth: int,
    activation: str | Pointwise,
    weight_std: float | Sequence[float] | Array,
    bias_std: float | Sequence[float] | Array,
    memory_limit: float = MEMORY_LIMIT,
) -> Float[Tensor, "hidden_layers rows rows"]:
    """The layer kernels κ₁ ... κ_{L-1} of an infinitely wide MLP with `depth` = L weight layers.

    Weights are N(0, weight_std² / fan_in) and biases N(0, bias_std²), so that
    κₗ = V(weight_std² κₗ₋₁ + bias_std²) from κ₀ = x·x' / d, where V is the `dual_activation`.
    Each deviation is one number or one for each layer; the readout's may be left out. A request
    past `memory_limit`, in bytes, raises `MemoryError` before it starts.

    >>> nngp_kernels(torch.eye(2), depth=2, activation="relu", weight_std=2.0, bias_std=0.0)
    tensor([[[1.0000, 0.3183],
             [0.3183, 1.0000]]])
    """
    _check_depth(depth, least=2)
    rows = as_rows(inputs, "inputs")
    _require_room(rows, _WORKING + depth - 1, memory_limit)
    weights = _for_each_layer(weight_std, "weight_std", depth)
    biases = _for_each_layer(bias_std, "bias_std", depth)
    function = placed_activation(activation, rows.device)
    kernel = _input_kernel(rows)
    kernels = widened(rows).new_empty(depth - 1, *kernel.shape)
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        kernel = dual(function, kernel.mul_(weight**2).add_(bias**2))
        kernels[layer] = _like(kernel, rows)
    return kernels


def equilibrium_kernel(
    inputs: Array,
    *,
    activation: str | Pointwise,
    weight_std: float,
    input_std: float = 1.0,
    depth: int | None = None,
    memory_limit: float = MEMORY_LIMIT,
) -> Kernel:
    """Σ* = σ_w² V(Σ* + Σ¹), the output covariance of an infinitely wide `EquilibriumNetwork`.

    Σ¹ = input_std² X Xᵀ / d, and the hidden state's kernel is Σ* / σ_w². With `depth` = l it is Σˡ
    instead: Σ² = σ_w² V(Σ¹), then Σˡ⁺¹ = σ_w² V(Σˡ + Σ¹). Raises `ValueError` where there is no
    fixed point. From "Wide Neural Networks as Gaussian Processes: Lessons from Deep Equilibrium
    Models". `memory_limit` is that of `nngp_kernels`.

    >>> equilibrium_kernel(torch.ones(1, 3), activation="relu", weight_std=1.0)
    tensor([[1.]])
    """
    rows = as_rows(inputs, "inputs")
    function = placed_activation(activation, rows.device)
    gain = _deviation(weight_std, "weight_std")
    _require_room(rows, _WORKING + (4 if depth is None else 2), memory_limit)
    injected = _deviation(input_std, "input_std") ** 2 * _input_kernel(rows)
    if depth is None:
        return _like(fixed_point(function, injected, gain), rows)
    _check_depth(depth, least=1)
    kernel = injected
    for layer in range(1, depth):
        kernel = gain**2 * dual(function, injected if layer == 1 else kernel + injected)
    return _like(kernel, rows)


def dual_activation(covariance: Array, *, activation: str | Pointwise) -> Kernel:
    """V(A) = E φ(u) φ(u)ᵀ for u ~ N(0, A): in closed form where there is one, else by a series.

    >>> dual_activation(torch.tensor([[2.0, -2.0], [-2.0, 2.0]]), activation="relu")
    tensor([[1., 0.],
            [0., 1.]])
    """
    given = _as_symmetric(covariance, "covariance")
    matrix = _in_float64(given, "covariance")
    scales = matrix.diagonal().sqrt()
    if not (matrix.abs() <= (1 + _slack(given)) * scales[:, None] * scales).all():
        raise ValueError(
            "`covariance` has a negative variance or a correlation beyond ±1. "
            "Pass a positive semi-definite matrix."
        )
    return _like(dual(placed_activation(activation, given.device), matrix), given)


def is_positive_definite(kernel: Array) -> bool:
    """Whether a kernel matrix is strictly positive definite, by more than its error could explain.

    The rows' norms do not matter. False also covers a kernel too near singular to tell: scaled
    to a unit diagonal, its least eigenvalue is below 1e-9 or the rounding of its dtype.

    >>> antipodal = torch.tensor([[1.0, 2.0], [-1.0, -2.0]])
    >>> is_positive_definite(equilibrium_kernel(antipodal, activation="relu", weight_std=0.5))
    True
    >>> is_positive_definite(equilibrium_kernel(antipodal, activation="tanh", weight_std=0.5))
    False
    """
    given = _as_symmetric(kernel, "kernel")
    matrix = _in_float64(given, "kernel")
    if (matrix.diagonal() <= 0).any():
        return False
    correlations = standardise(matrix)[1]
    rounding = 4 * torch.finfo(given.dtype).eps * torch.linalg.matrix_norm(correlations)
    return bool(torch.linalg.eigvalsh(correlations)[0] > TOLERANCE + rounding)


def _require_room(rows: Tensor, matrices: int, limit: float) -> None:
    request = f"The kernels of {len(rows)} rows"
    require_memory(8 * matrices * len(rows) ** 2, limit, request, "Pass fewer rows")


def _input_kernel(rows: Tensor) -> Kernel:
    precise = _in_float64(rows, "inputs")
    return precise @ precise.T / precise.shape[1]


def _in_float64(values: Tensor, name: str) -> Tensor:
    """A detached float64 tensor, on the CPU if its device has no such type."""
    if not values.isfinite().all():
        raise ValueError(f"`{name}` holds NaN or infinity. Remove or fill those entries.")
    return values.detach().to(float64_device(values.device)).double()


def _like(result: Tensor, given: Tensor) -> Tensor:
    cast = result.detach().to(widened(given).dtype).to(given.device)
    if not cast.sum(dtype=widest_dtype(cast.device)).isfinite():
        raise OverflowError(
            f"The kernel reaches {result.abs().max():.3g}, beyond the range of {cast.dtype}. "
            "Pass float64 inputs, or scale the inputs or weights down."
        )
    return cast


def _as_symmetric(values: Array, name: str) -> Tensor:
    shape = tuple(as_tensor(values, name).shape)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"`{name}` has shape {shape}. Pass one square matrix.")
    matrix = as_rows(values, name)
    gap = (matrix - matrix.T).abs().max()
    if gap > _slack(matrix) * matrix.abs().max():
        raise ValueError(f"`{name}` differs from its transpose by {gap:.3g}. Pass a symmetric one.")
    return matrix


def _slack(matrix: Tensor) -> float:
    return math.sqrt(torch.finfo(matrix.dtype).eps)


def _check_depth(depth: int, *, least: int) -> None:
    if not (isinstance(depth, Integral) and depth >= least):
        raise ValueError(
            f"`depth` is {depth!r}. It counts weight layers: pass a whole number, at least {least}."
        )


def _deviation(value: float, name: str) -> float:
    require_nonnegative(**{name: value})
    return float(value)


def _for_each_layer(values: float | Sequence[float] | Array, name: str, depth: int) -> list[float]:
    """One deviation for each hidden layer."""
    numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    if numbers.ndim == 0:
        numbers = numbers.expand(depth)
    if numbers.shape not in ((depth - 1,), (depth,)):
        raise ValueError(
            f"`{name}` has shape {tuple(numbers.shape)} but `depth={depth}` has {depth - 1} hidden "
            "layers. Pass one number, or one for each layer."
        )
    return [_deviation(number, name) for number in numbers.tolist()][: depth - 1]
