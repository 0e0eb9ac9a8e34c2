"""Run patches' tests against a tree other than the installed one."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from . import SeriesError
from .project import Project


@dataclass
class Outcome:
    """Of one test file. `failures` has the exception behind each test that failed."""

    passes: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.passes > 0 and not self.failures

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(self.passes + other.passes, self.failures + other.failures)


def require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise SeriesError(f"{sys.executable} has no {module}. Run `make venv`, and use .venv/bin/python.")


def environment(project: Project, tree: Path) -> dict[str, str]:
    """For a process that imports trl from `tree`, and the tests' helpers from the project."""
    paths = [str(tree), str(project.root), *filter(None, [os.environ.get("PYTHONPATH")])]
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "TRL_EXPERIMENTAL_SILENCE": "1"}
    return os.environ | offline | {"PYTHONPATH": os.pathsep.join(paths)}


def _outcome(case: ElementTree.Element) -> Outcome:
    failures = []
    for failure in (child for child in case if child.tag in ("failure", "error")):
        raised = [line[1:].strip() for line in (failure.text or "").splitlines() if line.startswith("E ")]
        failures.append("\n".join(raised) or failure.get("message", ""))
    return Outcome(int(not failures and case.find("skipped") is None), failures)


def run_tests(project: Project, tree: Path, tests: list[str]) -> dict[str, Outcome]:
    """Run the test files `tests` of `tree`, as a checkout of trl would: with none of the fork's settings."""
    require("pytest")
    options = ["-c", os.devnull, f"--rootdir={tree}", f"--confcutdir={tree}", "-p", "no:cacheprovider"]
    options += ["--tb=short", "--continue-on-collection-errors", "-o", "junit_family=xunit1"]
    if (project.root / "tests/support/hub_stand_ins.py").exists():
        options += ["-p", "tests.support.hub_stand_ins"]
    # Python takes a cached module for current if size and second match, as they can between two checkouts
    for cached in tree.rglob("*.pyc"):
        cached.unlink()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}", *tests]
        result = subprocess.run(command, cwd=tree, env=environment(project, tree), capture_output=True, text=True)
        if not report.exists():
            raise SeriesError(f"pytest did not finish:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        cases = list(ElementTree.parse(report).iter("testcase"))
    return {test: sum((_outcome(case) for case in cases if case.get("file") == test), Outcome()) for test in tests}
