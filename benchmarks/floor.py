"""`Tracker.measure` against the arithmetic that it cannot avoid, and against plain torch."""

import copy
from functools import partial
from itertools import count

import torch

from benchmarks.harness import Work, compare, peak_megabytes, require_same, seconds
from benchmarks.plain import PlainTorch
from benchmarks.workload import Workload
from nhl_lightning import Tracker

WITH_CHECKS = "  the same, with checks and scores"


def measuring(load: Workload, quantities: str | list[str] = "default") -> Work:
    """A typical step's measurement, by a tracker that was made before the weights moved."""
    return typical(_tracker(load, quantities))


def typical(tracker: Tracker) -> Work:
    """Only the first measurement of this step checks and scores."""
    tracker.measure(1)
    return partial(tracker.measure, 1)


def thorough(tracker: Tracker) -> Work:
    """Steps at doubling intervals check the reading again, and take the scores."""
    steps = (2**power for power in count(1))
    return lambda: tracker.measure(next(steps))


def _tracker(load: Workload, quantities: str | list[str] = "default") -> Tracker:
    net = copy.deepcopy(load.start)
    tracker = Tracker(net, load.inputs, load.targets, quantities=quantities)
    net.load_state_dict(load.net.state_dict())
    return tracker


def against_the_floor(width: int, device: torch.device, budget: float) -> None:
    for rows, neurons in ((256, width), (2048, width), (256, 64)):
        load = Workload.of(rows, neurons, device)
        ours, size = measuring(load), f"{rows} rows, width {neurons}"
        scales = [value for tag, value in ours().items() if "kernel_scale" in tag]
        for scale, gram in zip(scales, load.floor(), strict=True):
            require_same("The floor", scale, gram.diagonal().mean() / neurons)
        compare(f"measure, {size} / the floor", ours, load.floor, device, budget)
        compare(WITH_CHECKS, thorough(_tracker(load)), load.floor, device, budget / 4)


def against_plain_torch(width: int, device: torch.device, budget: float) -> None:
    for rows, neurons in ((256, width), (2048, width), (256, 64)):
        load = Workload.of(rows, neurons, device)
        ours, theirs = measuring(load), PlainTorch(load)
        found, expected = ours(), theirs()
        for tag in found.keys() | expected.keys():
            require_same(f"Plain torch's {tag}", found[tag], expected[tag])
        title = f"measure, {rows} rows, width {neurons} / plain torch"
        compare(title, ours, theirs, device, budget)


def growth(width: int, device: torch.device, budget: float) -> None:
    """From a quarter of the width, since ten times the full one takes a hundred times as long."""
    base = {"rows": 256, "width": width // 4, "hidden": 3}
    print(f"\nGrowth from {base}: measure / the maths")
    for name, size in base.items():
        loads = [Workload.of(**base | {name: size * factor}, device=device) for factor in (1, 10)]
        works = [measuring(load) for load in loads]
        before, after = seconds(works, device, budget)
        small, large = (peak_megabytes(work, device) for work in works)
        flops, values = (_cost(loads[1], kind) / _cost(loads[0], kind) for kind in (0, 1))
        time, memory = (
            f"{after / before:5.1f}x / {flops:5.1f}x",
            f"{large / small:5.1f}x / {values:5.1f}x",
        )
        print(f"  10 x {name:<8}time {time}   memory {memory}", flush=True)


def _cost(load: Workload, kind: int) -> int:
    """The floor's multiplications (kind 0), or the activations and Gram matrices that it makes."""
    rows, weights = len(load.inputs), list(load.net.parameters())
    widths = [len(weight) for weight in weights[:-1]]
    products = rows * sum(weight.numel() for weight in weights) + rows**2 * sum(widths)
    return (products, rows * sum(widths) + rows**2 * len(widths))[kind]
