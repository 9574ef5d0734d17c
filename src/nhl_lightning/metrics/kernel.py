"""A layer's kernel on all the rows seen."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from nhl_lightning.functional import layer_kernel
from nhl_lightning.functional.inputs import Array, as_rows, as_tensor
from nhl_lightning.metrics.pooled import PooledMetric
from nhl_lightning.metrics.records import Record
from nhl_lightning.probe.probe import require_size

#: Rows times neurons: 2 GB of float64.
MAX_VALUES = 2**28

_TURNS = count(1)


class LayerKernel(PooledMetric):
    """κ(x, x') for every pair of rows, in the order seen, rank after rank.

    It keeps all the features, so it takes at most 8,192 rows and 2²⁸ values.
    """

    higher_is_better = None

    _fields = 1

    def update(self, features: Array) -> None:
        """Add a batch of features, as (rows, neurons)."""
        rows = as_tensor(features, "features")
        if len(rows):
            _require_room([rows])
            self._add(rows, lambda: [as_rows(rows, "features")])

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw the present kernel, or the given one. Returns the figure and the axes."""
        from matplotlib import pyplot

        axes = pyplot.subplots()[1] if ax is None else ax
        kernel = torch.atleast_2d(self.compute() if val is None else val)
        axes.figure.colorbar(axes.imshow(kernel.cpu().numpy()), ax=axes, label="κ(x, x')")
        axes.set(title="Layer kernel", xlabel="row", ylabel="row")
        return axes.figure, axes

    def _keep(self, new: list[Record]) -> None:
        super()._keep(new)
        for batch in self.records:
            vars(batch)["turn"] = next(_TURNS)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        """`Running` hands its batches back in the order of its slots, and not of their coming."""
        super()._reduce_states(incoming_state)
        self.records.sort(key=lambda batch: vars(batch).get("turn", 0))

    def _pool(self, records: list[Record]) -> Record:
        batches = [batch for (batch,) in records]
        _require_room(batches)
        if len(widths := {batch.shape[1] for batch in batches}) > 1:
            raise ValueError(f"The batches have widths {widths}. Use one metric for each layer.")
        return [torch.cat(batches)]

    def _value(self, record: Record) -> Tensor:
        return layer_kernel(record[0])

    def _cause(self, record: Record) -> str:
        if record[0].isfinite().all():
            return "the kernel overflows. Pass float64 features, or scale them down."
        return "`features` holds NaN or infinity. Leave out those rows."


def _require_room(batches: list[Tensor]) -> None:
    require_size(sum(map(len, batches)), "features")
    if (values := sum(batch.numel() for batch in batches)) > MAX_VALUES:
        raise ValueError(
            f"`features` has {values} values so far, and the metric keeps at most {MAX_VALUES}. "
            "Pass fewer rows, or average over positions."
        )
