"""The result of a width sweep: how each layer's drift scales, and what that means."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.experiments.power_law import PowerLaw, fit_power_law

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEARNING, LAZY, BLOWING_UP, UNKNOWN = "learning features", "lazy", "blowing up", "inconclusive"
LEAST_WIDTHS = 3
# Half-way between mean-field scaling's exponent, 0, and NTK scaling's, -1/2.
_THRESHOLD = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class WidthSweep:
    """Each hidden layer's drift against width. Print it for a table, or call `plot()`.

    With drift ∝ width^exponent, a layer is "lazy" below -1/4, "blowing up" above 1/4 or where
    the widest network diverged, and "learning features" between. It is "inconclusive" where
    narrower networks diverged and fewer than three widths remain.
    """

    #: In increasing order.
    widths: tuple[int, ...]
    #: NaN for a run that diverged.
    drift: Float[Tensor, "widths seeds layers"]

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
        return tuple(self._verdict(layer, fit) for layer, fit in enumerate(self._fits()))

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Draw each run's drift and the fitted lines, on `axes` or on a new figure."""
        from matplotlib.figure import Figure

        if axes is None:
            axes = Figure(figsize=(6.4, 4.4), layout="constrained").subplots()
        axes.set(
            xscale="log", yscale="log", xlabel="width", ylabel="drift of pre-activations (RMS)"
        )
        for layer, (fit, verdict) in enumerate(zip(self._fits(), self.verdicts, strict=True)):
            self._draw_layer(axes, layer, fit, verdict)
        for number, width in enumerate(self.diverged):
            axes.axvline(width, color="black", linestyle=":", label=None if number else "diverged")
        axes.set_xticks(self.widths, [str(width) for width in self.widths])
        axes.set_xticks([], minor=True)
        # With a decade on each side, a flat line looks flat.
        low, high = axes.get_ylim()
        axes.set_ylim(low / 10, high * 3)
        axes.legend(title="drift ∝ width^exponent", loc="lower left")
        figure = axes.get_figure(root=True)
        assert figure is not None
        return figure

    def __repr__(self) -> str:
        rows = [["layer", *(f"width {width}" for width in self.widths), "exponent", "verdict"]]
        for layer, (fit, verdict) in enumerate(zip(self._fits(), self.verdicts, strict=True)):
            means = self.drift[..., layer].mean(1).tolist()
            cells = (f"{mean:.3g}" if math.isfinite(mean) else "diverged" for mean in means)
            rows.append([str(layer + 1), *cells, str(fit), verdict])
        sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], sizes), row[-1]]) for row in rows]
        title = f"Drift of each hidden layer, mean of {self.drift.shape[1]} seed(s)"
        return "\n".join([title, *lines, *self._notes()])

    def _failures(self) -> list[int]:
        return (~self.drift.isfinite()).any(2).sum(1).tolist()

    def _fits(self) -> list[PowerLaw]:
        fits = []
        for drift in self.drift.unbind(2):
            usable = self.drift.isfinite().flatten(1).all(1) & (drift > 0).all(1)
            enough = usable.sum() >= LEAST_WIDTHS
            widths = torch.tensor(self.widths)[usable]
            fits.append(fit_power_law(widths, drift[usable]) if enough else PowerLaw())
        return fits

    def _verdict(self, layer: int, fit: PowerLaw) -> str:
        if self.widths[-1] in self.diverged:
            return BLOWING_UP
        if fit.exponent < -_THRESHOLD or not self.drift[-1, :, layer].any():
            return LAZY
        if math.isnan(fit.exponent):
            return UNKNOWN
        return BLOWING_UP if fit.exponent > _THRESHOLD else LEARNING

    def _notes(self) -> list[str]:
        notes = [
            f"Width {width} diverged in {count} of {self.drift.shape[1]} seed(s), and is not "
            "fitted. Lower the learning rate."
            for width, count in zip(self.widths, self._failures(), strict=True)
            if count
        ]
        verdicts = self.verdicts
        for layer, fit in enumerate(self._fits(), 1):
            if (self.drift[..., layer - 1] == 0).any():
                notes.append(
                    f"Layer {layer} did not move at all in some runs: it is frozen, or its updates "
                    "are lost in rounding. Those widths are not fitted."
                )
            if abs(abs(fit.exponent) - _THRESHOLD) < 2 * fit.standard_error:
                notes.append(
                    f"Layer {layer} is within two standard errors of another verdict. "
                    "Use more steps, seeds or widths."
                )
            # Until the next layer's weights have moved, the gradient that they pass back is random.
            if -0.75 < fit.exponent < -_THRESHOLD and LEARNING in verdicts[layer:]:
                notes.append(
                    f"Layer {layer} may only be slow to start, as a later layer learns features. "
                    "Use more steps: if its exponent rises towards 0, it learns features too."
                )
        return notes

    def _draw_layer(self, axes: "Axes", layer: int, fit: PowerLaw, verdict: str) -> None:
        widths, drift = torch.tensor(self.widths), self.drift[..., layer]
        shown, colour = drift.isfinite() & (drift > 0), f"C{layer}"
        label = f"layer {layer + 1}: {fit}, {verdict}"
        axes.plot(widths[:, None].expand_as(drift)[shown], drift[shown], ".", color=colour)
        axes.plot(widths, fit(widths), color=colour, label=label)
