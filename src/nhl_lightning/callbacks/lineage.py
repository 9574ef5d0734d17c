"""Tell whether a model's weights are still those that a run's baseline belongs to."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nhl_lightning.tracker.subject import named_parameters

_ENTRIES, _FEWEST_ENTRIES = 256, 16


@dataclass(frozen=True)
class Lineage:
    """A model as a stage left it."""

    #: None for a model of another process.
    model_id: int | None
    #: The first entries of each trained matrix.
    samples: dict[str, Tensor]
    #: Whether the run is a fit's, which validating and testing must leave as it is.
    is_fitted: bool

    @classmethod
    def of(cls, model: nn.Module, is_fitted: bool) -> "Lineage":
        return cls(id(model), _samples(model), is_fitted)

    def goes_on_in(self, model: nn.Module) -> bool:
        """Pruned, averaged or earlier weights are correlated with these, and another run's not."""
        if self.model_id not in (None, id(model)):
            return False
        pairs = ((self.samples.get(name), now) for name, now in _samples(model).items())
        alike = [torch.stack([a, b]) for a, b in pairs if a is not None and a.shape == b.shape]
        unrelated = sum(bool(pair.corrcoef()[0, 1] < 0.5) for pair in alike)
        return 2 * unrelated <= len(alike)


def _samples(model: nn.Module) -> dict[str, Tensor]:
    trained = {
        n: p for n, p in named_parameters(model).items() if p.requires_grad and not is_lazy(p)
    }
    # Of a sharded weight, this rank's part.
    own = {n: getattr(p, "to_local", p.detach)().detach() for n, p in trained.items() if p.ndim > 1}
    dense = {n: t for n, t in own.items() if t.layout == torch.strided and t.is_floating_point()}
    return {
        name: values.flatten()[:_ENTRIES].float().to("cpu", copy=True)
        for name, values in dense.items()
        if values.numel() >= _FEWEST_ENTRIES
    }
