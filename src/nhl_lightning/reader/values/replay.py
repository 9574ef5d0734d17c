"""Run recorded ops again: for derivatives, and for more rows. No code of the user's runs."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import widened
from nhl_lightning.functional.tangent import spectral_radii
from nhl_lightning.reader.graph.axis import features, permutation
from nhl_lightning.reader.graph.stored import is_layout
from nhl_lightning.reader.layers.plan import Plan, Signal
from nhl_lightning.reader.record.nodes import Node, ancestors, evaluate
from nhl_lightning.reader.record.ops import Kind


def loop_radii(tape: Sequence[Node], state: Signal, result: Signal) -> Float[Tensor, " rows"]:
    """The spectral radius of ∂result/∂state on each row. `.grad` and hooks are left alone."""
    nodes = ancestors([tape[result.at]], stop=lambda node: node.order <= state.at)
    values = {node: node.value.detach() for node in nodes}
    start = tape[state.at].value.detach().clone().requires_grad_()
    values[tape[state.at]] = start
    with torch.enable_grad():
        for node in nodes:
            if node.order > state.at and any(values[p].requires_grad for p in node.parents):
                # Not `detach`: a solver's iterations are often run outside autograd.
                skip = node.name == "detach"
                values[node] = values[node.parents[0]] if skip else evaluate(node, values)
        end = features(values[tape[result.at]], result.axis)

    def pull(vectors: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(end, start, vectors, retain_graph=True)
        return features(gradient, state.axis)

    generator = torch.Generator(end.device).manual_seed(0)
    vectors = torch.randn(end.shape, generator=generator, dtype=end.dtype, device=end.device)
    return spectral_radii(pull, vectors)


def output_gradients(
    tape: Sequence[Node], logits: Node, results: list[Signal]
) -> list[Float[Tensor, "rows outputs m"]]:
    """∂f/∂h for each result h, by one backward pass for each output f."""
    values: dict[Node, Tensor] = {}
    wanted = {tape[signal.at] for signal in results}
    with torch.enable_grad():
        for node in ancestors([logits]):
            if any(parent in values for parent in node.parents):
                values[node] = evaluate(node, values)
            if node in wanted and not (node in values and values[node].requires_grad):
                values[node] = node.value.detach().requires_grad_()
        sums = values[logits].reshape(logits.shape[0], -1).sum(0).unbind()
    points = [values[tape[signal.at]] for signal in results]
    passes = [
        torch.autograd.grad(total, points, retain_graph=True, materialize_grads=True)
        for total in sums
    ]
    return [
        torch.stack([features(gradient, signal.axis) for gradient in gradients], 1)
        for signal, gradients in zip(results, zip(*passes, strict=True), strict=True)
    ]


def extend_chain(plan: Plan, tape: Sequence[Node], inputs: Tensor) -> bool:
    """Give a chain's nodes their values for other inputs, if its ops take any number of rows.

    A flat chain then costs one small pass of the model, however many batches the probe has.
    """
    if not plan.is_independent or any(layout.positions > 1 for layout in plan.layouts.values()):
        return False
    start, *nodes = [node for node in ancestors(tape[s.at] for s in plan.layouts) if node.varies]
    if start.shape[1:] != inputs.shape[1:]:
        return False
    if not all(node.shape[:1] == start.shape[:1] and _takes_any_rows(node) for node in nodes):
        return False
    reshapes = {node for node in nodes if node.kind is not Kind.POINTWISE and is_layout(node)}
    start.hold(widened(inputs) if inputs.is_floating_point() else inputs)
    for node in nodes:
        if node in reshapes:
            node.hold(node.parents[0].value.reshape(-1, *node.shape[1:]))
        else:
            node.hold(evaluate(node, {}))
    return True


def _takes_any_rows(node: Node) -> bool:
    constants = [parent for parent in node.parents if not parent.varies]
    if is_layout(node):
        return permutation(node) is None
    if node.name in ("addmm", "mm"):
        return node.parents[-2].varies and all(len(bias.shape) < 2 for bias in constants[:-1])
    shared = (len(c.shape) < len(node.shape) or c.shape[0] == 1 for c in constants)
    return node.kind in Kind.POINTWISE | Kind.BATCH_NORM and all(shared)
