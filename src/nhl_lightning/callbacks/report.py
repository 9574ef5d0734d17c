"""Measure the watched module and write the results, on the one rank that does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from nhl_lightning.callbacks import notices, paths
from nhl_lightning.callbacks.settings import Settings
from nhl_lightning.callbacks.state import State
from nhl_lightning.callbacks.taps import untapped
from nhl_lightning.callbacks.trainer import sgd_rates
from nhl_lightning.callbacks.weights import swapped
from nhl_lightning.functional.alignment import chance_alignment
from nhl_lightning.limits.finite_width import distances_from_limit
from nhl_lightning.models.parameterisation import LayerSetup, frozen_layers, layer_setups
from nhl_lightning.panels import summary
from nhl_lightning.panels.markdown import literal, number
from nhl_lightning.panels.overview import overview
from nhl_lightning.panels.pictures import layer_pictures
from nhl_lightning.panels.writer import Panel, takes_panels, write_panels
from nhl_lightning.quantities.arguments import require_same_layers
from nhl_lightning.quantities.context import Baseline, Context
from nhl_lightning.quantities.measure import baseline_of, compute
from nhl_lightning.reader.checks import settle
from nhl_lightning.reader.read import Reading, read


@dataclass(frozen=True)
class Measurement:
    reading: Reading
    context: Context
    #: By "quantity/part".
    numbers: dict[str, float]
    left_out: dict[str, str]


class Reporter:
    """`plain` is the model itself, unless that is sharded."""

    def __init__(
        self, settings: Settings, state: State, trainer: Trainer, plain: nn.Module
    ) -> None:
        self._settings, self._state, self._trainer, self._plain = settings, state, trainer, plain
        self.summary: str | None = None

    def start(self) -> Measurement:
        """Take the baseline from the starting weights, and log it."""
        state = self._state
        with swapped(self._plain, state.start_weights or {}):
            start = self._measure(None, state.start_step)
            if "summary" in self._settings.quantities:
                ladder = start.reading.ladder
                distances = zip(distances_from_limit(ladder), ladder.widths, strict=False)
                state.distances = [[distance, width] for distance, width in distances]
            self._check_rates(self._setups(start))
        if self._settings.wants_targets:
            notices.check_probe_targets(state, start.context)
        state.baseline, state.start_weights = start.context.baseline, None
        self.log(start, state.start_step)
        self.describe(start, state.start_step)
        return start

    def measure(self, step: int) -> Measurement:
        """While the probe is filling, on the rows that it has so far."""
        state = self._state
        if state.full and state.baseline is None:
            self.start()
        if (baseline := state.baseline) is None:
            with swapped(self._plain, state.start_weights or {}):
                baseline = self._baseline(self._read())
        return self._measure(baseline, step)

    def log(self, now: Measurement, step: int, *, last: bool = False) -> Measurement:
        """Write the scalars and, at the start, at doubling intervals and at the end, pictures."""
        state = self._state
        if state.history.steps[-1:] != [step]:
            state.history.add(step, now.numbers)
            scalars = self.tagged(now.numbers)
            self._to_loggers(lambda logger: logger.log_metrics(dict(scalars), step=step))
        drawn, start = state.picture_step, state.start_step
        if drawn is None or (drawn != step and (last or step - start >= 2 * (drawn - start))):
            state.picture_step = step
            if self._draws():
                panels = layer_pictures(now.context, self._settings.quantities, step)
                firsts = [tag for tag in panels if drawn is None and tag.startswith("kernel/")]
                # TensorBoard keeps ten images a tag, and may drop the first.
                self._write(panels | {f"{tag}_start": panels[tag] for tag in firsts}, step)
        return now

    def describe(self, now: Measurement, step: int, *, last: bool = False) -> None:
        """Write the summary and, at the end, the overview."""
        settings, panels = self._settings, dict[str, Panel]()
        if "summary" in settings.quantities:
            panels["summary"] = self.summary = self._summary(now)
        if last and "overview" in settings.quantities and self._draws():
            title = f"{settings.name}: the layers of {self._state.path}"
            if (figure := overview(self._state.history, title)) is not None:
                panels["overview/figure"] = figure
        self._write(panels, step)

    def tagged(self, by_part: dict[str, Any]) -> dict[str, Any]:
        return {f"{self._settings.name}_{tag}": value for tag, value in by_part.items()}

    def _read(self) -> Reading:
        state, settings = self._state, self._settings
        assert state.path is not None and state.inputs is not None
        with untapped(), paths.muted(self._plain):
            model, loops = (
                paths.resolve(self._plain, state.path),
                "contraction" in settings.quantities,
            )
            return read(model, state.inputs, max_rows=settings.probe_size, loops=loops)

    def _baseline(self, reading: Reading) -> Baseline:
        return baseline_of(reading.ladder, self._settings.quantities, self._settings.layers)

    def _measure(self, baseline: Baseline | None, step: int) -> Measurement:
        settings, reading = self._settings, self._read()
        baseline = baseline or self._baseline(reading)
        require_same_layers(reading.ladder, baseline)
        targets, kernels = self._state.targets, baseline.target_kernels
        context = Context(reading.ladder, targets, baseline, settings.p, settings.layers, kernels)
        values, left_out = compute(context, settings.quantities)
        numbers = dict(zip(values, settle(reading.checks, list(values.values())), strict=True))
        notices.explain_undefined(self._state, context, numbers, step)
        return Measurement(reading, context, numbers, left_out)

    def _setups(self, now: Measurement) -> list[LayerSetup]:
        # By name, since a sharded model's stand-in has parameters of its own.
        rates, real = sgd_rates(self._trainer), self._trainer.lightning_module
        by_name = {paths.plain_name(name): rates.get(p) for name, p in real.named_parameters()}
        lrs: dict[Tensor, float | None] = {
            p: by_name.get(paths.plain_name(name)) for name, p in self._plain.named_parameters()
        }
        return layer_setups(now.reading, lrs.get)

    def _check_rates(self, setups: list[LayerSetup]) -> None:
        if frozen := frozen_layers(setups):
            listed = ", ".join(f"layer {n} ({number(setups[n - 1].rate)})" for n in frozen)
            text = f"Scaled by 1/m and all but frozen under SGD, at this mean-field rate: {listed}."
            fix = "Build the optimizer from `mean_field_param_groups(module, inputs, lr)`."
            notices.notify(self._state, "frozen", f"{text} {fix}")

    def _summary(self, now: Measurement) -> str:
        state, ladder = self._state, now.reading.ladder
        aligned = any(tag.startswith("alignment/") for tag in now.numbers)
        chance: dict[int, float] = {}
        for targets, stack in now.context.with_targets() if aligned else ():
            levels = chance_alignment(targets, stack.centred).tolist()
            chance.update(zip(stack.layers, levels, strict=True))
        parts = [
            f"#### What {literal(self._settings.name)} read",
            f"Watching {literal(state.path)} on {self._probe_in_words(now)}.",
            *summary.layers_section(ladder, self._setups(now)),
            *summary.results_section(state.history, chance, ladder.depth),
            *summary.start_section(state.distances),
            *summary.left_out_section(now.left_out, list(state.notices.values())),
        ]
        return "\n\n".join(filter(None, parts))

    def _probe_in_words(self, now: Measurement) -> str:
        ladder = now.reading.ladder
        origin = "the first training data" if self._settings.probe is None else "the given probe"
        targets, kind = now.context.row_targets(ladder.rungs[-1]), "no targets"
        if targets is not None:
            kind = "targets read as " + ("numbers" if targets.is_floating_point() else "classes")
        return f"{len(ladder.probe)} rows of {origin}, with {kind}"

    def _draws(self) -> bool:
        return any(map(takes_panels, self._trainer.loggers))

    def _write(self, panels: dict[str, Panel], step: int) -> None:
        self._to_loggers(lambda logger: write_panels(logger, self.tagged(panels), step))

    def _to_loggers(self, write: Callable[[Logger], None]) -> None:
        for logger in self._trainer.loggers:
            try:
                write(logger)
            except Exception as error:
                if self._settings.strict:
                    raise
                name = type(logger).__name__
                text = f"The logger {literal(name)} failed ({literal(repr(error))})"
                notices.notify(
                    self._state, f"logger {name}", f"{text}. Training goes on; check it."
                )
