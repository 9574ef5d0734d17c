"""Many architectures of the transformers package against forward hooks, at equal sizes."""

import re
from pathlib import Path

import pytest

from tests.reader.survey import SETUPS, surveyed


@pytest.mark.slow
@pytest.mark.parametrize("title", SETUPS)
def test_every_number_is_right_and_every_activation_is_measured(title):
    count, wrong, missed = surveyed(SETUPS[title])
    assert count
    assert not wrong
    assert bool(missed) == (title == "Mixtral")
    assert all("experts" in name for name in missed)


def test_the_manual_lists_the_survey():
    text = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| (.*?) \|", text.partition("## A survey")[2].partition("\n## ")[0])
    assert sorted(name for row in rows[1:] for name in row.split(", ")) == sorted(SETUPS)
