"""The model that a tracker reads, and what is known about how it is trained."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from nhl_lightning._compat.modules import plain_name
from nhl_lightning.probe.modules import Model
from nhl_lightning.probe.probe import Probe
from nhl_lightning.rates.effective import Groups
from nhl_lightning.reader import Extras, Reading, read
from nhl_lightning.tracker import paths

#: Set while any tracker runs a model, so that no monitor takes that for training.
IS_PROBING = ContextVar("is_probing", default=False)


class Training(NamedTuple):
    """How the first step treated a LightningModule's weights, by their names."""

    #: Those that the loss trained. None where that is not known.
    trained: list[str] | None = None
    #: The matrices that required no gradients. None where that is not known.
    frozen: list[str] | None = None

    @classmethod
    def of(cls, root: nn.Module, trained: list[str]) -> "Training":
        named = named_parameters(root)
        frozen = [name for name, p in named.items() if p.ndim > 1 and not p.requires_grad]
        # A sharded model's weights may go by other names than its stand-in's.
        return cls(trained if trained and named.keys() >= set(trained) else None, frozen)


@dataclass(frozen=True)
class Subject:
    model: Model
    #: The LightningModule that holds it, if there is one.
    root: nn.Module | None = None
    #: The weights that are being trained, where that is known.
    trained: Collection[Tensor] | None = None
    groups: Groups = field(default_factory=dict)
    #: The matrices that have been frozen or thawed since the start.
    toggled: Collection[Tensor] = ()

    @classmethod
    def within(
        cls, root: nn.Module, path: str, training: Training, groups: dict[str, Any] | None = None
    ) -> "Subject":
        """The submodule or method `path`. `groups` goes by the parameters' names."""
        named, (trained, frozen) = named_parameters(root), training
        matrices = {name: p for name, p in named.items() if p.ndim > 1 and frozen is not None}
        return cls(
            paths.resolve(root, path),
            root,
            None if trained is None else {named[name] for name in trained if name in named},
            {named[name]: group for name, group in (groups or {}).items() if name in named},
            [p for name, p in matrices.items() if p.requires_grad == (name in (frozen or ()))],
        )

    def trains(self, tensor: Tensor) -> bool:
        return tensor.requires_grad if self.trained is None else tensor in self.trained

    def read(self, probe: Probe, extras: Extras) -> Reading:
        with ExitStack() as stack:
            stack.callback(IS_PROBING.reset, IS_PROBING.set(True))
            # Frozen layers in front of a chain have no numbers, so thawing would renumber the rest.
            for weight in self.toggled:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(not weight.requires_grad)
            if self.root is not None:
                stack.enter_context(paths.muted(self.root))
            # A hook may stash values anywhere on the LightningModule.
            around = [] if self.root is None else list(self.root.modules())
            return read(self.model, probe, extras, trained=self.trained, around=around)


def named_parameters(root: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in root.named_parameters()}


def groups_of(optimizers: Iterable[Any]) -> Groups:
    """Lightning's and Fabric's wrappers are taken off."""
    return {
        parameter: (optimizer, group)
        for optimizer in (getattr(item, "optimizer", item) for item in optimizers)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    }
