"""What the reader knows about ATen ops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nhl_lightning._compat.dispatch import arguments_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: With one input and as many values out as in, these keep every value in its row-major place.
RESHAPES = _names(
    "_reshape_alias _unsafe_view alias cat clone detach expand lift_fresh lift_fresh_copy mean "
    "repeat reshape select slice split split_with_sizes squeeze stack sum unbind unsqueeze view"
)
PERMUTATIONS = _names("permute t transpose")
SELECTIONS = _names("chunk select slice split split_with_sizes unbind")
PRODUCTS = _names("addmm addmv baddbmm bmm dot mm mv")
REDUCTIONS = _names("mean sum")
BATCH_NORMS = _names("cudnn_batch_norm miopen_batch_norm native_batch_norm")
CONVOLUTIONS = _names("_convolution convolution")
EMBEDDINGS = _names("_embedding_bag _embedding_bag_forward_only embedding")
#: Weight layers that are neither of those.
OTHER_LAYERS = _names("_cdist_forward _euclidean_dist _trilinear")
SCATTERS = _names("index_add index_copy index_put masked_scatter scatter scatter_add")
SOFTMAXES = _names("_log_softmax _safe_softmax _softmax logsumexp")
FILLS = _names("full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like")
#: These take only a shape from their input.
SHAPE_ONLY = FILLS | _names("empty_like new_empty new_empty_strided rand_like randn_like")
RANDOM = _names("bernoulli native_dropout normal rand rand_like randint randn randn_like uniform")
_UNTAGGED_POINTWISE = _names(
    "_prelu_kernel _to_copy celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu "
    "log_sigmoid_forward masked_fill mish silu softplus softshrink threshold"
)


@dataclass(frozen=True)
class Op:
    name: str
    #: The op with no side effect.
    pure: Callable[..., Any]
    pointwise: bool
    collective: bool
    #: Whether it writes only a tensor's shape, as `squeeze_` does.
    moves_no_data: bool
    #: The position and name of each argument that it writes.
    writes: tuple[tuple[int, str], ...]
    #: The names of its `out=` arguments.
    outs: frozenset[str]
    #: Its entry in `_PLAINER`, if it has one.
    plainer: Callable[..., Any] | None

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call will change."""
        if self.name in BATCH_NORMS and args[5]:
            # The schema does not say that running statistics are updated in training mode.
            return [tensor for tensor in args[3:5] if tensor is not None]
        if not self.writes:
            return []
        given = [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]
        flat = [item for arg in given for item in (arg if isinstance(arg, list) else [arg])]
        return [item for item in flat if isinstance(item, Tensor)]


@cache
def describe(func: Any) -> Op:
    arguments = arguments_of(func)
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    outs = frozenset(name for position, name in writes if arguments[position].kwarg_only)
    name = func.overloadpacket.__name__.removesuffix("_")
    pure = func.overloadpacket if outs else partial(_on_copy, func) if writes else func
    return Op(
        name=name,
        pure=pure,
        pointwise=name in _UNTAGGED_POINTWISE or _is_tagged_pointwise(func, name, bool(writes)),
        collective="c10d" in func.namespace,
        moves_no_data=torch.Tag.inplace_view in func.tags,
        writes=writes,
        outs=outs,
        plainer=_PLAINER.get(func),
    )


def _is_tagged_pointwise(func: Any, name: str, writes: bool) -> bool:
    variants = [func]
    if writes and (packet := getattr(torch.ops.aten, name, None)) is not None:
        variants += [getattr(packet, overload) for overload in packet.overloads()]
    return any(torch.Tag.pointwise in variant.tags for variant in variants)


def _on_copy(func: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    return func(target.clone() if isinstance(target, Tensor) else target, *args, **kwargs)


def _glu(values: Tensor, dim: int = -1) -> Tensor:
    signal, gate = values.chunk(2, dim)
    return signal * gate.sigmoid()


def _addcmul(shift: Tensor, first: Tensor, second: Tensor, *, value: float = 1) -> Tensor:
    return shift.add(first * second, alpha=value)


def _rrelu(
    values: Tensor, _: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Any:
    return NotImplemented if training else functional.leaky_relu(values, (lower + upper) / 2)


def _dropout(values: Tensor, _: float, train: bool | None) -> Any:
    if train is not False:
        return NotImplemented
    return values.clone(), torch.ones_like(values, dtype=torch.bool)


def _masked_put(values: Tensor, indices: list[Any], filling: Tensor, adds: bool = False) -> Any:
    mask = indices[0]
    is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == values.shape
    if adds or filling.ndim or not is_mask:
        return NotImplemented
    return values.masked_fill_(mask, filling)


#: The same calls in ops that the reader can label; NotImplemented where there is no such form.
_PLAINER: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.addcmul.default: _addcmul,
    torch.ops.aten.glu.default: _glu,
    torch.ops.aten.index_put_.default: _masked_put,
    torch.ops.aten.native_dropout.default: _dropout,
    torch.ops.aten.rrelu_with_noise.default: _rrelu,
}
