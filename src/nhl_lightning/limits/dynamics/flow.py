"""Gradient flow of one particle network, as an ODE on a flat vector."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from nhl_lightning.limits.dynamics.network import Fields, Network
from nhl_lightning.limits.dynamics.problem import Problem

State = Float[Tensor, " parameters"]


class Flow:
    """The state holds the biases, z, the later weights, and last of all W₁ᵀ.

    W₁ starts at zero, and each update to it lies in the span of layer 1's features at that time.
    Where `start` has a basis, it grows to hold each update to a relative `tolerance`. The state
    then gets longer, and a shorter state stands for the same one with zeros added.
    """

    def __init__(self, problem: Problem, start: Network, tolerance: float) -> None:
        self.problem, self.basis, self._tolerance = problem, start.basis, tolerance
        self._whole, self._awake = start, _awake(problem, start)
        moving, biases, weights = problem.span.inputs.shape[1], [*start.biases], [*start.weights]
        weights[0] = weights[0][:, :moving]
        if self._awake is not None:
            biases[-2], weights[-2] = biases[-2][self._awake], weights[-2][self._awake]
            weights[-1] = weights[-1][:, self._awake]
        first, second, *later = weights
        parts = [*biases, first, *later]
        self._shapes = [tuple(weight.shape) for weight in (first, *later)]
        self._sizes, self._second = [part.numel() for part in parts], len(second)
        self._fixed = sum(self._sizes)
        ends = [1, *start.widths, 1]
        z, middle, *rest = zip(problem.weights, map(math.prod, pairwise(ends)), strict=True)
        listed = enumerate([*zip(problem.biases, ends[1:], strict=True), z, *rest, middle])
        #: Those of the `pieces` that decay, each with the number of particles that share it.
        self._decaying = [(index, own, count) for index, (own, count) in listed if own.decay]
        #: Of z outside the rows' span, and of the a and b of particles that never wake.
        self.idle_decays = [
            c.decay for c in (problem.weights[0], problem.weights[-1], problem.biases[-2])
        ]
        self.start: State = torch.cat([part.flatten() for part in (*parts, second.T)])

    def pieces(self, state: State) -> list[Tensor]:
        """Flat views of each bias and each weight."""
        return list(state.split_with_sizes([*self._sizes, state.numel() - self._fixed]))

    def network(self, state: State) -> Network:
        """Views of the state, as a network on `span.inputs`."""
        weights, biases = self._views(state)
        basis, rank = self.basis, weights[1].shape[1]
        if basis is not None and rank < basis.shape[0]:
            basis = basis[:rank]
        return Network(weights, biases, self.problem.activation, self._whole.widths, basis)

    def _views(self, state: State) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and the biases."""
        *pieces, tail = self.pieces(state)
        biases = pieces[: self.problem.depth]
        first, *later = map(Tensor.view, pieces[len(biases) :], self._shapes)
        return [first, tail.view(tail.numel() // self._second, self._second).T, *later], biases

    def penalty(self, state: State) -> float:
        """Weight decay is the gradient flow of this term, beside the loss."""
        pieces = self.pieces(state) if self._decaying else []
        return sum(
            own.decay / (2 * own.rate * count) * float(pieces[index].dot(pieces[index]))
            for index, own, count in self._decaying
        )

    def probe_network(self, state: State, shares: Sequence[float]) -> Network:
        """The whole network, on `span.probe`: the state, and what never gets a gradient.

        `shares` are what the `idle_decays` have left of that.
        """
        network, whole, awake = self.network(state), self._whole, self._awake
        z, a, b = shares
        weights, biases = [*network.weights], [*network.biases]
        weights[0] = torch.cat([weights[0], z * whole.weights[0][:, weights[0].shape[1] :]], dim=1)
        if awake is not None:
            zeros = state.new_zeros(whole.widths[-1], weights[-2].shape[1])
            biases[-2] = (b * whole.biases[-2]).index_copy_(0, awake, biases[-2])
            weights[-2] = zeros.index_copy_(0, awake, weights[-2])
            weights[-1] = (a * whole.weights[-1]).index_copy_(1, awake, weights[-1])
        return network._replace(weights=weights, biases=biases, unseen=z * whole.unseen)

    def velocity(
        self, state: State, damping: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[State, Float[Tensor, "rows outputs"]]:
        """Minus the gradient at mean-field rates, and the outputs. `damping` maps the residuals."""
        problem, network = self.problem, self.network(state)
        fields = network.forward(problem.span.inputs)
        residuals = problem.loss.residuals(fields.outputs)
        signal = (damping(residuals) if damping else residuals) / -residuals.shape[0]
        signals, reads = [*network.pull_back(signal, fields), signal], list(fields.reads)
        if self.basis is not None:
            reads[1] = self._coordinates(self.basis, fields, signals[1])
        velocity = state.new_empty(self._fixed + reads[1].shape[1] * self._second)
        weights, biases = self._views(velocity)
        # Written in place: copying the middle matrices would cost as much as computing them.
        for weight, own, above, below in zip(weights, problem.weights, signals, reads, strict=True):
            weight.addmm_(above.T, below, beta=0, alpha=own.rate)
        for bias, own, above in zip(biases, problem.biases, signals, strict=True):
            if own.rate:
                torch.mul(above.sum(0), own.rate, out=bias)
            else:
                bias.zero_()
        if self._decaying:
            speeds, pieces = self.pieces(velocity), self.pieces(state)
            for index, own, _ in self._decaying:
                speeds[index][: len(pieces[index])].sub_(pieces[index], alpha=own.decay)
        return velocity, fields.outputs

    def _coordinates(
        self, basis: Tensor, fields: Fields, signal: Tensor
    ) -> Float[Tensor, "rows rank"]:
        """Layer 1's features in the basis, which grows if it misses much of signalᵀ features."""
        features, known = fields.after[0], fields.reads[1]
        if known.shape[1] < basis.shape[0]:
            known = torch.cat([known, linear(features, basis[known.shape[1] :])], dim=1)
        pulls, whole = linear(signal, signal), linear(features, features)
        missed = whole - linear(known, known)
        update, lost = torch.stack([whole, missed]).flatten(1).mv(pulls.flatten()).tolist()
        allowed = self._tolerance**2 * update
        if not allowed < lost < math.inf:
            return known
        strengths, rows = torch.linalg.eigh(pulls)
        root = rows * strengths.clamp_min(0).sqrt()
        losses, mixtures = torch.linalg.eigh(root.T @ missed @ root)
        # Leave only half of what is allowed, so that the next few steps need nothing new. Once the
        # rows' pulls cancel, the update is no bigger than the rounding in `missed`.
        rounding = 1e3 * torch.finfo(whole.dtype).eps * whole.trace() * pulls.trace()
        left = int(((losses.cumsum(0) <= allowed / 2) | (losses <= rounding)).sum())
        mixtures = (root @ mixtures[:, left:] * losses[left:].rsqrt()).T
        added = torch.addmm(mixtures @ features, mixtures @ known, basis, alpha=-1)
        self.basis = torch.cat([basis, added])
        return torch.cat([known, linear(missed, mixtures)], dim=1)


def _awake(problem: Problem, start: Network) -> Int[Tensor, " particles"] | None:
    """The last layer's particles that can ever move, unless all can. Under ReLU, half cannot."""
    biases, activation = start.biases[-2], start.activation
    if problem.biases[-2].decay and not activation.homogeneous:
        return None
    asleep = (activation(biases) == 0) & (activation.derivative(biases) == 0)
    some = problem.depth > 2 and 0 < int(asleep.sum()) < len(biases)
    return (~asleep).nonzero()[:, 0] if some else None


def plus(state: State, other: State, factor: float, *, reuse: bool = False) -> State:
    """state + factor · other, the shorter one ending in zeros. `reuse` may overwrite `state`."""
    if state.shape == other.shape:
        return state.add_(other, alpha=factor) if reuse else state.add(other, alpha=factor)
    total = torch.nn.functional.pad(state, (0, max(0, len(other) - len(state))))
    total[: len(other)].add_(other, alpha=factor)
    return total
