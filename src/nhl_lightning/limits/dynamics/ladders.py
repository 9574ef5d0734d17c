"""A particle network as a `Ladder`, on the inputs as they were given."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.ladder.ladder import Ladder, mean_field_ladder
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.limits.dynamics.span import outside


def as_ladder(network: Network, problem: Problem, seed: int) -> Ladder:
    """The ladder of a network on `span.probe`. It shares no memory with the solver.

    Where the rows do not span the input space, z has a part that they never see, but that its norm
    counts. Each first-layer particle then comes twice, with that part's two signs, so that the
    gradient of f has no such part, as in the limit.
    """
    axes, (first, second, *later) = problem.span.axes, network.weights
    first, basis = first @ axes, network.basis
    biases = [bias.clone() for bias in network.biases]
    copies = 1 if len(axes) == axes.shape[1] else 2
    if copies == 2:
        unseen = network.unseen * _unseen(len(first), axes, seed)
        first, biases[0] = torch.cat([first + unseen, first - unseen]), biases[0].repeat(2)
    second = second.repeat(1, copies) if basis is None else second @ basis.repeat(1, copies)
    weights = [first, second, *(weight.clone() for weight in later)]
    pairs = zip(biases, problem.biases, strict=True)
    *hidden, last = (None if own.starts_at_zero and not own.rate else bias for bias, own in pairs)
    ladder = mean_field_ladder(problem.probe.clone(), weights, hidden, problem.activation)
    kept = zip(ladder.links, [*hidden, last], problem.biases, strict=True)
    links = tuple(replace(link, bias=bias, bias_lr=own.rate) for link, bias, own in kept)
    return replace(ladder, links=links, outputs=ladder.outputs + biases[-1])


def _unseen(count: int, axes: Tensor, seed: int) -> Float[Tensor, "particles features"]:
    """Gaussian rows orthogonal to `axes`, with the exact mean square."""
    generator, (seen, features) = torch.Generator().manual_seed(seed), axes.shape
    noise = torch.randn(count, features, generator=generator, dtype=torch.float32, device="cpu")
    unseen = outside(noise.to(axes), axes)
    return unseen * ((features - seen) * count / unseen.square().sum()).sqrt()
