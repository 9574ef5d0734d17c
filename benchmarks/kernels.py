"""The cost of kernels at initialisation, as ratios to ReLU's closed form.

Run `python -m benchmarks.kernels`. The cases take turns, so a busy machine slows them alike.
"""

import argparse
from collections.abc import Sequence
from statistics import median
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from nhl_lightning.limits import nngp_kernels

ACTIVATIONS = ("relu", "erf", "gelu", "tanh")
HIDDEN_LAYERS, WEIGHT_STD, BIAS_STD = 3, 1.4, 0.3


def kernels(inputs: Tensor, activation: str) -> Tensor:
    return nngp_kernels(
        inputs,
        depth=HIDDEN_LAYERS + 1,
        activation=activation,
        weight_std=WEIGHT_STD,
        bias_std=BIAS_STD,
    )


def median_seconds(inputs: Tensor, repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in ACTIVATIONS}
    for _ in range(repeats + 1):
        for name, times in seconds.items():
            start = perf_counter()
            # Reading one entry waits for the device.
            kernels(inputs, name)[0, 0, 0].item()
            times.append(perf_counter() - start)
    return {name: median(times[1:]) for name, times in seconds.items()}


def tanh_error(inputs: Tensor) -> float:
    """The largest error on the first rows and the most similar pair, against a trapezoid rule."""
    result = kernels(inputs, "tanh").cpu().numpy()
    closest = np.abs(np.corrcoef(inputs.cpu().numpy()) - np.eye(len(inputs))).argmax()
    chosen = [*range(10), *divmod(closest, len(inputs))]
    rows = inputs.cpu().numpy()[chosen]
    kernel, errors = rows @ rows.T / rows.shape[1], []
    for layer in result:
        kernel = _trapezoid(WEIGHT_STD**2 * kernel + BIAS_STD**2)
        errors.append(np.abs(kernel - layer[np.ix_(chosen, chosen)]).max())
    return float(max(errors))


def _trapezoid(covariance: np.ndarray) -> np.ndarray:
    grid = np.linspace(-9, 9, 241)
    weights = np.exp(-(grid**2) / 2) / np.exp(-(grid**2) / 2).sum()
    scales, kernel = np.sqrt(covariance.diagonal()), np.empty_like(covariance)
    for (i, j), value in np.ndenumerate(covariance):
        along = value / scales[i]
        across = np.sqrt(max(scales[j] ** 2 - along**2, 0))
        inner = np.tanh(along * grid[:, None] + across * grid) @ weights
        kernel[i, j] = (np.tanh(scales[i] * grid) * inner) @ weights
    return kernel


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(options.rows, options.features, dtype=torch.float64, generator=generator)
    inputs = inputs.to(options.device)
    print(
        f"nngp_kernels: {options.rows} x {options.features}, {HIDDEN_LAYERS} hidden layers, float64"
    )
    seconds = median_seconds(inputs, options.repeats)
    for name, value in seconds.items():
        print(f"  {name:<6}{1e3 * value:8.1f} ms{value / seconds['relu']:7.2f} x relu")
    print(f"  tanh's largest error: {tanh_error(inputs):.1e}")


if __name__ == "__main__":
    main()
