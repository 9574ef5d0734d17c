"""The monitor's numbers for a particle network, as far as a finite network's tend to them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nhl_lightning.functional.score import FEWEST_ROWS, SCORED_ROWS, score
from nhl_lightning.ladder.ladder import Ladder, Rung, numbered_part
from nhl_lightning.ladder.link import Link
from nhl_lightning.limits.dynamics.network import Network
from nhl_lightning.limits.dynamics.problem import Problem
from nhl_lightning.quantities.measure import measure_ladder
from nhl_lightning.quantities.targets import unlabelled

#: By "quantity/part".
Numbers = dict[str, float]

_FROM_THE_START = ("group_norm", "kernel_change", "feature_change")


def comparable(
    ladder: Ladder,
    targets: Tensor | None,
    baseline: Ladder | None,
    quantities: str | Sequence[str] = "default",
    p: float = 2.0,
) -> Numbers:
    """The limit's middle weights start at 0, so they lack a finite network's starting mass, and
    the layers after them start with no kernel to change from."""
    later = [numbered_part(number) for number in range(2, ladder.depth)]
    left_out = {f"{quantity}/{part}" for quantity in _FROM_THE_START for part in later}
    if later:
        left_out |= {"complexity/upper", "complexity/log10_upper", "bracket/balanced"}
    values = measure_ladder(ladder, targets, baseline=baseline, quantities=quantities, p=p)
    numbers = torch.stack(list(values.values())).tolist() if values else []
    pairs = zip((tag.removeprefix("nhl_") for tag in values), numbers, strict=True)
    return {tag: value for tag, value in pairs if tag not in left_out and math.isfinite(value)}


def _scored(
    ladder: Ladder, targets: Tensor | None, baseline: Ladder | None, quantities: str
) -> Numbers:
    """`comparable`, with the score of each layer that has an alignment."""
    numbers = comparable(ladder, targets, baseline, quantities)
    if (
        targets is None
        or not FEWEST_ROWS <= len(targets) <= SCORED_ROWS
        or unlabelled(targets).any()
    ):
        return numbers
    rungs = [(p, rung) for p, rung in ladder.feature_sets.items() if f"alignment/{p}" in numbers]
    scores = {f"score/{part}": float(score(rung.activations, targets)) for part, rung in rungs}
    return numbers | {tag: value for tag, value in scores.items() if math.isfinite(value)}


class Recorder:
    """Takes the default quantities while the flow is solved, which spares a second pass."""

    def __init__(self, problem: Problem, start: Network) -> None:
        self._problem = problem
        #: For each time.
        self.numbers: list[Numbers] = []
        self._baseline = self._ladder(start, problem.span.probe)

    def record(self, network: Network) -> None:
        problem = self._problem
        ladder = self._ladder(network, problem.span.probe)
        numbers = _scored(ladder, problem.probe_targets, self._baseline, "default")
        if problem.held_out_targets is not None:
            ladder = self._ladder(network, problem.span.held_out)
            found = _scored(ladder, problem.held_out_targets, None, "alignment")
            numbers |= {tag.replace("/", "_held_out/"): value for tag, value in found.items()}
        self.numbers.append(numbers)

    def _ladder(self, network: Network, rows: Tensor) -> Ladder:
        """Its links have the weights' norms, and no more: the middle ones are too large to form."""
        fields, (first, *middle, readout) = network.forward(rows), network.weights
        seen, features = self._problem.span.axes.shape
        unseen = torch.full_like(first[:, :1], network.unseen * math.sqrt(features - seen))
        links = (
            Link(torch.cat([first, unseen], dim=1), network.biases[0]),
            *(Link(weight.new_zeros(1, 1)) for weight in middle),
            Link(readout, scale=1 / readout.shape[1]),
        )
        pairs = zip(fields.before, fields.after, strict=True)
        rungs = tuple(Rung(before, after, network.activation) for before, after in pairs)
        return Ladder(rows, rows, fields.outputs, rungs, links)
