import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "lazy_network.py"


@pytest.mark.slow
def test_the_example_finds_a_lazy_network_and_fixes_it(capsys):
    with pytest.warns(UserWarning, match="mean_field_param_groups") as caught:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert sum("NHLMonitor" in str(warning.message) for warning in caught) == 1
    printed = capsys.readouterr().out
    verdicts = re.findall(r"± \S+  (.+)", printed)
    assert verdicts == ["lazy", "lazy", "learning features", "learning features"]
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%", printed))
    assert before < 50 < 90 < after
    assert Path("logs/after/sweep.png").exists()
