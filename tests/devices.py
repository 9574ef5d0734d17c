"""Count the ops that would make an accelerator wait for the host."""

import warnings
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.simulated import device as simulated

_TO_HOST = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"}
_SYNCING = {
    "equal",
    "allclose",
    "nonzero",
    "unique",
    "bincount",
    "masked_select",
    "linalg_eigvalsh",
}
_NOT_DETERMINISTIC_ON_CUDA = {"histc", "cumsum", "median", "kthvalue", "put_"}


@contextmanager
def waits(device):
    """The host's waits for the second device, listed once the block has ended."""
    found, before = [], len(simulated.SYNCS)
    if device.type != "cuda":
        yield found
        found += simulated.SYNCS[before:]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [w for w in caught if "called a synchronizing" in str(w.message)]
    found += [f"{sync.filename}:{sync.lineno}" for sync in syncs]


class Syncs(TorchFunctionMode):
    """Lists the calls that read a tensor's values, other than those of `cpu()` results.

    Integers and flags count only if they were made from floats: row ids never leave the host.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.not_deterministic, self._on_host = [], [], set()
        # Held, so that their ids stay theirs.
        self._held, self._computed = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and str(getattr(args[1], "dtype", "")) == "torch.bool"
        if args and isinstance(args[0], Tensor) and id(args[0]) in self._on_host:
            self._mark(result)
        elif not any(map(self._is_computed, tree_leaves(args))):
            return result
        elif name not in _TO_HOST | _SYNCING and not masked:
            self._held.append(result)
            self._computed.update(map(id, tree_leaves(result)))
        else:
            self.calls.append((name, args[0].numel()))
            result = self._mark(result.clone()) if name == "cpu" else result
        if name in _NOT_DETERMINISTIC_ON_CUDA:
            self.not_deterministic.append(name)
        return result

    def _is_computed(self, value):
        is_tensor = isinstance(value, Tensor)
        return is_tensor and (value.is_floating_point() or id(value) in self._computed)

    def _mark(self, result):
        self._held.append(result)
        self._on_host.update(map(id, result if isinstance(result, tuple) else [result]))
        return result
