"""A user's own loss, as a function of the outputs of their model's readout."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from nhl_lightning.functional.precision import moved
from nhl_lightning.ladder import Ladder, LadderError
from nhl_lightning.ladder.parameters import ScaledParameter
from nhl_lightning.limits.dynamics.losses import Differentiated, Loss, as_loss
from nhl_lightning.reader import read_ladder

#: Of the model's outputs and the targets.
Criterion = Callable[[Tensor, Tensor], Tensor]

_HEADS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.positive,
    partial(torch.log_softmax, dim=1),
    partial(torch.softmax, dim=1),
    torch.sigmoid,
    torch.tanh,
)
_TRIAL_ROWS = 8


@dataclass(frozen=True)
class Head:
    """What the model does after its readout."""

    function: Callable[[Tensor], Tensor]
    #: Of what it returns for each row.
    shape: tuple[int, ...]

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.function(outputs).reshape(len(outputs), *self.shape)


def head_of(module: nn.Module, ladder: Ladder, weights: Sequence[ScaledParameter]) -> Head:
    """Found on a copy in the model's own mode, with weights through which any dropout shows."""
    copy, stored = deepcopy((module, [weight.tensor for weight in weights]))
    rows, generator = ladder.probe[:_TRIAL_ROWS], torch.Generator().manual_seed(0)
    for tensor, weight, link in zip(stored, weights, ladder.links, strict=True):
        noise = torch.randn(tensor.shape, generator=generator, device="cpu")
        tensor.copy_(noise / (float(weight.scale) * math.sqrt(link.fan_in)))
    outputs = read_ladder(copy, rows).outputs.reshape(len(rows), -1)
    devices = [] if rows.is_cpu else [rows.device]
    with torch.random.fork_rng(devices, device_type=rows.device.type if devices else "cuda"):
        returned = copy(rows)
    if isinstance(returned, Tensor) and returned.numel() == outputs.numel():
        slack = max(1e-4, 8 * torch.finfo(returned.dtype).eps) * max(1, float(outputs.abs().max()))
        for head in (Head(function, tuple(returned.shape[1:])) for function in _HEADS):
            if (head(outputs) - returned).abs().max() <= slack:
                return head
    raise LadderError(
        "The model returns something other than its readout's outputs, or their softmax or "
        "sigmoid. The flow has no dropout, noise or batch statistics: remove those, and move "
        "whatever follows the readout into `loss`."
    )


def loss_of(
    loss: str | Criterion, head: Head, targets: Tensor, outputs: Tensor, dtype: torch.dtype
) -> Loss:
    """`outputs` has the readout's shape, in the solver's type; `dtype` is the model's."""
    targets = moved(targets, outputs.device)
    if isinstance(loss, str):
        return _named(loss, head, targets, outputs)
    if not callable(loss):
        raise TypeError(f"`loss` is {loss!r}. Pass a function of the outputs and the targets.")
    generator = torch.Generator().manual_seed(0)
    trial = torch.randn(outputs.shape, generator=generator, device="cpu").to(outputs)
    errors = []
    # A loss with class weights of its own takes only their type.
    for kind in dict.fromkeys([outputs.dtype, dtype]):
        for form in _forms(targets, head(trial).to(kind)):
            function = partial(_evaluated, loss, head, kind)
            try:
                is_paired = _is_paired(function, trial, form)
            except (IndexError, RuntimeError, ValueError) as error:
                errors.append(str(error))
                continue
            if is_paired:
                _refuse_a_penalty(function, trial, form)
                _warn_of_a_sum(function, trial, form)
                return Differentiated(partial(function, targets=form), outputs.shape)
    raise ValueError(
        f"`loss` does not compare outputs of shape {tuple(head(trial).shape)} row by row with "
        f"`targets` of shape {tuple(targets.shape)}{f' ({errors[0]})' if errors else ''}. Pass "
        "the function that gives one number for `loss(module(inputs), targets)`."
    )


def _named(name: str, head: Head, targets: Tensor, outputs: Tensor) -> Loss:
    rows = targets.reshape(len(targets), -1)
    if _are_labels(targets, outputs):
        rows = nn.functional.one_hot(rows[:, 0].long(), outputs.shape[1])
    if rows.shape != outputs.shape or head.function is not torch.positive:
        raise ValueError(
            f"loss={name!r} needs a model that returns its {outputs.shape[1]} outputs as they are, "
            "and a target or a class for each. Pass your own loss as a function."
        )
    return as_loss(name, rows.to(outputs), integers=False)


def _are_labels(targets: Tensor, outputs: Tensor) -> bool:
    if targets.is_floating_point() or not targets.numel() == len(outputs) < outputs.numel():
        return False
    return bool(((targets >= 0) & (targets < outputs[0].numel())).all())


def _forms(targets: Tensor, outputs: Tensor) -> Iterator[Tensor]:
    """As they were given, and then in the other shapes and types that a loss may want."""
    yield targets.to(outputs.dtype) if targets.is_floating_point() else targets
    if targets.numel() == outputs.numel():
        yield targets.to(outputs.dtype).reshape(outputs.shape)
    if _are_labels(targets, outputs):
        yield targets.flatten().long()
        yield nn.functional.one_hot(targets.flatten().long(), outputs[0].numel()).to(outputs.dtype)


def _evaluated(
    loss: Criterion, head: Head, dtype: torch.dtype, outputs: Tensor, targets: Tensor
) -> Tensor:
    return loss(head(outputs).to(dtype), targets).reshape(()).to(outputs.dtype)


def _is_paired(function: Criterion, outputs: Tensor, targets: Tensor) -> bool:
    """Whether it matters which target a row has, as it does not where shapes broadcast."""
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        leaf = outputs.clone().requires_grad_()
        own, other = (
            torch.autograd.grad(function(leaf, t), leaf)[0] for t in (targets, targets.roll(1, 0))
        )
    return targets.equal(targets.roll(1, 0)) or bool((own - other).norm() > 1e-4 * own.norm())


@torch.enable_grad()
def _refuse_a_penalty(function: Criterion, outputs: Tensor, targets: Tensor) -> None:
    if function(outputs, targets).requires_grad:
        raise LadderError(
            "`loss` depends on parameters besides the outputs, as a penalty on the weights does. "
            "Leave that term out, and give the optimizer a `weight_decay`."
        )


def _warn_of_a_sum(function: Criterion, outputs: Tensor, targets: Tensor) -> None:
    try:
        twice = function(torch.cat([outputs, outputs]), torch.cat([targets, targets]))
    except RuntimeError:
        # It holds something for each row, and so takes no other batch.
        return
    if not torch.isclose(twice, function(outputs, targets), rtol=1e-3):
        warnings.warn(
            f"`loss` grows with the number of rows, so this is the limit of steps on all "
            f"{len(outputs)} at once. For mini-batches, pass their size times the mean loss.",
            stacklevel=4,
        )
