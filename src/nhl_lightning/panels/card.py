"""A picture of the size of a TensorBoard card, and text that fits one."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import PIL.Image
from PIL import ImageDraw, ImageFont
from PIL.Image import Image

#: A card shows 300 × 210 pixels, and garbles the text of a picture that it must shrink.
CARD = (300, 208)

Colour = tuple[int, int, int]
INK, FAINT = (30, 30, 30), (150, 150, 150)


class Axes(NamedTuple):
    """In pixels, with the value at the top."""

    left: int
    right: int
    top: int
    bottom: int
    largest: float

    def y(self, value: float) -> float:
        return self.bottom - min(1.0, max(0.0, value / self.largest)) * (self.bottom - self.top)


class Card:
    def __init__(self) -> None:
        self.image = PIL.Image.new("RGB", CARD, "white")
        self.draw = ImageDraw.Draw(self.image)

    def write(self, text: str, x: float, y: float, align: float = 0, colour: Colour = INK) -> None:
        """`align` is 0 for text that starts at x, and 1 for text that ends there."""
        self.image.paste(colour, (round(x - align * text_width(text)), round(y)), text_mask(text))

    def frame(self, axes: Axes, title: str, ticks: Sequence[float]) -> None:
        corners = (axes.left, axes.top), (axes.left, axes.bottom), (axes.right, axes.bottom)
        self.draw.line(corners, INK)
        self.write(title, (axes.left + axes.right) / 2, axes.top - 19, 0.5)
        for tick in ticks:
            self.draw.line((axes.left - 2, axes.y(tick), axes.left, axes.y(tick)), INK)
            self.write(f"{tick:.2g}", axes.left - 4, axes.y(tick) - 7, 1)

    def legend(self, entries: Sequence[tuple[str, Colour]], top: int, columns: int) -> None:
        width = CARD[0] // columns
        for index, (text, colour) in enumerate(entries):
            x, y = 4 + index % columns * width, top + index // columns * 14
            self.draw.rectangle((x, y + 3, x + 8, y + 11), colour)
            self.write(shortened(text, width - 17), x + 12, y)

    def finished(self) -> Image:
        return self.image.quantize(128, PIL.Image.Quantize.FASTOCTREE)


@lru_cache(maxsize=512)
def text_mask(line: str) -> Image:
    """Kept, since most lines recur, and setting them takes longer than the rest of a picture."""
    mask = PIL.Image.new("L", (max(1, text_width(line) + 1), 16))
    ImageDraw.Draw(mask).text((0, 0), line, 255, _font())
    return mask


@lru_cache(maxsize=512)
def text_width(line: str) -> int:
    return round(_font().getlength(line))


def shortened(text: str, pixels: int) -> str:
    """On one line. A name is cut at its front, since dotted names differ at their ends."""
    line = " ".join(text.split())
    if text_width(line) <= pixels:
        return line
    number, name = "", line
    if found := re.fullmatch(r"layer (\d+: )(.*)", line):
        number, name = found.groups()
    name = name[-60:]
    cuts = (number + ".." * bool(start) + name[start:] for start in range(len(name)))
    return next((cut for cut in cuts if text_width(cut) <= pixels), "")


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)
