"""A second torch device with no hardware: host memory under another label, and the CPU's kernels.

As on CUDA, mixing devices raises, `.numpy()` raises, the device has a generator of its own, and
matrix products are rounded while TF32 is on. `SYNCS` lists the ops at which CUDA would make the
host wait. Nothing here shows how CUDA's own kernels, streams, memory or speed behave.

`install` changes torch for the life of the process.
"""

import ctypes
import importlib
import warnings
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import from_dlpack, to_dlpack

NAME = "sim"
SYNCS = []

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_GENERATOR = torch.Generator()
#: A library's kernels last as long as it does.
_LIBRARIES = []

_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKING_CPU_SCALARS = ("where", "masked_fill", "fill_", "_foreach", "floor_div")
_METADATA_ONLY = {
    *("view", "as_strided", "_reshape_alias", "unfold"),
    *("view_as_real", "view_as_complex", "set_", "is_set_to"),
}
_WITHOUT_A_CPU_KERNEL = {"_fused_rms_norm", "copy_", "convolution", "convolution_backward"}


def obstacle():
    """Why this torch cannot host the device, or None."""
    registration = importlib.import_module("torch.utils.backend_registration")
    if not hasattr(registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot define a device in Python"
    return None


def install(*, float64=True):
    """Returns the device. Without `float64` it refuses that type, as MPS does."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME, _backend())
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _ops():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, partial(_kernel, op, float64), "PrivateUse1")
        library.impl("_thnn_fused_gru_cell", _fused_gru_cell, "PrivateUse1")
        library.impl("_thnn_fused_lstm_cell", _fused_lstm_cell, "PrivateUse1")
    torch.Generator = _HostGenerator("Generator", (), {})
    torch.autograd.set_multithreading_enabled(False)
    _teach_storages()
    return torch.device(NAME, 0)


def _backend():
    return SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=_GENERATOR.manual_seed,
        get_rng_state=lambda device=None: _GENERATOR.get_state(),
        set_rng_state=lambda state, device=None: _GENERATOR.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )


def _ops():
    """Those that torch does not build out of others."""
    for full in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full.partition("::")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full)
        is_primitive = has("CPU") or name in _WITHOUT_A_CPU_KERNEL
        if namespace == "aten" and is_primitive and not has("CompositeImplicitAutograd"):
            yield name


def _fused_gru_cell(from_input, from_state, state, input_bias, state_bias):
    """torch calls the fused cells on every device but the CPU, which has no kernel for them."""
    a, b = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    return (1 - keep) * (a[2] + reset * b[2]).tanh() + keep * state, state.repeat(1, 5)


def _fused_lstm_cell(from_input, from_state, cell, input_bias, state_bias):
    gates = from_input + input_bias + from_state + state_bias
    enter, keep, new, leave = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _kernel(op, float64, /, *args, **kwargs):
    name = op.overloadpacket.__name__
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if name in _METADATA_ONLY:
            return op.redispatch(_CPU, *args, **kwargs)
        if name == "resize_":
            return _reshaped(args[0], _to_host(args[0]).clone().resize_(*args[1:], **kwargs))
        _check_devices(op, name, args, kwargs)
        result = _on_the_host(op, name, args, kwargs)
    if not float64 and any(_is_ours(t) and t.dtype == torch.float64 for t in tree_leaves(result)):
        raise TypeError(f"The simulated device has no float64 ({op})")
    return result


def _check_devices(op, name, args, kwargs):
    """Refuse what CUDA refuses, and note where it would wait."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    strangers = [tensor for tensor in tensors if not _is_ours(tensor)]
    if name == "copy_":
        SYNCS.extend(
            ["copy to the host" if _is_ours(args[1]) else "copy to the device"] * len(strangers)
        )
        return
    if name in _INDEXING and _is_ours(args[0]):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not _is_ours(index) for index in indices):
            SYNCS.append("index by a mask or a host tensor")
        strangers = [t for t in strangers if t.ndim and not any(t is index for index in indices)]
    elif torch.Tag.pointwise in op.tags or name.startswith(_TAKING_CPU_SCALARS):
        strangers = [t for t in strangers if t.ndim or (t is args[0] and name.endswith("_"))]
    if strangers:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu ({op})"
        )
    if name in _WAITING:
        SYNCS.append(name)


def _on_the_host(op, name, args, kwargs):
    given = {}

    def down(value):
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        host = _to_host(value) if _is_ours(value) else value
        given[id(host)] = host, value
        return host

    def up(host):
        if not isinstance(host, torch.Tensor):
            return host
        return _reshaped(given[id(host)][1], host) if id(host) in given else _to_device(host)

    args, kwargs = tree_map(down, (args, kwargs))
    if name.startswith(("bitwise", "remainder", "fmod")) and op._overloadname == "Tensor":
        # On the way to Python, a number that was wrapped in a tensor is unwrapped.
        args = [torch.as_tensor(value) for value in args]
    if name in ("mm", "addmm", "bmm") and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = [*args[:-2], *map(_in_tf32, args[-2:])]
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return tree_map(up, op(*args, **kwargs))
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(_GENERATOR.get_state())
    try:
        return tree_map(up, op(*args, **kwargs))
    finally:
        _GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)


def _in_tf32(values):
    """Keep ten bits of mantissa."""
    if values.dtype != torch.float32:
        return values
    return ((values.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _to_device(host):
    """The same memory, relabelled by editing the device in a DLPack capsule."""
    if not host.untyped_storage().nbytes():
        host = host.new_empty(1).as_strided(host.shape, host.stride(), 0)
    capsule = to_dlpack(host.new_empty(0).set_(host.untyped_storage()))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = _DLPACK_EXTENSION_DEVICE, 0
    tensor = from_dlpack(capsule)
    return _viewing(tensor, tensor.untyped_storage(), host)


def _to_host(tensor):
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    own, cpu = tensor.untyped_storage(), torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), cpu, own.nbytes())
    return _viewing(torch.empty(0, dtype=tensor.dtype, device=cpu), storage, tensor)


def _reshaped(tensor, host):
    """`tensor`, which takes over the memory of `host` if an op has resized that."""
    if tensor.shape == host.shape:
        return tensor
    return _viewing(tensor, _to_device(host).untyped_storage(), host)


def _viewing(tensor, storage, like):
    op = aten.set_.source_Storage_storage_offset
    return op.redispatch(_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())


class _HostGenerator(type):
    """Makes `torch.Generator(device)` a CPU generator, which the CPU's kernels need."""

    def __call__(cls, device="cpu"):
        return type(_GENERATOR)()

    def __instancecheck__(cls, value):
        return isinstance(value, type(_GENERATOR))


def _teach_storages():
    """For `torch.save`, `torch.load` and `deepcopy`."""
    clone = torch.UntypedStorage.clone

    def restored(storage, location):
        if not location.startswith(NAME):
            return None
        return _to_device(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()

    def on_the_host(storage):
        if storage.device.type == "cpu":
            return storage
        host = torch.UntypedStorage(storage.nbytes())
        ctypes.memmove(host.data_ptr(), storage.data_ptr(), storage.nbytes())
        return host

    def cloned(storage):
        if storage.device.type == NAME:
            return restored(on_the_host(storage), NAME)
        return clone(storage)

    torch.serialization.register_package(0, lambda storage: None, restored)
    torch.UntypedStorage.cpu, torch.UntypedStorage.clone = on_the_host, cloned
