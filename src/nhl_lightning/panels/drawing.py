"""Draw one layer's pictures. The frequent ones do without matplotlib's slow figures."""

from functools import cache, lru_cache
from itertools import groupby

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image

from nhl_lightning.panels.card import CARD, shortened, text_mask, text_width
from nhl_lightning.results.heat_maps import saturation
from nhl_lightning.results.sketches import Sketch

_SIDE, _MARGIN, _LINE = 180, 6, 14
_LEFT = 18
_RIGHT = _LEFT + _SIDE + _MARGIN
# Pictures use small palettes, since TensorBoard takes a checksum of each byte in Python. A heat
# map's has greys from white to `_BLACK` for the text, and then `_SHADES` on each side of zero.
_BLACK, _SHADES = 15, 8


def heat_map(sketch: Sketch, label: str, step: int) -> Image:
    """A centred kernel with a colour bar. The strongest 2% of its entries saturate."""
    kernel = sketch.kernel
    assert kernel is not None
    limit = saturation(kernel)
    canvas = _frame(label, sketch.order, tuple(sketch.classes)).copy()
    levels = np.clip(kernel / (limit or 1.0), -1, 1)
    canvas.paste(_coloured(levels, (_SIDE, _SIDE)), (_LEFT, _MARGIN))
    scale = [f"+{limit:.2g} alike", "0", f"-{limit:.2g} unlike"] if limit else ["undefined"]
    _write(canvas, scale, _RIGHT + 14, 70, pitch=27)
    _write(canvas, [f"step {step}"], _RIGHT, _MARGIN - 2 + 3 * _LINE)
    return canvas


@lru_cache(maxsize=128)
def _frame(label: str, order: str, classes: tuple[int, ...]) -> Image:
    """What a layer's heat maps share over a run."""
    canvas = PIL.Image.new("L", CARD)
    _mark_classes(canvas, classes)
    canvas.paste(_coloured(np.linspace(1, -1, 64)[:, None], (10, 64)), (_RIGHT, 72))
    title = [shortened(line, CARD[0] - _RIGHT) for line in label.partition(": ")[::2] if line]
    _write(canvas, [*title, "centred kernel"], _RIGHT, _MARGIN - 2)
    _write(canvas, ["Both axes:", *order.replace(", ", ",\n").splitlines()], _RIGHT, 150)
    canvas.putpalette(_palette())
    return canvas


def _mark_classes(canvas: Image, classes: tuple[int, ...]) -> None:
    """A tick where each class starts, and its label on both axes if there is room."""
    start = 0.0
    for label, rows in groupby(classes):
        size, text = len(list(rows)) * _SIDE / len(classes), str(label)
        edge, middle = round(start), round(start + size / 2)
        if size >= 4:
            canvas.paste(
                _BLACK, (_LEFT + edge, _MARGIN + _SIDE, _LEFT + edge + 1, _MARGIN + _SIDE + 4)
            )
            canvas.paste(_BLACK, (_LEFT - 3, _MARGIN + edge, _LEFT, _MARGIN + edge + 1))
        if size >= text_width(text) + 2:
            _write(canvas, [text], _LEFT + middle - text_width(text) // 2, _MARGIN + _SIDE + 3)
        if size >= 10 and text_width(text) <= _LEFT - 3:
            _write(canvas, [text], _LEFT - 4 - text_width(text), _MARGIN + middle - 7)
        start += size


def spectrum(sketch: Sketch, label: str, step: int) -> Image:
    """The kernel's eigenvalues and, against the right axis, how much of the targets they hold."""
    # Not through pyplot, so that the user's backend and figures are untouched.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    eigenvalues = sketch.eigenvalues
    assert eigenvalues is not None
    canvas = FigureCanvasAgg(Figure((CARD[0] / 100, CARD[1] / 100), dpi=100))
    # Automatic layout would draw everything three times.
    axes = canvas.figure.add_axes((0.24, 0.22, 0.57, 0.66))
    positive = eigenvalues[eigenvalues > 0]
    axes.set(xlabel="rank k", ylabel="eigenvalue of κ / n", xscale="log")
    axes.set_title(f"{shortened(label, 150)}, step {step}", fontsize="small", parse_math=False)
    if len(positive):
        axes.loglog(np.arange(1, len(positive) + 1), positive, marker=".")
    if zeros := len(eigenvalues) - len(positive):
        axes.set_xlabel(f"rank k ({zeros} of {len(eigenvalues)} are 0)")
    if (shares := sketch.target_shares) is not None:
        right = axes.twinx()
        right.plot(np.arange(1, len(shares) + 1), shares, color="C1")
        right.set(ylim=(0, 1.02), yticks=[0, 0.5, 0.9])
        right.set_ylabel("targets in top k", color="C1")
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
        canvas.paste(_BLACK, (left, top + pitch * index), text_mask(line))
