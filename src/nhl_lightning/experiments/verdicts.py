"""The result of a width sweep: how each layer's drift scales, and what that means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.experiments.power_law import PowerLaw
from nhl_lightning.experiments.prescription import Context, checks, prescription, rate_verdict
from nhl_lightning.experiments.weights import THRESHOLD, WeightScaling, fit_usable, side
from nhl_lightning.results.markdown import as_html, embedded, literal, rendered, table
from nhl_lightning.results.verdicts import FROZEN, LAZY, LEARNING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["BLOWING_UP", "FROZEN", "LAZY", "LEARNING", "UNKNOWN", "HiddenLayer", "WidthSweep"]

BLOWING_UP, UNKNOWN = "blowing up", "inconclusive"
#: With more layers, the legend stands beside the plot.
_MOST_IN_PLOT = 4

Rows = list[list[str]]


class HiddenLayer(NamedTuple):
    #: Its number or name in the table.
    label: str
    own_weights: tuple[WeightScaling, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class WidthSweep:
    """Each layer against the width. Print it for the verdicts and the fix, or call `plot()`.

    A hidden layer is "frozen" if its own weights did not move, "blowing up" if their effective rate
    grows with the width or the widest network diverged, and "lazy" if that rate shrinks. Otherwise
    drift ∝ width^exponent decides: "lazy" below -1/4, "blowing up" above 1/4, and "learning
    features" between. It is "inconclusive" where the drift would mislead, and a note says why.
    In a depth sweep, read "depth" for "width"; the layers are those of the shallowest model.
    """

    #: In increasing order.
    widths: tuple[int, ...]
    #: The numbered layers, and then the named ones. NaN for a run that diverged.
    drift: Float[Tensor, "widths seeds layers"]
    #: What each column of `drift` is; without them, the columns are only numbered.
    layers: tuple[HiddenLayer, ...] = field(default=(), kw_only=True)
    #: The weight layers, from the first to the readout, and then the other trained matrices.
    weights: tuple[WeightScaling, ...] = field(default=(), kw_only=True)
    context: Context = field(default=Context(), kw_only=True)

    @property
    def diverged(self) -> tuple[int, ...]:
        """The widths at which any seed diverged. The fits leave them out."""
        return tuple(m for m, count in zip(self.widths, self._failures(), strict=True) if count)

    @property
    def exponents(self) -> tuple[float, ...]:
        """For each layer, the slope of log drift against log width; NaN with too few widths."""
        return tuple(fit.exponent for fit in self._fits())

    @property
    def standard_errors(self) -> tuple[float, ...]:
        """The standard error of each exponent."""
        return tuple(fit.standard_error for fit in self._fits())

    @property
    def verdicts(self) -> tuple[str, ...]:
        """One verdict for each hidden layer."""
        return tuple(verdict for verdict, _ in self._judgements())

    @property
    def rate_exponents(self) -> tuple[float, ...]:
        """For each weight layer, multiply its rate by width ** exponent.

        They come from the effective rates, so the number of steps does not matter. NaN for a layer
        that is not trained, or whose optimizer's scaling is not known. Where the measured steps
        refute the effective rate, it is 0 if they are level, and else NaN.
        """
        return tuple(layer.rate_exponent for layer in self.weights if layer.role != "other")

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Draw each run's drift and the fitted lines, on `axes` or on a new figure."""
        from matplotlib.figure import Figure

        if axes is None:
            count = self.drift.shape[2]
            size = (6.4, 4.4) if count <= _MOST_IN_PLOT else (11.0, max(4.4, 0.2 * count + 0.6))
            axes = Figure(figsize=size, layout="constrained").subplots()
        axis = self.context.axis
        axes.set(xscale="log", yscale="log", xlabel=axis, ylabel="drift of pre-activations (RMS)")
        for layer, (fit, verdict) in enumerate(zip(self._fits(), self.verdicts, strict=True)):
            self._draw_layer(axes, layer, fit, verdict)
        for number, width in enumerate(self.diverged):
            axes.axvline(width, color="black", linestyle=":", label=None if number else "diverged")
        axes.set_xticks(self.widths, [str(width) for width in self.widths])
        axes.set_xticks([], minor=True)
        # With a decade on each side, a flat line looks flat.
        low, high = axes.get_ylim()
        axes.set_ylim(low / 10, high * 3)
        place: dict[str, Any] = {"loc": "lower left"}
        if self.drift.shape[2] > _MOST_IN_PLOT:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
        for text in axes.legend(title=f"drift ∝ {axis}^exponent", **place).get_texts():
            text.set_parse_math(False)
        figure = axes.get_figure(root=True)
        assert figure is not None
        return figure

    def __repr__(self) -> str:
        blocks = ([title, *_aligned(rows), *lines] for title, rows, lines in self._sections())
        return "\n\n".join(map("\n".join, blocks))

    def _repr_html_(self) -> str:
        parts = []
        for title, (header, *rows), lines in self._sections():
            cells = table(header, [[literal(label), *rest] for label, *rest in rows])
            parts.append(as_html(f"**{title}**\n\n{cells}"))
            if text := escape("\n".join(lines)):
                parts.append(f'<pre style="white-space: pre-wrap">{text}</pre>')
        picture = embedded(rendered(self.plot()), f"Drift against {self.context.axis}")
        return "\n".join([*parts, picture])

    def _sections(self) -> Iterator[tuple[str, Rows, list[str]]]:
        """Each table with its title, and the lines that follow it."""
        title = f"Drift of each hidden layer, mean of {self.drift.shape[1]} seed(s)"
        yield title, self._drift_table(), self._notes()
        if self.weights:
            lines = checks(self.weights, self.context) + prescription(self.weights, self.context)
            yield "Effective rate of each weight layer", self._rate_table(), lines

    def _hidden(self) -> tuple[HiddenLayer, ...]:
        return self.layers or tuple(HiddenLayer(str(n + 1)) for n in range(self.drift.shape[2]))

    def _failures(self) -> list[int]:
        return (~self.drift.isfinite()).any(2).sum(1).tolist()

    def _fits(self) -> list[PowerLaw]:
        finished = self.drift.where(self.drift.isfinite().all(2, keepdim=True), math.nan)
        return [fit_usable(self.widths, drift) for drift in finished.unbind(2)]

    def _judgements(self) -> list[tuple[str, str]]:
        """Each verdict, with the rest of a sentence that explains it where the drift does not."""
        fits = self._fits()
        return [self._by_weights(n, fits[n]) or self._by_drift(fits[n:]) for n in range(len(fits))]

    def _by_weights(self, layer: int, drift: PowerLaw) -> tuple[str, str] | None:
        """What holds at any duration. A layer inherits drift, and drift levels off in time."""
        own = self._hidden()[layer].own_weights
        if (own and all(weights.frozen for weights in own)) or not self.drift[-1, :, layer].any():
            return FROZEN, "did not move: it is not trained, or its updates are lost in rounding."
        if self.widths[-1] in self.diverged or any(weights.too_fast for weights in own):
            return BLOWING_UP, ""
        # Too large a start elsewhere can make up for a rate that is too low.
        is_slow = all(
            (w.too_slow and not w.steps[1].exponent > -THRESHOLD) or w.frozen for w in own
        )
        if own and is_slow and side(drift.exponent) < 1:
            return LAZY, ""
        if own and all(weights.idle for weights in own):
            return UNKNOWN, "starts with its weight at rate 0, so its drift may all be inherited."
        # It moves less where another layer does the fitting, and more where another fails to.
        if any(weights.too_fast or weights.too_slow for weights in self.weights):
            return UNKNOWN, "cannot be judged until the rates below are right."
        return None

    def _by_drift(self, fits: list[PowerLaw]) -> tuple[str, str]:
        """`fits` are those of a layer and of all later ones."""
        exponent = fits[0].exponent
        if math.isnan(exponent):
            return UNKNOWN, f"has a drift at fewer than three {self.context.axis}s."
        is_sound = bool(self.weights) and all(
            (w.has_right_rate or w.measured is not None) and not w.start_excess
            for w in self.weights
        )
        fades = -0.75 < exponent < -THRESHOLD
        if fades and is_sound and self.context.axis != "width":
            return UNKNOWN, (
                "may only lose the random part of its drift, which averages out over more blocks. "
                "Use more steps, or start from a deeper model."
            )
        # Until the next layer's weights have moved, the gradient that they pass back is random.
        if fades and any(abs(fit.exponent) <= THRESHOLD for fit in fits):
            return UNKNOWN if is_sound else LAZY, (
                "may only be slow to start, as a later layer learns features. "
                "Use more steps: if its exponent rises towards 0, it learns features too."
            )
        verdict = (LAZY, LEARNING, BLOWING_UP)[side(exponent) + 1]
        if abs(abs(exponent) - THRESHOLD) < 2 * fits[0].standard_error:
            return UNKNOWN if is_sound and verdict != LEARNING else verdict, (
                "is within two standard errors of another verdict. "
                f"Use more steps, seeds or {self.context.axis}s."
            )
        return verdict, ""

    def _notes(self) -> list[str]:
        notes = [
            f"{self.context.axis.title()} {width} diverged in {count} of {self.drift.shape[1]} "
            "seed(s), and is not fitted. Lower the learning rate."
            for width, count in zip(self.widths, self._failures(), strict=True)
            if count
        ]
        judged = zip(self._hidden(), self._judgements(), strict=True)
        return notes + [f"Layer {layer.label} {note}" for layer, (_, note) in judged if note]

    def _drift_table(self) -> Rows:
        columns = zip(
            self._hidden(), self.drift.unbind(2), self._fits(), self.verdicts, strict=True
        )
        return [self._header("exponent", "verdict")] + [
            [layer.label, *_cells(drift, "diverged"), str(fit), verdict]
            for layer, drift, fit, verdict in columns
        ]

    def _rate_table(self) -> Rows:
        axis = self.context.axis
        return [self._header("rate exponent", "rate")] + [
            [w.label, *_cells(w.rate, "-"), _signed(w.rate_exponent), rate_verdict(w, axis)]
            for w in self.weights
        ]

    def _header(self, *last: str) -> list[str]:
        return ["layer", *(f"{self.context.axis} {width}" for width in self.widths), *last]

    def _draw_layer(self, axes: "Axes", layer: int, fit: PowerLaw, verdict: str) -> None:
        widths, drift = torch.tensor(self.widths), self.drift[..., layer]
        shown, colour = drift.isfinite() & (drift > 0), f"C{layer}"
        label = f"layer {self._hidden()[layer].label}: {fit}, {verdict}"
        axes.plot(widths[:, None].expand_as(drift)[shown], drift[shown], ".", color=colour)
        # The colours repeat after ten layers.
        dashes = ("-", "--", ":", "-.")[layer // 10 % 4]
        axes.plot(widths, fit(widths), dashes, color=colour, label=label)


def _aligned(rows: Rows) -> list[str]:
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(sizes[0]), *map(str.rjust, row[1:-1], sizes[1:]), row[-1]])
        for row in rows
    ]


def _cells(values: Float[Tensor, "widths seeds"], missing: str) -> list[str]:
    return [f"{mean:.3g}" if math.isfinite(mean) else missing for mean in values.mean(1).tolist()]


def _signed(exponent: float) -> str:
    return "-" if math.isnan(exponent) else f"{round(exponent, 2) + 0.0:+.2f}"
