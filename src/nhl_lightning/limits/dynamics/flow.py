"""Gradient flow of one particle network, as an ODE on a flat vector."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.forward import mean_field_forward
from nhl_lightning.ladder.ladder import Ladder, mean_field_ladder
from nhl_lightning.limits.dynamics.particles import starting_network
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.tangents import (
    capped_residuals,
    pull_back,
    sensitivities,
    tangent_kernel,
)

State = Float[Tensor, " parameters"]


class Flow:
    """The state holds the weights (z, W₁, ..., a) and then the hidden biases."""

    def __init__(self, problem: Problem, counts: Sequence[int], seed: int) -> None:
        weights, biases = starting_network(problem, counts, seed)
        self.problem = problem
        self.counts, self.seed = tuple(counts), seed
        self.start: State = torch.cat([part.flatten() for part in (*weights, *biases)])
        self._shapes = [part.shape for part in (*weights, *biases)]

    def split(self, state: State) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the weights and of the biases."""
        pieces = state.split([shape.numel() for shape in self._shapes])
        parts = [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return parts[: self.problem.depth], parts[self.problem.depth :]

    def forward(self, state: State, inputs: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """The pre-activations, activations and outputs."""
        return mean_field_forward(inputs, *self.split(state), self.problem.activation)

    def loss(self, state: State) -> float:
        return float(self.problem.loss.value(self.forward(state, self.problem.inputs)[2]))

    def ladder(self, state: State) -> Ladder:
        """The network on the probe, sharing no memory with the solver."""
        problem = self.problem
        weights, biases = self.split(state.clone())
        kept = biases if problem.bias_std or problem.bias_lr else [None] * len(biases)
        return mean_field_ladder(
            problem.probe.clone(), weights, kept, problem.activation, bias_lr=problem.bias_lr
        )

    def velocity(self, state: State, cap: float = math.inf) -> State:
        """d(state)/dt, with no mode of the outputs relaxing at a rate above `cap`."""
        problem, weights = self.problem, self.split(state)[0]
        before, after, outputs = self.forward(state, problem.inputs)
        residuals = problem.loss.residuals(outputs)
        if cap == math.inf:
            return self.descent(
                residuals, after, pull_back(residuals, weights, before, problem.activation)
            )
        sensitivity = sensitivities(weights, before, problem.activation)
        theta = tangent_kernel(problem.inputs, after, sensitivity, problem.bias_lr)
        residuals = capped_residuals(residuals, theta, problem.loss.curvature_root(outputs), cap)
        pulled = [(residuals[..., None] * part).sum(1) for part in sensitivity]
        return self.descent(residuals, after, pulled)

    def descent(
        self, residuals: Tensor, activations: Sequence[Tensor], pulled: Sequence[Tensor]
    ) -> State:
        """Minus the gradient at mean-field rates, from the residuals and their `pull_back`."""
        velocity = torch.empty_like(self.start)
        weights, biases = self.split(velocity)
        signals = [signal / -len(residuals) for signal in (*pulled, residuals)]
        # Written in place: copying the middle matrices would cost as much as computing them.
        for weight, above, below in zip(
            weights, signals, (self.problem.inputs, *activations), strict=True
        ):
            torch.mm(above.T, below, out=weight)
        for bias, above in zip(biases, signals[:-1], strict=True):
            torch.mul(above.sum(0), self.problem.bias_lr, out=bias)
        return velocity
