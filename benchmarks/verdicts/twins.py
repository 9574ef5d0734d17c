"""The truth about a layer: what a fresh head makes of it, frozen at the start and at the end.

It shares no code with the score. The features come from hooks, with all their positions; the
heads are fitted on all training rows, and tested on others.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.verdicts.situations import TESTED, Block, Rows

_MOST_ROWS = 2048
#: So that an error that is negligible before and after is no change.
_NEGLIGIBLE = 0.05


@torch.no_grad()
def errors(net: nn.Module, rows: Rows) -> list[Tensor]:
    """For each layer: a linear and a nonlinear head's error, in units of the targets' variance."""
    x, y = rows
    found: list[Tensor] = []
    layers = (m for m in net.modules() if isinstance(m, nn.ReLU | nn.Tanh | nn.GELU | Block))
    hooks = [layer.register_forward_hook(lambda *seen: found.append(seen[2])) for layer in layers]
    net.eval()(x)
    net.train()
    for hook in hooks:
        hook.remove()
    targets = y if y.is_floating_point() else F.one_hot(y).flatten(0, -2).float()
    tested = TESTED * len(targets) // len(x)
    return [_of_heads(values.reshape(len(targets), -1), targets, tested) for values in found]


def holds(word: str, start: Tensor, end: Tensor, is_overfitted: bool) -> bool:
    """Whether the twins bear a claim out."""
    ratios = (end + _NEGLIGIBLE) / (start + _NEGLIGIBLE)
    best, worst = float(ratios.min()), float(ratios.max())
    has_no_large_gain = best > 2 / 3
    return {
        "learning features": best < 0.95,
        "lazy": has_no_large_gain and worst < 3 / 2,
        "moved without gain": has_no_large_gain,
        "getting worse": worst > 1.05,
        "memorising": has_no_large_gain and is_overfitted,
        "diverged": not end.isfinite().all(),
    }.get(word, False)


def _of_heads(features: Tensor, targets: Tensor, tested: int) -> Tensor:
    if not features.isfinite().all():
        return torch.full((2,), torch.nan)
    kept = slice(-min(len(features), _MOST_ROWS + tested), None)
    values, targets = features[kept].double(), targets[kept].double()
    values = values - values.mean(0)
    values = values / values.square().mean().sqrt().clamp_min(1e-300)
    seeded = torch.Generator().manual_seed(0)
    mixing = torch.randn(values.shape[1] + 1, 384, generator=seeded).double()
    hidden = (values @ mixing[1:] / len(mixing) ** 0.5 + mixing[0] / 2).relu()
    return torch.stack([_ridge(inputs, targets, tested) for inputs in (values, hidden)])


def _ridge(x: Tensor, y: Tensor, tested: int) -> Tensor:
    """The least test error over a few penalties."""
    x, y = x - x[:-tested].mean(0), y - y[:-tested].mean(0)
    sizes, axes = torch.linalg.eigh(x[:-tested].T @ x[:-tested] / len(x))
    sums, new = axes.T @ x[:-tested].T @ y[:-tested] / len(x), x[-tested:] @ axes
    guesses = (new @ (sums / (sizes + penalty)[:, None]) for penalty in (0.03, 0.3, 3, 300))
    return (
        min((guess - y[-tested:]).square().sum() for guess in guesses) / y[-tested:].square().sum()
    )
