"""The reader's stages import only from earlier ones."""

import re
from pathlib import Path

from nhl_lightning import reader

STAGES = ["record", "graph", "layers", "values"]


def test_the_stages_are_in_order():
    home = Path(reader.__file__).parent
    assert {file.parent.name for file in home.glob("*/__init__.py")} == set(STAGES)
    for index, stage in enumerate(STAGES):
        text = "".join(file.read_text(encoding="utf-8") for file in (home / stage).glob("*.py"))
        imported = set(re.findall(r"(?m)^from nhl_lightning\.reader\.?(\w*)", text))
        assert imported <= set(STAGES[: index + 1]), stage
