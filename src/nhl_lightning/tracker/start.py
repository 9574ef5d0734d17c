"""What later measurements need to know of the model as it was at the baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Int
from torch import Tensor

from nhl_lightning.functional.precision import widened
from nhl_lightning.ladder import Ladder, Link
from nhl_lightning.quantities.baseline import Baseline, shapes_of
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.reader import Reading
from nhl_lightning.tracker import symptoms

#: An odd number, so that a negated row has another count.
_SIGNS = 31


@dataclass(frozen=True, eq=False)
class Start:
    """Older checkpoints have only its first two fields."""

    baseline: Baseline
    #: By part, of each weight layer.
    checksums: dict[str, Tensor] | None
    #: By part, of each feature set.
    widths: dict[str, int] = field(default_factory=dict)
    #: By name, each stored matrix's norm and sum.
    matrices: dict[str, list[float]] = field(default_factory=dict)
    #: The `symptoms.spread` of the outputs.
    spread: list[float] = field(default_factory=list)
    #: By part, the row errors behind its score. They follow from the baseline, and are not saved.
    errors: dict[str, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, ladder: Ladder, request: Request, targets: Targets, matrices: dict[str, Tensor]
    ) -> "Start":
        baseline, averaged = Baseline.of(ladder, request), targets.averages(ladder)
        # Of a layer with positions, only the features that its kernel is made of are kept.
        for part, layer in baseline.layers.items():
            if averaged and layer.means is not None:
                baseline.layers[part] = replace(layer, activations=layer.preactivations)
            else:
                baseline.layers[part] = replace(layer, means=None)
        sums = {part: checksum(layer.link) for part, layer in ladder.weight_layers.items()}
        sizes = dict(zip(matrices, symptoms.sizes(matrices.values()), strict=True))
        return cls(baseline, sums, _widths(ladder), sizes, symptoms.spread(ladder.outputs))

    def fits(
        self, reading: Reading, targets: Targets, matrices: Callable[[], dict[str, Tensor]]
    ) -> bool:
        """False once a layer has been added, removed or widened, or is read at other rows."""
        ladder = reading.ladder
        if shapes_of(ladder) != self.baseline.shapes:
            return False
        if not self.widths:
            return not reading.is_revised and self._has_rows_of(ladder, targets)
        if (widths := _widths(ladder)) == self.widths:
            return True
        is_resized = any(self.widths.get(part, width) != width for part, width in widths.items())
        # A branch that depends on the data may also make a layer come and go.
        return not is_resized and len(matrices()) == len(self.matrices)

    def has_layers_of(self, other: Context) -> bool:
        """Whether some other rows give the same layers, and have targets of the same kind."""
        found = _widths(other.ladder).items()
        is_alike = found <= self.widths.items() and self._has_rows_of(other.ladder, other.targets)
        return is_alike and bool(other.targets)

    def _has_rows_of(self, ladder: Ladder, targets: Targets) -> bool:
        """Whether both average over positions, or neither does."""
        placed = (part for part, rung in ladder.feature_sets.items() if rung.means is not None)
        known = (self.baseline.layers[part] for part in placed if part in self.baseline.layers)
        return {layer.means is not None for layer in known} <= {targets.averages(ladder)}

    @property
    def device(self) -> torch.device | None:
        return next((layer.activations.device for layer in self.baseline.layers.values()), None)

    @property
    def bytes(self) -> int:
        layers, weights = self.baseline.layers.values(), self.baseline.weights.values()
        values = {t for v in layers for t in (v.preactivations, v.activations, v.means)}
        values |= {t for layer in weights for t in (layer.link.matrix, layer.inputs)}
        return sum(t.nbytes for t in values if t is not None)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Start":
        sums = self.checksums and {part: change(sums) for part, sums in self.checksums.items()}
        return replace(self, baseline=self.baseline.mapped(change), checksums=sums)


def checksum(link: Link) -> Int[Tensor, "neurons 2"]:
    """Each row's bits added up as integers, which any update changes, however small.

    Changes of sign cancel in pairs there, so the signs are counted too.
    """
    matrix = widened(link.matrix.detach())
    kind = torch.int32 if matrix.dtype == torch.float32 else torch.int64
    bits = matrix.view(kind)
    sums = bits.sum(1, dtype=kind)
    sums = sums if link.bias is None else sums + link.bias.detach().to(matrix.dtype).view(kind)
    return torch.stack([sums, bits[:, :_SIGNS].signbit().sum(1, dtype=kind)], 1)


def _widths(ladder: Ladder) -> dict[str, int]:
    return {part: rung.width for part, rung in ladder.feature_sets.items()}
