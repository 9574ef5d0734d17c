"""Cut a labelled tape into a chain: weight layers with one activation function between them."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from nhl_lightning.ladder import Link
from nhl_lightning.reader import axis as axes
from nhl_lightning.reader import ops
from nhl_lightning.reader.affine import Affine, NotPerFeatureError, constant, then
from nhl_lightning.reader.axis import Axis
from nhl_lightning.reader.cut import Cut, Site, Spot, site_at
from nhl_lightning.reader.dense import Dense, unit_readout
from nhl_lightning.reader.graph import Node
from nhl_lightning.reader.labels import Labels
from nhl_lightning.reader.naming import PER_NEURON
from nhl_lightning.reader.stored import Storage, identity, trace

_SOFTMAX_PARTS = {"amax", "div", "max", "sub", "sum"}


class BrokenChainError(Exception):
    """The model is no chain. The message says why, as a clause."""


@dataclass(frozen=True)
class _Tail:
    """What lies between the readout and the returned tensor."""

    #: The node whose value is a function of the readout alone.
    end: Node
    #: Affine ops after a frozen copy has been subtracted, and the sign of our side.
    after: tuple[Node, ...] = ()
    factor: float | None = None


def cut_chain(labels: Labels, outputs: list[Node]) -> Cut:
    """Read the model as one chain, or raise `BrokenChainError`."""
    output = max(outputs, key=lambda node: len(labels.before([node]) & labels.dense.keys()))
    if labels.dense.keys() - labels.before([output]):
        raise BrokenChainError("the model returns the outputs of several readouts")
    tail = _without_frozen_copy(labels, output)
    layers = _layers(labels, tail.end)
    try:
        return _cut(labels, layers, tail)
    except NotPerFeatureError as error:
        raise BrokenChainError(f"`{error}` uses a constant that differs between rows") from None


def _dense_before(labels: Labels, end: Node) -> list[Dense]:
    reached = labels.before([end])
    return [dense for node, dense in labels.dense.items() if node in reached]


def _trains(dense: Dense) -> bool:
    return dense.weight is not None and dense.weight.trainable


def _without_frozen_copy(labels: Labels, output: Node) -> _Tail:
    """In f(x) - f₀(x), where f₀ is a frozen twin, keep f."""
    join = labels.root[output]
    if join.name not in ("add", "sub") or len(labels.inputs[join]) != 2:
        return _Tail(output)
    first, second = labels.inputs[join]
    sides = [_dense_before(labels, side) for side in (first, second)]
    twins = [d.matrix.shape for d in sides[0]] == [d.matrix.shape for d in sides[1]]
    if not twins or first.trainable == second.trainable or set(sides[0]) & set(sides[1]):
        return _Tail(output)
    after = tuple(labels.path(join, labels.entry.get(output, output)))
    if first.trainable:
        return _Tail(first, after, 1.0)
    alpha = join.argument(2, "alpha", 1)
    return _Tail(second, after, alpha if join.name == "add" else -alpha)


def _layers(labels: Labels, end: Node) -> list[Dense]:
    """The weight layers from first to last, if each takes the one before it and nothing else."""
    found = _dense_before(labels, end)
    last = labels.origin(end)
    if found and last not in labels.dense and labels.inputs[last]:
        summed = labels.inputs[last][0]
        if summed in labels.entry and labels.root[summed] is found[-1].node:
            axis = labels.axis[summed]
            if axis and axis.width > 1 and (readout := unit_readout(last, axis)):
                found.append(readout)
    if len(found) < 2:
        raise BrokenChainError("it has fewer than two weight layers")
    layers = [found.pop()]
    while found and labels.root[layers[0].source] is found[-1].node:
        layers.insert(0, found.pop())
    tail = labels.before([end], stop=layers[-1].node) - {layers[-1].node}
    bypassed = any(node.order < layers[-1].node.order for node in tail)
    # Fixed features in front, such as a frozen backbone, are the chain's inputs.
    fixed_front = not any(map(_trains, found)) and any(map(_trains, layers))
    if bypassed or len(layers) < 2 or (found and not fixed_front) or _reshapes_logits(labels, tail):
        raise BrokenChainError(f"the chain of layers is broken by {_breaking_ops(labels, end)}")
    return layers


def _reshapes_logits(labels: Labels, tail: set[Node]) -> bool:
    names = {node.name for node in tail.intersection(labels.opaque)}
    written_out = any(node.name in ("exp", "logsumexp") for node in tail)
    return not names <= ops.SOFTMAXES | (_SOFTMAX_PARTS if written_out else set())


def _breaking_ops(labels: Labels, end: Node) -> str:
    downstream = set(labels.dense)
    for node, inputs in labels.inputs.items():
        if not downstream.isdisjoint(inputs):
            downstream.add(node)
    names = [node.name for node in labels.opaque if node in downstream]
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _cut(labels: Labels, layers: list[Dense], tail: _Tail) -> Cut:
    start, incoming = _front(labels, layers[0])
    sites: list[Site] = []
    links: list[tuple[Link, Storage]] = []
    for dense, following in pairwise(layers):
        site, outgoing = _between(labels, dense, following)
        links.append(_link(dense, incoming, _after(labels, dense, site.before.node)))
        sites.append(site)
        incoming = outgoing
    readout = layers[-1]
    logits, notes = _logits(labels, readout, tail.end)
    outgoing = _after(labels, readout, logits.node)
    if tail.factor is not None:
        notes.append("A frozen copy of the network is subtracted; all is for the trained one.")
    rescale = _rescaling(tail, logits)
    outgoing = outgoing.times(rescale.scale)
    if rescale.gains is not None:
        outgoing = outgoing.times(rescale.gains)
    links.append(_link(readout, incoming, outgoing))
    values = logits.features() * rescale.scale * (1 if rescale.gains is None else rescale.gains)
    front = [node.name for node in labels.before([start.node]) if node.name]
    if telling := sorted(set(front) - ops.RESHAPES - ops.PERMUTATIONS - {"_to_copy"}):
        listed = ", ".join(f"`{name}`" for name in telling)
        notes.insert(0, f"Norms and bounds are for the MLP head, which starts after {listed}.")
    weights = [identity(dense.weight) for dense in layers]
    return Cut(
        sites=sites,
        inputs=start.features(),
        outputs=values,
        links=[link for link, _ in links],
        storage=[storage for _, storage in links],
        notes=notes,
        shares_weights=len(set(weights)) < len(weights),
        rows_are_independent=_rows_are_independent(labels, layers),
    )


def _rescaling(tail: _Tail, logits: Spot) -> Affine:
    """The factor that f(x) - f₀(x) and what follows it put on f."""
    affine, axis = Affine(tail.factor or 1.0), logits.axis
    if tail.factor is not None and logits.node is tail.end:
        for node in tail.after:
            axis = _known(axes.forward(node, axis), node)
            affine = then(affine, node, axis)
        return affine
    return Affine()


def _known(axis: Axis | None, node: Node) -> Axis:
    if axis is None:
        raise BrokenChainError(f"`{node.name}` shuffles a layer's neurons")
    return axis


def _front(labels: Labels, first: Dense) -> tuple[Spot, Affine]:
    """The chain's inputs: as far before the first layer as per-feature ops reach."""
    spots = [Spot(first.source, first.axis_in)]
    while (node := spots[0].node) in labels.affine:
        axis = axes.backward(node, spots[0].axis)
        try:
            then(Affine(), node, spots[0].axis)
        except NotPerFeatureError:
            break
        if axis is None:
            break
        spots.insert(0, Spot(labels.inputs[node][0], axis))
    affine = Affine()
    for spot in spots[1:]:
        affine = then(affine, spot.node, spot.axis)
    return spots[0], affine


def _between(labels: Labels, dense: Dense, following: Dense) -> tuple[Site, Affine]:
    """The hidden layer after `dense`, and the map from its activations to the next layer."""
    if labels.axis[following.source] != following.axis_in:
        raise BrokenChainError(f"`{following.node.name}` mixes more than one layer's neurons")
    nonlinear = following.source in labels.entry
    end = labels.origin(following.source) if nonlinear else following.source
    site = site_at(labels, end, labels.axis)
    if site is None or site.activation is PER_NEURON:
        raise BrokenChainError(f"the activation `{end.name}` differs from neuron to neuron")
    return site, _fold(labels, Affine(site.gain), end, following.source)


def _after(labels: Labels, dense: Dense, end: Node) -> Affine:
    """The map from a layer's bare product to `end`."""
    affine = Affine(dense.scale)
    if dense.bias is not None:
        bias = constant(dense.bias, dense.node, dense.axis_out)
        affine = affine.plus(bias, dense.bias, dense.bias_scale)
    return _fold(labels, affine, dense.node, end, dense.axis_out)


def _fold(
    labels: Labels, affine: Affine, start: Node, end: Node, axis: Axis | None = None
) -> Affine:
    axis = axis or labels.axis[start]
    for node in labels.path(start, end):
        axis = _known(axes.forward(node, axis), node)
        affine = then(affine, node, axis)
    return affine


def _logits(labels: Labels, readout: Dense, end: Node) -> tuple[Spot, list[str]]:
    """The last affine image of the readout on every path to the end."""
    tail = labels.before([end], stop=readout.node)
    node, axis = readout.node, readout.axis_out
    while node is not end:
        users = [user for user in tail if node in labels.inputs[user]]
        onward = axes.forward(users[0], axis)
        if len(users) > 1 or users[0] not in labels.affine or onward is None:
            name = min(users, key=lambda user: user.order).name
            return Spot(node, axis), [f"Norms and bounds are for the logits, before `{name}`."]
        node, axis = users[0], onward
    return Spot(node, axis), []


def _link(dense: Dense, incoming: Affine, outgoing: Affine) -> tuple[Link, Storage]:
    """Fold outgoing(matrix · incoming(u)) into A u + b."""
    fan_out, fan_in = dense.matrix.shape
    scale, rows, bias = incoming.scale * outgoing.scale, outgoing.gains, outgoing.shift
    if incoming.shift is not None:
        carried = dense.matrix @ _vector(incoming.shift, fan_in, dense.matrix) * outgoing.scale
        carried = carried if rows is None else carried * rows
        bias = carried if bias is None else bias + carried
    found = trace(dense.weight)
    stored = None if found is None else tuple(item.times(scale) for item in found)
    if isinstance(scale, Tensor):
        rows, scale = (scale.expand(fan_out) if rows is None else rows * scale), 1.0
    link = Link(
        dense.matrix,
        None if bias is None else _vector(bias, fan_out, dense.matrix),
        float(scale),
        rows,
        incoming.gains,
        bias_lr=float(outgoing.trainable_shift),
    )
    return link, Storage(stored, outgoing.biases)


def _vector(values: float | Tensor, size: int, like: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.expand(size)
    return torch.full((size,), values, dtype=like.dtype, device=like.device)


def _rows_are_independent(labels: Labels, layers: list[Dense]) -> bool:
    """Whether the ops alone prove that row i of every layer comes from input i, and no other."""
    probe = labels.root[layers[0].source]
    nodes = labels.before([layers[-1].source])
    moves = [node for node in nodes if axes.permutation(node)]
    if probe.name or any(sum(size > 1 for size in node.shape) > 2 for node in moves):
        return False
    node, axis = layers[0].source, layers[0].axis_in
    while node is not probe and (earlier := axes.backward(node, axis)) is not None:
        node, axis = labels.inputs[node][0], earlier
    size = probe.value.numel() // len(probe.value)
    whole_tokens = not moves and axis.later == 1 and size % axis.width == 0
    return node is probe and (whole_tokens or axis == axes.axis_of(size, 1))
