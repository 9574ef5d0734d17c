"""Line up the layers of a sweep's runs, whose models may differ in width, depth or both."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from nhl_lightning.experiments.prescription import Context
from nhl_lightning.experiments.survey import Matrix
from nhl_lightning.experiments.trial import Trial
from nhl_lightning.experiments.verdicts import HiddenLayer, WidthSweep
from nhl_lightning.experiments.weights import WeightScaling, by_run, checked, fit_usable
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.results.results import FeatureSet, Weights

#: A row for each size, with an entry for each seed.
Trials = list[list[Trial]]


class _Item(NamedTuple):
    """A hidden layer or a matrix in one run."""

    #: Equal for the copies of a layer in different blocks.
    kind: Hashable
    label: str
    part: str = ""
    role: str = "other"
    matrix: Matrix | None = None
    own_weights: Sequence[str] = ()
    #: Whether it lies inside a residual block, and then the parts whose mean drift it stands for.
    in_branch: bool = False
    copies: Sequence[str] = ()


#: One layer in every run, by size and seed.
_Row = list[list[tuple[Trial, _Item]]]
_Kinds = dict[Hashable, list[_Item]]


def gathered(sizes: tuple[int, ...], trials: Trials, maker: str) -> WidthSweep:
    """The smallest model's layers stand for those of the others. `maker` names what made them."""
    runs = [trial for row in trials for trial in row]
    if len(watched := {trial.watched for trial in runs}) > 1:
        raise ValueError(
            "The step trains several networks, and the largest differs between widths: "
            f"{', '.join(sorted(watched))}. Name the one to sweep with `module=`."
        )
    if not (hidden := _lined_up(trials, _hidden)):
        raise ValueError(
            "The modules have no hidden layer in common. "
            "Let `make_module` vary only the width, or the number of blocks."
        )
    matrices, context = _lined_up(trials, _matrices), _context(sizes, trials, maker)
    # Without rules for the depth, a rate that looks level may be anything.
    has_rules = context.axis == "width" or context.refusal is None
    scalings = checked([_scaling(sizes, row, has_rules) for row in matrices])
    by_part = {row[0][0][1].part: scaling for row, scaling in zip(matrices, scalings, strict=True)}
    layers = (
        HiddenLayer(item.label, tuple(by_part[own] for own in item.own_weights if own in by_part))
        for item in (row[0][0][1] for row in hidden)
    )
    drift = torch.stack([by_run(row, _drift) for row in hidden], 2).float()
    return WidthSweep(
        sizes,
        drift.where(drift.isfinite().all(2, keepdim=True), math.nan),
        layers=tuple(layers),
        weights=tuple(scalings),
        context=context._replace(unchecked=_unchecked(runs[-1], matrices)),
    )


def _lined_up(trials: Trials, items_of: Callable[[Trial], Iterable[_Item]]) -> list[_Row]:
    """Each item of the smallest model, beside that at the same share of the others' depth."""
    kinds = [[(trial, _by_kind(items_of(trial))) for trial in row] for row in trials]
    base = kinds[0][0][1]
    return [
        [[(trial, _like(item, base, found)) for trial, found in row] for row in kinds]
        for item in items_of(trials[0][0])
        if all(item.kind in found for row in kinds for _, found in row)
    ]


def _by_kind(items: Iterable[_Item]) -> _Kinds:
    found = defaultdict(list)
    for item in items:
        found[item.kind].append(item)
    return found


def _like(item: _Item, base: _Kinds, other: _Kinds) -> _Item:
    place, count, items = base[item.kind].index(item), len(base[item.kind]), other[item.kind]
    first = place * len(items) // count
    share = items[first : max((place + 1) * len(items) // count, first + 1)]
    # A stream has all of these blocks behind it only after the last.
    return share[-1]._replace(copies=[each.part for each in share] if item.in_branch else ())


def _hidden(trial: Trial) -> Iterator[_Item]:
    setup = trial.results.setup
    first = {row.part for row in setup.weights if row.role == "first"}
    streams = [row for row in setup.feature_sets if row.kind == "residual stream"]
    for row in sorted(setup.feature_sets, key=lambda row: number_of(row.part) or math.inf):
        kind = _unnumbered(row.part), _unnumbered(row.name), first.isdisjoint(row.own_weights)
        in_branch = bool(streams) and row not in streams
        yield _Item(kind, _label(row), row.part, own_weights=row.own_weights, in_branch=in_branch)


def _matrices(trial: Trial) -> list[_Item]:
    """The weight layers, and then the other trained matrices, such as tables and experts."""
    survey, rows = trial.survey, trial.results.setup.weights
    items = []
    for row in rows:
        plain = None if row.scale is None else survey.layers.get(row.name)
        items.append(
            _Item((_unnumbered(row.name), row.role), _label(row), row.part, row.role, plain)
        )
    named = {row.name for row in rows}
    others = [m for name, m in survey.layers.items() if name not in named and m.role.fan_in > 1]
    for matrix in (m for m in (*survey.tables.values(), *others) if m.lr is not None):
        name = matrix.parameter.removeprefix(f"{trial.watched}.")
        items.append(_Item((_unnumbered(name), matrix.is_tied), name, matrix=matrix))
    return items


def _scaling(sizes: tuple[int, ...], row: _Row, has_rules: bool) -> WeightScaling:
    item = row[0][0][1]
    runs = [[item.matrix if has_rules else None for _, item in each] for each in row]
    update = fit_usable(sizes, by_run(row, _early_update)).exponent
    frozen = all(i.part in (t.results.latest.unmoved or ()) for each in row for t, i in each)
    return WeightScaling(item.label, item.role, sizes, runs, update, frozen)


def _drift(run: tuple[Trial, _Item]) -> float | None:
    trial, item = run
    last, parts = trial.results.last, item.copies or [item.part]
    return None if trial.diverged else fmean(last.get(f"drift/{part}", math.nan) for part in parts)


def _early_update(run: tuple[Trial, _Item]) -> float | None:
    trial, item = run
    point = trial.results.history.point(trial.results.start_step + 1)
    parts = (point.get(f"update/{kind}_{item.part}", math.nan) for kind in ("own", "inherited"))
    return None if trial.diverged else sum(parts)


def _context(sizes: tuple[int, ...], trials: Trials, maker: str) -> Context:
    ends = [trial.results.setup for trial in (trials[0][0], trials[-1][0])]
    is_deeper = len(ends[0].weights) != len(ends[1].weights)
    widest = [max(row.width for row in setup.feature_sets) for setup in ends]
    axis = "width" if not is_deeper else "depth" if widest[0] == widest[1] else "size"
    surveys = [trial.survey for row in trials for trial in row]
    obstacle = next(filter(None, (survey.obstacle for survey in surveys)), None)
    if len({survey.settings for survey in surveys}) > 1:
        obstacle = obstacle or f"The optimizer's settings depend on the {axis} already."
    refusal = next(filter(None, (survey.refusal for survey in reversed(surveys))), None)
    return Context(axis, maker, trials[0][0].watched, refusal, obstacle)


def _unchecked(largest: Trial, matrices: list[_Row]) -> tuple[str, ...]:
    kinds = {row[0][0][1].kind for row in matrices}
    alone = (item.matrix for item in _matrices(largest) if item.kind not in kinds)
    return (*largest.survey.unchecked, *(matrix.parameter for matrix in alone if matrix))


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _label(row: FeatureSet | Weights) -> str:
    number = number_of(row.part)
    name = row.part if number is None else row.name
    # The name of a layer in an `nn.Sequential` is a bare number, and would read as its place.
    name = f"`{name}`" if name.isdigit() else name
    return name if number is None else f"{number} ({name})" if name else str(number)
