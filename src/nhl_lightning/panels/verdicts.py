"""The one picture that answers the question: each layer's scores, with its verdict."""

import math
from collections.abc import Sequence

from PIL.Image import Image

from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.panels.card import CARD, FAINT, INK, Axes, Card, Colour, shortened, text_width
from nhl_lightning.results import Results, verdicts
from nhl_lightning.results.evidence import Scores

#: Green is good and warm is bad. A word that does not judge has a blue or a grey.
_COLOURS = {
    verdicts.LEARNING: (0, 150, 90),
    verdicts.MEMORISING: (240, 140, 0),
    verdicts.WORSE: (205, 30, 30),
    verdicts.NO_GAIN: (225, 200, 90),
    verdicts.DIVERGED: (150, 0, 130),
    verdicts.LAZY: (165, 200, 235),
    verdicts.FROZEN: (70, 120, 200),
    verdicts.MOVED: (190, 190, 190),
    verdicts.UNDEFINED: (110, 110, 110),
}
#: With more layers the marks would touch, so they are joined into lines.
_MOST_MARKED = 12


def verdicts_card(results: Results) -> Image | None:
    """None until there are verdicts. Without scores it shows the feature change."""
    words, layers = verdicts.verdicts_of(results), list(results.evidence.layers.values())
    if not words:
        return None
    sets = {
        ("training", FAINT): [layer.training for layer in layers],
        ("held-out", INK): [layer.held_out for layer in layers],
    }
    sets, title = {key: scores for key, scores in sets.items() if any(scores)}, "score"
    values = [value for own in sets.values() for s in own if s for value in (s.start, s.now)]
    top = min(1.0, math.ceil(max(values, default=1.0) * 4 + 0.1) / 4)
    if not sets:
        changes = [None if math.isnan(v.change) else Scores(0, v.change, 0) for v in layers]
        sets, title, top = {("training", INK): changes}, "feature change", 1.5
    used = [(word, colour) for word, colour in _COLOURS.items() if word in words.values()]
    legend_top = CARD[1] - 14 * math.ceil(len(used) / 2) - 2
    card, axes = Card(), Axes(32, CARD[0] - 4, 38, legend_top - 28, top)
    card.frame(axes, "", (0, top / 2, top) if top in (0.5, 1) else (0, top))
    card.write(f"{title} by layer, at step {results.evidence.step}", CARD[0] / 2, 1, 0.5)
    width = (axes.right - axes.left) / len(words)
    middles = [axes.left + (index + 0.5) * width for index in range(len(words))]
    draw = _draw_marks if len(words) <= _MOST_MARKED else _draw_lines
    for index, ((_, colour), scores) in enumerate(sets.items()):
        shift = (index - (len(sets) - 1) / 2) * min(14, width / 2.5) * (draw is _draw_marks)
        draw(card, axes, [middle + shift for middle in middles], scores, colour)
    _draw_key(card, list(sets), draw is _draw_marks)
    _draw_words(card, axes, middles, words)
    card.legend(used, legend_top, 2)
    return card.finished()


def _draw_marks(
    card: Card, axes: Axes, places: list[float], scores: Sequence[Scores | None], colour: Colour
) -> None:
    for x, own in zip(places, scores, strict=True):
        if own is not None:
            card.draw.line((x, axes.y(own.start), x, axes.y(own.now)), colour, 2)
            _mark(card, x, axes.y(own.now), colour, colour)
            _mark(card, x, axes.y(own.start), colour, None if abs(own.rise) < 0.03 else "white")


def _draw_lines(
    card: Card, axes: Axes, places: list[float], scores: Sequence[Scores | None], colour: Colour
) -> None:
    found = [(x, own) for x, own in zip(places, scores, strict=True) if own is not None]
    for x, own in found:
        y = axes.y(own.start)
        card.draw.rectangle((x - 0.5, y - 0.5, x + 0.5, y + 0.5), colour)
    card.draw.line([(x, axes.y(own.now)) for x, own in found], colour, 2 if colour == INK else 1)


def _mark(card: Card, x: float, y: float, colour: Colour, fill: Colour | str | None) -> None:
    card.draw.ellipse((x - 3, y - 3, x + 4, y + 4), fill, colour)


def _draw_key(card: Card, sets: list[tuple[str, Colour]], has_marks: bool) -> None:
    x, y = 36, 24
    for name, colour in sets:
        card.draw.line((x, y, x + 12, y), colour, 2)
        card.write(name, x + 16, y - 8)
        x += text_width(name) + 26
    if has_marks:
        _mark(card, x + 8, y, INK, "white")
        _mark(card, x + 60, y, INK, INK)
    else:
        card.draw.point([(x + dx, y + dy) for dx in (0, 1, 5, 6, 10, 11) for dy in (0, 1)], INK)
        card.draw.line((x + 52, y, x + 64, y), INK, 2)
    card.write("start", x + 16, y - 8)
    card.write("now", x + 68, y - 8)


def _draw_words(card: Card, axes: Axes, middles: list[float], words: dict[str, str]) -> None:
    """A strip in the verdicts' colours, and under it as many names as fit."""
    width, free = (axes.right - axes.left) / len(words), 0.0
    half = width / 2 - (width >= 8)
    numbered = any(map(number_of, words))
    for middle, (part, word) in zip(middles, words.items(), strict=True):
        box = middle - half, axes.bottom + 5, middle + half, axes.bottom + 12
        card.draw.rectangle(box, _COLOURS[word])
        # Where names do not fit, the numbered layers give the bearings.
        name = "" if numbered and width < 30 else shortened(part, max(40, round(width) - 2))
        # The place of a block in an `nn.Sequential` must not pass for a layer's number.
        text = str(number_of(part) or (f"[{name}]" if name.isdecimal() else name))
        left, right = middle - text_width(text) / 2, middle + text_width(text) / 2
        if text and free <= left and right <= CARD[0]:
            card.write(text, middle, axes.bottom + 12, 0.5)
            free = right + 6
