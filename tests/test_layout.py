import re
import subprocess
import sys
from pathlib import Path

import nhl_lightning

PARTS = [
    *("_compat", "functional", "ladder", "probe", "reader", "quantities", "metrics", "rates"),
    *("results", "limits", "models", "panels", "tracker", "capture", "callbacks", "experiments"),
]
SOURCE = Path(nhl_lightning.__file__).parent


def imports(part):
    texts = (file.read_text() for file in (SOURCE / part).rglob("*.py"))
    return {
        name for text in texts for name in re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", text)
    }


def test_imports_run_one_way():
    assert set(PARTS) == {file.parent.name for file in SOURCE.glob("*/__init__.py")}
    for index, part in enumerate(PARTS):
        own = {name.partition(".")[2] for name in imports(part) if name.startswith("nhl_lightning")}
        assert {name.partition(".")[0] for name in own} <= set(PARTS[: index + 1]), part


def test_only_the_adapters_know_lightning():
    for part in set(PARTS) - {"_compat", "models", "callbacks", "experiments"}:
        assert not [name for name in imports(part) if re.match("(pytorch_)?lightning", name)], part


def test_a_tracker_loads_no_lightning():
    program = """if True:
        import sys, torch
        from nhl_lightning import Tracker
        net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        Tracker(net, torch.randn(5, 2)).measure(1)
        assert not {"lightning", "pytorch_lightning"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
