import os
import re
import sys
from pathlib import Path

import pytest
import torch

import nhl_lightning
from tests.simulated import device as simulated

# Two test processes share the cores, and so do the programs that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Those programs start in another folder, and must import the same copy of the package.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(nhl_lightning.__file__).parents[1]), os.environ.get("PYTHONPATH")])
)
# A warning filter would have to import jsonargparse, which is optional.
os.environ["JSONARGPARSE_DEPRECATION_WARNINGS"] = "off"
# cuBLAS reads this once, and deterministic mode needs it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# Where mpi4py is installed without libmpi, importing it raises, and with it every `Trainer()`.
sys.modules["mpi4py"] = None

OPTIONAL = "hypothesis|jsonargparse|mlflow|pandas|sklearn|transformers|wandb"
SECOND_DEVICE = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--simulate",
        choices=["float64", "float32"],
        help="give the `second_device` tests a simulated device with this widest type, not CUDA",
    )


def pytest_configure(config):
    config.stash[SECOND_DEVICE] = torch.device("cuda", 0)
    if widest := config.getoption("--simulate"):
        if reason := simulated.obstacle():
            raise pytest.UsageError(reason)
        config.stash[SECOND_DEVICE] = simulated.install(float64=widest == "float64")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a file that imports a missing optional package."""
    report = yield
    pattern = rf"ModuleNotFoundError: No module named '({OPTIONAL})['.]"
    if report.failed and (missing := re.search(pattern, report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"no {missing[1]}")
        # pytest leaves the half-imported file there, for the next one that imports it to trip on.
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        takes_any_device = "second_device" in getattr(item, "fixturenames", ())
        if takes_any_device:
            item.add_marker(pytest.mark.gpu)
        has_device = (
            takes_any_device if config.getoption("--simulate") else torch.cuda.is_available()
        )
        if item.get_closest_marker("gpu") and not has_device:
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Every test starts from one seed, in an empty folder."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def second_device(pytestconfig):
    """CUDA, or the simulated device under `--simulate`. A test that takes it is marked `gpu`."""
    return pytestconfig.stash[SECOND_DEVICE]


@pytest.fixture
def restored_precision():
    """For tests that switch TF32 on."""
    yield
    torch.set_float32_matmul_precision("highest")
    if hasattr(torch.backends, "fp32_precision"):
        for flags in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            flags.fp32_precision = "none"
