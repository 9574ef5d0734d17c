"""Draw labelled pictures. The frequent ones do without matplotlib's slow figures."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont

from nhl_lightning.panels.writer import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# TensorBoard's cards show 300 × 210 pixels, and garble the text of a picture that they must shrink.
_CANVAS = (300, 208)
_SIDE, _MARGIN = 192, 8


def heat_map(kernel: NDArray[np.float64], layer: int, step: int, is_sorted: bool) -> Image:
    """A centred kernel with a colour bar. The strongest 2% of its entries saturate."""
    limit = float(np.quantile(np.abs(kernel), 0.98)) or float(np.abs(kernel).max())
    canvas = PIL.Image.new("RGB", _CANVAS, "white")
    levels = np.clip(kernel / (limit or 1.0), -1, 1)
    canvas.paste(_coloured(levels, (_SIDE, _SIDE)), (0, _MARGIN))
    left = _SIDE + _MARGIN
    canvas.paste(_coloured(np.linspace(1, -1, 64)[:, None], (10, 64)), (left, 62))
    scale = [f"+{limit:.2g} alike", "0", f"-{limit:.2g} unlike"] if limit else ["undefined"]
    order = "sorted by target" if is_sorted else "unsorted"
    pen = ImageDraw.Draw(canvas)
    pen.text((left, _MARGIN - 2), f"Layer {layer}\nstep {step}\ncentred kernel", "black", _font())
    for index, label in enumerate(scale):
        pen.text((left + 14, 60 + 27 * index), label, "black", _font())
    pen.text((left, 154), f"Both axes:\nprobe rows,\n{order}", "black", _font())
    return np.asarray(canvas)


def spectrum(eigenvalues: NDArray[np.float64], layer: int, step: int) -> Image:
    figure = new_figure(_CANVAS[0] / 100, _CANVAS[1] / 100, left=0.75, top=0.25)
    axes = figure.subplots()
    positive = eigenvalues[eigenvalues > 0]
    axes.set(xlabel="rank", ylabel="eigenvalue of κ / n")
    axes.set_title(f"Layer {layer}, step {step}", fontsize="medium")
    if len(positive):
        axes.loglog(np.arange(1, len(positive) + 1), positive, marker=".")
    if zeros := len(eigenvalues) - len(positive):
        axes.text(0.04, 0.06, f"{zeros} of {len(eigenvalues)} are 0", transform=axes.transAxes)
    return rendered(figure)


def new_figure(width: float, height: float, left: float, top: float) -> "Figure":
    """Sizes and margins are in inches. Automatic layout would draw everything three times."""
    # Not through pyplot, so that the user's backend and figures are untouched.
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=100, layout="none")  # type: ignore[arg-type]
    figure.subplots_adjust(
        left / width, 0.5 / height, 1 - 0.15 / width, 1 - top / height, 0.3, 0.42
    )
    return figure


def rendered(figure: "Figure") -> Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _coloured(levels: NDArray[np.float64], size: tuple[int, int]) -> PIL.Image.Image:
    """Values in [-1, 1], from blue through white to red."""
    image = PIL.Image.fromarray(_palette()[np.rint((levels + 1) * 127).astype(np.intp)])
    return image.resize(size, PIL.Image.Resampling.NEAREST)


@cache
def _palette() -> Image:
    from matplotlib import colormaps

    return np.asarray(colormaps["RdBu_r"](np.linspace(0, 1, 255), bytes=True))[:, :3]


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
