"""One run of the paper's second experiment: a plain loop, watched by a `Tracker`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import trange

from nhl_lightning.experiments.reproduce import seeded
from nhl_lightning.ladder import Ladder
from nhl_lightning.models.mlp import MeanFieldMLP
from nhl_lightning.reader import read_ladder
from nhl_lightning.tracker import Tracker

ROWS, GRID, POINTS = 20, 200, 50


def target(inputs: Tensor) -> Tensor:
    return (2 * inputs).sin()


@dataclass(frozen=True)
class Setting:
    name: str
    #: The left end of the inputs' interval, which is 2π long.
    low: float
    rate: float
    duration: float
    #: A later time at which to look at the kernel once more.
    later: float | None = None
    #: What the network is trained on. It is always judged against `target`.
    taught: Callable[[Tensor], Tensor] = target
    #: Whether the layers get the mean-field multipliers of the rate.
    multipliers: bool = True

    @property
    def grid(self) -> Tensor:
        """Whole periods, without the right end, so that a Fourier transform applies."""
        return self.low + 2 * math.pi * torch.arange(GRID)[:, None] / GRID

    @property
    def times(self) -> Tensor:
        return torch.linspace(0, self.duration, POINTS + 1)


@dataclass(frozen=True)
class Training:
    inputs: Tensor
    #: By tag, at the setting's `times`.
    curves: dict[str, Tensor]
    #: On the training rows.
    before: Ladder
    after: Ladder
    #: On the grid: after training, and at the setting's `later` time.
    on_grid: Ladder
    later: Ladder | None


def train(setting: Setting, width: int, seed: int) -> Training:
    """A seed gives the same network and the same points, shifted, in every setting."""
    every, grid = round(setting.duration / setting.rate / POINTS), setting.grid
    with seeded(seed):
        inputs = setting.low + 2 * math.pi * torch.rand(ROWS, 1)
        network = MeanFieldMLP(1, width)

    def advance(steps: int) -> None:
        descend(network, inputs, setting.taught(inputs), setting.rate, steps, setting.multipliers)

    @torch.no_grad()
    def errors() -> Tensor:
        return torch.stack([(network(x) - target(x)).square().mean() for x in (inputs, grid)])

    before, mse = read_ladder(network, inputs), [errors()]
    tracker = Tracker(network, grid, target(grid), quantities=["alignment", "drift"])
    for point in trange(1, POINTS + 1, desc=f"seed {seed}", leave=False, disable=None, delay=2):
        advance(every)
        tracker.measure(point * every)
        mse.append(errors())
    curves = {tag: torch.tensor(tracker.history[tag]) for tag in tracker.history.tags}
    curves["train_mse"], curves["test_mse"] = torch.stack(mse).T
    after, on_grid, later = read_ladder(network, inputs), read_ladder(network, grid), None
    if setting.later:
        advance(round((setting.later - setting.duration) / setting.rate))
        later = read_ladder(network, grid)
    return Training(inputs, curves, before, after, on_grid, later)


@torch.no_grad()
def descend(
    network: MeanFieldMLP,
    inputs: Tensor,
    targets: Tensor,
    rate: float,
    steps: int,
    multiplied: bool,
) -> None:
    """Gradient descent on the weights of a three-layer ReLU network, in place.

    Writing the gradient straight into the middle matrix halves the time of autograd and SGD.
    """
    (first, middle, readout), (bias_1, bias_2) = network.weights, network.biases
    width = len(first)
    # Without its multipliers, a layer's rate is smaller by the widths on its two sides.
    outer, inner = (1.0, 1.0) if multiplied else (1 / width, 1 / width**2)
    for _ in range(steps):
        lower = torch.addmm(bias_1, inputs, first.T).relu_()
        upper = torch.addmm(bias_2, lower, middle.T, alpha=1 / width).relu_()
        signal = torch.addmm(targets, upper, readout.T, alpha=-1 / width).mul_(rate / len(inputs))
        pulled = upper.sign().mul_(signal).mul_(readout)
        first.addmm_((pulled @ middle).mul_(lower.sign()).T, inputs, alpha=outer / width)
        middle.addmm_(pulled.T, lower, alpha=inner)
        readout.addmm_(signal.T, upper, alpha=outer)
