import json
import os
import re
import runpy
import sys
from base64 import b64decode
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from nhl_lightning import NHLMonitor, cli
from nhl_lightning.experiments.reproduce import Claim, Result, new_figure
from nhl_lightning.experiments.reproduce.registry import REPRODUCTIONS
from tests.runs import Model, fit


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


def test_seeds_reach_the_reproduction(monkeypatch):
    def reproduce(name, quick, seeds):
        return Result(new_figure("title", 1, 1), {"seeds": seeds}, {}, [])

    monkeypatch.setattr(cli, "reproduce", reproduce)
    cli.main(["reproduce", "relu", "--seeds", "3"])
    assert json.loads(Path("results/relu.json").read_text())["settings"] == {"seeds": 3}


@pytest.mark.parametrize("steps", [3, 12])
def test_a_report_needs_no_model(steps):
    monitor = NHLMonitor(name="=run")
    fit(Model(), monitor, max_steps=steps).save_checkpoint("last.ckpt")
    cli.main(["report", "last.ckpt", "--out", "new/folder"])
    monitor.history.to_csv("expected.csv")
    assert Path("new/folder/history.csv").read_text() == Path("expected.csv").read_text()
    assert Path("new/folder/summary.md").read_text(encoding="utf-8").strip() == monitor.summary
    assert {path.name for path in Path("new/folder").glob("*.p*")} == {
        "curves.png",
        "curves.pdf",
        "layers.png",
    }


def reported(monitor, folder="out"):
    fit(Model(), monitor, max_steps=12).save_checkpoint("last.ckpt")
    cli.main(["report", "last.ckpt", "--out", folder])
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.slow
def test_the_page_holds_its_pictures_and_keeps_a_name_as_text():
    files = reported(NHLMonitor(name="<script>x</script>"))
    page = files["report.html"].decode()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    pictures = [b64decode(source.removeprefix("data:image/png;base64,")) for source in sources]
    assert pictures == [files["layers.png"], files["curves.png"]]
    assert "<table>" in page
    assert "<script" not in page
    assert "<code>&lt;script&gt;x&lt;/script&gt;</code>" in page


@pytest.mark.slow
def test_a_report_replaces_an_earlier_one_whole_or_not_at_all(capsys):
    resource = pytest.importorskip("resource")
    Path("out").mkdir()
    Path("out/mine.png").write_text("mine")
    before = reported(NHLMonitor())
    fit(Model(), NHLMonitor(quantities=["drift"]), max_steps=12).save_checkpoint("other.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    capsys.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["report", "other.ckpt", "--out", "out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot write into 'out'" in line
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before
    cli.main(["report", "other.ckpt", "--out", "out"])
    assert before.keys() - {path.name for path in Path("out").iterdir()} == {"layers.png"}


class Unsafe:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read 'a.ckpt': No such file"),
        (Path.mkdir, "holds no checkpoint"),
        (Path.touch, "no checkpoint"),
        (lambda path: path.write_text("step,loss"), "no checkpoint"),
        (lambda path: torch.save([1], path), "no state of an NHLMonitor"),
        (lambda path: fit(Model(), max_steps=1).save_checkpoint(path), "no state of an NHLMonitor"),
        (lambda path: torch.save({"hyper_parameters": Unsafe()}, path), "does not load safely"),
        (lambda path: torch.save({"hyper_parameters": os.getcwd}, path), "does not load safely"),
        (
            lambda path: torch.save({"callbacks": {"NHLMonitor[nhl]": {"version": 9}}}, path),
            "format 9",
        ),
        (
            lambda path: torch.save({"callbacks": {"NHLMonitor[a]": 0, "NHLMonitor[b]": 0}}, path),
            "'a', 'b'",
        ),
    ],
)
def test_a_report_that_cannot_be_made_gets_one_line(write, message, capsys):
    write(Path("a.ckpt"))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", "a.ckpt", "--out", "out"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()
    assert not Path("ran").exists()
