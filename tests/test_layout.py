import re
from pathlib import Path

import nhl_lightning

ORDER = "functional ladder reader quantities metrics limits models panels callbacks experiments"
SOURCE = Path(nhl_lightning.__file__).parent


def imports(part):
    texts = (file.read_text() for file in (SOURCE / part).rglob("*.py"))
    return {
        name for text in texts for name in re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", text)
    }


def test_imports_run_one_way():
    parts = ORDER.split()
    for index, part in enumerate(parts):
        own = {name.partition(".")[2] for name in imports(part) if name.startswith("nhl_lightning")}
        assert {name.partition(".")[0] for name in own} <= set(parts[: index + 1]), part


def test_the_maths_does_not_know_lightning():
    for part in ORDER.split()[:6]:
        assert not [name for name in imports(part) if re.match("(pytorch_)?lightning", name)], part
