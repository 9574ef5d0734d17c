"""Run the CUDA tests, the digits example and the benchmark against the floor, and sum them up.

It installs nothing and uses no network. It needs pytest and the package's required dependencies.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent
NEEDED = (
    *("torch", "lightning", "pytorch_lightning", "torchmetrics", "tensorboard", "numpy"),
    *("matplotlib", "PIL", "tqdm", "jaxtyping", "pytest"),
)
#: Leaves the benchmark two of the eight minutes that the check may take.
SECONDS_FOR_TESTS = 330


@dataclass
class Table:
    rows: list[tuple[str, str]] = field(default_factory=list)
    passed: bool = True

    def add(self, name: str, value: str, *, passed: bool = True) -> None:
        self.rows.append((name, value))
        self.passed &= passed

    def __str__(self) -> str:
        width = max(len(name) for name, _ in self.rows)
        return "\n".join(f"{name:<{width}}  {value}" for name, value in self.rows)


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: test on a simulated device, and run a small benchmark on the CPU",
    )
    rehearse = parser.parse_args().rehearse
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        print(f"{sys.executable} lacks {', '.join(missing)}. Nothing was checked.")
        return 2
    # This tree, and not an installed release, is what the check is about.
    sys.path.insert(0, str(ROOT / "src"))
    import lightning
    import torch

    if not rehearse and not torch.cuda.is_available():
        print(f"No CUDA device: torch {torch.__version__} sees none. Nothing was checked.")
        print("To try the check itself on a simulated device, add --rehearse.")
        return 0
    table = Table()
    card = "none: a rehearsal, and no GPU result" if rehearse else torch.cuda.get_device_name(0)
    table.add("Card", card)
    versions = {
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or "none",
        "Lightning": lightning.__version__,
    }
    table.add("Versions", ", ".join(f"{name} {version}" for name, version in versions.items()))
    run_tests(table, ["--simulate", "float64"] if rehearse else [])
    run_benchmark(table, *((64, "cpu", 0.1) if rehearse else (8192, "cuda", 5.0)))
    minutes = (time.monotonic() - start) / 60
    table.add("Result", f"{'passed' if table.passed else 'FAILED'} in {minutes:.1f} minutes")
    print(f"\n{table}")
    return int(not table.passed)


def run_tests(table: Table, options: list[str]) -> None:
    """In a process of their own, which can be stopped, and which gives the card's memory back."""
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    # Whatever plugins the machine has could only get in the way.
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "tests", "-m", "gpu", "-q", "-rfEs", *options]
        command += ["--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        # The machine's own versions of the dependencies may warn. Only a notice is a failure.
        command += ["-W", "default", "-W", "error:NHLMonitor", "-W", "error:Tracker"]
        command.append(f"--junitxml={report}")
        with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables) as tests:
            try:
                tests.wait(SECONDS_FOR_TESTS)
            except subprocess.TimeoutExpired:
                table.add("Stopped", f"the tests, after {SECONDS_FOR_TESTS} s", passed=False)
                stop(tests)
        if report.exists():
            add_report(table, report)
    if tests.returncode and table.passed:
        table.add("Failed", f"pytest ended with status {tests.returncode}", passed=False)


def stop(tests: subprocess.Popen[bytes]) -> None:
    """When interrupted, pytest still writes its report."""
    tests.send_signal(signal.SIGINT)
    try:
        tests.wait(20)
    except subprocess.TimeoutExpired:
        tests.kill()


def add_report(table: Table, report: Path) -> None:
    """The counts, the names of the tests that failed, and the figures that tests recorded."""
    # A file that could not be imported has no class name, and counts only if that is a failure.
    cases = [(case, outcome(case)) for case in ElementTree.parse(report).iter("testcase")]
    cases = [(case, kind) for case, kind in cases if case.get("classname") or kind == "failed"]
    counts = Counter(kind for _, kind in cases)
    summary = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    table.add("Tests", summary, passed=counts["passed"] > 0)
    for case, kind in cases:
        if kind == "failed":
            table.add("Failed", case.attrib["name"], passed=False)
        for figure in case.iter("property"):
            table.add(figure.attrib["name"], figure.attrib["value"])


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def run_benchmark(table: Table, width: int, device: str, budget: float) -> None:
    import torch

    from benchmarks.harness import recorded

    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with recorded() as comparisons:
        try:
            from benchmarks.floor import against_the_floor

            against_the_floor(width, torch.device(device), budget)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            table.add("Failed", f"the benchmark, with {type(error).__name__}", passed=False)
    for title, ours, floor in comparisons:
        table.add(
            title, f"{ours / floor:.2f}x ({1e3 * ours:.1f} / {1e3 * floor:.1f} ms on {device})"
        )


if __name__ == "__main__":
    sys.exit(main())
