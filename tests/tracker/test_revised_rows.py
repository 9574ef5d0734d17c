"""Format 2's reader took other rows or layers of some models. Their baselines must not be used."""

from pathlib import Path

import pytest
import torch
from torch import nn

from nhl_lightning import NHLWarning, Tracker
from tests.networks import Net

#: By kind, what release 0.2.0 saved after step 1: the tracker's state and the model's.
SAVED = Path(__file__).parents[1] / "callbacks" / "checkpoints" / "revised_rows_format_2.pt"


def _own_mask(s, x):
    kept = x[..., :1] > -0.5
    return s.head((s.hidden(x).tanh() * kept).sum(1) / kept.sum(1))


def _normalised_heads(s, x):
    heads = s.queries(x).view(len(x), -1, 2, 2)
    heads = heads * heads.pow(2).mean(-1, keepdim=True).rsqrt()
    return s.head(s.hidden(heads.flatten(2)).tanh().mean(1))


FORWARDS = {
    "last step": lambda s, x: s.head(s.gru(x)[0][:, -1]),
    "own mask": _own_mask,
    "normalised heads": _normalised_heads,
    "patches": lambda s, x: s.forecast(s.hidden(x.view(-1, 2, 3, 4)).tanh().flatten(2)).mT,
    "unchanged": lambda s, x: s.head(s.hidden(x).tanh().mean(1)),
}


def setup(kind):
    layers = {name: nn.Linear(4, 4) for name in ("queries", "hidden", "head")}
    gru = nn.GRU(4, 4, batch_first=True)
    model = Net(FORWARDS[kind], gru=gru, forecast=nn.Linear(12, 3), **layers)
    targets = torch.randn(12, 3, 2) if kind == "patches" else torch.arange(12) % 3
    return model, Tracker(model, torch.randn(12, 6, 4), targets)


def resumed(kind):
    (model, tracker), (state, weights) = setup(kind), torch.load(SAVED, weights_only=True)[kind]
    model.load_state_dict(weights)
    tracker.load_state_dict(state)
    return tracker


@pytest.mark.parametrize("kind", list(FORWARDS)[:-1])
def test_the_baseline_moves_and_the_curves_stay(kind):
    tracker = resumed(kind)
    with pytest.warns(NHLWarning, match="no longer those of the baseline"):
        numbers = tracker.measure(2)
    assert numbers["nhl_drift/layer_1"] == 0
    assert numbers["nhl_kernel_change/layer_1"] < 1e-6
    assert list(tracker.history.steps) == [0, 1, 2]


def test_a_model_that_reads_as_before_keeps_its_baseline():
    tracker = resumed("unchanged")
    saved = tracker.history["nhl_drift/layer_1"][-1]
    assert saved > 0.1
    assert tracker.measure(2)["nhl_drift/layer_1"] == pytest.approx(saved, rel=1e-5)
