"""Time rivals in turns, so that a busy machine slows them alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]
#: One kind of work doubles its step in each round, and a step has 63 bits.
_MOST_ROUNDS = 60


class Comparison(NamedTuple):
    title: str
    #: Median seconds.
    ours: float
    theirs: float


_RECORDS: list[list[Comparison]] = []


@contextmanager
def recorded() -> Iterator[list[Comparison]]:
    """The rows that `compare` prints inside the block."""
    _RECORDS.append([])
    try:
        yield _RECORDS[-1]
    finally:
        _RECORDS.pop()


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter()


def seconds(rivals: list[Work], device: torch.device, budget: float) -> list[float]:
    """Each one's median over at least three rounds, after one round to warm up."""
    rounds: list[list[float]] = []
    while len(rounds) < 4 or (sum(map(sum, rounds[1:])) < budget and len(rounds) < _MOST_ROUNDS):
        rounds.append([])
        for work in rivals:
            start = now(device)
            work()
            rounds[-1].append(now(device) - start)
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def peak_megabytes(work: Work, device: torch.device) -> float:
    """The most memory that the work's own tensors take at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        work()
    pending, changes = list(trace.profiler.kineto_results.experimental_event_tree()), []
    while pending:
        pending += (event := pending.pop()).children
        if event.name == "[memory]":
            changes.append((event.start_time_ns, event.extra_fields))
    # By address, since the profiler also reports blocks that were there before the work.
    held, peak = {}, 0
    for _, block in sorted(changes, key=lambda change: change[0]):
        held[block.ptr] = max(0, block.alloc_size)
        peak = max(peak, sum(held.values()))
    return peak / 1e6


def require_same(name: str, ours: object, theirs: object, tolerance: float = 1e-3) -> None:
    a, b = (torch.as_tensor(values).detach().double().cpu() for values in (ours, theirs))
    if not (a - b).norm() <= tolerance * b.norm():
        raise SystemExit(f"{name} disagrees: {a} against {b}")


def compare(title: str, ours: Work, theirs: Work, device: torch.device, budget: float) -> None:
    """Print one row of the table."""
    mine, other = seconds([ours, theirs], device, budget)
    for record in _RECORDS:
        record.append(Comparison(title, mine, other))
    memory = [peak_megabytes(work, device) for work in (ours, theirs)]
    ratio = f"{mine / other:#.3g}x its time"
    times = f"{1e3 * mine:8.1f} / {1e3 * other:7.1f} ms"
    print(f"{title:<58}{ratio:>16}{times}{memory[0]:8.1f} / {memory[1]:6.1f} MB", flush=True)
