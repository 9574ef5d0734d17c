import re
import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "equilibrium_digits.py"


@pytest.mark.slow
def test_the_example_learns_features_and_stays_contractive(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) > 90
    start, end = map(float, re.search(r"([\d.]+) at the start, ([\d.]+) at the", printed).groups())
    assert end > 2 * start
    events = EventAccumulator("logs/equilibrium/version_0").Reload()
    alignment = events.Scalars("nhl_alignment/layer_1")
    assert alignment[-1].value > alignment[0].value + 0.1
    assert all(0 < point.value < 1 for point in events.Scalars("nhl_contraction/layer_1"))
