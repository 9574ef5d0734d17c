"""Train one situation under a tracker."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.verdicts.situations import HELD_OUT, TESTED, Loss, Rows, Situation, adam, fitted
from nhl_lightning import Tracker


class Watched(NamedTuple):
    tracker: Tracker
    #: The network before and after.
    first: nn.Module
    last: nn.Module
    rows: Rows


def watched(situation: Situation, seed: int) -> Watched:
    torch.manual_seed(seed)
    rows, net, size = situation.task(), situation.net(), situation.batch_size
    _train(net, adam(3e-3)(net, rows[0]), rows, fitted, situation.pretraining, size)
    optimizer, (x, y) = situation.optimizer(net, rows[0][:4]), rows
    # As the monitor's: 256 samples, or 256 positions.
    probe = slice(256 if y.is_floating_point() else 256 // y[0].numel())
    held_out, first = (x[-HELD_OUT:], y[-HELD_OUT:]), deepcopy(net)
    tracker = Tracker(net, x[probe], y[probe], held_out=held_out, optimizer=optimizer)
    _train(net, optimizer, rows, situation.loss, situation.steps, size)
    tracker.measure(situation.steps)
    return Watched(tracker, first, net, rows)


def _train(net: nn.Module, optimizer: Optimizer, rows: Rows, loss: Loss, *shape: int) -> None:
    x, y = rows
    for batch in torch.randint(len(x) - TESTED, shape):
        optimizer.zero_grad()
        loss(net, x[batch], y[batch]).backward()
        optimizer.step()
