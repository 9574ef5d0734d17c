"""Carry a run that was tuned on a small model over to a wider or deeper one."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nhl_lightning._compat.modules import without_process_wrappers
from nhl_lightning.functional.precision import widened
from nhl_lightning.probe.modules import Model, Modules, is_matrix
from nhl_lightning.rates.layout import Layout, read_layout
from nhl_lightning.rates.optimizers import BUILT_FOR, TRANSFERRED_LR, kind_of
from nhl_lightning.rates.plan import Change, plan

Group = dict[str, Any]


def transfer_init_(module: Model, inputs: Any, *, base: Model) -> None:
    """Rescale a new model's parameters in place, so that it starts as the tuned `base` does.

    `base` is a new, untrained model of the size that was tuned, and is only read. `inputs` is a
    small batch that both accept. Each parameter gets the root mean square of its counterpart,
    times a factor for the width and the depth. At the base's own size nothing changes. Call this
    before any trained weights are loaded, and `transfer_rates_` on the optimizer.

    >>> def mlp(width):
    ...     return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 2))
    >>> model, base = mlp(400), mlp(100)
    >>> transfer_init_(model, torch.randn(4, 3), base=base)
    >>> rms = [net[2].weight.square().mean().sqrt().item() for net in (model, base)]
    >>> round(rms[0] / rms[1], 4)
    0.25
    """
    changes = plan(_layout(module, inputs, "module"), _layout(base, inputs, "base")).values()
    if all(change.role == change.base_role for change in changes):
        return
    # All are found before any is applied, so that a refusal leaves the model as it was.
    factors = {change.tensor: _start_factor(change) for change in changes}
    with torch.no_grad():
        for tensor, factor in factors.items():
            tensor.mul_(factor)


def transfer_rates_(
    optimizers: Optimizer | Iterable[Optimizer], module: Model, inputs: Any, *, base: Model
) -> None:
    """Rescale, in place, optimizers that were built for `module` with the settings of `base`.

    Pass all of the model's optimizers at once, before a scheduler gets them: each is an SGD, Adam,
    AdamW or Muon. Their groups are split, and each part gets its own rate, eps and weight decay.
    At the base's own size these keep their values. `inputs` and `base` are those of
    `transfer_init_`.

    >>> def mlp(width):
    ...     return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 2, bias=False))
    >>> model = mlp(400)
    >>> optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    >>> transfer_rates_(optimizer, model, torch.randn(4, 3), base=mlp(100))
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.01, 0.0025]
    """
    given = _unwrapped(optimizers)
    layout = _layout(module, inputs, "module")
    changes, names = plan(layout, _layout(base, inputs, "base")), layout.modules.tensors
    held = {p: group for o in given for group in o.param_groups for p in group["params"]}
    if not held.keys() & names.keys():
        raise ValueError(
            "The optimizer holds no parameter of `module`. Build it for the model that is to be "
            "trained, and not for `base`."
        )
    parts = [[part for g in o.param_groups for part in _split(o, g, changes)] for o in given]
    for optimizer, groups in zip(given, parts, strict=True):
        optimizer.param_groups[:] = groups
    _warn_of_the_rest(held, names)


def obstacle(optimizer: Optimizer, group: Group) -> str | None:
    """Why a group's settings cannot be carried to another size."""
    kind = kind_of(optimizer, group)
    if TRANSFERRED_LR in group:
        return "These rates were transferred already. Call `transfer_rates_` once."
    if BUILT_FOR in group:
        return (
            "The groups of `mean_field_param_groups` follow the width already. Use them alone, or "
            "build the optimizer from the model's parameters."
        )
    if kind is None:
        return (
            f"How {type(optimizer).__name__} scales is not known. Tune the base with torch's SGD, "
            "Adam, AdamW or Muon."
        )
    if kind == "adam" and group["weight_decay"]:
        return (
            "Adam adds its decay to the gradient, so no one decay suits two sizes. "
            "Tune the base with AdamW."
        )
    return None


def rms(tensor: Tensor) -> float:
    return float(widened(tensor.detach()).square().mean().sqrt())


def _layout(module: Model, inputs: Any, name: str) -> Layout:
    if isinstance(module, type) or not (tensors := Modules(module).tensors):
        raise TypeError(f"`{name}` is {module!r}, which holds no parameters. Pass a model.")
    with ExitStack() as stack:
        # A learned number is no constant of the forward pass, and will differ on a resume.
        for number in (t for t in tensors if isinstance(t, nn.Parameter) and t.shape.numel() == 1):
            stack.callback(setattr, number, "data", number.data)
            number.data = torch.ones_like(number)
        return read_layout(without_process_wrappers(module), inputs)


def _start_factor(change: Change) -> float:
    ours, theirs = change.tensor.detach(), change.base.detach()
    flat = [bool(tensor.min() == tensor.max()) for tensor in (ours, theirs)]
    # Gains and biases start at one value, which training does not keep.
    differs = flat[0] != flat[1] and min(ours.numel(), theirs.numel()) > 1
    if differs or change.base.grad is not None:
        trained = "`module`" if differs and flat[1] else "`base`"
        raise ValueError(
            f"{trained} seems to have been trained. `transfer_init_` compares starting values, so "
            "pass two new models."
        )
    size, base_size = rms(ours), rms(theirs)
    if not math.isfinite(size + base_size):
        raise ValueError("Some weights are not finite. Initialise both models first.")
    return change.start * base_size / size if size else 1.0


def _unwrapped(optimizers: Any) -> list[Optimizer]:
    """Without Lightning's and Fabric's wrappers."""
    listed = optimizers if isinstance(optimizers, Iterable) else [optimizers]
    found: list[Any] = [getattr(item, "optimizer", item) for item in listed]
    if not found or not all(isinstance(item, Optimizer) for item in found):
        raise TypeError(
            f"`optimizers` is a {type(optimizers).__name__} that holds something other than "
            "optimizers. Pass one optimizer, or a list of them."
        )
    return list(dict.fromkeys(found))


def _split(optimizer: Optimizer, group: Group, changes: dict[Tensor, Change]) -> Iterator[Group]:
    if not any(tensor in changes for tensor in group["params"]):
        yield group
        return
    if text := obstacle(optimizer, group):
        raise ValueError(text)
    if "initial_lr" in group:
        raise ValueError(
            "A scheduler has this optimizer, and would put back its old rates. "
            "Call `transfer_rates_` before you make the scheduler."
        )
    kind = kind_of(optimizer, group) or ""
    members: dict[tuple[float, float] | None, list[int]] = defaultdict(list)
    for index, tensor in enumerate(group["params"]):
        factors = None
        if (change := changes.get(tensor)) is not None:
            eps = change.eps if kind in ("adam", "adamw") else 1.0
            # Rounded, so that factors that differ in their last bit share a group.
            factors = float(f"{change.lr(kind, group):.14g}"), float(f"{eps:.14g}")
        members[factors].append(index)
    for factors, indices in members.items():
        listed = {"params", "param_names"} & group.keys()
        part = group | {key: [group[key][index] for index in indices] for key in listed}
        if factors is not None:
            rate, eps = factors
            part |= {"lr": group["lr"] * rate, "weight_decay": group["weight_decay"] / rate}
            part |= {"eps": group["eps"] * eps} if "eps" in group else {}
            part[TRANSFERRED_LR] = float(group["lr"] * rate)
        yield part


def _warn_of_the_rest(held: dict[Tensor, Group], names: dict[Tensor, str]) -> None:
    if left := [name for t, name in names.items() if t.requires_grad and t not in held]:
        warnings.warn(
            f"transfer_rates_: in none of these optimizers, so not rescaled: {', '.join(left)}. "
            "Pass all of the model's optimizers in one call, and freeze what is not to be trained.",
            stacklevel=3,
        )
    foreign = [t for t, group in held.items() if t not in names and TRANSFERRED_LR not in group]
    if shapes := [str(tuple(t.shape)) for t in foreign if t.requires_grad and is_matrix(t)]:
        warnings.warn(
            "transfer_rates_: the optimizers also train matrices outside `module`, which keep "
            f"their rates: {', '.join(shapes)}. If they grew too, pass a module that calls them.",
            stacklevel=3,
        )
