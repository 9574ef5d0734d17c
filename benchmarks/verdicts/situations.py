"""Small training runs, healthy or with a planted fault."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, Optimizer

from nhl_lightning import mean_field_init_, mean_field_param_groups

#: The last rows of every task: some that the tracker holds out, and more to test the twins on.
HELD_OUT, TESTED = 256, 512

Rows = tuple[Tensor, Tensor]
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


def fitted(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return F.mse_loss(net(x), y)
    return F.cross_entropy(net(x).flatten(0, -2), y.flatten())


@dataclass(frozen=True)
class Situation:
    task: Callable[[], Rows]
    net: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module, Tensor], Optimizer]
    steps: int
    loss: Loss = fitted
    #: Healthy steps on the same task, before the run that is watched.
    pretraining: int = 0
    #: A healthy run must get no cause. Otherwise, `cause` is the one that was planted, if any.
    is_healthy: bool = False
    cause: str = ""
    #: Words that the construction fixes, by part.
    known: dict[str, str] = field(default_factory=dict)
    batch_size: int = 64


# Tasks


@cache
def _digits() -> Rows:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return ((x - x.mean(0)) / 4).float(), y


def digits(rows: int = 1024) -> Rows:
    chosen = torch.randperm(len(_digits()[0]))[: rows + TESTED]
    return _digits()[0][chosen], _digits()[1][chosen]


def pictures() -> Rows:
    x, y = digits()
    return x.view(-1, 1, 8, 8), y


def shuffled_digits() -> Rows:
    x, y = digits(384)
    return x, y[torch.randperm(len(y))]


def of_gaussians(columns: int, rule: Callable[[Tensor], Tensor], rows: int = 2048) -> Rows:
    x = torch.randn(rows + TESTED, columns)
    return x, rule(x)


def parity(bits: int, used: int, rows: int) -> Rows:
    drawn = torch.randperm(2**bits)[: rows + TESTED, None] >> torch.arange(bits) & 1
    return 2.0 * drawn - 1, drawn[:, :used].sum(1) % 2


def copying(random_targets: bool = False) -> Rows:
    """Each position must give the token before it."""
    ids = torch.randint(12, ((64 if random_targets else 512) + TESTED, 8))
    return ids, torch.randint_like(ids, 12) if random_targets else ids.roll(1, 1)


one_direction = partial(of_gaussians, 24, lambda x: x[:, :4].sum(1, keepdim=True).abs() / 2)
product = partial(of_gaussians, 20, lambda x: x[:, :1] * x[:, 1:2])
quadrants = partial(of_gaussians, 16, lambda x: (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0))
several = partial(of_gaussians, 24, lambda x: x[:, :6].square() - 1)
noise_classes = partial(of_gaussians, 24, lambda x: torch.randint(5, (len(x),)), 384)
noise_numbers = partial(of_gaussians, 24, lambda x: torch.randn(len(x), 2), 384)


# Networks


def mlp(*sizes: int, act: type[nn.Module] = nn.ReLU, norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, width in pairwise(sizes[:-1]):
        layers += [nn.Linear(fan_in, width), *[nn.BatchNorm1d(width)] * norm, act()]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def large(build: Callable[[], nn.Module]) -> nn.Module:
    net = build()
    for parameter in net.parameters():
        parameter.data *= 5
    return net


class Block(nn.Module):
    def __init__(self, width: int, attends: bool = False) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), mlp(width, 2 * width, width, act=nn.GELU)
        self.qkv = nn.Linear(width, 3 * width) if attends else None

    def forward(self, x: Tensor) -> Tensor:
        if self.qkv is not None:
            heads = self.qkv(F.layer_norm(x, x.shape[-1:])).chunk(3, -1)
            x = x + F.scaled_dot_product_attention(*heads)
        return x + self.mlp(self.norm(x))


def residual(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 48), Block(48), Block(48), nn.Linear(48, outputs))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(12, 32), nn.Parameter(torch.randn(8, 32))
        self.block, self.head = Block(32, attends=True), nn.Linear(32, 12)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.block(self.tokens(ids) + self.places))


def convolutions() -> nn.Module:
    layers = nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Conv2d(12, 24, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, mlp(96, 48, 10))


# Optimizers


def adam(rate: float, decay: float = 0.0, without: str = "?", frozen: bool = False) -> Callable:
    """It leaves out the parameters whose names hold `without`."""

    def build(net: nn.Module, _: Tensor) -> Optimizer:
        for name, parameter in net.named_parameters():
            parameter.requires_grad_(not (frozen and without in name))
        chosen = [parameter for name, parameter in net.named_parameters() if without not in name]
        return AdamW(chosen, rate, weight_decay=decay, fused=True)

    return build


def sgd(rate: float, momentum: float = 0.9, decay: float = 0.0) -> Callable:
    return lambda net, _: SGD(net.parameters(), rate, momentum, weight_decay=decay)


def mean_field(net: nn.Module, x: Tensor) -> Optimizer:
    mean_field_init_(net, x)
    return AdamW(mean_field_param_groups(net, x, 0.3, optimizer="adamw"), weight_decay=0)


# Faulty losses


def no_gradient(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return 0 * fitted(net, x, y)


def pure_noise(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return no_gradient(net, x, y) + sum((p * torch.randn_like(p)).sum() for p in net.parameters())


def mismatched(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The inputs and the targets come from two shuffles."""
    return fitted(net, x, y[torch.randperm(len(y))])


def another_task(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return fitted(net, x, x[:, 10:11] * x[:, 11:12])


def one_class(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return fitted(net, x, (y == 3).long())


_digit_net, _healthy = partial(mlp, 64, 128, 96, 10), partial(Situation, is_healthy=True)

SITUATIONS = {
    "digits, Adam": _healthy(digits, _digit_net, adam(3e-3), 200),
    "digits, SGD": _healthy(digits, _digit_net, sgd(0.05), 300),
    "digits, tanh": _healthy(digits, partial(_digit_net, act=nn.Tanh), adam(3e-3), 200),
    "digits, BatchNorm": _healthy(digits, partial(_digit_net, norm=True), adam(3e-3), 200),
    "digits, five layers": _healthy(digits, partial(mlp, 64, *[64] * 4, 10), adam(3e-3), 250),
    "digits, mean-field rates": _healthy(digits, _digit_net, mean_field, 200),
    "digits, usual decay": _healthy(digits, _digit_net, adam(3e-3, 0.1), 300),
    "digits, long decay": _healthy(digits, partial(large, _digit_net), adam(1e-2, 0.5), 500),
    "digits, a high rate": _healthy(digits, _digit_net, adam(2e-2), 300),
    "digits, convolutions": _healthy(pictures, convolutions, adam(5e-3), 200, batch_size=32),
    "digits, residual": _healthy(digits, partial(residual, 64, 10), adam(3e-3), 200),
    "one direction of 24": _healthy(one_direction, partial(mlp, 24, 96, 64, 1), adam(5e-3), 300),
    "a product of two inputs": _healthy(product, partial(mlp, 20, 128, 96, 1), adam(5e-3), 300),
    "six squares, GELU": _healthy(several, partial(mlp, 24, 96, 6, act=nn.GELU), adam(1e-2), 300),
    "quadrants": _healthy(quadrants, partial(mlp, 16, 64, 64, 4), adam(5e-3), 300),
    "quadrants, residual": _healthy(quadrants, partial(residual, 16, 4), adam(3e-3), 300),
    "parity": _healthy(partial(parity, 16, 3, 2048), partial(mlp, 16, 64, 2), adam(1e-2), 400),
    "copying, a transformer": _healthy(copying, Transformer, adam(1e-2), 150, batch_size=32),
    "a gentle fine-tune": _healthy(digits, _digit_net, adam(1e-4), 60, pretraining=200),
    "the same, with SGD": _healthy(digits, _digit_net, sgd(1e-3), 60, pretraining=200),
    "a gentle one, residual": _healthy(
        quadrants, partial(residual, 16, 4), adam(5e-5), 50, pretraining=300
    ),
    "a frozen first layer": _healthy(
        digits, _digit_net, adam(3e-3, 0, "0.", True), 200, known={"layer_1": "frozen"}
    ),
    "a rate that is far too low": Situation(digits, _digit_net, adam(2e-6), 100),
    "the same, on a product": Situation(product, partial(mlp, 20, 128, 96, 1), sgd(1e-4, 0), 100),
    "a rate of 0": Situation(
        digits, _digit_net, adam(0.0), 10, known={"layer_1": "frozen", "layer_2": "frozen"}
    ),
    "shuffled labels": Situation(shuffled_digits, _digit_net, adam(5e-3), 400),
    "random classes": Situation(noise_classes, partial(mlp, 24, 128, 96, 5), adam(5e-3), 300),
    "random numbers": Situation(noise_numbers, partial(mlp, 24, 128, 96, 2), adam(5e-3), 400),
    "random tokens": Situation(partial(copying, True), Transformer, adam(1e-2), 200, batch_size=32),
    "a parity from too few rows": Situation(
        partial(parity, 20, 6, 320), partial(mlp, 20, 128, 96, 2), adam(3e-3), 250
    ),
    "noise in place of gradients": Situation(digits, _digit_net, adam(1e-2), 100, pure_noise),
    "noise after training": Situation(digits, _digit_net, adam(3e-2), 100, pure_noise, 200),
    "labels of another shuffle": Situation(digits, _digit_net, adam(3e-3), 200, mismatched),
    "the same after training": Situation(digits, _digit_net, adam(3e-3), 200, mismatched, 200),
    "training on another target": Situation(
        product, partial(mlp, 20, 128, 96, 1), adam(5e-3), 300, another_task, 300
    ),
    "forgetting nine classes": Situation(
        digits, _digit_net, adam(1e-2), 300, one_class, 200, cause="collapse"
    ),
    "decay alone": Situation(digits, _digit_net, adam(1e-2, 1.5), 100, no_gradient, cause="shrunk"),
    "too much decay, SGD": Situation(digits, _digit_net, sgd(0.05, 0.9, 0.2), 200, cause="shrunk"),
    "too much decay, AdamW": Situation(digits, _digit_net, adam(3e-3, 40), 200, cause="shrunk"),
    "a ruinous rate": Situation(digits, _digit_net, adam(0.4), 150, cause="stuck"),
    "a ruinous fine-tune": Situation(
        digits, _digit_net, adam(0.4), 100, fitted, 200, cause="stuck"
    ),
    "a ruinous rate, tanh": Situation(
        digits, partial(_digit_net, act=nn.Tanh), adam(1.0), 150, cause="stuck"
    ),
    "a rate that diverges": Situation(product, partial(mlp, 20, 128, 96, 1), sgd(5.0), 30),
    "a layer in no optimizer": Situation(
        digits, _digit_net, adam(3e-3, 0, "2."), 200, cause="untrained", known={"layer_2": "frozen"}
    ),
    "attention in no optimizer": Situation(
        copying, Transformer, adam(1e-2, 0, "qkv"), 100, cause="untrained", batch_size=32
    ),
}
