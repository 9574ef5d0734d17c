"""All layers' main curves, in one picture that fits a card."""

import numpy as np
from PIL.Image import Image

from nhl_lightning.panels.card import CARD, Axes, Card, Colour
from nhl_lightning.results import Results
from nhl_lightning.results.scales import LARGEST_DRAWN, SCALES

#: From the first layer to the last.
_DEPTHS = np.array([(40, 70, 180), (20, 160, 160), (235, 165, 20), (200, 40, 40)])
_MOST_POINTS, _MOST_LISTED = 200, 4


def overview(results: Results) -> Image | None:
    """The two most telling quantities against the step. None if none of them was measured."""
    history = results.history
    measured = {tag.partition("/")[0] for tag in results.last}
    names = [name for name in SCALES if name in measured]
    shown = {name: history.curves(name) for name in names[:2]}
    if not shown:
        return None
    parts = list(dict.fromkeys(part for curves in shown.values() for part in curves))
    colours = {part: _depth_colour(index, len(parts)) for index, part in enumerate(parts)}
    card, width = Card(), CARD[0] // len(shown)
    for index, (name, curves) in enumerate(shown.items()):
        drawn = [v for values in curves.values() for v in values if abs(v) < LARGEST_DRAWN]
        largest = SCALES[name].top or max(drawn, default=0.0) or 1.0
        axes = Axes(index * width + 30, (index + 1) * width - 6, 20, 158, largest)
        card.frame(axes, SCALES[name].label, (0, 0.5, 1) if SCALES[name].top else (0, largest))
        _draw_curves(card, axes, history.steps, curves, colours)
    count = min(len(parts), _MOST_LISTED)
    listed = [parts[index * (len(parts) - 1) // max(1, count - 1)] for index in range(count)]
    card.legend([(history.labels.get(p, p.replace("_", " ")), colours[p]) for p in listed], 177, 2)
    return card.finished()


def _draw_curves(
    card: Card,
    axes: Axes,
    steps: list[int],
    curves: dict[str, list[float]],
    colours: dict[str, Colour],
) -> None:
    first, last = steps[0], steps[-1]
    card.write(str(first), axes.left, axes.bottom + 2, 0.5)
    card.write(f"step {last}", axes.right + 4, axes.bottom + 2, 1)
    rows = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).astype(int))
    pitch = (axes.right - axes.left) / max(1, last - first)
    for part, values in curves.items():
        finite = (row for row in rows if abs(values[row]) < LARGEST_DRAWN)
        points = [(axes.left + (steps[row] - first) * pitch, axes.y(values[row])) for row in finite]
        card.draw.line(points, colours[part], 2 if len(curves) <= 8 else 1)
        for x, y in points[-1:]:
            card.draw.ellipse((x - 2, y - 2, x + 2, y + 2), colours[part])


def _depth_colour(index: int, count: int) -> Colour:
    place = index / max(1, count - 1) * (len(_DEPTHS) - 1)
    red, green, blue = (round(np.interp(place, range(len(_DEPTHS)), c)) for c in _DEPTHS.T)
    return red, green, blue
