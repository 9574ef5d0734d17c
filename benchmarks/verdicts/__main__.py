"""Count the verdicts that are right, withheld and false, and the causes' false alarms."""

import argparse
import warnings
from collections import Counter

import torch

from benchmarks.verdicts import twins
from benchmarks.verdicts.situations import SITUATIONS, TESTED, Situation, fitted
from benchmarks.verdicts.training import watched
from nhl_lightning import NHLWarning

CAUSES = {"stuck", "collapse", "shrunk", "untrained"}


def judged(situation: Situation, seed: int) -> tuple[list[tuple[str, str]], set[str]]:
    """Each layer's word with "right", "no claim" or "false"; and the causes that were named."""
    tracker, first, last, (x, y) = watched(situation, seed)
    with torch.no_grad():
        seen, unseen = (fitted(last, x[own], y[own]) for own in (slice(32), slice(-TESTED, None)))
    outcomes = []
    ends = zip(twins.errors(first, (x, y)), twins.errors(last, (x, y)), strict=True)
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
