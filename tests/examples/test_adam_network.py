import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example_uses_the_code_that_the_sweep_prints(capsys):
    example = ROOT / "examples" / "adam_network.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    verdicts = re.findall(r"± \S+  (.+)", printed)
    assert verdicts == ["inconclusive", "blowing up", "learning features", "learning features"]
    before, after = map(float, re.findall(r"([\d.]+) at width 1024", printed))
    assert after < before
    code = re.findall(r"(?m)^    +(transfer_.*|base = .*)$", printed)
    assert len(code) == 3
    text = example.read_text(encoding="utf-8").replace("INPUTS", "inputs").replace("BASE", "base")
    assert [line for line in code if line not in text] == []
