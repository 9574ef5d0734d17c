"""How the bounds grow with the width, on digits. Run `python -m benchmarks.bounds`."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Adam

from nhl_lightning import MeanFieldMLP, measure, read_ladder
from nhl_lightning.quantities import generalisation_bound

PIXELS, CLASSES, BATCH, PROBE, STEPS = 64, 10, 64, 256, 500


def plain(m: int) -> nn.Module:
    layers = nn.Linear(PIXELS, m), nn.ReLU(), nn.Linear(m, m), nn.ReLU(), nn.Linear(m, CLASSES)
    return nn.Sequential(*layers)


def bounds(width: int, x: Tensor, y: Tensor) -> list[float]:
    """The complexity bound at two starts, and the generalisation bound for odd against even."""
    torch.manual_seed(0)
    starts = plain(width), MeanFieldMLP(PIXELS, width, out_features=CLASSES)
    network, signs = plain(width), y % 2 * 2 - 1
    network[2], network[4] = nn.Linear(width, width, bias=False), nn.Linear(width, 1, bias=False)
    optimizer = Adam(network.parameters())
    for rows in torch.randint(len(x), (STEPS, BATCH)):
        optimizer.zero_grad()
        F.softplus(-signs[rows] * network(x[rows])[:, 0]).mean().backward()
        optimizer.step()
    uppers = [float(measure(start, x[:PROBE])["nhl_complexity/upper"]) for start in starts]
    return [*uppers, float(generalisation_bound(read_ladder(network, x), len(x)))]


def main() -> None:
    torch.set_num_threads(1)
    pixels, y = map(torch.tensor, load_digits(return_X_y=True))
    x = (pixels - pixels.mean(0)).float()
    x /= x.norm(dim=1).mean()
    print("Complexity bound at PyTorch's start and at the paper's, and generalisation bound")
    for width in (64, 256, 1024):
        print(f"width {width}:", ", ".join(f"{value:.0f}" for value in bounds(width, x, y)))


if __name__ == "__main__":
    main()
