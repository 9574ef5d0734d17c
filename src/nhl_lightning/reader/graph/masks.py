"""Find the arguments that mark padding, and the layers whose positions each one describes."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Bool
from torch import Tensor

from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model
from nhl_lightning.reader.graph.topology import Topology
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node

_USUAL_NAMES = ("attention_mask", "decoder_attention_mask", "mask")


class Mask(NamedTuple):
    name: str
    #: Its place among the call's `tensors`.
    argument: int
    #: None if it has the name of a mask but not the shape.
    unpadded: Bool[Tensor, "samples positions"] | None


def masks_of(call: Call, model: Model, option: str | None) -> list[Mask]:
    """`option` names the one to use, after a "~" if it marks the padded positions."""
    flagged = zip(call.names(model), call.leaves, call.per_sample, strict=True)
    given = [(name, leaf) for name, leaf, flag in flagged if flag and isinstance(leaf, Tensor)]
    masks = []
    for argument, (name, values) in enumerate(given):
        if values.ndim < 2:
            continue
        marks_padding = name.lower().endswith("padding_mask")
        if option is None and _is_usual(name.lower()):
            is_row = sum(size > 1 for size in values.shape[1:]) <= 1
            masks.append(Mask(name, argument, _unpadded(values, marks_padding) if is_row else None))
        elif option in (name, f"~{name}"):
            masks.append(Mask(option, argument, _unpadded(values, marks_padding or option != name)))
    if option is not None and not masks:
        raise ValueError(
            f"`mask` is {option!r}, but the call's tensors are {[name for name, _ in given]}. "
            "Name one of shape (samples, positions)."
        )
    return masks


def _is_usual(name: str) -> bool:
    # A decoder's memory is another sequence than the one that its layers run along.
    return name in _USUAL_NAMES or (name.endswith("padding_mask") and "memory" not in name)


def _unpadded(mask: Tensor, marks_padding: bool) -> Tensor:
    values = mask.flatten(1).cpu()
    # A mask that is added to the attention scores is 0 where there is no padding.
    return (values != 0) ^ ((values < 0).any() | marks_padding)


def foreign_arguments(topology: Topology, arguments: Sequence[Node]) -> dict[Node, frozenset[int]]:
    """For each node, the arguments that go with another sequence than its own.

    An encoder's mask is foreign to the decoder, even where the two are equally long. An argument
    goes with those that it first meets behind a weight layer, and with those that it blanks out.
    """
    if len(arguments) < 3:
        return {}
    sequences = {node: frozenset([index]) for index, node in enumerate(arguments)}
    weighted: set[Node] = set()
    partners: dict[int, frozenset[int]] = {}
    for node, inputs in topology.graph.inputs.items():
        if node in topology.weight or not weighted.isdisjoint(inputs):
            weighted.add(node)
        if node.name in ops.PRODUCTS and node.parents[-2].varies and node.parents[-1].varies:
            # Attention has the positions of its queries.
            inputs = [source for source in inputs if source is not node.parents[-1]] or inputs
        own = sequences.setdefault(node, frozenset().union(*map(sequences.__getitem__, inputs)))
        if node in weighted and len(own) > 1:
            bare = frozenset().union(*(sequences[n] for n in inputs if n not in weighted))
            for index in own:
                if index not in partners or (
                    index in bare and _has_positions_of(node, arguments[index])
                ):
                    partners[index] = partners.get(index, frozenset()) | own - {index}
    foreign = {
        own: frozenset(index for index, others in partners.items() if own.isdisjoint(others))
        for own in set(sequences.values())
    }
    return {node: foreign[own] for node, own in sequences.items()}


def _has_positions_of(node: Node, argument: Node) -> bool:
    return len(node.shape) == 3 and node.shape[:2] == argument.shape[:2]
