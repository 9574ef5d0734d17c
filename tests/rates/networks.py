"""Unmodified networks by width, with PyTorch's own start. Each names its input in `sample`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

FEATURES, TOKENS, LENGTH, CLASSES = 12, 11, 6, 3

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def mlp(m):
    layers = nn.Linear(FEATURES, m), nn.ReLU(), nn.Linear(m, m), nn.ReLU(), nn.Linear(m, CLASSES)
    return nn.Sequential(*layers)


def normalised(m):
    return mlp(m).insert(1, nn.LayerNorm(m)).insert(4, nn.RMSNorm(m))


def batch_normalised(m):
    return mlp(m).insert(1, nn.BatchNorm1d(m)).insert(4, nn.BatchNorm1d(m))


class Gated(nn.Module):
    def __init__(self, m):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(m), nn.Linear(m, 2 * m), nn.Linear(m, 2 * m)
        self.down = nn.Linear(2 * m, m)

    def forward(self, h):
        u = self.norm(h)
        return h + self.down(F.silu(self.gate(u)) * self.up(u))


def residual(m):
    ends = nn.Linear(FEATURES, m), nn.LayerNorm(m), nn.Linear(m, CLASSES)
    return nn.Sequential(ends[0], Gated(m), Gated(m), *ends[1:])


def convolutional(m):
    front = nn.Unflatten(1, (2, 6)), nn.Conv1d(2, m, 3, padding=1), nn.ReLU()
    back = nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(2 * m, CLASSES)
    return nn.Sequential(*front, nn.Conv1d(m, m, 3), nn.ReLU(), *back)


def convolutional_with_head(m):
    return convolutional(m)[:-1].extend([nn.Linear(2 * m, m), nn.ReLU(), nn.Linear(m, CLASSES)])


class Transformer(nn.Module):
    """It widens by adding heads. With `factor`, the readout is the embedding, times that."""

    def __init__(self, m, factor=None):
        super().__init__()
        self.embedding, self.factor = nn.Embedding(TOKENS, m), factor
        self.positions = nn.Parameter(torch.randn(LENGTH, m))
        self.block = nn.TransformerEncoderLayer(
            m, m // 8, 2 * m, dropout=0.0, batch_first=True, norm_first=True
        )
        self.norm, self.head = nn.LayerNorm(m), nn.Linear(m, TOKENS)
        if factor:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        h = self.norm(self.block(self.embedding(tokens) + self.positions))
        return self.head(h.mean(1)) * (self.factor or 1)


class Recurrent(nn.Module):
    def __init__(self, m, cell=nn.LSTM, layers=1, hidden=False):
        super().__init__()
        self.rnn = cell(FEATURES, m, layers, batch_first=True)
        self.hidden = nn.Sequential(nn.Linear(m, m), nn.Tanh()) if hidden else nn.Identity()
        self.head = nn.Linear(m, CLASSES)

    def forward(self, x):
        return self.head(self.hidden(self.rnn(x)[0][:, -1]))


class OnePlusGain(nn.Module):
    def __init__(self, m):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(m))

    def forward(self, h):
        return F.rms_norm(h, self.gain.shape) * (1 + self.gain)


class Gate(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.gain = nn.Parameter(torch.full(shape, 0.5))

    def forward(self, h):
        return self.gain * h


class Block(nn.Module):
    def __init__(self, m, head_size, ending):
        super().__init__()
        self.head_size, self.branch = head_size, 1.0
        self.norm1, self.qkv, self.out = nn.LayerNorm(m), nn.Linear(m, 3 * m), nn.Linear(m, m)
        self.norm2, self.up, self.down = nn.RMSNorm(m), nn.Linear(m, 2 * m), nn.Linear(2 * m, m)
        endings = {"gate": Gate(m), "scalar": Gate(), "norm": nn.LayerNorm(m, 1e-5, False)}
        self.ending = endings.get(ending, nn.Identity())

    def forward(self, h):
        parts = self.qkv(self.norm1(h)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.branch * self.out(mixed.transpose(1, 2).flatten(2))
        return h + self.branch * self.ending(self.down(F.gelu(self.up(self.norm2(h)))))


class GPT(nn.Module):
    """A pre-norm language model. Its multipliers are 1 unless a test sets them."""

    def __init__(
        self, m=32, depth=2, *, tied=True, head_size=8, tokens=TOKENS, ending="", final=nn.LayerNorm
    ):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(tokens, m), nn.Embedding(LENGTH, m)
        self.blocks = nn.ModuleList(Block(m, head_size, ending) for _ in range(depth))
        self.norm, self.head = final(m), nn.Linear(m, tokens, bias=False)
        self.embedding = self.logits = 1.0
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.3)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens):
        h = self.embedding * self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            h = block(h)
        return self.logits * self.head(self.norm(h))


def sample(make, rows=32):
    """A batch for a network, with labels that can be learned."""
    generator = torch.Generator().manual_seed(1)
    if make is Transformer:
        tokens = torch.randint(TOKENS, (rows, LENGTH), generator=generator)
        return tokens, tokens[:, 0] % CLASSES
    x = torch.randn(rows, FEATURES, generator=generator)
    return x, x[:, :CLASSES].argmax(1)
