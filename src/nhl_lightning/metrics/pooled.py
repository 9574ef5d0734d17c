"""A Metric whose state is a few tensors of shapes that only the first batch tells."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from nhl_lightning.functional.precision import full_precision, moved, widest_dtype
from nhl_lightning.metrics.records import Record, listed, packed, unlisted


class PooledMetric(Metric):
    """`update` never reads a value on the host: `compute` finds out what was wrong with them."""

    is_differentiable = False
    full_state_update = False

    records: list[Tensor]
    is_double: Tensor
    #: The number of tensors in a record.
    _fields: ClassVar[int]
    _reported: frozenset[str] = frozenset()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("records", [], dist_reduce_fx="cat")
        # MetricCollection merges metrics whose states are equal after one update, as the drifts
        # of all layers are. This state makes each instance's differ.
        self.add_state("instance", torch.zeros(8, dtype=torch.long), dist_reduce_fx="max")
        self.add_state("is_double", torch.tensor(0), dist_reduce_fx="max")
        self.set_dtype(widest_dtype(self.device))

    @abstractmethod
    def _pool(self, records: list[Record]) -> Record:
        """One record that stands for several."""

    @abstractmethod
    def _value(self, record: Record) -> Tensor: ...

    @abstractmethod
    def _cause(self, record: Record) -> str:
        """Why the value is not finite, and what to do about it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        value = super().forward(*args, **kwargs)
        self._keep([])
        return value

    def reset(self) -> None:
        # torchmetrics empties the list in place, although `Running` has just stored it.
        self.records = []
        super().reset()

    @full_precision()
    def compute(self) -> Tensor:
        dtype = widest_dtype(self.device) if self.is_double else torch.float32
        if not (records := self._records()):
            # torchmetrics warns by itself if there was no update.
            if self.update_called:
                self._report("it has seen no rows.")
            return torch.full((), math.nan, dtype=dtype, device=self.device)
        record = self._pool(records)
        value = self._value(record).to(dtype)
        if not value.isfinite().all():
            self._report(self._cause(record))
        return value.to(self.device)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the present value, or the given ones. Returns the figure and the axes."""
        return self._plot(val, ax)

    def _report(self, cause: str) -> None:
        if cause not in self._reported:
            self._reported |= {cause}
            # Past `compute`, its decorator and torchmetrics' wrapper.
            warnings.warn(f"{type(self).__name__} is undefined: {cause}", stacklevel=5)

    def _add(self, source: Tensor, record: Callable[[], Record]) -> None:
        """Pool a record of the batch `source`, whose type decides the result's."""
        shifts = torch.arange(0, 64, 8, device=self.device)
        self.instance = (torch.full_like(shifts, id(self)) >> shifts) & 255
        self.is_double = self.is_double.clamp_min(int(source.dtype == torch.float64))
        with torch.no_grad(), full_precision():
            self._keep([record()])

    def _keep(self, new: list[Record]) -> None:
        if records := [*self._records(), *map(self._at_home, new)]:
            self.records = listed(self._pool(records))

    def _records(self) -> list[Record]:
        # A sync leaves one tensor in the list's place.
        state = [self.records] if isinstance(self.records, Tensor) else self.records
        return [self._at_home(record) for record in unlisted(state, self._fields)]

    def _at_home(self, record: Record) -> Record:
        home = torch.device("cpu") if self.compute_on_cpu else self.device
        return [moved(tensor.detach(), home).to(widest_dtype(home)) for tensor in record]

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        """Send one vector, the only state that a rank with no rows can sync."""
        self.records = [moved(packed(record), self.device) for record in self._records()]
        super()._sync_dist(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow the module to a device, but not into half precision."""

        def followed(tensor: Tensor) -> Tensor:
            device = fn(torch.zeros((), dtype=torch.float32, device=tensor.device)).device
            dtype = widest_dtype(device) if tensor.is_floating_point() else tensor.dtype
            return moved(tensor, device).to(dtype)

        return super()._apply(followed, *args, **kwargs)
