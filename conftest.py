"""Run offline, and only against the fork as this checkout has it."""

import filecmp
import importlib.util
import os
from pathlib import Path

import pytest

from scripts.series import SeriesError, vendor
from scripts.series.project import COMMAND, Project
from tests.support.hub_stand_ins import hub_stand_ins  # noqa: F401


os.environ |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TRL_EXPERIMENTAL_SILENCE"], "1")
os.environ["USE_HUB_KERNELS"] = "0"  # on a GPU, transformers would download them
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # `torch_compile` turns TF32 on for the rest of the process


def _problem(project):
    if not project.vendor.path.exists():
        return f"trl_fork/vendor/ does not exist. Run `{COMMAND} apply`, or `make test`."
    if vendor.is_stale(project):
        return f"trl_fork/vendor/ is stale: patches/ or the pin changed since it was built. Run `{COMMAND} apply`."
    spec = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        return "trl is not installed. Run `make test`."
    installed, expected = Path(spec.origin).parent, project.vendor.path / "trl"
    files = [str(path.relative_to(expected)) for path in (*expected.rglob("*.py"), *expected.glob("fork/**/*.py"))]
    if installed != expected and len(filecmp.cmpfiles(installed, expected, files, shallow=False)[0]) < len(files):
        return f"{installed} is a stock trl, or another build of the fork. Run `pip install -e .`, or `make test`."
    return None


def pytest_sessionstart():
    try:
        problem = _problem(Project())
    except SeriesError as error:
        problem = str(error)
    if problem:
        raise pytest.UsageError(problem)
