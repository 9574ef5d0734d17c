"""The little of the starting ladder that later measurements need."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nhl_lightning.functional.centred import Centred
from nhl_lightning.functional.precision import full_precision
from nhl_lightning.ladder import Ladder, Link, WeightLayer
from nhl_lightning.ladder.ladder import Layer
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.tangent import tangent_of, why_no_tangent


@dataclass
class Baseline:
    #: The (rows, width) of every numbered layer.
    shapes: list[list[int]]
    #: The feature sets that are reported, by part.
    layers: dict[str, Layer]
    #: The centred tangent kernel, where it was asked for.
    tangent: Tensor | None = None
    #: Copies of the weight layers with their inputs, where `update` was asked for.
    weights: dict[str, WeightLayer] = field(default_factory=dict)
    _stacks: dict[tuple[tuple[str, ...], bool], Centred] = field(default_factory=dict, init=False)

    @classmethod
    @torch.no_grad()
    @full_precision()
    def of(cls, ladder: Ladder, request: Request) -> "Baseline":
        layers = {
            part: Layer(rung.preactivations, rung.activations, means=rung.means)
            for part, rung in ladder.feature_sets.items()
            if request.chooses(part, rung.name)
        }
        has_tangent = request.wants("tangent") and not why_no_tangent(ladder)
        weights = {
            part: WeightLayer(layer.link.copied(), layer.role, layer.inputs)
            for part, layer in ladder.weight_layers.items()
            if request.wants("update") and layer.inputs is not None
            if request.chooses(part, layer.link.name)
        }
        tangent = tangent_of(ladder, request.bias_lr).centred if has_tangent else None
        return cls(shapes_of(ladder), layers, tangent, weights)

    def centred(self, parts: tuple[str, ...], averaged: bool) -> Centred:
        """Kept, so that the start's Gram matrices are computed once."""
        if (parts, averaged) not in self._stacks:
            features = [self.layers[part].features(averaged) for part in parts]
            self._stacks[parts, averaged] = Centred(features)
        return self._stacks[parts, averaged]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Baseline":
        """With a function applied once to each tensor, as to move it."""
        done: dict[Tensor, Tensor] = {}

        def apply(holder: Layer | Link | WeightLayer) -> dict[str, Tensor]:
            tensors = {k: v for k, v in vars(holder).items() if isinstance(v, Tensor)}
            done.update({v: function(v) for v in set(tensors.values()) if v not in done})
            return {key: done[value] for key, value in tensors.items()}

        return Baseline(
            self.shapes,
            {part: Layer(**apply(layer)) for part, layer in self.layers.items()},
            None if self.tangent is None else function(self.tangent),
            {
                part: replace(w, link=replace(w.link, **apply(w.link)), **apply(w))  # type: ignore[arg-type]
                for part, w in self.weights.items()
            },
        )

    def require_same_layers(self, ladder: Ladder) -> None:
        if shapes_of(ladder) != self.shapes:
            raise ValueError(
                f"The hidden layers have [rows, width] {shapes_of(ladder)} but those of `baseline` "
                f"have {self.shapes}. Take the baseline from the same model and inputs."
            )


def shapes_of(ladder: Ladder) -> list[list[int]]:
    return [list(rung.activations.shape) for rung in ladder.rungs]
