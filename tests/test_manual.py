"""The manual's programs print what it shows, its commands exist, and its lists are complete."""

import ast
import os
import re
import shlex
import socket
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import nhl_lightning
from nhl_lightning import cli
from tests import manual
from tests.manual import PAGES, ROOT, blocks, code_of, text_of

SEVERAL_PROCESSES = "docs/how-to/several-processes.md"
#: The pages whose program runs beside other checks of it, and where.
RUN_ELSEWHERE = {
    "README.md": "tests/test_readme.py",
    "docs/constructions.md": "tests/examples/test_reference_pages.py",
    "docs/equilibrium.md": "tests/examples/test_reference_pages.py",
    "docs/layers.md": "tests/reader/test_architectures.py",
    "docs/rates.md": "tests/rates/test_adam.py",
}
SLOW = ["tutorial", "diagnosing", "plain-loop", "transformer", "checkpoint", "export", "solver"]
SLOW += ["theory", "hugging-face-trainer"]
#: By the words that show that a page needs it.
OPTIONAL = {
    "from sklearn": "sklearn",
    "from transformers": "transformers",
    "TrainingArguments": "accelerate",
}
PUBLIC_PARTS = ("functional", "ladder", "limits", "metrics", "models", "panels", "quantities")


def programs():
    for page in PAGES:
        if code_of(page, "python") and page not in (SEVERAL_PROCESSES, *RUN_ELSEWHERE):
            yield pytest.param(page, marks=[pytest.mark.slow] * (Path(page).stem in SLOW))


def commands(page):
    lines = "".join(code_of(page, "sh")).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize("page", list(programs()))
def test_a_page_prints_what_it_shows(page):
    for words, package in OPTIONAL.items():
        if words in "".join(code_of(page, "python")):
            pytest.importorskip(package)
    _, printed = manual.run(page)
    assert manual.not_printed(page, printed) == [], printed
    for program, *arguments in commands(page):
        if (program, arguments[0]) == ("nhl-lightning", "report"):
            cli.main(arguments)
            written = Path(arguments[-1]).iterdir()
            assert [file.name for file in written if f"`{file.name}`" not in text_of(page)] == []
        elif program == "tensorboard":
            assert list(Path(arguments[-1]).rglob("events.*"))


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_the_page_on_several_processes_prints_what_it_shows():
    Path("train.py").write_text("".join(code_of(SEVERAL_PROCESSES, "python")), encoding="utf-8")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command, variables = [sys.executable, "train.py"], os.environ | loopback
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "NHLMonitor:" not in done.stderr
    assert manual.not_printed(SEVERAL_PROCESSES, done.stdout) == []


def test_no_block_escapes_the_tests():
    for page in PAGES:
        languages = [language for language, _, _ in blocks(page)]
        assert 2 * len(languages) == len(re.findall(r"(?m)^ *```", text_of(page))), page
        assert set(languages) <= {"python", "text", "sh"}, page
        assert "text" not in languages or "python" in languages, page
    for page, test in RUN_ELSEWHERE.items():
        assert f'"{Path(page).name}"' in text_of(test)
        assert not code_of(page, "text") or "not_printed" in text_of(test), page


def test_other_words_or_numbers_are_not_taken_for_the_shown_ones():
    page = "docs/how-to/checkpoint.md"
    shown = "".join(code_of(page, "text"))
    assert manual.not_printed(page, f"before\n{shown}after") == []
    assert manual.not_printed(page, shown.replace("trained", "tuned"))
    assert manual.not_printed(page, shown.replace(" 0.", " 1."))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_exist(page):
    for program, *arguments in commands(page):
        check_command(Path(program).name, arguments)


def check_command(program, arguments):
    """For those that install, serve or take minutes, and so cannot run here."""
    makefile = text_of("Makefile")
    match program, *arguments:
        case "make", target, *variables:
            assert f"\n{target}:" in makefile
            assert all(f"\n{each.partition('=')[0]} ?=" in f"\n{makefile}" for each in variables)
        case ("nhl-lightning", *rest) | ("python", "-m", "nhl_lightning", *rest):
            cli._parser().parse_args(rest)
        case "python", "-m", module, *_:
            path = ROOT / module.replace(".", "/")
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()
        case "python", script, *rest:
            source = text_of(script)
            assert [flag for flag in rest if flag[:2] == "--" and f'"{flag}"' not in source] == []
        case "pytest", path, *_:
            assert (ROOT / path).exists()
        case ("pip", "install", ".") | ("tensorboard", "--logdir", _) | ("zensical", "serve"):
            pass
        case _:
            pytest.fail(f"No check is known for `{shlex.join([program, *arguments])}`.")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    text = text_of(page)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    files = re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py\b", text)
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_reference_has_every_public_name_and_no_other():
    text = "".join(text_of(page) for page in PAGES if page.startswith("docs/reference/"))
    paths = re.findall(r"(?m)^::: nhl_lightning\.(\S+)", text)
    documented = {reduce(getattr, path.split("."), nhl_lightning) for path in paths}
    modules = [nhl_lightning, *(import_module(f"nhl_lightning.{part}") for part in PUBLIC_PARTS)]
    assert documented == {getattr(module, name) for module in modules for name in module.__all__}
    assert [each for each in documented if not each.__doc__] == []


def test_the_notices_page_has_every_kind_and_no_other():
    in_source = set()
    for file in Path(nhl_lightning.__file__).parent.rglob("*.py"):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        in_source.update(kinds_in(tree, every_dict=file.stem in ("doubts", "undefined")))
    assert set(re.findall(r"(?m)^\| `([a-z_]+)", text_of("docs/notices.md"))) == in_source


def kinds_in(tree, every_dict):
    """A kind is passed to a method that gives a notice, or is a key among doubts or notices."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="give" | "notify" | "_switch_off")):
                kinds = node.args[:1]
            case ast.Subscript(value=ast.Name(id="notices") | ast.Attribute(attr="doubts")):
                kinds = [node.slice]
            case ast.Assign(targets=[ast.Name(id="CAUSES")]):
                kinds = node.value.elts
            case ast.FunctionDef(name="doubts"):
                kinds = [k for d in ast.walk(node) if isinstance(d, ast.Dict) for k in d.keys]
            case ast.Dict() if every_dict:
                kinds = node.keys
            case _:
                continue
        for kind in kinds:
            start = kind.values[0] if isinstance(kind, ast.JoinedStr) else kind
            if isinstance(start, ast.Constant):
                yield start.value.rstrip(": ")
