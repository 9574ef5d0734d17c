"""A plain MLP on handwritten digits, under one Adam rate or under the mean-field groups."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nhl_lightning.experiments.reproduce import seeded
from nhl_lightning.experiments.reproduce.digits import digits
from nhl_lightning.rates import mean_field_init_, mean_field_param_groups

PIXELS, CLASSES, BATCH, STEPS = 64, 10, 64, 60


def final_loss(width: int, lr: float, seed: int, *, scaled: bool) -> float:
    """The loss on all digits after training. A seed gives every width the same batches."""
    x, y = _unit_pixels()
    with seeded(seed):
        batches = torch.randint(len(x), (STEPS, BATCH))
        hidden = nn.Linear(PIXELS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        network = nn.Sequential(*hidden, nn.Linear(width, CLASSES))
    groups = [{"params": list(network.parameters()), "lr": lr}]
    if scaled:
        mean_field_init_(network, x)
        groups = mean_field_param_groups(network, x, lr, optimizer="adam")
    optimizer = torch.optim.Adam(groups, fused=True)
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return float(F.cross_entropy(network(x), y))


@cache
def _unit_pixels() -> tuple[Tensor, Tensor]:
    """The digits with pixels that span 1, which is what PyTorch's default start is used with."""
    x, y = digits()
    return x / (x.amax(0) - x.amin(0)).max(), y
