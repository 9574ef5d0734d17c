"""Give every parameter of a model its role."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nhl_lightning.probe.modules import Model, Modules, is_matrix
from nhl_lightning.rates.layers import few_samples, read_layers
from nhl_lightning.rates.rules import Role
from nhl_lightning.rates.uses import Product, Uses, read_uses


@dataclass(frozen=True)
class Layout:
    modules: Modules
    uses: Uses
    #: By parameter. A matrix that the pass did not use, or used in some other way, has none.
    roles: dict[Tensor, Role]

    @property
    def tied_heads(self) -> dict[Tensor, Product]:
        """For each embedding that also gives logits, that use of it."""
        return {
            table: product
            for table, products in self.uses.products.items()
            for product in products
            if table in self.uses.looked_up and product.fan_in == table.shape[-1]
        }


def read_layout(module: Model, inputs: Any) -> Layout:
    call, modules = few_samples(inputs), Modules(module)
    layers, functions = _weight_layers(module, call, modules)
    uses = read_uses(module, call)
    parameters = [tensor for tensor in modules.tensors if isinstance(tensor, nn.Parameter)]
    roles: dict[Tensor, Role] = {p: Role.of_table(p) for p in parameters if not is_matrix(p)}
    roles |= dict(plain_roles(uses))
    roles |= {tensor: role for tensor, role in layers.items() if tensor not in uses.looked_up}
    # One matrix that is applied in both directions, as in a tied autoencoder, has no one rule.
    two_ways = {t for t, found in uses.products.items() if len({p.fan_in for p in found}) > 1}
    unknown = (two_ways - uses.looked_up) | functions
    return Layout(modules, uses, {t: role for t, role in roles.items() if t not in unknown})


def plain_roles(uses: Uses) -> Iterator[tuple[Tensor, Role]]:
    """Those of matrices and tables, as far as they show outside a ladder's weight layers."""
    for tensor, (product, *_) in uses.products.items():
        fan_out = max(1, tensor.numel() // product.fan_in)
        yield tensor, Role(product.fan_in, fan_out, abs(product.scale), is_first=product.is_first)
    for tensor, scale in uses.tables.items():
        yield tensor, Role.of_table(tensor, scale)


def _weight_layers(
    module: Model, inputs: Any, modules: Modules
) -> tuple[dict[Tensor, Role], set[Tensor]]:
    """The roles of their parameters, and the matrices of those that are not stored plainly."""
    reading = read_layers(module, inputs)
    roles: dict[Tensor, Role] = {}
    names = []
    for part, layer in reading.ladder.weight_layers.items():
        stored = reading.parameters[part]
        roles |= {s.tensor: Role.of_bias(layer, float(s.scale)) for s in stored.biases}
        roles |= {s.tensor: Role.of_weight(layer, float(s.scale)) for s in stored.weights or ()}
        names += [f"{layer.link.name}."] * (stored.weights is None)
    inside = (t for t, name in modules.tensors.items() if name.startswith(tuple(names)))
    return roles, set(filter(is_matrix, inside))
