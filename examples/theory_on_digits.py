"""Train three widths to tell odd digits from even, and draw them under their infinite-width limit.

The picture goes to theory_on_digits.png.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from nhl_lightning import (
    History,
    MeanFieldMLP,
    Tracker,
    compare,
    infinite_width,
    mean_field_param_groups,
)

LR, EVERY = 0.05, 10


def main(
    widths: list[int], seeds: int, rows: int, steps: int
) -> tuple[dict[str, list[History]], History]:
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    pixels, labels = (images - images.mean(0)).float() / 16, digits % 2
    x, y, held_out = pixels[:rows], labels[:rows], (pixels[-200:], labels[-200:])

    def start(width: int, seed: int) -> tuple[MeanFieldMLP, torch.optim.SGD]:
        torch.manual_seed(seed)
        net = MeanFieldMLP(64, width, out_features=2)
        return net, torch.optim.SGD(mean_field_param_groups(net, x, LR))

    def train(net: MeanFieldMLP, optimizer: torch.optim.SGD) -> History:
        tracker = Tracker(net, x, y, held_out=held_out, keep_kernels=True)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            cross_entropy(net(x), y).backward()
            optimizer.step()
            if step % EVERY == 0:
                tracker.measure(step)
        tracker.close()
        return tracker.history

    runs = {f"width {m}": [train(*start(m, seed)) for seed in range(seeds)] for m in widths}

    net, sgd = start(max(widths), 0)
    limit = infinite_width(
        net, x, y, optimizer=sgd, steps=steps, loss=cross_entropy, held_out=held_out
    )
    compare(runs, ["alignment", "kernel"], limit=limit).savefig("theory_on_digits.png")
    return runs, limit.history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 128, 1024])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100, help="how many digits to train on")
    parser.add_argument("--steps", type=int, default=400)
    main(**vars(parser.parse_args()))
