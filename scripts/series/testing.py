"""Run patch tests against a tree other than the installed one."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from . import SeriesError
from .project import Project


@dataclass(frozen=True)
class Outcome:
    passed: bool
    ran: int  # tests that were not skipped
    failures: list[str]  # the exception behind each failure
    output: str


def require_pytest() -> None:
    if importlib.util.find_spec("pytest") is None:
        raise SeriesError(f"{sys.executable} has no pytest. Run `make venv`, and use .venv/bin/python.")


def _hub_stand_ins(folder: Path) -> list[str]:
    """Put the plugin that answers for trl's tiny Hub checkpoints in `folder`, and return the options that load it."""
    tests = Project().root / "tests"
    if not (tests / "hub_stand_ins.py").exists():
        return []
    (folder / "stand_ins").mkdir()
    for name in ("hub_stand_ins.py", "tiny_checkpoints.py"):
        shutil.copy(tests / name, folder / "stand_ins")
    return ["-p", "stand_ins.hub_stand_ins"]


def run_tests(tree: Path, tests: list[str], stop_at_first: bool = False) -> Outcome:
    (tree / "tests/__init__.py").touch()
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(tree), folder])
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        report = Path(folder) / "report.xml"
        # The fork's own pytest settings and conftest.py may lie above `tree`; an upstream checkout has neither
        options = ["-c", os.devnull, f"--rootdir={tree}", f"--confcutdir={tree}", "-p", "no:cacheprovider"]
        options += ["--quiet", "--tb=short", "--show-capture=no", "--disable-warnings", f"--junitxml={report}"]
        options += ["--exitfirst"] if stop_at_first else []
        options += _hub_stand_ins(Path(folder))
        # Python takes a cached module for current if size and second match, as they can between two checkouts
        for cached in tree.rglob("*.pyc"):
            cached.unlink()
        result = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *tests],
            cwd=tree,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failures = []
    for failure in (child for case in cases for child in case if child.tag in ("failure", "error")):
        raised = [line[1:].strip() for line in (failure.text or "").splitlines() if line.startswith("E ")]
        failures.append("\n".join(raised) or failure.get("message", ""))
    ran = sum(case.find("skipped") is None for case in cases)
    return Outcome(result.returncode == 0, ran, failures, "\n".join(result.stdout.splitlines()[-40:]))
