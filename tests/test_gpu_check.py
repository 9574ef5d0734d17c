"""gpu_check.py, and through it the `second_device` tests on the simulated device."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_check
from tests.conftest import OPTIONAL
from tests.simulated.device import obstacle

ROOT = Path(__file__).parents[1]
simulating = pytest.mark.skipif(obstacle() is not None, reason=str(obstacle()))
HIDING = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in {0} else super().find_spec(name, *rest)

    @classmethod
    def find_distributions(cls, context):
        return [] if context.name in {0} else super().find_distributions(context)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def run(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def without(*packages):
    """A PYTHONPATH on which these packages cannot be imported, as on a bare GPU machine."""
    Path("sitecustomize.py").write_text(HIDING.format(packages))
    return os.getcwd()


def with_a_broken_mpi():
    """As on GPU images that have mpi4py and no libmpi."""
    for folder in ("mpi4py", "mpi4py-4.0.0.dist-info"):
        Path(folder).mkdir()
    Path("mpi4py/__init__.py").touch()
    Path("mpi4py/MPI.py").write_text("raise RuntimeError('cannot load MPI library')")
    Path("mpi4py-4.0.0.dist-info/METADATA").write_text("Name: mpi4py\nVersion: 4.0.0\n")


@pytest.mark.slow
@simulating
def test_a_rehearsal_without_the_optional_packages():
    path = without(*OPTIONAL.split("|"), "xdist")
    with_a_broken_mpi()
    done = run(ROOT / "gpu_check.py", "--rehearse", PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.rpartition("\n\n")[2].splitlines()
    table = dict(re.split(" {2,}", line, maxsplit=1) for line in lines)
    assert "no GPU result" in table["Card"]
    assert re.fullmatch(r"\d\d+ passed, 0 failed, \d+ skipped", table["Tests"])
    assert "accuracy" in table["Digits example"]
    assert table["Syncs in the metrics' updates"] == "0"
    assert any("the floor" in name and "ms on cpu" in value for name, value in table.items())
    assert table["Result"].startswith("passed")


@pytest.mark.slow
@simulating
def test_a_device_without_float64():
    options = ["-m", "gpu and not slow", "--simulate", "float32", "-p", "no:cacheprovider"]
    done = run("-m", "pytest", ROOT / "tests/second_device", "--tb=short", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d\d+ passed", done.stdout)


@pytest.mark.slow
def test_without_a_gpu_it_says_so():
    done = run(ROOT / "gpu_check.py", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0
    assert re.match("No CUDA device.*Nothing was checked", done.stdout)


def test_a_missing_dependency_is_named():
    done = run(ROOT / "gpu_check.py", PYTHONPATH=without("jaxtyping"))
    assert done.returncode == 2
    assert "lacks jaxtyping" in done.stdout


@pytest.mark.parametrize(
    ("source", "row"),
    [
        ("def test_wrong(): assert False", ("Failed", "test_wrong")),
        ("import not_installed", ("Failed", "tests.test_own")),
        ("def test_absent(): pytest.skip()", ("Tests", "0 passed, 0 failed, 1 skipped")),
        ("def test_crash(): os._exit(3)", ("Failed", "pytest ended with status 3")),
    ],
)
def test_what_goes_wrong_in_the_tests_fails_the_check(source, row, tmp_path, monkeypatch):
    Path("tests").mkdir()
    Path("tests/test_own.py").write_text(
        f"import os, pytest\npytestmark = pytest.mark.gpu\n{source}"
    )
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    gpu_check.run_tests(table := gpu_check.Table(), [])
    assert row in table.rows
    assert not table.passed


@pytest.mark.parametrize(
    ("text", "passed"), [("torch.old is deprecated", True), ("NHLMonitor: it failed", False)]
)
def test_only_a_notice_is_a_warning_that_fails_the_check(text, passed, tmp_path, monkeypatch):
    Path("tests").mkdir()
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    Path("tests/test_own.py").write_text(
        f"import pytest, warnings\n@pytest.mark.gpu\ndef test_it(): warnings.warn({text!r})"
    )
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    gpu_check.run_tests(table := gpu_check.Table(), [])
    assert table.passed == passed


def test_tests_that_hang_are_stopped(tmp_path, monkeypatch):
    Path("tests").mkdir()
    Path("tests/test_own.py").write_text("import signal\nsignal.pause()")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "SECONDS_FOR_TESTS", 0.5)
    gpu_check.run_tests(table := gpu_check.Table(), [])
    assert table.rows[0][0] == "Stopped"
    assert not table.passed


def test_a_benchmark_that_disagrees_fails_the_check(monkeypatch):
    def disagreeing(*_):
        raise SystemExit("The floor disagrees")

    monkeypatch.setattr("benchmarks.floor.against_the_floor", disagreeing)
    gpu_check.run_benchmark(table := gpu_check.Table(), 64, "cpu", 0)
    assert not table.passed
