"""Count the verdicts that are right, withheld and false, and the causes' false alarms."""

import argparse
import warnings
from collections import Counter

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.verdicts import twins
from benchmarks.verdicts.situations import (
    HELD_OUT,
    SITUATIONS,
    TESTED,
    Loss,
    Rows,
    Situation,
    adam,
    fitted,
)
from nhl_lightning import NHLWarning, Tracker

CAUSES = {"stuck", "collapse", "shrunk", "untrained"}


def train(net: nn.Module, optimizer: Optimizer, rows: Rows, loss: Loss, *shape: int) -> None:
    x, y = rows
    for batch in torch.randint(len(x) - TESTED, shape):
        optimizer.zero_grad()
        loss(net, x[batch], y[batch]).backward()
        optimizer.step()


def judged(situation: Situation, seed: int) -> tuple[list[tuple[str, str]], set[str]]:
    """Each layer's word with "right", "no claim" or "false"; and the causes that were named."""
    torch.manual_seed(seed)
    rows, net, size = situation.task(), situation.net(), situation.batch_size
    train(net, adam(3e-3)(net, rows[0]), rows, fitted, situation.pretraining, size)
    optimizer, (x, y) = situation.optimizer(net, rows[0][:4]), rows
    probe = slice(256 // (y[0].numel() if y.ndim > 1 and not y.is_floating_point() else 1))
    held_out = x[-HELD_OUT:], y[-HELD_OUT:]
    tracker = Tracker(net, x[probe], y[probe], held_out=held_out, optimizer=optimizer)
    starts = twins.errors(net, rows)
    train(net, optimizer, rows, situation.loss, situation.steps, size)
    tracker.measure(situation.steps)
    with torch.no_grad():
        seen, unseen = (fitted(net, x[own], y[own]) for own in (probe, slice(-TESTED, None)))
    outcomes = []
    ends = zip(starts, twins.errors(net, rows), strict=True)
    for (part, word), (start, end) in zip(tracker.verdicts.items(), ends, strict=True):
        is_right = twins.holds(word, start, end, bool(seen < unseen / 2))
        is_right = word == situation.known[part] if part in situation.known else is_right
        withheld = word in ("moved", "undefined")
        outcomes.append((word, "no claim" if withheld else "right" if is_right else "false"))
    return outcomes, CAUSES & {notice.kind for notice in tracker.notices}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 105))
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", NHLWarning)
    by_word, causes = Counter[tuple[str, str]](), Counter[str]()
    for name, situation in SITUATIONS.items():
        runs = [judged(situation, seed) for seed in seeds]
        own = Counter(pair for outcomes, _ in runs for pair in outcomes)
        named = Counter(kind for _, kinds in runs for kind in kinds)
        words = ", ".join(
            f"{n} {word}{' (FALSE)' * (o == 'false')}" for (word, o), n in own.items()
        )
        print(f"{name:<30}{words}", *(f"[{n} {kind}]" for kind, n in named.items()), flush=True)
        by_word += own
        if situation.is_healthy:
            causes += Counter({"healthy runs": len(runs), "false alarms": named.total()})
        if situation.cause:
            cause = situation.cause
            causes += Counter({f"{cause} planted": len(runs), f"{cause} found": named[cause]})
    print(f"\n{len(SITUATIONS)} situations, {len(seeds)} seeds, {by_word.total()} verdicts")
    for outcome in ("right", "no claim", "false"):
        words = {word: n for (word, own), n in by_word.most_common() if own == outcome}
        print(f"{outcome}: {sum(words.values()) / by_word.total():.1%}", words)
    print(f"Causes: {causes['false alarms']} false alarms;", dict(causes))


if __name__ == "__main__":
    main()
