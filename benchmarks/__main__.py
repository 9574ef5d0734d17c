"""Run this project, the floor and the peers in turns, and print the ratios."""

import argparse
import os

import torch

from benchmarks.blocks import with_blocks
from benchmarks.floor import against_plain_torch, against_the_floor, growth
from benchmarks.training import whole_fit

PARTS = ("floor", "plain", "blocks", "peers", "fit", "growth")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=2000, help="of each whole fit")
    parser.add_argument("--seconds", type=float, default=6.0, help="to spend on each comparison")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = options.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, one thread"
    print(f"torch {torch.__version__} on {name}. Each pair of figures is ours / the rival's.\n")
    settings = options.width, device, options.seconds
    if "floor" in options.only:
        against_the_floor(*settings)
    if "plain" in options.only:
        against_plain_torch(*settings)
    if "blocks" in options.only:
        with_blocks(*settings)
    if "peers" in options.only:
        from benchmarks.peers import against_peers

        against_peers(*settings)
    if "fit" in options.only:
        for width in (options.width, 64):
            whole_fit(width, options.steps, device)
            whole_fit(width, options.steps, device, validates=True)
        whole_fit(64, options.steps, device, control=True)
    if "growth" in options.only:
        growth(*settings)


if __name__ == "__main__":
    main()
