"""The reference equilibrium network."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear

from nhl_lightning.functional.inputs import require_counts, require_nonnegative
from nhl_lightning.ladder.activations import Activation, Pointwise, as_activation


class EquilibriumNetwork(nn.Module):
    """h ← φ(W h + U x) from h = 0, then f = A h.

    U starts N(0, input_std² / in_features), and W and A start N(0, weight_std² / width), so a wide
    network's outputs have the covariance `limits.equilibrium_kernel`. There are no biases.

    With `depth=None` the loop runs until no row changes by more than `tolerance` of its size (by
    default 3e-6 in float32 and 3e-13 in float64), and gradients are implicit, in constant memory.
    Either solve gives a `RuntimeWarning` if `max_iterations` are not enough. A `depth` counts
    weight layers, so it makes `depth - 1` iterations, and `tied=False` gives each its own W.

    >>> EquilibriumNetwork(5, 16, out_features=2)(torch.ones(3, 5)).shape
    torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        *,
        depth: int | None = None,
        tied: bool = True,
        out_features: int = 1,
        activation: str | Pointwise = "tanh",
        weight_std: float = 0.6,
        input_std: float = 1.0,
        tolerance: float | None = None,
        max_iterations: int = 500,
    ) -> None:
        super().__init__()
        require_counts(
            in_features=in_features,
            width=width,
            out_features=out_features,
            max_iterations=max_iterations,
        )
        require_nonnegative(weight_std=weight_std, input_std=input_std, tolerance=tolerance or 0.0)
        self.in_features, self.depth, self.tied = in_features, depth, tied
        self.tolerance, self.max_iterations = tolerance, max_iterations
        # A module stays a submodule, so that its parameters train and move with the network.
        self.activation: Pointwise = (
            activation if isinstance(activation, nn.Module) else as_activation(activation)
        )
        self.input_weight = _gaussian(width, in_features, input_std)
        self.weights = nn.ParameterList(
            _gaussian(width, width, weight_std) for _ in range(_matrices(depth, tied))
        )
        self.readout = _gaussian(out_features, width, weight_std)

    def forward(self, inputs: Float[Tensor, "... features"]) -> Float[Tensor, "... outputs"]:
        return linear(self.hidden_state(inputs), self.readout)

    def hidden_state(self, inputs: Float[Tensor, "... features"]) -> Float[Tensor, "... neurons"]:
        """The last iterate h."""
        injected = linear(inputs, self.input_weight)
        if self.depth is None:
            return self._equilibrium(injected)
        if self.tied and self.weights:
            # From h = 0 itself, so that even two iterations read as a loop and not as two layers.
            state, weights = torch.zeros_like(injected), [self.weights[0]] * (self.depth - 1)
        else:
            state, weights = self._activate(injected), list(self.weights)
        for weight in weights:
            state = self._step(weight, injected, state)
        return state

    def _activate(self, preactivations: Tensor) -> Tensor:
        # The copy keeps an in-place activation away from values that are used again.
        return self.activation(preactivations.clone())

    def _step(self, weight: Tensor, injected: Tensor, state: Tensor) -> Tensor:
        return self.activation(linear(state, weight) + injected)

    def _equilibrium(self, injected: Tensor) -> Tensor:
        weight = self.weights[0]
        with torch.no_grad():
            step = partial(self._step, weight.detach(), injected)
            solution = self._solve(step, self._activate(injected), "state")
        # One more step, on the graph, carries the implicit gradient to the weights and inputs.
        preactivations = linear(solution, weight) + injected
        state = self._activate(preactivations)
        if not state.requires_grad:
            return state
        slopes = Activation("", self._activate).derivative(preactivations)
        adjoint = partial(self._adjoint, weight.detach().to(slopes.dtype), slopes)
        attached: Tensor = _Implicit.apply(state, adjoint)  # type: ignore[no-untyped-call]
        return attached

    def _adjoint(self, weight: Tensor, slopes: Tensor, gradient: Tensor) -> Tensor:
        """(I - Jᵀ)⁻¹ g for the loop's Jacobian J = diag(φ') W."""
        return self._solve(lambda g: gradient + (g * slopes) @ weight, gradient, "gradient")

    def _solve(self, step: Callable[[Tensor], Tensor], start: Tensor, what: str) -> Tensor:
        tolerance = (
            torch.finfo(start.dtype).eps ** 0.8 if self.tolerance is None else self.tolerance
        )
        # A row that comes in non-finite, as under loss scaling, is no failure of the loop.
        hopeless, value = ~start.isfinite().all(-1), start
        for _ in range(self.max_iterations):
            previous, value = value, step(value)
            change, size = (value - previous).abs().amax(-1), value.abs().amax(-1)
            if (hopeless | (change <= tolerance * size) & size.isfinite()).all():
                return value
        # The text holds nothing that varies, so Python shows it once rather than at every step.
        warnings.warn(
            f"The equilibrium {what} has not converged to a tolerance of {tolerance:.1g} in "
            f"{self.max_iterations} iterations, so it is inexact. Lower `weight_std` or the "
            "learning rate, add weight decay, or raise `max_iterations` or `tolerance`.",
            RuntimeWarning,
            stacklevel=2,
        )
        return value


class _Implicit(torch.autograd.Function):
    """The identity, whose backward pass solves the adjoint equation."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, adjoint: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = adjoint
        return state.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Implicit gradients cannot be differentiated again (`create_graph=True`). "
                "Build the network with a fixed `depth`."
            )
        return ctx.adjoint(gradient), None


def _matrices(depth: int | None, tied: bool) -> int:
    """How many matrices W the loop needs. Its first iteration starts from 0 and needs none."""
    if depth is None:
        if not tied:
            raise ValueError(
                "An untied network has no fixed point. Pass `depth` with `tied=False`."
            )
        return 1
    if not (isinstance(depth, Integral) and depth >= 2):
        raise ValueError(f"`depth` is {depth!r}. Pass None, or a whole number of at least 2.")
    return min(depth - 2, 1) if tied else depth - 2


def _gaussian(fan_out: int, fan_in: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(fan_out, fan_in) * (std / math.sqrt(fan_in)))
