import json
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from nhl_lightning import cli
from nhl_lightning.experiments.reproduce import Claim, Result, new_figure
from nhl_lightning.experiments.reproduce.registry import REPRODUCTIONS


def test_the_help_lists_every_name(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["nhl_lightning", "reproduce", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("nhl_lightning", run_name="__main__")
    text = capsys.readouterr().out
    assert all(f"\n  {name} " in text for name in [*REPRODUCTIONS, "all"])


def test_all_runs_each_module_and_reports_both_verdicts(monkeypatch, capsys):
    def run(quick):
        claims = [Claim("Up.", "1", "over 0", np.True_), Claim("Down.", "1", "under 0", False)]
        numbers = {4: torch.tensor([0.5, torch.nan]), "seeds": range(2)}
        return Result(new_figure("title", 1, 1), {"small": quick}, numbers, claims)

    for name in REPRODUCTIONS:
        module = import_module(f"nhl_lightning.experiments.reproduce.{name.replace('-', '_')}")
        monkeypatch.setattr(module, "run", run)
    cli.main(["reproduce", "ALL", "--quick", "--out", "new/folder"])
    assert capsys.readouterr().out.count("NOT HELD  Down.") == len(REPRODUCTIONS)
    assert {path.stem for path in Path("new/folder").glob("*.png")} == REPRODUCTIONS.keys()
    record = json.loads(Path("new/folder/relu.json").read_text())
    assert record["numbers"] == {"4": [0.5, None], "seeds": [0, 1]}
    assert record["settings"] == {"small": True}
    assert [claim["held"] for claim in record["claims"]] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["figure2"], "choose from.*linear"), (["linear", "--out", "taken"], "another --out")],
)
def test_wrong_arguments_stop_it_at_once(arguments, message, capsys):
    Path("taken").touch()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["reproduce", *arguments])
    assert re.search(message, capsys.readouterr().err)
