"""The optimizers whose scaling is known, and what their groups hold."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

#: Each class's name, by kind. AdamW is a subclass of Adam in newer torch, and older has no Muon.
OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW", "adam": "Adam", "muon": "Muon"}

#: The keys under which a group remembers the optimizer and the rate that it was built for, and
#: whether its decay is 0 only because it was given none.
BUILT_FOR, BUILT_LR, NO_DECAY = "mean_field_optimizer", "mean_field_lr", "mean_field_no_decay"
#: The key under which a group keeps the rate that `transfer_rates_` gave it.
TRANSFERRED_LR = "transferred_lr"


def family_of(optimizer: Optimizer) -> str | None:
    """The kind of the class that an optimizer has or extends."""
    classes = {kind: getattr(torch.optim, name, ()) for kind, name in OPTIMIZERS.items()}
    return next((kind for kind, known in classes.items() if isinstance(optimizer, known)), None)


def kind_of(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    """The key in `OPTIMIZERS`; None for any other, such as a subclass with a step of its own."""
    if (kind := family_of(optimizer)) is None:
        return None
    known = getattr(torch.optim, OPTIMIZERS[kind])
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(known.step):
        return None
    return "adamw" if kind == "adam" and group.get("decoupled_weight_decay") else kind


def nominal_lr(group: dict[str, Any]) -> float:
    """A group's rate before any warm-up or decay."""
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def could_halve(optimizer: Optimizer, group: dict[str, Any], steps: int) -> bool:
    """Whether a group's weight decay could have done much to halve a weight in so many steps."""
    decay = float(group.get("weight_decay", 0))
    if kind_of(optimizer, group) not in ("adamw", "muon"):
        # Momentum or normalising multiplies a decay that is added to the gradient.
        return decay > 0
    return decay * max(nominal_lr(group), float(optimizer.defaults["lr"])) * steps >= 0.1


def adjustment(kind: str, group: dict[str, Any], tensor: Tensor) -> float:
    """The factor that an optimizer itself puts on a tensor's rate, as Muon does by its shape."""
    if kind != "muon":
        return 1.0
    rows, columns = tensor.shape
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
