"""Markdown that also reads well in a terminal, and its HTML for a notebook or a page."""

import base64
import io
import math
import re
import warnings
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def literal(text: object) -> str:
    """A code span, inside which a user's text can be neither Markdown nor HTML."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{line}{padding}{fence}"


def number(value: float | None) -> str:
    if value is None:
        return ""
    return (
        "undefined" if math.isnan(value) else f"{value:.3g}" if abs(value) < 1e3 else f"{value:.4g}"
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns that are empty throughout are left out."""
    cells = ([cell.replace("|", "\\|") for cell in row] for row in (header, *rows))
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def listed(names: Sequence[object], most: int = 5) -> str:
    """Some names as code spans, and how many more there are."""
    shown = ", ".join(map(literal, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def for_tensorboard(text: str) -> str:
    """Its dialect keeps a bar in a code span inside its cell, and would show the backslash."""

    def unescaped(row: re.Match[str]) -> str:
        return re.sub(r"(`+).+?\1(?!`)", lambda span: span[0].replace("\\|", "|"), row[0])

    return re.sub(r"(?m)^\|.*", unescaped, text)


def as_html(text: str) -> str:
    """Markdown as HTML, without any script or style that it holds."""
    with warnings.catch_warnings():
        # TensorBoard's copy of html5lib warns about itself when it is imported.
        warnings.simplefilter("ignore", DeprecationWarning)
        from tensorboard.plugin_util import markdown_to_safe_html

    return str(markdown_to_safe_html(for_tensorboard(text)))


def rendered(figure: "Figure", kind: str = "png", dpi: int = 100) -> bytes:
    """The content of a figure's file."""
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def embedded(png: bytes, description: str) -> str:
    """An HTML image that holds its own pixels."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<p><img src="{source}" alt="{escape(description)}" style="max-width: 100%"></p>'
