"""The model that a run reads, and what is known about how it is trained."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from nhl_lightning._compat.modules import plain_name
from nhl_lightning.probe.call import Call
from nhl_lightning.probe.modules import Model, Modules, is_matrix
from nhl_lightning.probe.probe import Probe
from nhl_lightning.rates.effective import Groups
from nhl_lightning.reader import Extras, Reading, laid_out, read
from nhl_lightning.tracker import paths
from nhl_lightning.tracker.weights import StartingWeights

#: Set while any run calls a model, so that no monitor takes that for training.
IS_PROBING = ContextVar("is_probing", default=False)


class Training(NamedTuple):
    """How the first step treated a LightningModule's weights, by their names."""

    #: Those that the loss trained. None where that is not known.
    trained: list[str] | None = None
    #: The matrices that required no gradients. None where that is not known.
    frozen: list[str] | None = None
    #: Those that got gradients, and were in no optimizer.
    unheld: list[str] | None = None

    @classmethod
    def of(cls, root: nn.Module, trained: list[str], unheld: list[str]) -> "Training":
        named = named_parameters(root)
        frozen = [name for name, p in named.items() if p.ndim > 1 and not p.requires_grad]
        # A sharded model's weights may go by other names than its stand-in's.
        return cls(trained if trained and named.keys() >= set(trained) else None, frozen, unheld)


@dataclass(frozen=True)
class Subject:
    """All is looked up when it is needed, since the model may be in its starting form then."""

    #: A LightningModule, or without a `path` the model itself.
    holder: Any
    path: str | None = None
    training: Training = field(default_factory=Training)
    groups: Groups = field(default_factory=dict)
    #: Whether the holder only stands in for a sharded one, and is made anew each time.
    is_stand_in: bool = False

    @property
    def model(self) -> Model:
        model: Model = self.holder if self.path is None else paths.resolve(self.holder, self.path)
        return model

    @property
    def owner(self) -> str:
        return paths.owner_of(self.holder, self.path)

    def weights_now(self) -> StartingWeights:
        return StartingWeights.of(self.holder, self.owner, is_stand_in=self.is_stand_in)

    def relearnt(self) -> "Subject":
        """For a model whose weights are no longer those of the first step."""
        if self.path is None:
            return self
        named = named_parameters(self.holder)
        held = held_weights(self.groups, named.values())
        trained = [name for name, weight in named.items() if weight in held]
        return replace(self, training=Training.of(self.holder, trained, []))

    def trained(self) -> Collection[Tensor] | None:
        """The weights that are being trained, where that is known."""
        if self.path is None:
            return held_weights(self.groups, Modules(self.holder).tensors) if self.groups else None
        if self.training.trained is None:
            return None
        named = named_parameters(self.holder)
        return {named[name] for name in self.training.trained if name in named}

    def matrices(self) -> dict[str, Tensor]:
        """The stored ones, by name."""
        modules = Modules(self.model)
        found = (t for t in modules.tensors if isinstance(t, nn.Parameter) and is_matrix(t))
        return {
            modules.tensors[t].removesuffix(".weight"): t for t in found if t.is_floating_point()
        }

    def unheld(self) -> set[Tensor]:
        """The weights that get gradients, but are in no optimizer."""
        if self.path is None:
            weights = list(Modules(self.holder).tensors)
            pulled = [weight for weight in weights if weight.is_leaf and weight.grad is not None]
        else:
            weights = list((named := named_parameters(self.holder)).values())
            pulled = [named[name] for name in self.training.unheld or () if name in named]
        held = held_weights(self.groups, weights)
        return {weight for weight in pulled if held and weight.requires_grad and weight not in held}

    def read(self, probe: Probe, extras: Extras, *, verify: bool = True) -> Reading:
        with self._probing() as around:
            trained = self.trained()
            return read(self.model, probe, extras, trained=trained, around=around, verify=verify)

    def laid_out(self, call: Call, most: int | None = None) -> Call:
        """With the axes that list its samples. A model that cannot be read says so in `read`."""
        with self._probing() as around, suppress(Exception):
            return laid_out(self.model, call, around, most or call.samples)
        return call

    @contextmanager
    def _probing(self) -> Iterator[list[nn.Module]]:
        """Gives the further modules to leave as they were."""
        with ExitStack() as stack:
            stack.callback(IS_PROBING.reset, IS_PROBING.set(True))
            around = []
            if self.path is not None:
                stack.enter_context(paths.muted(self.holder))
                # A hook may stash values anywhere on the LightningModule.
                around = list(self.holder.modules())
            # Frozen layers in front of a chain have no numbers, so thawing would renumber the rest.
            for weight in self._toggled():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(not weight.requires_grad)
            yield around

    def _toggled(self) -> list[Tensor]:
        """The matrices that have been frozen or thawed since the start."""
        if (frozen := self.training.frozen) is None:
            return []
        named = named_parameters(self.holder).items()
        return [p for name, p in named if p.ndim > 1 and p.requires_grad == (name in frozen)]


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


def held_weights(groups: Groups, weights: Collection[Tensor]) -> set[Tensor]:
    """Those that an optimizer trains. If the optimizers hold none, they hold master copies."""
    held = {weight for weight in weights if weight in groups}
    return held or {weight for weight in weights if groups and weight.requires_grad}
