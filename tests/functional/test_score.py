import numpy as np
import pytest
import torch
from torch.nn import functional as F

from nhl_lightning.functional import score


def refitted(features, targets):
    """One ridge regression for each row, on all the others."""
    x = features.double()
    y = targets.double().reshape(len(x), -1)
    if not targets.is_floating_point():
        y = F.one_hot(targets).double()
        y = y[:, y.sum(0) >= 4]
    distances = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")
    kernel = (-distances / (2 * distances.square().mean().sqrt())).exp()
    guesses, wanted = [], []
    for row in range(len(x)):
        rest = torch.arange(len(x)) != row
        system = torch.ones(len(x), len(x), dtype=torch.float64)
        system[:-1, :-1] = kernel[rest][:, rest] + 0.1 * torch.eye(len(x) - 1)
        system[-1, -1] = 0
        solution = torch.linalg.solve(system, torch.cat([y[rest], 0 * y[:1]]))
        guesses.append(kernel[row, rest] @ solution[:-1] + solution[-1] - y[rest].mean(0))
        wanted.append(y[row] - y[rest].mean(0))
    guesses, wanted = torch.stack(guesses), torch.stack(wanted)
    factor = ((guesses * wanted).sum() / guesses.square().sum()).clamp(0, 2)
    return float(1 - (wanted - factor * guesses).square().sum() / wanted.square().sum())


X = torch.randn(70, 5, generator=torch.Generator().manual_seed(1))
TARGETS = {
    "one number": X[:, 0] * X[:, 1] + 3,
    "several": torch.stack([X[:, 0].sin(), 10 * X[:, 2]], 1),
    "classes": X[:, :3].argmax(1),
    "rare classes": (X[:, 0] * 4).long() + 20,
    "noise": torch.randn(70, generator=torch.Generator().manual_seed(2)),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_against_literal_refits(kind, dtype):
    found = score(X.to(dtype), TARGETS[kind])
    assert float(found) == pytest.approx(refitted(X, TARGETS[kind]), abs=1e-5)


@pytest.mark.parametrize(
    "change", [lambda x: 1e-13 * x, lambda x: 1e9 * x, lambda x: x + 100, lambda x: -x.flip(1)]
)
def test_units_shifts_and_signs_do_not_count(change):
    labels = TARGETS["classes"]
    assert float(score(change(X), labels)) == pytest.approx(refitted(X, labels), abs=1e-4)


def test_numpy_and_a_column_of_labels():
    labels = TARGETS["classes"]
    assert score(X.numpy(), labels.numpy().astype(np.uint8)[:, None]) == score(X, labels)


def test_what_is_undefined():
    assert score(X, torch.ones(70)).isnan()
    assert score(X, torch.arange(70)).isnan()
    assert score(1 + 1e-7 * X, X[:, 0]).isnan()
    assert score(X / 0, X[:, 0]).isnan()


@pytest.mark.parametrize("rows", [63, 8193])
def test_too_few_and_too_many_rows_are_refused(rows):
    with pytest.raises(ValueError, match=f"{rows} rows.*64 to 8192"):
        score(torch.zeros(rows, 2), torch.zeros(rows))


def test_it_has_a_gradient_and_needs_no_value_on_the_host():
    features = X.double().requires_grad_()
    (slope,) = torch.autograd.grad(score(features, TARGETS["several"]), features)
    step = 1e-5 * torch.randn_like(features)
    ends = [refitted(X.double() + sign * step, TARGETS["several"]) for sign in (1, -1)]
    assert float((slope * step).sum()) == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-3)
    assert score(X.to("meta"), TARGETS["classes"].to("meta")).is_meta
