import runpy

import pytest

from tests.manual import ROOT
from tests.runs import events


@pytest.mark.slow
def test_it_memorises_and_later_learns():
    words = runpy.run_path(str(ROOT / "examples/grokking.py"))["main"]()
    assert words[-2:] == ["memorising", "learning features"]
    first, *_, last = events("logs/grokking/version_0").Scalars("val_accuracy")
    assert first.value < 0.6 < 0.9 < last.value
