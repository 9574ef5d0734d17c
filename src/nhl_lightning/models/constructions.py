"""Narrower and deeper networks built from a chain, after "Neural Hilbert Ladders"."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral

import torch
from torch import Tensor, nn

from nhl_lightning.ladder import Activation, Ladder, LadderError, Link
from nhl_lightning.ladder.activations import as_activation


@torch.no_grad()
def narrow(
    ladder: Ladder, width: int | Sequence[int], *, generator: torch.Generator | None = None
) -> nn.Sequential:
    """Sample `width` neurons of each hidden layer, with replacement (Theorem 9).

    They keep their mean-field weights and biases, so the expected squared error falls like
    1 / width. `width` is one number or one for each hidden layer, and `generator` is a CPU
    generator. The result is a new network that approximates the map from `ladder.inputs` to
    `ladder.outputs`.

    >>> from nhl_lightning import MeanFieldMLP, read_ladder
    >>> inputs = torch.randn(5, 3)
    >>> read_ladder(narrow(read_ladder(MeanFieldMLP(3, 512), inputs), 16), inputs).widths
    (16, 16)
    """
    links = _chain(ladder)
    kept = [
        torch.randint(old, (new,), generator=generator, device="cpu")
        for old, new in zip(ladder.widths, _new_widths(ladder, width), strict=True)
    ]
    layers = []
    for link, columns, rows in zip(links, [None, *kept], [*kept, None], strict=True):
        weight, bias = link.weight, link.bias
        if rows is not None:
            weight, bias = weight[rows], None if bias is None else bias[rows]
        if columns is not None:
            weight = weight[:, columns] * (link.fan_in / len(columns))
        layers.append(_linear(weight, bias))
    return _assemble(ladder, layers, [rung.activation for rung in ladder.rungs])


@torch.no_grad()
def deepen(ladder: Ladder) -> nn.Sequential:
    """The same function with one more ReLU layer, of two neurons for each output (Lemma 12).

    With K outputs the complexity bound grows by at most √(2K). The last hidden layer must be ReLU.
    The result is a new network from `ladder.inputs` to `ladder.outputs`.

    >>> from nhl_lightning import MeanFieldMLP, read_ladder
    >>> inputs = torch.randn(5, 3)
    >>> read_ladder(deepen(read_ladder(MeanFieldMLP(3, 8), inputs)), inputs).widths
    (8, 8, 2)
    """
    *hidden, readout = _chain(ladder)
    activations = [rung.activation for rung in ladder.rungs]
    if activations[-1].name != "relu":
        raise LadderError(
            f"The last hidden layer's activation is {activations[-1].name}, but the new layer "
            "leaves the function unchanged only after ReLU. Deepen a ReLU network."
        )
    # Both parts of the readout are sums of non-negative terms, which the new ReLU lets through.
    parts = torch.cat([readout.weight, -readout.weight]).relu()
    sizes = torch.linalg.vector_norm(parts, dim=1) * readout.fan_in**0.5
    positive, negative = sizes.chunk(2)
    layers = [
        *(_linear(link.weight, link.bias) for link in hidden),
        _linear(parts / sizes.where(sizes > 0, 1.0)[:, None], None),
        _linear(torch.cat([positive.diag(), -negative.diag()], 1), readout.bias),
    ]
    return _assemble(ladder, layers, [*activations, as_activation("relu")])


class _Pointwise(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, preactivations: Tensor) -> Tensor:
        return self.activation(preactivations)

    def extra_repr(self) -> str:
        return self.activation.name


def _chain(ladder: Ladder) -> tuple[Link, ...]:
    if not isinstance(ladder, Ladder):
        raise TypeError(
            f"`ladder` is a {type(ladder).__name__}. Pass `read_ladder(module, inputs)`."
        )
    return ladder.chain()


def _new_widths(ladder: Ladder, width: int | Sequence[int]) -> list[int]:
    hidden = len(ladder.rungs)
    widths = list(width) if isinstance(width, Iterable) else [width] * hidden
    if len(widths) != hidden or not all(isinstance(m, Integral) and m >= 1 for m in widths):
        raise ValueError(
            f"`width` is {width!r}. Pass a whole number of at least 1, or one for each of the "
            f"{hidden} hidden layers."
        )
    return widths


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    # On the meta device the layer draws no random numbers.
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(weight.dtype, copy=True))
    return layer


def _assemble(
    ladder: Ladder, layers: Sequence[nn.Linear], activations: Sequence[Activation]
) -> nn.Sequential:
    network = nn.Sequential(*_front(ladder), layers[0])
    for activation, layer in zip(activations, layers[1:], strict=True):
        network.extend([_Pointwise(activation), layer])
    return network


def _front(ladder: Ladder) -> list[nn.Module]:
    """What lets the new network take the model's own inputs, where reshaping them is enough."""
    probe, inputs = ladder.probe, ladder.inputs
    if probe.numel() != inputs.numel():
        return []
    if not torch.equal(probe.reshape(inputs.shape).to(inputs), inputs):
        # The shapes agree, so feeding it the model's inputs would give a wrong answer silently.
        warnings.warn(
            "The model transforms its inputs before its first weight layer, and the new network "
            "does not. Apply that step first, as in `ladder.inputs`.",
            stacklevel=5,
        )
    return [nn.Flatten()] if probe.ndim > 2 and len(probe) == len(inputs) else []
