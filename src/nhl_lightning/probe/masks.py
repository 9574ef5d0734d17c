"""Find the arguments whose names say that they mark padding."""

from typing import NamedTuple

from jaxtyping import Bool
from torch import Tensor

from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model

_USUAL_NAMES = ("attention_mask", "decoder_attention_mask", "mask")


class Mask(NamedTuple):
    name: str
    #: Whether it has one entry a position, and whether that is true for the padding.
    is_row: bool
    marks_padding: bool
    #: Whether `mask=` names it, so that no other counts.
    is_chosen: bool

    def padding(self, values: Tensor) -> Bool[Tensor, "samples positions"]:
        values = values.flatten(1)
        # A mask that is added to the attention scores is 0 where there is no padding.
        return (values == 0) ^ ((values < 0).any() | self.marks_padding)


def tensor_names(call: Call, model: Model) -> list[str]:
    """Those of the call's `tensors`."""
    flagged = zip(call.names(model), call.leaves, call.per_sample, strict=True)
    return [name for name, leaf, flag in flagged if flag and isinstance(leaf, Tensor)]


def masks_of(call: Call, names: list[str], option: str | None) -> dict[int, Mask]:
    """By place among the call's `tensors`. `option` names one, after a "~" if it marks padding."""
    masks = {}
    for index, (name, values) in enumerate(zip(names, call.tensors, strict=True)):
        marks_padding = name.lower().endswith("padding_mask")
        if values.ndim > 1 and option in (name, f"~{name}"):
            masks[index] = Mask(str(option), True, marks_padding or option != name, True)
        elif values.ndim > 1 and option is None and (marks_padding or name.lower() in _USUAL_NAMES):
            is_row = sum(size > 1 for size in values.shape[1:]) <= 1
            masks[index] = Mask(name, is_row, marks_padding, False)
    if option is not None and not masks:
        raise ValueError(
            f"`mask` is {option!r}, but the call's tensors are {names}. "
            "Name one of shape (samples, positions)."
        )
    return masks
