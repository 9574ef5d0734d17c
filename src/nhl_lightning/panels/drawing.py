"""Draw labelled pictures. The frequent ones do without matplotlib's slow figures."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont
from PIL.Image import Image

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# TensorBoard's cards show 300 × 210 pixels, and garble the text of a picture that they must shrink.
_CANVAS = (300, 208)
_SIDE, _MARGIN, _LINE = 192, 8, 14
# Pictures use small palettes, since TensorBoard takes a checksum of each byte in Python. A heat
# map's has greys from white to `_BLACK` for the text, and then `_SHADES` on each side of zero.
_BLACK, _SHADES = 15, 16


def heat_map(kernel: NDArray[np.float64], layer: int, step: int, is_sorted: bool) -> Image:
    """A centred kernel with a colour bar. The strongest 2% of its entries saturate."""
    limit = float(np.quantile(np.abs(kernel), 0.98)) or float(np.abs(kernel).max())
    canvas = PIL.Image.new("L", _CANVAS)
    levels = np.clip(kernel / (limit or 1.0), -1, 1)
    canvas.paste(_coloured(levels, (_SIDE, _SIDE)), (0, _MARGIN))
    left = _SIDE + _MARGIN
    canvas.paste(_coloured(np.linspace(1, -1, 64)[:, None], (10, 64)), (left, 62))
    scale = [f"+{limit:.2g} alike", "0", f"-{limit:.2g} unlike"] if limit else ["undefined"]
    order = "sorted by target" if is_sorted else "unsorted"
    _write(canvas, [f"Layer {layer}", f"step {step}", "centred kernel"], left, _MARGIN - 2)
    _write(canvas, scale, left + 14, 60, pitch=27)
    _write(canvas, ["Both axes:", "probe rows,", order], left, 154)
    canvas.putpalette(_palette())
    return canvas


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


def new_figure(
    width: float, height: float, left: float, top: float, bottom: float = 0.5
) -> "Figure":
    """Sizes and margins are in inches. Automatic layout would draw everything three times."""
    # Not through pyplot, so that the user's backend and figures are untouched.
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=100, layout="none")  # type: ignore[arg-type]
    figure.subplots_adjust(
        left / width, bottom / height, 1 - 0.15 / width, 1 - top / height, 0.3, 0.42
    )
    return figure


def rendered(figure: "Figure") -> Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    return pixels.quantize(method=PIL.Image.Quantize.FASTOCTREE)


def _coloured(levels: NDArray[np.float64], size: tuple[int, int]) -> Image:
    """Values in [-1, 1], from blue through white to red."""
    shades = np.rint((levels + 1) * _SHADES).astype(np.uint8) + (_BLACK + 1)
    return PIL.Image.fromarray(shades).resize(size, PIL.Image.Resampling.NEAREST)


@cache
def _palette() -> bytes:
    from matplotlib import colormaps

    greys = np.linspace(255, 0, _BLACK + 1).astype(np.uint8).repeat(3)
    shades = np.asarray(colormaps["RdBu_r"](np.linspace(0, 1, 2 * _SHADES + 1), bytes=True))
    return greys.tobytes() + shades[:, :3].tobytes()


def _write(canvas: Image, lines: list[str], left: int, top: int, pitch: int = _LINE) -> None:
    for index, line in enumerate(lines):
        canvas.paste(_BLACK, (left, top + pitch * index), _ink(line))


@lru_cache(maxsize=256)
def _ink(line: str) -> Image:
    """Kept, since most lines recur, and setting them takes longer than the rest of a heat map."""
    ink = PIL.Image.new("L", (_CANVAS[0] - _SIDE, 2 * _LINE))
    ImageDraw.Draw(ink).text((0, 0), line, 255, _font())
    return ink


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
