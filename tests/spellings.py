"""One mean-field network, written in many ways."""

import math

import numpy as np
import torch
from scipy.special import erf, expit
from torch import nn
from torch.nn import functional as F

from tests.oracle import relu


def draw(sizes, dtype=torch.float32):
    """Mean-field weights and hidden biases for layer sizes (inputs, widths..., outputs)."""
    weights = [torch.randn(b, a, dtype=dtype) for a, b in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    return weights, [torch.randn(size, dtype=dtype) for size in sizes[1:-1]]


def linear(weight, bias):
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, dtype=weight.dtype)
    layer.weight.data = weight.clone()
    if bias is not None:
        layer.bias.data = bias.clone()
    return layer


class Layer(nn.Module):
    """Computes W u / m + b, in the way that `spell(self, u)` says."""

    def __init__(self, weight, bias, m, spell):
        super().__init__()
        self.W, self.m, self.spell = nn.Parameter(weight.clone()), m, spell
        self.b = 0.0 if bias is None else nn.Parameter(bias.clone())

    def forward(self, u):
        return self.spell(self, u)


def _raw(spell):
    return lambda W, b, m: Layer(W, b, m, spell)


def _vector(s):
    return s.b if torch.is_tensor(s.b) else s.W.new_zeros(len(s.W))


class Wrapped(nn.Module):
    def __init__(self, inner, m, spell):
        super().__init__()
        self.fc, self.m, self.spell = inner, m, spell
        self.register_buffer("buffer", torch.tensor(1 / m, dtype=torch.float64))
        self.dial = nn.Parameter(torch.tensor(1 / m, dtype=torch.float64), requires_grad=False)

    def forward(self, u):
        return self.spell(self, u)


def _outside(spell):
    """The bias is inside what gets divided, so it is stored m times larger."""
    return lambda W, b, m: Wrapped(linear(W, None if b is None else b * m), m, spell)


def _inside(spell):
    return lambda W, b, m: Wrapped(linear(W, b), m, spell)


class Transposed(nn.Module):
    def __init__(self, W, b, m):
        super().__init__()
        self.W, self.m = nn.Parameter(W.T.clone(memory_format=torch.contiguous_format)), m
        self.b = 0.0 if b is None else nn.Parameter(b.clone())

    def forward(self, u):
        return self.b + u @ self.W / self.m


class Joined(nn.Module):
    def __init__(self, W, b, m):
        super().__init__()
        self.rows, self.m = nn.ParameterList(row.clone() for row in W), m
        self.b = None if b is None else nn.Parameter(b.clone())

    def forward(self, u):
        return F.linear(u / self.m, torch.stack(list(self.rows)), self.b)


def _into(s, u):
    with torch.no_grad():
        out = torch.empty(len(u), len(s.W), dtype=u.dtype)
        torch.mm(u, s.W.T, out=out)
    return out / s.m + s.b


def _through_view(s, u):
    h = s.fc(u)
    h.view(-1).div_(s.m)
    return h


#: Each makes a module for W u / m + b.
LAYERS = {
    "folded into nn.Linear": lambda W, b, m: linear(W / m, b),
    "fc(h) / m": _outside(lambda s, u: s.fc(u) / s.m),
    "fc(h / m)": _inside(lambda s, u: s.fc(u / s.m)),
    "split scale": lambda W, b, m: Wrapped(
        linear(W, None if b is None else b * m**0.5), m, lambda s, u: s.fc(u * m**-0.5) / m**0.5
    ),
    "F.linear(h, W / m, b)": _raw(lambda s, u: F.linear(u, s.W / s.m, _vector(s))),
    "h @ W.T / m + b": _raw(lambda s, u: u @ s.W.T / s.m + s.b),
    "b - (-h) @ W.T / m": _raw(lambda s, u: s.b - (-u) @ s.W.T / s.m),
    "[in, out] weights": Transposed,
    "samples as columns": _raw(lambda s, u: (s.W @ u.T / s.m + _vector(s)[:, None]).T),
    "einsum": _raw(lambda s, u: torch.einsum("ni,oi->no", u, s.W) / s.m + s.b),
    "einsum, transposed": _raw(lambda s, u: torch.einsum("oi,ni->on", s.W, u).T / s.m + s.b),
    "tensordot": _raw(lambda s, u: torch.tensordot(u, s.W, ([1], [1])) / s.m + s.b),
    "addmm(alpha=)": _raw(
        lambda s, u: torch.addmm(_vector(s) / 2, u, s.W.T, alpha=1 / s.m, beta=2)
    ),
    "batched matmul": _raw(lambda s, u: (s.W @ u[:, :, None]).squeeze(-1) / s.m + s.b),
    "broadcast and sum": _raw(lambda s, u: (u[:, None, :] * s.W / s.m).sum(-1) + s.b),
    "broadcast and mean": _raw(
        lambda s, u: (s.W.T * u[:, :, None]).mean(1) * (u.shape[1] / s.m) + s.b
    ),
    "ParameterList": Joined,
    ".forward": _outside(lambda s, u: s.fc.forward(u) / s.m),
    "scale in a buffer": _outside(lambda s, u: s.fc(u) * s.buffer),
    "scale in a Parameter": _inside(lambda s, u: s.fc(s.dial * u)),
    "div_": _outside(lambda s, u: s.fc(u).div_(s.m)),
    "div_ through a view": _outside(_through_view),
    "addcmul": _raw(
        lambda s, u: torch.addcmul(_vector(s), u @ s.W.T, u.new_ones(()), value=1 / s.m)
    ),
    "+= into zeros": _outside(
        lambda s, u: u.new_zeros(len(u), s.fc.out_features).add_(s.fc(u)) / s.m
    ),
    "copy_": _outside(lambda s, u: torch.empty_like(h := s.fc(u)).copy_(h) / s.m),
    "out=": _raw(_into),
}


def _assign(h):
    h = h.clone()
    h[h < 0] = 0
    return h


def _gelu(h):
    return h * (1 + erf(h / math.sqrt(2))) / 2


#: Each is (spelling, gain, name, the named function in NumPy).
ACTIVATIONS = {
    "F.relu": (F.relu, 1, "relu", relu),
    "shared module": (nn.ReLU(), 1, "relu", relu),
    "in place": (nn.ReLU(inplace=True), 1, "relu", relu),
    "clamp": (lambda h: h.clamp(min=0), 1, "relu", relu),
    "where": (lambda h: torch.where(h > 0, h, 0.0), 1, "relu", relu),
    "maximum": (lambda h: torch.max(h, torch.zeros_like(h)), 1, "relu", relu),
    "mask": (lambda h: h * (h > 0).to(h.dtype), 1, "relu", relu),
    "assignment": (_assign, 1, "relu", relu),
    "h + |h|": (lambda h: h + h.abs(), 2, "relu", relu),
    "sqrt(2) relu": (lambda h: math.sqrt(2) * h.relu(), math.sqrt(2), "relu", relu),
    "squared": (lambda h: h.relu() ** 2, 1, "squared_relu", lambda h: relu(h) ** 2),
    "h sigmoid(h)": (lambda h: h * h.sigmoid(), 1, "silu", lambda h: h * expit(h)),
    "tanh": (torch.tanh, 1, "tanh", np.tanh),
    "gelu": (nn.GELU(), 1, "gelu", _gelu),
    "gelu by hand": (lambda h: h * (1 + torch.erf(h / math.sqrt(2))) * 0.5, 1, "gelu", _gelu),
    "leaky": (nn.LeakyReLU(0.2), 1, "leaky_relu", lambda h: np.maximum(h, 0.2 * h)),
    "prelu": (
        lambda h: F.prelu(h, torch.tensor([0.25], dtype=h.dtype)),
        1,
        "leaky_relu",
        lambda h: np.maximum(h, 0.25 * h),
    ),
    "rrelu": (nn.RReLU(0.1, 0.3), 1, "leaky_relu", lambda h: np.maximum(h, 0.2 * h)),
    "hardswish": (nn.Hardswish(), 1, "hardswish", lambda h: h * np.clip(h + 3, 0, 6) / 6),
    "mish_": (nn.Mish(inplace=True), 1, "mish", lambda h: h * np.tanh(np.logaddexp(0, h))),
    "log sigmoid": (nn.LogSigmoid(), 1, "unknown", lambda h: -np.logaddexp(0, -h)),
    "clipped far out": (lambda h: h.clamp(0, 100), 1, "unknown", lambda h: np.clip(h, 0, 100)),
    "identity": (lambda h: h, 1, "identity", lambda h: h),
}


class Spelled(nn.Module):
    """The network of these mean-field weights, with one spelling for each weight layer."""

    def __init__(self, weights, biases, layers, activation="F.relu", finish=None):
        super().__init__()
        names = [layers] * len(weights) if isinstance(layers, str) else layers
        self.act, gain, *_ = ACTIVATIONS[activation]
        self.layers = nn.ModuleList(
            LAYERS[name](W / gain if index else W, b, W.shape[1] if index else 1)
            for index, (name, W, b) in enumerate(zip(names, weights, [*biases, None], strict=True))
        )
        self.unused = nn.Linear(2, 2, dtype=weights[0].dtype)
        self.finish = finish

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.act(layer(x))
        out = self.layers[-1](x)
        return out if self.finish is None else self.finish(out, x)
