import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import integrate, special

from nhl_lightning.limits import dual_activation

#: Each activation in NumPy, with the points where it has a kink or bends.
LITERAL = {
    "relu": (lambda h: np.maximum(h, 0), [0]),
    "leaky_relu": (lambda h: np.maximum(h, 0.01 * h), [0]),
    "abs": (np.abs, [0]),
    "erf": (special.erf, [-4, -1, 0, 1, 4]),
    "gelu": (lambda h: h * special.ndtr(h), [-6, -2, 0, 2, 6]),
    "tanh": (np.tanh, [-12, -4, -1, 0, 1, 4, 12]),
    "sigmoid": (special.expit, [-25, -8, -2, 0, 2, 8, 25]),
    "elu": (lambda h: np.where(h > 0, h, np.expm1(np.minimum(h, 0))), [-25, -8, -2, 0]),
    "hardswish": (lambda h: h * np.clip(h + 3, 0, 6) / 6, [-3, 3]),
    "hardtanh": (lambda h: np.clip(h, -1, 1), [-1, 1]),
    "clipped": (lambda h: np.clip(h, -0.37, 1.21), [-0.37, 1.21]),
    "sin": (np.sin, []),
    "cos": (np.cos, []),
}
CALLABLES = {"clipped": lambda h: h.clamp(-0.37, 1.21)}
NODES, WEIGHTS = np.polynomial.legendre.leggauss(60)
ROOT = math.sqrt(2 * math.pi)


def expectation(name, s, t, rho):
    """E φ(u) φ(v), by adaptive quadrature over u of the conditional mean of φ(v)."""
    function, kinks = LITERAL[name]
    spread = t * math.sqrt(1 - rho**2)

    def conditional(mean):
        if spread == 0:
            return function(mean)
        edges = np.unique(np.clip([-9, 0, 9, *((k - mean) / spread for k in kinks)], -9, 9))
        half = np.diff(edges)[:, None] / 2
        g = edges[:-1, None] + half * (1 + NODES)
        return (half * WEIGHTS * function(mean + spread * g) * np.exp(-g * g / 2)).sum() / ROOT

    def integrand(g):
        return function(s * g) * conditional(t * rho * g) * math.exp(-g * g / 2) / ROOT

    bends = [(k + spread * step) / (t * rho) for k in kinks for step in (-6, 0, 6)]
    edges = np.unique(np.clip([-9, 9, *(k / s for k in kinks), *bends], -9, 9))
    return sum(integrate.quad(integrand, a, b, epsabs=1e-12)[0] for a, b in pairwise(edges))


def covariance(s, t, rho):
    return torch.tensor([[s * s, rho * s * t], [rho * s * t, t * t]], dtype=torch.float64)


def relative_error(name, s, t, rho):
    kernel = dual_activation(covariance(s, t, rho), activation=CALLABLES.get(name, name)).numpy()
    first, second = expectation(name, s, s, 1), expectation(name, t, t, 1)
    between = expectation(name, s, t, rho)
    sizes = np.sqrt([first, second])
    return np.abs((kernel - [[first, between], [between, second]]) / np.outer(sizes, sizes)).max()


@pytest.mark.parametrize("name", LITERAL)
@pytest.mark.parametrize("case", [(0.7, 1.9, -0.6), (2.0, 2.5, 0.9995), (0.01, 3.0, -1.0)])
def test_matches_quadrature(name, case):
    assert relative_error(name, *case) < 1e-8


@pytest.mark.parametrize("name", ["erf", "gelu", "tanh", "sigmoid", "hardtanh"])
@pytest.mark.parametrize("case", [(30.0, 20.0, 0.95), (900.0, 1000.0, 0.99995)])
def test_matches_quadrature_at_large_variance(name, case):
    assert relative_error(name, *case) < 1e-8


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_series_gives_the_closed_form_of_a_step(scale):
    rows = torch.randn(7, 3, dtype=torch.float64)
    cosines = torch.cosine_similarity(rows[:, None], rows, dim=2).fill_diagonal_(1)
    kernel = dual_activation(scale * rows @ rows.T, activation=torch.sign)
    torch.testing.assert_close(kernel, 2 / math.pi * cosines.asin(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("spread", "tolerance"), [(10.0, 1e-9), (0.01, 1e-5)])
def test_the_series_gives_the_closed_form_of_a_kink_on_many_rows(spread, tolerance):
    rows = 1 + spread * torch.randn(70, 9, dtype=torch.float64)
    exact = 9 * dual_activation(rows @ rows.T, activation="relu")
    series = dual_activation(rows @ rows.T, activation=lambda h: 3 * h.relu())
    sizes = exact.diagonal().sqrt()
    assert ((series - exact) / sizes / sizes[:, None]).abs().max() < tolerance
    assert torch.equal(series, series.T)


def test_a_row_of_zero_variance_takes_the_value_at_zero():
    kernel = dual_activation(covariance(0.0, 2.0, 0.0), activation="sigmoid")
    assert kernel[0].tolist() == pytest.approx([0.25, 0.25], abs=1e-13)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (torch.ones(2, 3), "square"),
        (torch.tensor([[1.0, 0.5], [0.0, 1.0]]), "symmetric"),
        (torch.tensor([[1.0, 2.0], [2.0, 1.0]]), "semi-definite"),
        (-torch.eye(2), "semi-definite"),
        (torch.full((2, 2), torch.nan), "NaN"),
    ],
)
def test_refuses_what_is_no_covariance(matrix, message):
    with pytest.raises(ValueError, match=message):
        dual_activation(matrix, activation="relu")


def test_refuses_an_activation_that_it_cannot_integrate():
    with pytest.raises(ValueError, match="varies too fast"):
        dual_activation(1e6 * torch.eye(2), activation=lambda h: (30 * h).sin())
    with pytest.raises(OverflowError, match="grows too fast"):
        dual_activation(25 * torch.eye(2), activation=torch.exp)
