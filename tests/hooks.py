"""The default tags of a network made of modules, from forward hooks on a float64 copy.

It knows nothing of tapes. A feature set is what an activation module gives, what a block returns,
or what a named layer reads; a weight layer is a module with a matrix.
"""

import copy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tests import oracle

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
ACTIVATIONS = ("ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Sine")


@dataclass
class Layout:
    """What hooks cannot tell. Modules are given by patterns, in which * does not cross a dot."""

    #: The modules whose output is a residual stream.
    blocks: tuple = ()
    #: The weight layers that read a gated product.
    gated: tuple = ()
    #: The weight layers that read the input and that give the output, if not one at each end.
    first: tuple | None = None
    readouts: tuple | None = None
    #: The weight layers after which comes a ReLU that is no submodule.
    rectified: tuple = ()
    #: Modules to pass over.
    skipped: tuple = ()
    #: The unpadded positions of the modules whose names start so.
    masks: dict = field(default_factory=dict)
    #: Whether the streams have their channels before their pixels.
    images: bool = False
    #: The feature sets, by the starts of their modules' names, whose rows have no targets.
    unpaired: tuple = ()
    #: Whether the modules see (positions, samples, neurons).
    positions_first: bool = False


class Seen(NamedTuple):
    name: str
    module: nn.Module
    given: torch.Tensor | None
    returned: torch.Tensor | None


def matches(name, patterns):
    return any(fnmatchcase(name, p) and name.count(".") == p.count(".") for p in patterns)


def is_weight_layer(module):
    return isinstance(module, (nn.Linear, *CONVOLUTIONS)) or type(module).__name__ == "Conv1D"


def is_activation(module):
    return any(word in type(module).__name__ for word in ACTIVATIONS)


def first_tensor(values):
    while isinstance(values, tuple | list) and values:
        values = values[0]
    return values.clone() if torch.is_tensor(values) else None


def calls(model, inputs):
    """Every call of a submodule, in the order in which they end."""
    wide, seen, entered, handles = copy.deepcopy(model).double().eval(), [], [], []

    def enter(_, given):
        entered.append(first_tensor(given))

    for name, module in wide.named_modules():

        def leave(module, _, returned, name=name):
            seen.append(Seen(name, module, entered.pop(), first_tensor(returned)))

        handles += [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]

    def cast(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    with torch.no_grad():
        if isinstance(inputs, dict):
            wide(**{key: cast(value) for key, value in inputs.items()})
        else:
            wide(*map(cast, inputs if isinstance(inputs, tuple) else (inputs,)))
    for handle in handles:
        handle.remove()
    return seen


def feature_sets(seen, layout, unpaired=None):
    """By part: pre-activations and activations as (samples, positions, neurons), and the mask."""
    seen = [call for call in seen if not matches(call.name, layout.skipped)]
    found, numbers, latest = {}, 0, None
    unpaired = set() if unpaired is None else unpaired

    def add(part, name, is_image, *values):
        if is_image:
            values = [v.flatten(2).mT for v in values]
        elif layout.positions_first and values[0].ndim == 3:
            values = [v.transpose(0, 1) for v in values]
        values = [oracle.array(v.reshape(len(v), -1, v.shape[-1])) for v in values]
        everywhere = np.ones(values[0].shape[:2], bool)
        masks = [m for start, m in layout.masks.items() if name.startswith(start)]
        masks = masks if everywhere.shape[1] > 1 else []
        found[part] = *values, oracle.array(masks[0]) > 0 if masks else everywhere
        unpaired.update([part] if name.startswith(layout.unpaired) else [])

    for index, (name, module, given, returned) in enumerate(seen):
        if matches(name, layout.gated):
            add(f"layer_{numbers}_gated", name, False, given, given)
        if matches(name, layout.blocks):
            add(name, name, layout.images, returned, returned)
        if matches(name, layout.rectified):
            add(f"layer_{(numbers := numbers + 1)}", name, False, returned, returned.relu())
        elif is_weight_layer(module):
            latest = seen[index]
        elif is_activation(module) and latest and any(is_weight_layer(c[1]) for c in seen[index:]):
            is_image = isinstance(latest.module, CONVOLUTIONS)
            numbers += not is_image
            add(latest.name if is_image else f"layer_{numbers}", name, is_image, given, returned)
            latest = None
    return found


def affine_map(call, following):
    """The matrix (out, in) and the bias, with a BatchNorm that follows at once folded in."""
    module = call.module
    flipped = type(module).__name__ in ("Conv1D", "ConvTranspose2d")
    matrix = oracle.array((module.weight.transpose(0, 1) if flipped else module.weight).flatten(1))
    bias = np.zeros(len(matrix)) if module.bias is None else oracle.array(module.bias)
    if isinstance(norm := following.module, BATCH_NORMS) and following.given.equal(call.returned):
        gain = oracle.array(norm.weight / (norm.running_var + norm.eps).sqrt())
        bias = (bias - oracle.array(norm.running_mean)) * gain + oracle.array(norm.bias)
        matrix = matrix * gain[:, None]
    return matrix, bias


def group_norm(matrix, bias, role):
    squares = (matrix**2).sum(1) * (1 if role == "first" else matrix.shape[1])
    return np.sqrt(squares.sum() if role == "readout" else (squares + bias**2).mean())


def roles(seen, layout):
    names = [
        c.name for c in seen if is_weight_layer(c.module) and not matches(c.name, layout.skipped)
    ]
    first = names[:1] if layout.first is None else layout.first
    last = names[-1:] if layout.readouts is None else layout.readouts
    return {
        name: "first" if matches(name, first) else "readout" if matches(name, last) else "middle"
        for name in names
    }


def group_norms(seen, layout):
    role = roles(seen, layout)
    return {
        f"nhl_group_norm/{call.name}": group_norm(*affine_map(call, following), role[call.name])
        for call, following in pairwise(seen)
        if call.name in role
    }


def layer_scalars(part, now, start, targets, averaged):
    """`targets` are for the samples if `averaged`, and else for the positions of some layers."""
    before, after, mask = now

    def rows(values):
        if averaged:
            return (values * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return values[mask]

    earlier = start and ([start[0][mask]], [rows(start[1])])
    tags = oracle.layer_scalars([before[mask]], [rows(after)], None, earlier)
    labels = None if targets is None else oracle.array(targets)
    if labels is not None and not averaged:
        labels = labels[mask] if labels.shape[:2] == mask.shape else None
    if labels is not None:
        kept = (labels != -100).reshape(len(labels), -1).all(1)
        kernels = oracle.centred_kernel(rows(after)[kept]), oracle.target_kernel(labels[kept])
        tags["nhl_alignment/layer_1"] = oracle.cka(*kernels)
        tags["nhl_alignment_debiased/layer_1"] = oracle.cka(*kernels, debiased=True)
    return {tag.replace("layer_1", part): value for tag, value in tags.items()}


def scalars(model, inputs, targets, layout, start=None, *, averaged=True):
    """Every default tag of a network that is no chain. `start` is a copy of it from earlier."""
    seen = calls(model, inputs)
    earlier = feature_sets(calls(start, inputs), layout) if start else {}
    tags = group_norms(seen, layout)
    for part, now in feature_sets(seen, layout, unpaired := set()).items():
        own = None if part in unpaired else targets
        tags |= layer_scalars(part, now, earlier.get(part), own, averaged)
    return tags


def moved(model, size=0.05):
    """Move every parameter a little, and return a copy from before."""
    start = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return start
