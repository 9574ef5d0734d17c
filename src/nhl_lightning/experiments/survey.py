"""Each matrix of a LightningModule in one run: its role, its rate, and how far it really moved."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nhl_lightning._compat.trainer import Callback
from nhl_lightning.functional.precision import widened
from nhl_lightning.ladder import LadderError
from nhl_lightning.probe.modules import is_matrix
from nhl_lightning.rates.layout import Layout
from nhl_lightning.rates.optimizers import adjustment, kind_of, nominal_lr
from nhl_lightning.rates.plan import plan
from nhl_lightning.rates.rules import Role
from nhl_lightning.rates.transfer import obstacle, rms
from nhl_lightning.tracker.subject import groups_of, named_parameters


class Matrix(NamedTuple):
    #: Its name in the LightningModule.
    parameter: str
    role: Role
    #: The root mean square of its entries at the start, and of their change in the first step
    #: that moved them and in the whole run.
    start: float
    first_change: float
    change: float
    #: Its optimizer's kind and rate: None and NaN if the kind is not known, and both None in none.
    optimizer: str | None = None
    lr: float | None = None
    decays: bool = False
    #: Whether it is an embedding in its use as the readout, or the last layer of a branch.
    is_tied: bool = False
    ends_branch: bool = False


@dataclass(frozen=True)
class Survey:
    #: By the name that a ladder gives its layer.
    layers: dict[str, Matrix]
    #: The trained embeddings and learned positions, by their own names.
    tables: dict[str, Matrix]
    #: The trained matrices that have no role in the watched module.
    unchecked: list[str]
    #: Why the model has no rules against the smallest, and why its optimizers cannot follow them.
    refusal: str | None
    obstacle: str | None
    #: The different settings among the optimizers' groups.
    settings: frozenset[tuple[Any, ...]]


class Motion(Callback):
    """Keeps the model and its groups as they were at the start, and follows the matrices."""

    def on_train_start(self, trainer: Any, model: nn.Module) -> None:
        self._start: dict[str, Tensor] = {}
        self.on_before_backward(trainer, model)
        self._groups = {p: (o, dict(g)) for p, (o, g) in groups_of(trainer.optimizers).items()}
        self._first = dict.fromkeys(self._groups, 0.0)

    def on_before_backward(self, trainer: Any, model: nn.Module, *_: Any) -> None:
        """Lazy layers have their starting values only after the first forward pass."""
        for name, tensor in _stored(model).items():
            if name not in self._start and not is_lazy(tensor):
                self._start[name] = tensor.detach().clone()

    def on_train_batch_end(self, trainer: Any, model: nn.Module, *_: Any) -> None:
        for name, parameter in model.named_parameters():
            if self._first.get(parameter) == 0:
                self._first[parameter] = _change(parameter, self._start[name])

    def rewind(self, model: nn.Module) -> None:
        """Put the start back, since a model that has diverged cannot be read."""
        self._last: dict[Tensor, float] = {
            p: _change(p, self._start[name]) for name, p in model.named_parameters()
        }
        with torch.no_grad():
            for name, tensor in _stored(model).items():
                if name in self._start and tensor.shape == self._start[name].shape:
                    tensor.copy_(self._start[name])

    def survey(self, model: nn.Module, layout: Layout, base: Layout) -> Survey:
        """After `rewind`. `base` is the layout of the smallest model."""
        try:
            changes, refusal = plan(layout, base), None
        except LadderError as error:
            changes, refusal = {}, str(error)
        heads, layers, tables, unchecked = layout.tied_heads, {}, {}, []
        for name, parameter in named_parameters(model).items():
            is_trained = is_matrix(parameter) and parameter in self._groups
            if parameter not in layout.roles:
                unchecked += [name] * is_trained
                continue
            matrix = self._matrix(name, parameter, layout.roles[parameter])
            if (change := changes.get(parameter)) is not None and change.role.depth != 1:
                matrix = matrix._replace(role=change.role, ends_branch=change.ends_branch)
            if parameter in layout.uses.tables and is_trained:
                tables[name] = matrix
            if parameter in heads:
                matrix = matrix._replace(role=_role_as_readout(parameter, layout), is_tied=True)
            if parameter in heads or parameter not in layout.uses.tables:
                layers[layout.modules.layer_name([parameter])] = matrix
        groups = [self._groups[p] for p in layout.roles if p in self._groups]
        return Survey(
            layers,
            tables,
            unchecked,
            refusal,
            next(filter(None, (obstacle(*held) for held in groups)), None),
            frozenset((nominal_lr(g), g.get("weight_decay"), g.get("eps")) for _, g in groups),
        )

    def _matrix(self, name: str, parameter: Tensor, role: Role) -> Matrix:
        changes = self._first.get(parameter, 0.0), self._last[parameter]
        matrix = Matrix(name, role, rms(parameter), *changes)
        if parameter not in self._groups:
            return matrix
        optimizer, group = self._groups[parameter]
        kind = kind_of(optimizer, group)
        lr = nominal_lr(group) * adjustment(kind, group, parameter) if kind else math.nan
        return matrix._replace(optimizer=kind, lr=lr, decays=bool(group.get("weight_decay")))


def _role_as_readout(table: Tensor, layout: Layout) -> Role:
    """The gain before a tied head counts towards its scale, since the 1/width may be in there."""
    head = layout.tied_heads[table]
    gains = (
        rms(gain) * abs(scale) * math.sqrt(layout.roles[gain].fan_in)
        for gain, scale in head.gains.items()
        if gain in layout.roles
    )
    return Role(head.fan_in, 1, abs(head.scale) * next(gains, 1.0))


def _change(parameter: Tensor, start: Tensor) -> float:
    """Without the part along the start, which is where weight decay acts."""
    before = widened(start).to(parameter.device)
    change = widened(parameter.detach()) - before
    along = (change * before).sum() / before.square().sum()
    return rms(change - along.nan_to_num(0.0) * before)


def _stored(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))
