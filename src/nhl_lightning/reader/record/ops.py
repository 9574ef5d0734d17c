"""The one vocabulary: each op has a kind, and is the same op on every device."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nhl_lightning._compat import dispatch

aten = torch.ops.aten


class Kind(Flag):
    #: An argument or a stored tensor.
    LEAF = auto()
    #: Any op that is not known. It costs only what passes through it.
    OPAQUE = auto()
    #: These take at most a shape from their input.
    FILL, EMPTY, NOISE = auto(), auto(), auto()
    #: These only put values in other places. A reshape keeps their row-major order.
    RESHAPE, PERMUTE, SELECT, SPREAD, JOIN = auto(), auto(), auto(), auto(), auto()
    PAD, SHUFFLE, GATHER, SCATTER, PACK = auto(), auto(), auto(), auto(), auto()
    #: These may have a weight. A comparison is a distance or a bilinear form.
    PRODUCT, CONVOLUTION, LOOKUP, RECURRENT, COMPARISON = auto(), auto(), auto(), auto(), auto()
    POINTWISE, BATCH_NORM, NORM, RESIZE = auto(), auto(), auto(), auto()
    #: These work along the axes that their `dim` names.
    REDUCTION, SOFTMAX, SCAN = auto(), auto(), auto()

    SOURCE = FILL | EMPTY | NOISE
    MOVE = RESHAPE | PERMUTE | SELECT | SPREAD | JOIN | PAD | SHUFFLE | GATHER | SCATTER


_NAMES = {
    Kind.FILL: "full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like",
    Kind.EMPTY: "empty empty_like empty_strided new_empty new_empty_strided",
    Kind.NOISE: "rand rand_like randint randn randn_like randperm",
    Kind.RESHAPE: "_reshape_alias _unsafe_view alias clone detach lift_fresh lift_fresh_copy "
    "squeeze unsqueeze view",
    Kind.PERMUTE: "permute t transpose",
    Kind.SELECT: "select slice split split_with_sizes unbind unsafe_split",
    Kind.SPREAD: "expand repeat",
    Kind.JOIN: "cat stack",
    Kind.PAD: "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
    Kind.SHUFFLE: "channel_shuffle diagonal flip pixel_shuffle pixel_unshuffle roll unfold",
    Kind.GATHER: "gather index index_select masked_select take",
    Kind.SCATTER: "index_add index_copy index_fill index_put index_reduce masked_scatter scatter "
    "scatter_add scatter_reduce",
    Kind.PRODUCT: "addmm addmv baddbmm bmm dot mm mv",
    Kind.CONVOLUTION: "_convolution convolution",
    Kind.LOOKUP: "_embedding_bag _embedding_bag_forward_only embedding",
    Kind.COMPARISON: "_cdist_forward _euclidean_dist _trilinear",
    # torch does not tag these as pointwise in every version.
    Kind.POINTWISE: "_prelu_kernel _to_copy celu elu gelu hardshrink hardsigmoid hardswish "
    "hardtanh leaky_relu log_sigmoid_forward masked_fill mish silu softplus softshrink threshold",
    Kind.BATCH_NORM: "cudnn_batch_norm miopen_batch_norm native_batch_norm",
    Kind.NORM: "native_group_norm native_layer_norm",
    Kind.REDUCTION: "all amax amin any argmax argmin linalg_vector_norm logsumexp max mean median "
    "min nansum prod std std_mean sum var var_mean",
    Kind.SOFTMAX: "_log_softmax _safe_softmax _softmax",
    Kind.SCAN: "cummax cummin cumprod cumsum logcumsumexp sort topk",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


@dataclass(frozen=True, eq=False)
class Op:
    #: Without the underscore of an in-place variant.
    name: str
    kind: Kind
    #: The op with no side effect.
    pure: Any = None
    #: The names of its arguments, where it has a schema.
    arguments: tuple[str, ...] = ()
    #: The positions of those that it writes, and the names of its `out=` arguments.
    writes: tuple[int, ...] = ()
    outs: frozenset[str] = frozenset()
    #: Whether it writes only a tensor's shape, as `squeeze_` does.
    moves_no_data: bool = False
    is_view: bool = False
    is_random: bool = False
    is_collective: bool = False
    #: Makes the same call in other ops, or returns NotImplemented.
    rewrite: Callable[..., Any] | None = None

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a call will change."""
        if self.kind is Kind.BATCH_NORM and args[5]:
            # The schema does not say that running statistics are updated in training mode.
            return [tensor for tensor in args[3:5] if tensor is not None]
        if not self.writes:
            return []
        given = [args[i] if i < len(args) else kwargs.get(self.arguments[i]) for i in self.writes]
        flat = [item for arg in given for item in (arg if isinstance(arg, list) else [arg])]
        return [item for item in flat if isinstance(item, Tensor)]


LEAF = Op("", Kind.LEAF)


@cache
def describe(func: Any) -> Op:
    """Rewrite a few known ops, write out whatever has a composite kernel, and run the rest."""
    if dispatch.is_higher_order(func):
        return Op(func.name(), Kind.OPAQUE, func, rewrite=_cond if func.name() == "cond" else None)
    arguments = dispatch.arguments_of(func)
    aliases = [argument.alias_info for argument in arguments]
    writes = tuple(i for i, alias in enumerate(aliases) if alias is not None and alias.is_write)
    outs = frozenset(arguments[i].name for i in writes if arguments[i].kwarg_only)
    name = func.overloadpacket.__name__.removesuffix("_")
    is_atens = func.namespace == "aten"
    return Op(
        name if is_atens else f"{func.namespace}::{name}",
        _kind(func, name, bool(writes)) if is_atens else Kind.OPAQUE,
        func.overloadpacket if outs else partial(_on_copies, func, writes) if writes else func,
        tuple(argument.name for argument in arguments),
        writes,
        outs,
        moves_no_data=torch.Tag.inplace_view in func.tags,
        is_view=func.is_view,
        is_random=torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name,
        is_collective="c10d" in func.namespace,
        rewrite=_REWRITES.get(func) or dispatch.composite_kernel(func),
    )


def _kind(func: Any, name: str, writes: bool) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if "pool" in name or "upsample" in name:
        return Kind.RESIZE
    variants = [func]
    if writes and (packet := getattr(aten, name, None)) is not None:
        variants += [getattr(packet, overload) for overload in packet.overloads()]
    is_pointwise = any(torch.Tag.pointwise in variant.tags for variant in variants)
    return Kind.POINTWISE if is_pointwise else Kind.OPAQUE


def _on_copies(func: Any, writes: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
    copies = (v.clone() if i in writes and isinstance(v, Tensor) else v for i, v in enumerate(args))
    return func(*copies, **kwargs)


def _cond(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if condition else if_false)(*operands)


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Its composite kernel would fold the rows only for a weight that requires a gradient.
    rows, matrix = values.reshape(-1, values.shape[-1]), weight.view(-1, weight.shape[-1]).t()
    product = rows.mm(matrix) if bias is None else torch.addmm(bias, rows, matrix)
    result: Tensor = aten._unsafe_view(product, [*values.shape[:-1], *weight.shape[:-1]])
    return result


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
    is_mask = mask is not None and mask.dtype == torch.bool
    if adds or filling.ndim or len(indices) > 1 or not is_mask:
        return NotImplemented
    for _ in range(values.ndim - mask.ndim):
        mask = mask.unsqueeze(-1)
    return values.masked_fill_(mask, filling)


_ATTENTION = aten._scaled_dot_product_attention_math
_REWRITES: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_attention_math_for_mps.default: _ATTENTION,
    aten.addcmul.default: _addcmul,
    aten.glu.default: _glu,
    aten.index_put_.default: _masked_put,
    aten.linear.default: _linear,
    aten.native_dropout.default: _dropout,
    aten.rrelu_with_noise.default: _rrelu,
}


@cache
def whole_calls() -> dict[Any, Op]:
    """Those that branch on the device, or on the lengths, before any op is seen: one node each."""
    layers = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.lstm_cell, torch.gru_cell
    kinds = dict.fromkeys(layers, Kind.RECURRENT) | dict.fromkeys(
        dispatch.packing_calls(), Kind.PACK
    )
    return {function: Op(function.__name__, kind, function) for function, kind in kinds.items()}


def check_indices(op: Op, args: tuple[Any, ...]) -> None:
    """Raise where the op would. On CUDA an index out of bounds ends the process."""
    if op.name in ("index", "index_put"):
        indices, dim = [], 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            indices += [] if index is None or is_mask else [(index, args[0].shape[dim])]
            dim += index.ndim if is_mask else 1
    elif op.kind in Kind.GATHER | Kind.SCATTER and op.arguments[1:3] == ("dim", "index"):
        indices = [(args[2], args[0].size(args[1]) if args[0].ndim else 1)]
    elif op.kind is Kind.LOOKUP or op.name == "take":
        indices = [(args[1], args[0].numel() if op.name == "take" else len(args[0]))]
    else:
        return
    for index, size in indices:
        if ((index >= size) | (index < -size)).any():
            raise IndexError(f"`{op.name}` is given an index beyond its {size} rows")
