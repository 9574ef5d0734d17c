"""`Tracker.measure` on a residual network and on a transformer, against their floors."""

import torch
from torch import Tensor, nn

from benchmarks.floor import WITH_CHECKS, thorough, typical
from benchmarks.harness import compare, require_same
from benchmarks.workload import CLASSES, FEATURES, batch
from nhl_lightning import Tracker, read_ladder

_BLOCKS, _ROWS, _VOCABULARY = 4, 256, 1000


class Block(nn.Sequential):
    def __init__(self, width: int, hidden: int) -> None:
        layers = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        super().__init__(nn.LayerNorm(width), *layers)

    def forward(self, stream: Tensor) -> Tensor:
        return stream + super().forward(stream)


def with_blocks(width: int, device: torch.device, budget: float) -> None:
    """Each has four blocks, whose MLPs widen a stream of a quarter of `width` to `width`."""
    stream = width // 4
    blocks = [Block(stream, width) for _ in range(_BLOCKS)]
    residual = nn.Sequential(nn.Linear(FEATURES, stream), *blocks, nn.Linear(stream, CLASSES))
    _against_its_floor("residual MLP, 256 rows", residual, *batch(_ROWS, device), budget)
    blocks = [
        nn.TransformerEncoderLayer(stream, 4, width, activation="gelu", batch_first=True)
        for _ in range(_BLOCKS)
    ]
    ends = nn.Embedding(_VOCABULARY, stream), nn.Linear(stream, _VOCABULARY)
    tokens = torch.randint(_VOCABULARY, (32, 65), device=device)
    transformer = nn.Sequential(ends[0], *blocks, ends[1])
    title = "transformer, 32 x 64 tokens"
    _against_its_floor(title, transformer, tokens[:, :-1], tokens[:, 1:], budget)


def _against_its_floor(
    title: str, net: nn.Module, inputs: Tensor, targets: Tensor, budget: float
) -> None:
    """The floor is a forward pass, and a Gram matrix of 256 rows for each feature set."""
    net = net.to(inputs.device).eval()
    ours = typical(tracker := Tracker(net, inputs, targets, probe_size=_ROWS))
    for weight in net.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    sets = read_ladder(net, inputs).feature_sets.values()
    features = [rung.activations[:_ROWS].clone() for rung in sets]
    measured = sum(tag.startswith("nhl_alignment/") for tag in ours())
    require_same("The number of feature sets", [measured, len(features)], [2 * _BLOCKS] * 2)

    @torch.no_grad()
    def floor() -> list[Tensor]:
        return [net(inputs), *(rows @ rows.T for rows in features)]

    compare(f"measure, {title} / the floor", ours, floor, inputs.device, budget)
    compare(WITH_CHECKS, thorough(tracker), floor, inputs.device, budget / 4)
