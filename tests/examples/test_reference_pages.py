import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["equilibrium.md", "constructions.md"])
def test_the_page_s_code_runs_and_its_assertions_hold(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, {})
