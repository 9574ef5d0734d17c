"""Keep the model as it was before the first update, and evaluate it so later."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nhl_lightning._compat.modules import TRAINER, plain_name
from nhl_lightning.probe.probe import Probe
from nhl_lightning.probe.snapshot import Snapshot
from nhl_lightning.tracker.paths import is_within

_COUNTERS = ("global_step", "current_epoch")


class Witness(NamedTuple):
    """What the starting weights gave just after the start, and must still give later."""

    step: int
    rows: Probe
    layer_sizes: list[float]


@dataclass(frozen=True, eq=False)
class StartingWeights:
    #: By dotted name: parameters, buffers, and plain numbers such as an annealed scale.
    values: dict[str, Tensor | float]
    #: What the Trainer's counters were.
    counters: dict[str, int] = field(default_factory=dict)
    #: How each module was put together, and all its other attributes. Not saved.
    snapshot: Snapshot | None = None
    #: Not saved.
    witness: Witness | None = None

    @classmethod
    def of(cls, root: nn.Module, owner: str, *, is_stand_in: bool) -> "StartingWeights":
        """Of the submodule `owner`. The stand-in for a sharded model is made anew each time."""
        counters = {name: getattr(root, name) for name in _COUNTERS if hasattr(root, name)}
        snapshot = None if is_stand_in else Snapshot.of_modules(root.modules())
        return cls(_values(root, owner), counters, snapshot)

    def within(self, owner: str) -> "StartingWeights":
        return replace(self, values={n: v for n, v in self.values.items() if is_within(n, owner)})

    def after_the_first_pass(self, root: nn.Module, owner: str) -> "StartingWeights":
        """With what that pass initialised, as lazy layers and data-dependent starts do."""
        if self.snapshot is None:
            return self
        parameters = ((n, t) for n, t in _tensors(root, owner) if isinstance(t, nn.Parameter))
        changed = [name for name, now in parameters if not _is_equal(self.values.get(name), now)]
        # Any module around such a weight may hold the flag that says that it is initialised.
        around = {
            plain_name(path): module
            for path, module in root.named_modules()
            if any(is_within(name, path) for name in changed)
        }
        for module in around.values():
            self.snapshot.add_module(module)
        found = _values(root, owner).items() if around else ()
        fresh = {name: value for name, value in found if name.rpartition(".")[0] in around}
        return replace(self, values=self.values | fresh)

    def cover(self, root: nn.Module, owner: str) -> bool:
        """Whether they say what all of a submodule's parameters were."""
        with self.snapshot.revisited() if self.snapshot else nullcontext():
            named = [(n, t) for n, t in _tensors(root, owner) if isinstance(t, nn.Parameter)]
            return all(getattr(self.values.get(n), "shape", None) == t.shape for n, t in named)

    @contextmanager
    def swapped_into(self, root: nn.Module) -> Iterator[None]:
        """Point the model's tensors at these values. Nothing is written to them."""
        with self.snapshot.revisited() if self.snapshot else nullcontext(), ExitStack() as stack:

            def assign(holder: Any, name: str, value: Any) -> None:
                stack.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, value)

            for name, tensor in _tensors(root, ""):
                if isinstance(value := self.values.get(name), Tensor):
                    assign(tensor, "data", value.to(tensor))
            for name, module, key in _numbers(root, ""):
                if name in self.values and not isinstance(self.values[name], Tensor):
                    assign(module, key, self.values[name])
            for module in root.modules():
                if (trainer := vars(module).get(TRAINER)) is not None:
                    assign(module, TRAINER, _TrainerThen(trainer, self.counters))
            yield

    def write_into(self, root: nn.Module) -> None:
        for name, tensor in _tensors(root, ""):
            if isinstance(value := self.values.get(name), Tensor) and value.shape == tensor.shape:
                tensor.data.copy_(value)

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in self.values.values() if isinstance(value, Tensor))

    def on_host(self) -> "StartingWeights":
        values = {n: v.cpu() if isinstance(v, Tensor) else v for n, v in self.values.items()}
        return replace(self, values=values)


class _TrainerThen:
    """A Trainer with the counters that it once had, for a forward pass that reads them."""

    def __init__(self, trainer: Any, counters: dict[str, int]) -> None:
        vars(self).update(counters, trainer=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["trainer"], name)


def _values(root: nn.Module, owner: str) -> dict[str, Tensor | float]:
    numbers = {name: getattr(module, key) for name, module, key in _numbers(root, owner)}
    return numbers | {name: tensor.detach().clone() for name, tensor in _tensors(root, owner)}


def _is_equal(start: Any, now: Tensor) -> bool:
    return isinstance(start, Tensor) and start.shape == now.shape and now.equal(start.to(now))


def _attributes(root: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            if type(value) in (int, float, Tensor):
                yield plain_name(f"{path}.{key}" if path else key), module, key, value


def _tensors(root: nn.Module, owner: str) -> list[tuple[str, Tensor]]:
    """Parameters, buffers, and single numbers that are held as tensors."""
    stored = [
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    ]
    named = [(plain_name(name), tensor) for name, tensor in stored if not is_lazy(tensor)]
    loose = ((name, value) for name, _, _, value in _attributes(root) if type(value) is Tensor)
    named += [(name, t) for name, t in loose if t.numel() == 1 and not t.is_inference()]
    return [(name, tensor) for name, tensor in named if is_within(name, owner)]


def _numbers(root: nn.Module, owner: str) -> list[tuple[str, nn.Module, str]]:
    found = (entry[:3] for entry in _attributes(root) if type(entry[3]) is not Tensor)
    return [entry for entry in found if is_within(entry[0], owner)]
