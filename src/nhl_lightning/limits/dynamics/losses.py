"""Each loss with its targets, and its first two derivatives in the outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.functional import vhp
from torch.nn import functional

from nhl_lightning.limits.memory import MEMORY_LIMIT, require_memory

Outputs = Float[Tensor, "rows outputs"]

_MOST_CLASSES = 1000


class Loss(ABC):
    """A loss summed over outputs and averaged over rows."""

    #: Of the outputs.
    shape: torch.Size

    @abstractmethod
    def value(self, outputs: Outputs) -> Float[Tensor, ""]: ...

    @abstractmethod
    def residuals(self, outputs: Outputs) -> Outputs:
        """ζ, the derivative of each row's loss."""

    @abstractmethod
    def curvature_root(self, outputs: Outputs) -> Float[Tensor, "rows outputs outputs"]:
        """S, with S Sᵀ the Hessian of each row's loss."""


class Differentiated(Loss):
    """Any function of the outputs, with its derivatives by autograd."""

    def __init__(self, function: Callable[[Outputs], Tensor], shape: torch.Size) -> None:
        self._function, self.shape = function, shape

    def value(self, outputs: Outputs) -> Float[Tensor, ""]:
        return self._function(outputs)

    def residuals(self, outputs: Outputs) -> Outputs:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = outputs.clone().requires_grad_()
            return torch.autograd.grad(self._function(leaf), leaf)[0] * len(outputs)

    def curvature_root(self, outputs: Outputs) -> Float[Tensor, "rows outputs outputs"]:
        with torch.inference_mode(False):
            point, units = outputs.clone(), outputs.new_ones(self.shape[1]).diag()
            columns = [vhp(self._function, point, unit.expand_as(point))[1] for unit in units]
        values, vectors = torch.linalg.eigh(torch.stack(columns, dim=1) * len(outputs))
        root: Tensor = vectors * values.clamp_min(0).sqrt()[:, None]
        return root


class _Named(Loss):
    def __init__(self, targets: Outputs) -> None:
        self.targets, self.shape = targets, targets.shape


class Squared(_Named):
    def value(self, outputs: Outputs) -> Float[Tensor, ""]:
        return self.residuals(outputs).square().sum(1).mean() / 2

    def residuals(self, outputs: Outputs) -> Outputs:
        return outputs - self.targets

    def curvature_root(self, outputs: Outputs) -> Float[Tensor, "rows outputs outputs"]:
        return torch.ones_like(outputs).diag_embed()


class Logistic(_Named):
    def value(self, outputs: Outputs) -> Float[Tensor, ""]:
        total = functional.binary_cross_entropy_with_logits(outputs, self.targets, reduction="sum")
        return total / len(outputs)

    def residuals(self, outputs: Outputs) -> Outputs:
        return outputs.sigmoid() - self.targets

    def curvature_root(self, outputs: Outputs) -> Float[Tensor, "rows outputs outputs"]:
        return (outputs.sigmoid() * (-outputs).sigmoid()).sqrt().diag_embed()


class CrossEntropy(_Named):
    def value(self, outputs: Outputs) -> Float[Tensor, ""]:
        return functional.cross_entropy(outputs, self.targets)

    def residuals(self, outputs: Outputs) -> Outputs:
        return outputs.softmax(1) - self.targets

    def curvature_root(self, outputs: Outputs) -> Float[Tensor, "rows outputs outputs"]:
        chances = outputs.softmax(1)
        return chances.sqrt().diag_embed() - chances[:, :, None] * chances.sqrt()[:, None]


def as_loss(
    name: str, targets: Outputs, *, integers: bool, memory_limit: float = MEMORY_LIMIT
) -> Loss:
    """Look up a loss in any letter case, and check that the targets suit it.

    Under "mse", one column of integers holds classes, unless some are negative, as labels ±1 are.
    """
    match str(name).lower():
        case "mse" if integers and targets.shape[1] == 1 and targets.min() >= 0:
            return Squared(_one_hot(_few_classes(targets), memory_limit))
        case "mse":
            return Squared(targets)
        case "logistic":
            return Logistic(_as_chances(targets))
        case "cross_entropy" if targets.shape[1] == 1:
            return CrossEntropy(_one_hot(targets, memory_limit))
        case "cross_entropy":
            return CrossEntropy(_summing(targets))
    raise ValueError(f"Unknown loss {name!r}. Pass 'mse', 'logistic' or 'cross_entropy'.")


def _few_classes(labels: Float[Tensor, "rows 1"]) -> Float[Tensor, "rows 1"]:
    if not 1 <= labels.max() < _MOST_CLASSES:
        raise ValueError(
            f"`targets` are integers up to {labels.max():g}. Integers stand for classes, of which "
            f"there may be 2 to {_MOST_CLASSES}. Pass floats to regress on the values."
        )
    return labels


def _as_chances(targets: Outputs) -> Outputs:
    if (targets.abs() == 1).all():
        return (targets + 1) / 2
    if targets.min() < 0 or targets.max() > 1:
        raise ValueError(
            f"`targets` run from {targets.min():g} to {targets.max():g}, but the logistic loss "
            "takes labels 0 and 1, labels -1 and 1, or probabilities. For more classes, pass "
            "loss='cross_entropy'."
        )
    return targets


def _one_hot(labels: Float[Tensor, "rows 1"], memory_limit: float) -> Outputs:
    if labels.min() < 0 or labels.max() < 1 or (labels != labels.round()).any():
        raise ValueError(
            f"`targets` run from {labels.min():g} to {labels.max():g}, but cross-entropy takes "
            "whole class numbers from 0, with at least two classes. Renumber them, or pass one "
            "column of probabilities for each class."
        )
    classes = float(labels.max()) + 1
    # Each class is an output, which takes at least one more particle in the last layer.
    request = f"An output for each of {classes:g} class numbers"
    require_memory(
        8 * classes * (classes + len(labels)), memory_limit, request, "Renumber them from 0"
    )
    return functional.one_hot(labels[:, 0].long()).to(labels.dtype)


def _summing(chances: Outputs) -> Outputs:
    totals = chances.sum(1, keepdim=True)
    # Loose enough for probabilities that were stored in half precision.
    if chances.min() < 0 or (totals - 1).abs().max() > 1e-2:
        raise ValueError(
            f"The rows of `targets` sum to between {totals.min():g} and {totals.max():g}, with "
            f"least entry {chances.min():g}. Cross-entropy takes class numbers or probabilities."
        )
    return chances / totals
