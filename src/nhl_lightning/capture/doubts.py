"""Say what could not be established about the watched call, and which argument settles it."""

from nhl_lightning.capture.given import GivenBatch
from nhl_lightning.capture.matching import is_prepared_alike
from nhl_lightning.capture.step import Example
from nhl_lightning.probe.probe import Probe
from nhl_lightning.quantities.targets import IGNORED
from nhl_lightning.results.markdown import listed, literal

#: Notices by kind.
Doubts = dict[str, str]

NO_TARGETS = {
    "targets": "There are no targets for the probe's first rows, and alignment needs them. "
    "Pass `target=` to say where they are in a batch, or `probe=(inputs, targets)`."
}
UNHEARD = {
    "unheard": "`training_step` was not seen to call `forward`, which is watched on the batch's "
    "inputs as they come. If the step prepares its inputs first, pass prepared rows as `probe=`."
}
UNLIKE_TRAINING = {
    "pairing": "The probe's inputs have another mean or spread than the training batch's, both as "
    "they are and after the batch-transfer hooks. Prepare them as training's are."
}


def about_gathered_targets(path: str, example: Example) -> Doubts:
    labels = example.labels
    if labels.values is None or labels.is_paired:
        return labels.doubts
    if example.first_source is None:
        text = (
            f"The rows that reach {literal(path)} are not simply the batch's, so their pairing "
            "with its targets is assumed. If the step mixes or reorders rows, pass "
            "`probe=(inputs, targets)`."
        )
    elif labels.is_made:
        text = (
            f"The loss's targets are not the batch's and could not be traced to the outputs of "
            f"{literal(path)}, so their pairing with its rows is assumed. If they do not describe "
            "the rows, as a contrastive loss's do not, pass `target=` or `probe=(inputs, targets)`."
        )
    else:
        return labels.doubts
    return labels.doubts | {"pairing": text}


def about_classes(probe: Probe, classes: int) -> Doubts:
    """For a probe of the first training data, in which each sample has one of so many classes."""
    labels = [targets for call, targets in probe.batches if targets is not None]
    if sum(t.numel() for t in labels) != probe.samples or labels[0].is_floating_point():
        return {}
    found = len({label for targets in labels for label in targets.flatten().tolist()} - {IGNORED})
    text = (
        f"The probe has only {found} of the model's {classes} classes, so its numbers say nothing "
        "of the others. If the data is sorted, shuffle it; or pass the data set as `probe=`."
    )
    return {"targets": text} if 2 * found <= min(classes, probe.samples / 4) else {}


def about_given_targets(given: GivenBatch, example: Example) -> Doubts:
    """For a probe of whole batches, in which they had to be found."""
    labels = example.labels
    if not given.tensors:
        return {}
    if not labels.is_made:
        return labels.doubts
    return labels.doubts | {
        "targets": "The loss's targets are not simply the batch's, but alignment is against the "
        "probe's as they are. Prepare them with `target=`, or pass `probe=(inputs, targets)`."
    }


def about_given_inputs(path: str, given: GivenBatch, example: Example) -> Doubts:
    text = (
        f"`training_step` changes its inputs before they reach {literal(path)}, but the probe "
        "goes in as it is. Prepare it alike."
    )
    return {} if is_prepared_alike(given, example) else {"pairing": text}


def about_arguments(path: str, lacking: list[str]) -> Doubts:
    text = (
        f"`training_step` passes {listed(lacking)} to {literal(path)}, which the probe lacks, so "
        "it runs without. Add what is missing, as in `probe=((a, b), targets)`, or pass a dict."
    )
    return {"arguments": text} if lacking else {}


def about_front(path: str, weights: list[str], verb: str = "lie") -> Doubts:
    """`weights` names the trained parameters in front of the call."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in weights))
    text = (
        f"The trained weights of {listed(modules)} {verb} in front of {literal(path)}, so the "
        "probe holds what they gave at the start, and the numbers miss what they learn. To "
        "measure through them, put all the layers into one module or method."
    )
    return {"front": text} if weights else {}
