"""Get a whole model ready to be measured, or refuse it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from nhl_lightning._compat.modules import is_sharded
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.guard import undisturbed
from nhl_lightning.probe.modules import Model, Modules


@contextmanager
def guarded(model: Model, call: Call, around: Sequence[nn.Module] = ()) -> Iterator[Modules]:
    """The model's modules, ready to be recorded, and as they were afterwards."""
    if not callable(model):
        raise TypeError(f"`module` is a {type(model).__name__}. Pass a module or a function.")
    modules = Modules(model)
    if modules.has_lazy_layers:
        raise LadderError("The model has lazy layers with no weights yet. Call it once first.")
    if any(map(is_sharded, modules.all)):
        raise LadderError("The model is sharded. Read it before sharding, or use NHLMonitor.")
    devices = {tensor.device for tensor in (*modules.tensors, *call.tensors)}
    with undisturbed(list(dict.fromkeys([*modules.all, *around])), devices):
        modules.stop_observers()
        yield modules
