"""All that the summary and the pictures of a run are made from. It holds no model and no rows."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.results.evidence import Evidence
from nhl_lightning.results.history import History
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.notices import Notices


@dataclass(frozen=True)
class FeatureSet:
    part: str
    name: str
    #: Its activation function, or what else it is.
    kind: str
    width: int
    #: The parts of its own weight layers.
    own_weights: list[str]


@dataclass(frozen=True)
class Weights:
    """A weight layer, as it was at the start."""

    part: str
    name: str
    role: str
    fan_in: int
    fan_out: int
    #: The factor on the stored weight; None where the weight is not stored plainly.
    scale: float | None
    #: Its effective rate, where the optimizer's scaling is known.
    rate: float | None


@dataclass(frozen=True)
class Setup:
    """What is measured. Its texts are Markdown."""

    #: What is watched and why; where the rows come from; and where the targets do.
    watched: str = ""
    rows_from: str = ""
    targets_from: str = ""
    #: What the rows and the targets turned out to be.
    rows: str = ""
    targets: str = ""
    #: Further sentences on the choice of module.
    remarks: list[str] = field(default_factory=list)
    feature_sets: list[FeatureSet] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    rate_heading: str = ""
    #: The optimizer of all the layers that have a rate, if they share one.
    optimizer: str | None = None
    #: Whether the starting weights look trained, as those of a fine-tune do.
    starts_trained: bool = False
    notes: list[str] = field(default_factory=list)
    #: Each layer's [distance from its infinite-width kernel, width] at the start.
    distances: list[list[float]] = field(default_factory=list)
    #: Which weights the last point describes, where there is a choice.
    last_weights: str = ""

    @property
    def names(self) -> dict[str, str]:
        """By part: the feature sets', and then those of the other weight layers."""
        own = {row.part: row.name for row in self.feature_sets}
        return own | {row.part: row.name for row in self.weights if row.part not in own}

    def called(self, parts: Iterable[str], most: int = 4) -> str:
        """As a sentence names them: "layer 1 (`fc1`)", or "layers 1, 2 and `blocks.0`"."""
        first, *others = parts
        if not others and (number := number_of(first)) is not None:
            name = self.names.get(first, "")
            return f"layer {number}" + f" ({literal(name)})" * bool(name and not name.isdecimal())
        shown = [str(number_of(part) or literal(part)) for part in (first, *others)]
        if len(shown) == len(self.feature_sets) > 3:
            return f"all {len(shown)} layers"
        if len(shown) > most + 1:
            return f"layers {shown[0]}, {shown[-1]} and {len(shown) - 2} between them"
        return f"layers {', '.join(shown[:-1])} and {shown[-1]}" if others else shown[0]


@dataclass
class Latest:
    """What the last measurement found besides its numbers."""

    #: By part: the alignment that shuffled targets would have.
    chance: dict[str, float] = field(default_factory=dict)
    #: Why a quantity, a "quantity/part" or a named layer is absent.
    left_out: dict[str, str] = field(default_factory=dict)
    #: The weight layers that have not moved at all; None where that is not known.
    unmoved: list[str] | None = None
    #: The feature sets whose values are NaN or inf.
    not_finite: list[str] = field(default_factory=list)


@dataclass
class Results:
    history: History
    notices: Notices
    #: The step of the baseline.
    start_step: int = 0
    setup: Setup = field(default_factory=Setup)
    latest: Latest = field(default_factory=Latest)
    #: The seconds spent measuring, and those of the whole run.
    seconds: tuple[float, float] = (0.0, 0.0)
    evidence: Evidence = field(default_factory=Evidence)
    #: The last step of the history that was measured against an earlier baseline.
    earlier_until: int = -1
    #: The numbers at the baseline, where the history has an earlier baseline's at that step.
    at_start: dict[str, float] = field(default_factory=dict)

    @classmethod
    def empty(cls, name: str, speaker: str) -> "Results":
        return cls(History(name), Notices(speaker))

    @property
    def first(self) -> dict[str, float]:
        """The numbers at the baseline, by "quantity/part"."""
        return self.at_start or self.history.point(self.start_step)

    @property
    def last(self) -> dict[str, float]:
        return self.history.point(self.history.last_step or 0)

    def at(self, step: int) -> dict[str, float]:
        """The numbers that this baseline has at a step."""
        if step <= self.earlier_until:
            return self.at_start if step == self.start_step else {}
        last = self.history.last_step
        has_it = last is not None and (step == last or (step < last and step in self.history.steps))
        return self.history.point(step) if has_it else {}

    def begin_at(self, step: int) -> None:
        last = self.history.last_step
        self.start_step, self.at_start = step, {}
        self.earlier_until = -1 if last is None else min(last, step)

    def describe(self, **fields: Any) -> None:
        """Set some fields of the setup."""
        self.setup = replace(self.setup, **fields)
        self.history.label(
            {part: layer_label(part, name) for part, name in self.setup.names.items()}
        )

    def add(self, step: int, numbers: Mapping[str, float], latest: Latest | None = None) -> None:
        """`numbers` are by "quantity/part". Without `latest`, they join those that the step has."""
        tagged = {f"{self.history.name}_{tag}": value for tag, value in numbers.items()}
        if latest is not None and step >= (self.history.last_step or 0):
            self.latest = latest
        if step == self.start_step == self.earlier_until:
            self.at_start = {**self.at_start, **numbers}
        else:
            (self.history.update if latest is None else self.history.add)(step, tagged)

    def judge(self, evidence: Evidence) -> None:
        if evidence.step >= self.evidence.step:
            self.evidence = evidence

    def withdraw(self, after: int) -> None:
        """Take back the points of all later steps."""
        self.history.withdraw(after)
        if self.evidence.step > after:
            self.evidence = Evidence()

    def withdraw_since_start(self, ending: str = "") -> None:
        """This baseline's points, or only those of the quantities with that ending."""
        if not ending:
            self.withdraw(self.earlier_until)
            self.at_start = {}
            return

        def others(point: dict[str, float]) -> dict[str, float]:
            return {tag: v for tag, v in point.items() if not tag.split("/")[0].endswith(ending)}

        self.at_start = others(self.at_start)
        for step in (step for step in self.history.steps if step > self.earlier_until):
            self.add(step, others(self.history.point(step)), self.latest)

    def timed(self, measuring: float, total: float) -> None:
        self.seconds = measuring, total

    def copy(self, *, quiet: bool = False) -> "Results":
        speaker = "" if quiet else self.notices.speaker
        twin = Results.from_saved(self.saved(), self.history.name, speaker)
        twin.history.kept, twin.history.row_targets = (
            {**self.history.kept},
            self.history.row_targets,
        )
        return twin

    def saved(self) -> dict[str, Any]:
        return {
            "history": self.history.saved(),
            "notices": dict(self.notices),
            **{key: asdict(getattr(self, key)) for key in ("setup", "latest", "evidence")},
            **{key: deepcopy(getattr(self, key)) for key in _PLAIN},
        }

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], name: str, speaker: str) -> "Results":
        setup = deepcopy(saved["setup"])
        for key, kind in (("feature_sets", FeatureSet), ("weights", Weights)):
            setup[key] = [kind(**row) for row in setup.get(key, ())]
        return cls(
            History.from_saved(saved["history"], name),
            Notices(speaker, saved["notices"]),
            setup=Setup(**setup),
            latest=Latest(**deepcopy(saved["latest"])),
            evidence=Evidence.from_saved(deepcopy(saved["evidence"])),
            **{key: deepcopy(saved[key]) for key in _PLAIN},
        )


_PLAIN = ("start_step", "seconds", "earlier_until", "at_start")


def layer_label(part: str, name: str) -> str:
    """What a legend calls a layer: its number and its name, or its name alone."""
    if (number := number_of(part)) is None:
        return part
    # The place in an `nn.Sequential` would only be a second number.
    return f"layer {number}: {name}" if name and not name.isdecimal() else f"layer {number}"
