"""Why a run went wrong, where its evidence shows that: the layer, and the change to make."""

from nhl_lightning.results.evidence import LayerEvidence
from nhl_lightning.results.markdown import listed, literal
from nhl_lightning.results.results import Results
from nhl_lightning.results.verdicts import DIVERGED, LEARNING, verdicts_of

#: The kinds of notice.
CAUSES = ("untrained", "collapse", "stuck", "shrunk")


def causes_of(results: Results) -> dict[str, str]:
    """Notices by kind."""
    words = verdicts_of(results)
    if results.evidence.step <= results.start_step or DIVERGED in words.values():
        return {}
    texts = (
        _untrained(results),
        _collapse(results),
        _stuck(results, words),
        _shrunk(results, words),
    )
    return {kind: text for kind, text in zip(CAUSES, texts, strict=True) if text}


def _untrained(results: Results) -> str:
    if not (names := results.evidence.untrained):
        return ""
    return (
        f"The weights of {listed(names, 8)} get gradients, but are in no optimizer and have not "
        "moved. Give them to the optimizer or, to freeze them, call `requires_grad_(False)`."
    )


def _collapse(results: Results) -> str:
    if how := results.evidence.outputs_collapse:
        return (
            f"The outputs have collapsed: {how}. Give the loss a term that keeps samples apart, "
            "such as negatives or a penalty on low variance, or stop the gradient on one branch."
        )
    found = {part: layer.collapse for part, layer in results.evidence.layers.items()}
    if not (collapsed := {part: ends for part, ends in found.items() if ends}):
        return ""
    start, now = [*collapsed.values()][-1]
    return (
        f"The features of {results.setup.called(collapsed)} have collapsed from {start:.0f} "
        f"directions to {now:.2g}, although the targets need several. Lower the learning rate or "
        "the weight decay."
    )


def _stuck(results: Results, words: dict[str, str]) -> str:
    stuck = {
        part: layer.stuck
        for part, layer in results.evidence.layers.items()
        if layer.stuck[1] >= max(0.5, layer.stuck[0] + 0.25) and not _gains(layer, words[part])
    }
    if not stuck:
        return ""
    start, now = max(stuck.values(), key=lambda shares: shares[1])
    return (
        f"In {results.setup.called(stuck)}, {'up to ' * (len(stuck) > 1)}{now:.0%} of the units "
        f"are dead or saturated on the probe, against {start:.0%} at the start. Lower the learning "
        "rate or warm it up, and standardise the inputs and the targets."
    )


def _shrunk(results: Results, words: dict[str, str]) -> str:
    shrunk, last = results.evidence.shrunk, [*results.evidence.layers.items()][-1:]
    # Long runs shed much of their starting norm, and grokking depends on that.
    if not shrunk or any(_gains(layer, words[part]) for part, layer in last):
        return ""
    least = min(shrunk, key=shrunk.__getitem__)
    others = [name for name in shrunk if name != least]
    also = f", and those of {listed(others)} to under half" if others else ""
    return (
        f"The weights of {literal(least)} have shrunk to {shrunk[least]:.2g} of their starting "
        f"norm{also}. Lower the weight decay, or the learning rate that it is multiplied by."
    )


def _gains(layer: LayerEvidence, word: str) -> bool:
    """Without held-out rows, the training rows must show that the layer is doing well."""
    return word == LEARNING if layer.held_out else bool(layer.training and layer.training.rose())
