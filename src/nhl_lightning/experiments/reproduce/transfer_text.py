"""A small language model with a tied head, on the reference manual that ships with Python."""

from functools import cache
from pydoc_data.topics import topics

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from nhl_lightning.experiments.reproduce import seeded
from nhl_lightning.rates import transfer_init_, transfer_rates_

#: The size at which the rate is tuned.
BASE_WIDTH, BASE_DEPTH = 32, 2
#: The printable ASCII characters, and one code for all others.
LETTERS = 96
CONTEXT, HEAD_SIZE, BATCH, HELD_OUT_WINDOWS = 32, 16, 8, 256


class LanguageModel(nn.Module):
    """A pre-norm transformer of torch's own layers, which widens by adding heads."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(LETTERS, width)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        sizes = width, width // HEAD_SIZE, 4 * width
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, codes: Int[Tensor, "rows context"]) -> Float[Tensor, "rows context letters"]:
        stream = self.tokens(codes) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            stream = block(stream, mask, is_causal=True)
        return F.linear(self.norm(stream), self.tokens.weight)


def final_loss(width: int, depth: int, lr: float, seed: int, *, scaled: bool, steps: int) -> float:
    """The held-out loss after AdamW, with a warm-up, a linear decay and clipped gradients."""
    training, held_out = _windows()
    with seeded(seed):
        batches = torch.randint(len(training), (steps, BATCH))
        model, base = LanguageModel(width, depth), LanguageModel(BASE_WIDTH, BASE_DEPTH)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True)
    if scaled:
        transfer_init_(model, training[:2, :-1], base=base)
        transfer_rates_(optimizer, model, training[:2, :-1], base=base)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps))
    )
    for rows in batches:
        optimizer.zero_grad()
        _loss(model, training[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return float(_loss(model, held_out))


def _loss(model: LanguageModel, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@cache
def _windows() -> tuple[Tensor, Tensor]:
    """Every window of the first nine tenths of the text, and evenly spaced ones of the rest."""
    text = " ".join("".join(topics[name] for name in sorted(topics)).split())
    codes = (torch.tensor(list(map(ord, text))) - ord(" ")).clamp(0, LETTERS - 1)
    parts = codes.tensor_split([len(codes) * 9 // 10])
    training, rest = (part.unfold(0, CONTEXT + 1, 1) for part in parts)
    return training, rest[:: len(rest) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS]
