"""Each row gets the target of the output that it feeds, wherever the ops have moved it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from nhl_lightning import measure
from tests import oracle

SAMPLES, LENGTH, WIDTH = 12, 6, 6
ORDER = torch.tensor([2, 0, 5, 1, 3, 4])


def same(h):
    return h


def flipped(h):
    return h.flip(1)


def spread(order, h):
    return order[None, :, None].expand_as(h)


def put_back(h):
    out = torch.zeros_like(h)
    out[:, ORDER] = h
    return out


class Tagger(nn.Module):
    """`there` comes before the first of two hidden layers, and `back` between them."""

    def __init__(self, there=same, back=same):
        super().__init__()
        torch.manual_seed(0)
        self.there, self.back = there, back
        self.embed = nn.Embedding(4, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, ids, mask=None):
        h = self.back(self.first(self.there(self.embed(ids))).tanh())
        logits = self.head(self.second(h).tanh())
        return logits if mask is None else logits * mask[..., None]


@pytest.fixture
def ids():
    return torch.randint(4, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(0))


def aligned(model, ids):
    return {
        tag: v for tag, v in measure(model, ids, ids).items() if tag.startswith("nhl_alignment/")
    }


def cka(features, labels):
    return oracle.cka(oracle.kernel(features.flatten(0, 1)), oracle.target_kernel(labels))


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda h: h.flip(1), lambda h: h.flip(-2)),
        (lambda h: h.roll(2, 1), lambda h: h.roll(-2, 1)),
        (lambda h: h[:, ORDER], lambda h: h[:, ORDER.argsort()]),
        (lambda h: h[:, ORDER], put_back),
        (
            lambda h: h.index_select(1, ORDER),
            lambda h: h.new_zeros(h.shape).index_copy(1, ORDER, h),
        ),
        (lambda h: h[:, ORDER], lambda h: h.gather(1, spread(ORDER.argsort(), h))),
        (lambda h: h[:, ORDER], lambda h: torch.zeros_like(h).scatter(1, spread(ORDER, h), h)),
        (lambda h: h.flip(1), lambda h: h.mT.flip(2).mT),
    ],
)
def test_a_reordered_layer_has_its_own_targets(there, back, ids):
    model = Tagger(there, back)
    first = model.first(model.embed(ids)).tanh()
    expected = [cka(first, ids), cka(model.second(first).tanh(), ids)]
    assert list(aligned(model, ids).values()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "back",
    [
        lambda h: h.flip(-1),
        lambda h: h[..., ORDER],
        lambda h: h.flip(1).cumsum(1).flip(1),
        lambda h: h.roll(1, 1).cumsum(1).roll(-1, 1),
        lambda h: h + h.roll(1, 1),
    ],
)
def test_alignment_stays_where_the_positions_keep_or_regain_their_order(back, ids):
    model = Tagger(back=back)
    expected = cka(model.first(model.embed(ids)).tanh(), ids)
    assert aligned(model, ids)["nhl_alignment/layer_1"] == pytest.approx(expected, rel=1e-5)


def test_sorting_packed_sequences_by_length_moves_no_position(ids):
    class Packed(Tagger):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(WIDTH, WIDTH)

        def forward(self, ids, lengths):
            h = self.first(self.embed(ids)).tanh()
            packed = rnn.pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
            h, _ = rnn.pad_packed_sequence(self.gru(packed)[0], True, total_length=LENGTH)
            return self.head(h)

    model, lengths = Packed(), torch.arange(SAMPLES) % LENGTH + 1
    found = measure(model, (ids, lengths), ids)["nhl_alignment/layer_1"]
    kept = torch.arange(LENGTH) < lengths[:, None]
    features = model.first(model.embed(ids)).tanh()[None, kept]
    assert found == pytest.approx(cka(features, ids[kept]), rel=1e-5)


def test_one_target_a_sample_needs_no_order(ids):
    model, labels = Tagger(back=flipped), torch.arange(SAMPLES) % 2
    means = model.first(model.embed(ids)).tanh().mean(1, keepdim=True)
    found = measure(model, ids, labels)["nhl_alignment/layer_1"]
    assert found == pytest.approx(cka(means, labels), rel=1e-5)


def test_reordered_outputs_take_their_rows_along(ids):
    model = Tagger()
    expected = aligned(model, ids)
    model.head.register_forward_hook(lambda _, __, logits: flipped(logits))
    found = measure(model, ids, flipped(ids), quantities="alignment")
    torch.testing.assert_close(found, expected)
