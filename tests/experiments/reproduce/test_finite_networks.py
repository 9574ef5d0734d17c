"""The reproductions that train or sample finite networks."""

import json
import sys
from pathlib import Path

import pytest
import torch
from scipy import stats

from nhl_lightning.cli import main
from nhl_lightning.experiments.reproduce.depth_separation import pyramid
from nhl_lightning.experiments.reproduce.equilibrium_outputs import (
    Outputs,
    sample_outputs,
    sampling_floor,
)
from nhl_lightning.models.equilibrium import EquilibriumNetwork


@pytest.mark.slow
@pytest.mark.parametrize("name", ["approximation", "depth-separation", "regimes", "equilibrium"])
def test_a_quick_run_bears_out_its_claims(name):
    state = torch.get_rng_state()
    main(["reproduce", name, "--quick"])
    claims = json.loads(Path(f"results/{name}.json").read_text())["claims"]
    assert claims
    assert [claim for claim in claims if not claim["held"]] == []
    assert Path(f"results/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert torch.equal(torch.get_rng_state(), state)


def test_regimes_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match=r"scikit-learn.*nhl-lightning\[examples\]"):
        main(["reproduce", "regimes", "--quick"])


def test_the_pyramid_s_inputs_have_uniform_norms():
    inputs, targets = pyramid(2000, 5)
    norms = inputs.abs().sum(1, keepdim=True)
    torch.testing.assert_close(targets, (1 - norms).clamp_min(0))
    assert stats.kstest(norms[:, 0], stats.uniform(0, 2).cdf).pvalue > 1e-3


def test_outputs_drawn_without_a_matrix_are_those_of_dense_networks():
    row, settings = torch.ones(1, 3), {"activation": "relu", "weight_std": 0.6, "depth": 20}
    with torch.no_grad():
        states = torch.cat(
            [EquilibriumNetwork(3, 6, **settings).hidden_state(row) for _ in range(2500)]
        )
    dense = 0.6 * states.square().mean(1).sqrt()
    drawn = sample_outputs(6, 20_000, weight_std=0.6, injected=1.0, limit=1.0).scales
    assert stats.ks_2samp(dense, drawn).pvalue > 1e-3
    # The test can tell a network without its loop.
    loopless = 0.6 * torch.randn(20_000, 6).relu().square().mean(1).sqrt()
    assert stats.ks_2samp(dense, loopless).pvalue < 1e-3


def test_ks_statistics_match_scipy():
    outputs = Outputs(2 * torch.randn(500), torch.full((500,), 2.0))
    expected = stats.kstest(outputs.values.double(), "norm").statistic
    assert outputs.sampled_ks() == pytest.approx(expected, abs=1e-6)
    crossing = (8 / 3 * torch.tensor(2.0).log().item()) ** 0.5
    gap = stats.norm.cdf(crossing) - stats.norm.cdf(crossing / 2)
    assert outputs.averaged_ks() == pytest.approx(gap, abs=1e-4)
    assert sampling_floor(50_000) == pytest.approx(stats.kstwobign.mean() / 50_000**0.5)
