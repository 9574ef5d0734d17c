"""Find the parameters that a model looks up or adds to its features, and does not multiply by."""

from torch import Tensor

from nhl_lightning.probe.call import Call
from nhl_lightning.probe.guard import undisturbed
from nhl_lightning.probe.modules import Model, Modules
from nhl_lightning.reader.graph.stored import Scale, scalar_step, trace
from nhl_lightning.reader.record import ops
from nhl_lightning.reader.record.nodes import Node
from nhl_lightning.reader.record.tape import record


def table_scales(model: Model, call: Call) -> dict[Tensor, float]:
    """Embeddings, learned positions and class tokens, each with the factor that it is used with."""
    modules = Modules(model)
    with undisturbed(modules.all, {tensor.device for tensor in modules.tensors}):
        nodes = record(model, call.placed(modules), {}).nodes
    # Later nodes come later, so a look-up that is then scaled ends with its whole factor.
    scales: dict[Tensor, float] = {}
    for node in nodes:
        joins = node.varies and node.name in ("add", "cat")
        for operand in (p for p in node.parents if not p.varies) if joins else ():
            scales |= {item.tensor: float(item.scale) for item in trace(operand) or ()}
        source, factor = _unscaled(node)
        if source.name in ops.EMBEDDINGS:
            looked_up = trace(source.parents[0]) or ()
            scales |= {item.tensor: float(item.scale * factor) for item in looked_up}
    return scales


def _unscaled(node: Node) -> tuple[Node, Scale]:
    factor: Scale = 1.0
    while (step := scalar_step(node))[0] is not None:
        node, factor = step[0], factor * step[1]
    return node, factor
