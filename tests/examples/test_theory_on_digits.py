import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "theory_on_digits.py"


@pytest.mark.slow
def test_the_wide_network_follows_the_limit_on_both_sets():
    runs, limit = runpy.run_path(str(EXAMPLE))["main"]([8, 1024], seeds=1, rows=20, steps=100)
    for tag in ("nhl_alignment/layer_1", "nhl_alignment_held_out/layer_2"):
        narrow, wide = (abs(own[0][tag][-1] - limit[tag][-1]) for own in runs.values())
        assert wide < min(narrow, 0.03), tag
    assert Path("theory_on_digits.png").read_bytes().startswith(b"\x89PNG")
