"""One word for each layer of one run, and no more than its evidence shows."""

import math
from collections.abc import Mapping

from nhl_lightning.results.evidence import FACTOR, LayerEvidence
from nhl_lightning.results.results import Latest, Results

LEARNING, LAZY, MEMORISING = "learning features", "lazy", "memorising"
WORSE, NO_GAIN, MOVED = "getting worse", "moved without gain", "moved"
FROZEN, DIVERGED, UNDEFINED = "frozen", "diverged", "undefined"

#: A kernel scale past this, and this many times its start, is on its way to overflow.
_BLOWN_UP = 1e8
#: With no score to show that a small change carries no gain, it must be smaller still.
_LAZY_WITHOUT_A_SCORE_BELOW = 0.1
#: A score that is lower at both times may only mean that there are too few rows.
_READABLE_FROM = 0.2


def verdicts_of(results: Results) -> dict[str, str]:
    """By part. Empty until a step after the baseline has been scored."""
    evidence = results.evidence
    if evidence.step <= results.start_step:
        return {}
    layers, words = list(evidence.layers.values()), dict[str, str]()
    is_wrecked = any(layer.has_diverged for layer in layers) or bool(evidence.outputs_collapse)
    is_wrecked |= any(layer.collapse for layer in layers[-1:])
    for part, layer in reversed(evidence.layers.items()):
        word = _verdict(layer, LEARNING in words.values())
        # Weights that are thrown far can make a layer easier to read by accident.
        is_luck = word == LEARNING and (is_wrecked or layer.collapse)
        # A layer behind others that train is no longer meant for the inputs that the probe holds.
        is_unfair = word in (MEMORISING, WORSE, NO_GAIN) and "front" in results.notices
        words[part] = MOVED if is_luck or is_unfair else word
    return {part: words[part] for part in evidence.layers}


def _verdict(layer: LayerEvidence, a_later_one_learns: bool) -> str:
    training, held_out = layer.training, layer.held_out
    if layer.has_diverged or layer.is_frozen:
        return DIVERGED if layer.has_diverged else FROZEN
    rose = held_out and held_out.rose(FACTOR**2 if layer.is_still else FACTOR)
    if held_out and rose and not (training and held_out.rise < training.rise / 4):
        return LEARNING
    if layer.is_still:
        if scores := held_out or training:
            return MOVED if scores.rose() or scores.fell() else LAZY
        return LAZY if layer.change < _LAZY_WITHOUT_A_SCORE_BELOW else MOVED
    # A layer that feeds one that learns may be useful in a way that its own score cannot show.
    if held_out and not a_later_one_learns:
        most = held_out.rise + 2 * held_out.noise
        if training and training.rose() and training.rise >= max(0.1, 2 * most):
            return MEMORISING
        if not layer.is_averaged and held_out.fell():
            return WORSE
        if not layer.is_averaged and held_out.gain(2) < FACTOR and held_out.now >= _READABLE_FROM:
            return NO_GAIN
    return UNDEFINED if math.isnan(layer.change) else MOVED


def motion(results: Results, now: Mapping[str, float], latest: Latest) -> dict[str, LayerEvidence]:
    """What one measurement's numbers show without any score, for each layer that has a start."""
    first, layers = results.first, {}
    own = {row.part: set(row.own_weights) for row in results.setup.feature_sets}
    for quantity, _, part in (tag.partition("/") for tag in now):
        if quantity == "feature_change":
            start, size = (point.get(f"kernel_scale/{part}", 0.0) for point in (first, now))
            has_diverged = part in latest.not_finite or size > _BLOWN_UP * max(1.0, start)
            is_frozen = now.get(f"drift/{part}") == 0
            if latest.unmoved is not None and own.get(part):
                is_frozen = own[part] <= set(latest.unmoved)
            layers[part] = LayerEvidence(now[f"{quantity}/{part}"], has_diverged, is_frozen)
    return layers
