"""Check the arguments that a `Tracker` and a monitor share."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch import Tensor

from nhl_lightning.functional.inputs import as_tensor
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.call import MAX_ROWS, Call
from nhl_lightning.probe.probe import not_finite, not_finite_error
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.targets import IGNORED

#: For all kept kernels together, over as many steps with pictures as a run of 10⁶ steps has.
_MOST_KERNEL_BYTES, _PICTURE_STEPS = 2e9, 20


class WrongArgumentError(LadderError):
    """An argument does not fit the model. It ends a monitor's fit even without `strict`."""


def check_kernels(request: Request, rows: Iterable[int]) -> None:
    """Refuse to keep more than fits, from the rows of each layer that is reported."""
    size = 4 * sum(count**2 for count in rows)
    if request.keeps_kernels and size * _PICTURE_STEPS > _MOST_KERNEL_BYTES:
        raise WrongArgumentError(
            f"`keep_kernels=True` would keep {size / 1e6:.0f} MB at each step with pictures, and "
            f"the limit is {_MOST_KERNEL_BYTES / _PICTURE_STEPS / 1e6:.0f} MB. Use a smaller "
            "probe, or choose fewer `layers`."
        )


def check_name(name: str) -> None:
    if not (isinstance(name, str) and name.strip()):
        raise ValueError(f"`name` is {name!r}. Pass the text that tags should start with.")


def check_probe_size(size: int | None) -> None:
    if size is not None and not (isinstance(size, Integral) and 1 <= size <= MAX_ROWS):
        raise ValueError(f"`probe_size` is {size!r}. Pass from 1 to {MAX_ROWS} rows.")


def checked_targets(targets: Any, call: Call, name: str = "the probe") -> Tensor | None:
    """A copy of a user's targets, which must list the call's samples or their positions."""
    if targets is None:
        return None
    values = call.samples_first(as_tensor(targets, "targets").detach())
    rows = len(values) if values.ndim else 0
    by_position = (call.samples * tensor.shape[1] for tensor in call.tensors if tensor.ndim > 1)
    if rows != call.samples and rows not in by_position:
        raise ValueError(
            f"The inputs of {name} have {call.samples} rows but its targets have {rows}. "
            "Pass both from the same batch."
        )
    if not_finite(values):
        raise not_finite_error("targets")
    return values.clone()


def with_ignored(targets: Tensor | None, ignore_index: int | None) -> Tensor | None:
    """Class labels in which a loss's `ignore_index` has become the package's own."""
    if targets is None or targets.is_floating_point() or ignore_index in (None, IGNORED):
        return targets
    return targets.long().masked_fill(targets.long() == ignore_index, IGNORED)


def arguments_of(request: Request) -> dict[str, Any]:
    """As builtins, for a checkpoint."""
    return {
        "quantities": list(request.quantities),
        "p": float(request.p),
        "layers": request.layers and list(request.layers),
        "bias_lr": None if request.bias_lr is None else float(request.bias_lr),
    }
