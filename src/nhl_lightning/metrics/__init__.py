"""torchmetrics classes. Each gives the pooled value for any split into batches and ranks."""

from nhl_lightning.metrics.alignment import CKA, TargetAlignment
from nhl_lightning.metrics.kernel import LayerKernel
from nhl_lightning.metrics.means import NHLComplexity, PreactivationDrift

__all__ = ["CKA", "LayerKernel", "NHLComplexity", "PreactivationDrift", "TargetAlignment"]
