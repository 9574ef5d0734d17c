"""What each quantity is called in a picture, and the fixed range that it is read against."""

from typing import NamedTuple


class Scale(NamedTuple):
    question: str
    label: str
    #: The top of an axis that starts at 0. None where the values have no natural range.
    top: float | None = None


#: In order of interest.
SCALES = {
    "feature_change": Scale("Do the features change?", "feature change", 2**0.5),
    "alignment": Scale("Does the kernel match the targets?", "alignment (CKA)", 1.0),
    "score_held_out": Scale("Do the features help on new rows?", "held-out score", 1.0),
    "drift": Scale("How far do the layers move?", "drift (RMS)"),
    "group_norm": Scale("How large are the weights?", "group norm"),
    "participation_ratio": Scale("How many directions are used?", "participation ratio"),
    "complexity": Scale("How complex is the function?", "complexity bound"),
    "score": Scale("Do the features predict the targets?", "score", 1.0),
    "alignment_held_out": Scale("Does the kernel match on new rows?", "held-out alignment", 1.0),
    "kernel_change": Scale("Does the kernel change?", "kernel change", 1.0),
    "contraction": Scale("Does the loop contract?", "spectral radius"),
    "kernel_scale": Scale("How large are the features?", "kernel scale"),
}
#: Past this a run has diverged, and an axis overflows.
LARGEST_DRAWN = 1e30


def scale_of(quantity: str) -> Scale:
    return SCALES.get(quantity, Scale("", quantity.replace("_", " ")))
