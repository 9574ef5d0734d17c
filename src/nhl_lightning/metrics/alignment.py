"""CKA over any number of rows, in memory that depends on the widths alone."""

from torch import Tensor

from nhl_lightning.functional.alignment import as_targets
from nhl_lightning.functional.inputs import Array, as_rows, as_tensor, require_same_rows
from nhl_lightning.functional.moments import Moments, cka_of_moments, moments_of, pooled
from nhl_lightning.metrics.pooled import PooledMetric, Record


class _Alignment(PooledMetric):
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def _pool(self, records: list[Record]) -> Record:
        return pooled([Moments(*record) for record in records])

    def _value(self, record: Record) -> Tensor:
        return cka_of_moments(Moments(*record))


class CKA(_Alignment):
    """Linear CKA of two sets of features, over all the rows seen.

    >>> import torch
    >>> metric, features = CKA(), torch.randn(20, 3)
    >>> for batch in features.split(7):
    ...     metric.update(batch, 2 * batch + 1)
    >>> round(metric.compute().item(), 5)
    1.0
    """

    def update(self, a: Array, b: Array) -> None:
        x, y = as_tensor(a, "a"), as_tensor(b, "b")
        require_same_rows(a=x, b=y)
        if len(x):
            self._add(x, lambda: moments_of(as_rows(x, "a"), as_rows(y, "b")))


class TargetAlignment(_Alignment):
    """CKA of features with their targets, over all the rows seen. Integer targets are classes."""

    def update(self, features: Array, targets: Array) -> None:
        x, y = as_tensor(features, "features"), as_tensor(targets, "targets")
        require_same_rows(features=x, targets=y)
        if len(x):
            self._add(x, lambda: moments_of(as_rows(x, "features"), as_targets(y)))
