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

_SIDE = 256
_LEFT, _TOP, _RIGHT, _BOTTOM = 8, 24, 62, 38


def heat_map(kernel: NDArray[np.float64], title: str, is_sorted: bool) -> Image:
    """A centred kernel with a colour bar. The strongest 2% of its entries saturate."""
    limit = float(np.quantile(np.abs(kernel), 0.98))
    levels = np.clip(kernel / (limit or 1.0), -1, 1)
    canvas = PIL.Image.new("RGB", (_LEFT + _SIDE + _RIGHT, _TOP + _SIDE + _BOTTOM), "white")
    canvas.paste(_coloured(levels, (_SIDE, _SIDE)), (_LEFT, _TOP))
    bar = _LEFT + _SIDE + 6
    canvas.paste(_coloured(np.linspace(1, -1, _SIDE)[:, None], (10, _SIDE)), (bar, _TOP))
    order = "sorted by target" if is_sorted else "in their own order"
    caption = (
        "Red: pairs that the layer finds alike" if limit else "Undefined: the layer is constant"
    )
    pen = ImageDraw.Draw(canvas)
    for position, text in (
        ((_LEFT, 4), f"{title}: centred kernel"),
        ((bar + 13, _TOP - 2), f"+{limit:.2g}"),
        ((bar + 13, _TOP + _SIDE // 2 - 8), "0"),
        ((bar + 13, _TOP + _SIDE - 14), f"-{limit:.2g}"),
        ((_LEFT, _TOP + _SIDE + 3), f"Both axes: probe rows, {order}"),
        ((_LEFT, _TOP + _SIDE + 19), caption),
    ):
        pen.text(position, text, fill="black", font=_font())
    return np.asarray(canvas)


def spectrum(eigenvalues: NDArray[np.float64], title: str) -> Image:
    figure = new_figure(4.0, 3.2)
    axes = figure.subplots()
    positive = eigenvalues[eigenvalues > 0]
    axes.set(title=title, xlabel="rank", ylabel="eigenvalue of κ / n")
    if len(positive):
        axes.loglog(np.arange(1, len(positive) + 1), positive, marker=".")
    zeros = f"{len(eigenvalues) - len(positive)} of {len(eigenvalues)} are 0"
    axes.text(0.96, 0.95, zeros, transform=axes.transAxes, ha="right", va="top")
    return rendered(figure)


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot does not know, so that the user's backend and figures are untouched."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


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
    return ImageFont.load_default(13)
