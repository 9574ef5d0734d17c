"""The README's program and its demo run as a new user would run them."""

import re
import runpy
import subprocess
import sys

import pytest

from tests import manual, oracle
from tests.manual import ROOT
from tests.runs import events

WITHOUT_EXTRAS = "import sys; sys.modules.update(sklearn=None, wandb=None)\n"


@pytest.mark.slow
def test_the_first_program_gives_its_verdicts_without_the_extras():
    program = WITHOUT_EXTRAS + "".join(manual.code_of("README.md", "python"))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "NHLMonitor:" not in done.stderr
    assert manual.not_printed("README.md", done.stderr) == [], done.stderr
    first, *_, last = events("lightning_logs/version_0").Scalars("nhl_alignment/layer_2")
    assert first.step == 0
    assert last.value > first.value + 0.2


@pytest.mark.slow
def test_the_demo(capsys):
    demo = runpy.run_path(str(ROOT / "examples/digits.py"))
    model, monitor = demo["train"]()
    probe = monitor.run.phase.probe.batches[0]
    demo["serve"]()
    printed = capsys.readouterr().out
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 90
    assert "--logdir logs" in printed
    assert "Nothing needs fixing. Layers 1 and 2 are **learning features**" in printed
    log, net = events("logs/digits/version_0"), model.net
    weights = [net.fc1.weight, net.fc2.weight, net.fc3.weight]
    expected = oracle.scalars(*probe.call.args, probe.targets, weights, [net.fc1.bias, None])
    oracle.assert_scalars({tag: log.Scalars(tag)[-1].value for tag in expected}, expected)
    for layer in (1, 2):
        first, *_, last = log.Scalars(f"nhl_alignment/layer_{layer}")
        assert last.value > first.value + 0.05
        assert 0.3 < log.Scalars(f"nhl_drift/layer_{layer}")[-1].value < 3
