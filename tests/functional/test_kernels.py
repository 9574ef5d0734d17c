import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from nhl_lightning import functional as nhl
from nhl_lightning.functional.kernels import feature_change, target_spectrum
from tests import oracle
from tests.spellings import draw

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_published_values(dtype, offset):
    """From the demo of "Similarity of Neural Network Representations Revisited"."""
    state = np.random.RandomState(1337)
    x = state.randn(100, 10)
    y = state.randn(100, 10) + x
    x, y = (x + offset).astype(dtype), y.astype(dtype)
    assert nhl.cka(x, y) == pytest.approx(0.55761, abs=5e-6)
    assert nhl.cka(x, y, debiased=True) == pytest.approx(0.51346, abs=5e-6)


@pytest.mark.parametrize("debiased", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(7, 30), (150, 200), (300, 9), (700, 130)])
def test_against_the_oracle(rows, width, debiased):
    a = torch.randn(rows, width).relu()
    b, labels = a[:, :5] + torch.randn(rows, 5), torch.arange(rows) % 3 * 1000 - 7
    own = oracle.kernel(a)
    for found, other in (
        (nhl.cka(a, b, debiased=debiased), oracle.kernel(b)),
        (nhl.cka(b.double(), a, debiased=debiased), oracle.kernel(b)),
        (nhl.cka(a, a.square(), debiased=debiased), oracle.kernel(a.square())),
        (nhl.target_alignment(a, b, debiased=debiased), oracle.target_kernel(b)),
        (nhl.target_alignment(a, labels, debiased=debiased), oracle.target_kernel(labels)),
    ):
        assert float(found) == pytest.approx(oracle.cka(own, other, debiased), abs=1e-5)
    centred = oracle.centre(own)
    oracle.assert_close(nhl.layer_kernel(a), own)
    oracle.assert_close(nhl.kernel_scale(a), np.diag(own).mean())
    oracle.assert_close(nhl.participation_ratio(a), np.trace(centred) ** 2 / (centred**2).sum())
    oracle.assert_close(nhl.kernel_spectrum(a), np.linalg.eigvalsh(own / rows)[::-1])
    oracle.assert_close(nhl.kernel_change(a, b), 1 - oracle.cka(own, oracle.kernel(b)))


@seeded
@given(st.integers(0, 999), st.integers(4, 90), st.integers(1, 40), st.integers(-25, 25))
def test_invariances(seed, rows, width, power):
    torch.manual_seed(seed)
    a, b = torch.randn(rows, width), torch.randn(rows, 3)
    rotation, order = torch.linalg.qr(torch.randn(width, width))[0], torch.randperm(rows)
    value = float(nhl.cka(a, b))
    assert 0 <= value <= 1
    for other in (
        nhl.cka(b, a),
        nhl.cka(a * 10.0**power, b / 10.0**power),
        nhl.cka(a @ rotation + torch.randn(width), b),
        nhl.cka(a[order], b[order]),
    ):
        assert other == pytest.approx(value, abs=1e-5)


def test_debiased_cka_is_not_clamped():
    values = [nhl.cka(torch.randn(12, 9), torch.randn(12, 7), debiased=True) for _ in range(30)]
    assert min(values) < -0.05


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y[:, None],
        lambda y: y.numpy().astype("uint8"),
        lambda y: y.tolist(),
        lambda y: torch.nn.functional.one_hot(y),
        lambda y: torch.nn.functional.one_hot(y).float(),
        lambda y: torch.nn.functional.one_hot(y).bool(),
    ],
)
def test_labels_in_other_forms(form):
    features, labels = torch.randn(20, 6), torch.arange(20) % 3
    oracle.assert_close(
        nhl.target_alignment(features, form(labels)), nhl.target_alignment(features, labels)
    )


def test_one_rare_class_among_many_rows():
    features, labels = torch.randn(8000, 4), torch.arange(8000) == 5
    expected = nhl.cka(features.double(), labels.double())
    oracle.assert_close(nhl.target_alignment(features, labels), expected, 1e-4)


def test_undefined_values_are_nan():
    varied, constant = torch.randn(20, 6), torch.full((20, 6), 0.1)
    assert nhl.cka(varied, constant).isnan()
    assert nhl.cka(varied, constant * 0).isnan()
    assert nhl.cka(varied, 1 + 1e-7 * varied).isnan()
    assert nhl.cka(varied, (1 + 2e-3 * varied).bfloat16()).isnan()
    assert nhl.participation_ratio(constant).isnan()
    assert nhl.target_alignment(varied, torch.ones(20).long()).isnan()
    assert nhl.target_alignment(varied, torch.arange(20), debiased=True).isnan()
    assert nhl.kernel_spectrum(varied / 0).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nhl.cka(torch.ones(20, 3), torch.ones(32, 3)), "20 rows.*32"),
        (lambda: nhl.target_alignment(torch.ones(20, 3), torch.ones(32)), "20 rows.*32"),
        (lambda: nhl.target_alignment(torch.ones(2, 3), np.array(["a", "b"])), "class names"),
        (lambda: nhl.cka(torch.eye(3), torch.eye(3), debiased=True), "at least 4"),
        (lambda: nhl.layer_kernel(torch.ones(0, 3)), r"\(0, 3\)"),
        (lambda: nhl.preactivation_drift(torch.ones(2, 3), torch.ones(2, 1)), "3 neurons.*1"),
        (lambda: nhl.group_norms(draw((2, 3, 1))[0], p=1), "p ≥ 2"),
        (lambda: nhl.group_norms([torch.ones(3, 2)]), "no hidden layer"),
        (lambda: nhl.group_norms([torch.ones(3, 2), torch.ones(3, 1)]), r"\(out, in\)"),
        (lambda: nhl.group_norms(draw((2, 3, 1))[0], [torch.ones(4)]), r"\[4\].*\[3\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("p", [2, 3.5, 200, np.inf])
@pytest.mark.parametrize("with_biases", [False, True])
def test_group_norms(p, with_biases):
    weights, biases = draw((5, 12, 9, 3))
    biases = [3 * bias if with_biases else None for bias in biases]
    expected = oracle.group_norms(weights, biases, p)
    oracle.assert_close(nhl.group_norms([w.numpy() for w in weights], biases, p=p), expected)
    oracle.assert_close(nhl.complexity_bound(weights, biases, p=p), np.prod(expected))


def test_without_biases_the_bound_is_the_product_of_frobenius_norms():
    z, w, a = draw((5, 12, 9, 3))[0]
    oracle.assert_close(
        nhl.complexity_bound([z, w, a]), z.norm() * (w / 12).norm() * (a / 9).norm()
    )


FUNCTIONS = [
    lambda a, b: nhl.cka(a, b),
    lambda a, b: nhl.cka(a, b, debiased=True),
    lambda a, b: nhl.target_alignment(a, b[:, 0]),
    lambda a, b: nhl.target_alignment(a, torch.arange(len(a), device=a.device) % 3, debiased=True),
    nhl.kernel_change,
    nhl.preactivation_drift,
    lambda a, b: nhl.layer_kernel(a),
    lambda a, b: nhl.kernel_scale(a),
    lambda a, b: nhl.kernel_spectrum(a)[0],
    lambda a, b: nhl.participation_ratio(a),
    lambda a, b: nhl.complexity_bound([a, b.T], [b[:, 0]], p=3),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(6, 9), (9, 2), (66, 70)])
def test_gradients(function, shape):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


class OneDevice(TorchDispatchMode):
    """The meta device lets a product with a CPU tensor pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(arg.is_meta for arg in args if isinstance(arg, torch.Tensor) and arg.ndim)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(130, 200), (200, 9)])
def test_nothing_goes_to_the_host(function, shape):
    a = torch.empty(shape, device="meta")
    with OneDevice():
        assert function(a, a).is_meta


@pytest.mark.parametrize("function", FUNCTIONS)
def test_autocast_changes_nothing(function):
    a, b = torch.randn(20, 30), torch.randn(20, 30)
    with torch.autocast("cpu"):
        inside = function(a, b)
    assert torch.equal(inside, function(a, b))


@pytest.mark.parametrize("scale", [1e-13, 1.0, 1e20])
def test_feature_change_at_any_scale(scale):
    start, now = torch.randn(2, 14, 9) + 3
    found = feature_change(now * scale, start)
    assert found == pytest.approx(oracle.feature_change(now, start), 1e-5)
    assert feature_change(torch.ones(14, 9), start).isnan()
    with pytest.raises(ValueError, match=r"\(14, 9\).*\(14, 8\)"):
        feature_change(now, start[:, 1:])


@pytest.mark.parametrize(("rows", "neurons"), [(13, 40), (16, 40), (17, 5)])
def test_the_targets_spectrum_is_a_curve_over_the_eigenvectors(rows, neurons):
    features, targets = torch.randn(rows, neurons).double(), torch.randn(rows, 2).double()
    wanted, rank = oracle.centre(oracle.target_kernel(targets)), min(rows - 1, neurons)
    vectors = np.linalg.eigh(oracle.centred_kernel(features))[1][:, ::-1]
    spanned = np.cumsum(np.diag(vectors.T @ wanted @ vectors))[:rank] / np.trace(wanted)
    # Beyond the features' span, every direction counts alike.
    rest = np.linspace(spanned[-1], 1, rows - rank)[1:]
    oracle.assert_close(target_spectrum(features, targets), [*spanned, *rest, 1], 1e-9)


def test_a_label_for_each_token_is_refused_by_name():
    with pytest.raises(ValueError, match="a label for each token"):
        nhl.target_alignment(torch.randn(6, 4, 5), torch.randint(3, (6, 4)))


@pytest.mark.parametrize("targets", [torch.arange(23) % 3, torch.arange(46.0).view(23, 2).sin()])
def test_kernels_give_the_alignment_of_their_features(targets):
    features, others = torch.randn(23, 9) + 2, torch.randn(23, 4)
    own, other = oracle.kernel(features), oracle.kernel(others)
    expected = oracle.cka(own, oracle.target_kernel(targets))
    oracle.assert_close(nhl.kernel_alignment(own, targets), expected)
    oracle.assert_close(nhl.kernel_cka(1e-30 * own, 1e20 * other), oracle.cka(own, other))


def test_a_kernel_that_rounding_has_flattened_has_no_alignment():
    labels = torch.arange(40) % 2
    features = 1 + 1e-4 * labels[:, None] * torch.randn(64)
    assert nhl.kernel_alignment(nhl.layer_kernel(features), labels).isnan()
    exact = nhl.layer_kernel(features.double())
    assert nhl.kernel_alignment(exact, labels) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"\(40, 64\).*target_alignment"):
        nhl.kernel_alignment(features, labels)
