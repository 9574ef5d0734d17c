"""Every quantity, written out literally in float64 NumPy. It shares no code with the package."""

import numpy as np
import torch


def array(values):
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def relu(h):
    return np.maximum(h, 0)


def kernel(features):
    features = array(features)
    return features @ features.T / features.shape[1]


def centred_kernel(features):
    """H K H. Extended precision keeps the variation of nearly constant features."""
    features = array(features).astype(np.longdouble)
    return kernel((features - features.mean(0)).astype(float))


def centre(matrix):
    h = np.eye(len(matrix)) - 1 / len(matrix)
    return h @ matrix @ h


def target_kernel(targets):
    targets = array(targets)
    if targets.dtype.kind != "f":
        return (targets.reshape(-1, 1) == targets.reshape(1, -1)).astype(float)
    targets = targets.reshape(len(targets), -1)
    return targets @ targets.T


def hsic_unbiased(a, b):
    n = len(a)
    a, b, ones = a - np.diag(np.diag(a)), b - np.diag(np.diag(b)), np.ones(n)
    totals = (ones @ a @ ones) * (ones @ b @ ones) / ((n - 1) * (n - 2))
    return (np.trace(a @ b) + totals - 2 / (n - 2) * ones @ a @ b @ ones) / (n * (n - 3))


def cka(a, b, debiased=False):
    """Of two kernels."""
    a, b = centre(a), centre(b)
    if debiased:
        return hsic_unbiased(a, b) / np.sqrt(hsic_unbiased(a, a) * hsic_unbiased(b, b))
    return (a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b))


def feature_change(now, start):
    wide = (array(features).astype(np.longdouble) for features in (now, start))
    a, b = ((features - features.mean(0)).astype(float) for features in wide)
    return np.linalg.norm(a / np.linalg.norm(a) - b / np.linalg.norm(b)) / np.sqrt(2)


def forward(inputs, weights, biases, activation=relu):
    """Pre-activations, activations and outputs of mean-field weights."""
    before, after, signal = [], [], array(inputs)
    for layer, (weight, bias) in enumerate(zip(weights[:-1], biases, strict=True)):
        h = signal @ array(weight).T / (signal.shape[1] if layer else 1)
        before.append(h if bias is None else h + array(bias))
        signal = activation(before[-1])
        after.append(signal)
    return before, after, signal @ array(weights[-1]).T / signal.shape[1]


def group_norms(weights, biases, p=2.0):
    norms = []
    for layer, (weight, bias) in enumerate(zip(weights[:-1], biases, strict=True)):
        squares = array(weight) ** 2
        r = np.sqrt(squares.mean(1) if layer else squares.sum(1))
        b = np.zeros_like(r) if bias is None else np.abs(array(bias))
        norms.append(max(r.max(), b.max()) if np.isinf(p) else np.mean(r**p + b**p) ** (1 / p))
    return [*norms, np.sqrt((array(weights[-1]) ** 2).mean(1).sum())]


def layer_scalars(before, after, targets=None, start=None):
    """The tags that need no weights. `start` is an earlier (before, after)."""
    tags = {}
    for index, (h, features) in enumerate(zip(before, after, strict=True)):
        own = centred_kernel(features)
        values = {
            "kernel_scale": np.diag(kernel(features)).mean(),
            "participation_ratio": np.trace(own) ** 2 / (own**2).sum(),
        }
        if targets is not None:
            values["alignment"] = cka(own, target_kernel(targets))
            values["alignment_debiased"] = cka(own, target_kernel(targets), debiased=True)
        if start is not None:
            values["drift"] = np.sqrt(np.mean((array(h) - array(start[0][index])) ** 2))
            values["kernel_change"] = 1 - cka(own, centred_kernel(start[1][index]))
            values["feature_change"] = feature_change(features, start[1][index])
        tags |= {f"nhl_{name}/layer_{index + 1}": value for name, value in values.items()}
    return tags


def scalars(inputs, targets, weights, biases, start=None, activation=relu, p=2.0):
    """Every default tag. `start` is the (weights, biases) of the baseline."""
    before, after, _ = forward(inputs, weights, biases, activation)
    tags = layer_scalars(before, after, targets, start and forward(inputs, *start, activation))
    norms = group_norms(weights, biases, p)
    tags |= {f"nhl_group_norm/layer_{layer}": norm for layer, norm in enumerate(norms, 1)}
    bound = np.prod(norms)
    return tags | {"nhl_complexity/upper": bound, "nhl_complexity/log10_upper": np.log10(bound)}


def assert_scalars(found, expected, tolerance=1e-4):
    # A run takes scores at some steps only, and they have an oracle of their own.
    found = {tag: value for tag, value in found.items() if tag in expected or "_score/" not in tag}
    assert set(found) == set(expected), sorted(set(found) ^ set(expected))
    for tag, value in expected.items():
        assert abs(float(found[tag]) - value) <= tolerance * max(1, abs(value)), tag


def assert_close(found, expected, tolerance=1e-5):
    """Relative to the size of the whole array."""
    found, expected = array(found), array(expected)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
