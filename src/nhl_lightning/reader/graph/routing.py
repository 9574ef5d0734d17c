"""Find the part of a pass that only some rows go through, as an expert of a mixture."""

import torch

from nhl_lightning.reader.graph.op_graph import OpGraph
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node

ROUTED = "only some rows are routed to it, and which ones changes with the weights"


def routed_nodes(graph: OpGraph) -> set[Node]:
    """Those between a selection whose size depends on the data, and where it is written back."""
    ends = [node for node in graph.inputs if node.name in ops.SCATTERS]
    if not ends:
        return set()
    selected: set[Node] = set()
    for node, inputs in graph.inputs.items():
        masked = node.name in ("index", "masked_select") and any(
            index.varies and index.value.dtype == torch.bool for index in node.parents[1:]
        )
        follows = node.name not in ops.SCATTERS and not selected.isdisjoint(inputs)
        if node.name == "nonzero" or masked or follows:
            selected.add(node)
    return selected & graph.before(ends)
