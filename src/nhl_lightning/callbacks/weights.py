"""Keep the starting weights while the probe fills, and evaluate the model with them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nhl_lightning.callbacks.paths import plain_name

#: By dotted name: parameters, buffers, and plain numbers such as an annealed scale.
Weights = dict[str, Tensor | float]


def copy_weights(root: nn.Module, owner: str, earlier: Weights | None = None) -> Weights:
    """Of the submodule named `owner`. What an `earlier` copy holds is kept, not copied again."""
    kept = {name: value for name, value in (earlier or {}).items() if is_within(name, owner)}
    tensors = {name: t.detach().clone() for name, t in _tensors(root, owner) if name not in kept}
    numbers = {name: getattr(module, key) for name, module, key in _numbers(root, owner)}
    return tensors | numbers | kept


def is_within(name: str, owner: str) -> bool:
    return not owner or name.startswith(f"{plain_name(owner)}.")


@contextmanager
def swapped(root: nn.Module, weights: Weights) -> Iterator[None]:
    """Point the model's tensors at other values. Nothing is written to them."""
    with ExitStack() as stack:
        for name, tensor in _tensors(root, ""):
            if isinstance(value := weights.get(name), Tensor):
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value.to(tensor)
        for name, module, key in _numbers(root, ""):
            if name in weights:
                stack.callback(setattr, module, key, getattr(module, key))
                setattr(module, key, weights[name])
        yield


def _tensors(root: nn.Module, owner: str) -> list[tuple[str, Tensor]]:
    named = [
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    ]
    plain = [(plain_name(name), tensor) for name, tensor in named if not is_lazy(tensor)]
    return [(name, tensor) for name, tensor in plain if is_within(name, owner)]


def _numbers(root: nn.Module, owner: str) -> list[tuple[str, nn.Module, str]]:
    found = [
        (plain_name(f"{path}.{key}" if path else key), module, key)
        for path, module in root.named_modules()
        for key, value in vars(module).items()
        if type(value) is float
    ]
    return [entry for entry in found if is_within(entry[0], owner)]
