"""Run the tests of a clone of trl, offline, and report those that pass on the pinned release but not on the fork."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

from scripts.series import wheels
from scripts.series.project import Project


def run_pytest(folder: Path, package_folder: Path, options: list[str]) -> dict[str, str | None]:
    """Run the tests in `folder` on the trl in `package_folder`. Return the error of each test, or `None` if it passed."""
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    environment = os.environ | {"PYTHONPATH": str(package_folder), "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=line", "-rN", "--disable-warnings", "-m", "not slow"]
    command += ["--continue-on-collection-errors", f"--junitxml={report}", *options]
    with (folder / "log.txt").open("w") as log:
        subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log)
    if not report.exists():
        raise SystemExit((folder / "log.txt").read_text())
    results: dict[str, str | None] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        errors = [child.get("message", "") for child in case if child.tag in ("failure", "error")]
        if case.find("skipped") is None:
            results[f"{case.get('classname')}.{case.get('name')}"] = errors[0] if errors else None
    return results


def compare(folder: Path, fork: Path, stock: Path, intended: list[str], options: list[str]) -> int:
    """Print the differences, and return how many of them match none of the patterns in `intended`."""
    ours = run_pytest(folder, fork, options)
    passed = sum(error is None for error in ours.values())
    theirs = run_pytest(folder, stock, [*options, "--last-failed", "--last-failed-no-failures=none"])
    different = [name for name, error in theirs.items() if error is None and ours.get(name, "") is not None]
    unexpected = [name for name in different if not any(fnmatchcase(name, pattern) for pattern in intended)]
    for name in unexpected:
        print(f"{name}\n    {ours.get(name, 'It was not collected.')}")
    print(f"{passed} of {len(ours)} tests pass on the fork. {len(different)} pass only on stock trl, ", end="")
    print(f"{len(different) - len(unexpected)} of them by intent.")
    if not passed:
        raise SystemExit("No test passed, so nothing was compared.")
    return len(unexpected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("clone", type=Path)
    arguments, options = parser.parse_known_args()
    project, clone = Project(), arguments.clone.resolve()
    if not (clone / "tests/test_sft_trainer.py").is_file():
        raise SystemExit(f"{clone} is not a clone of trl.")
    intended = tomllib.loads((project.root / "tests/upstream_differences.toml").read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(clone / "tests", folder / "tests")
        shutil.copy(clone / "pyproject.toml", folder)
        wheels.extract(wheels.fetch(project.pin().release), "trl", folder / "stock")
        subprocess.run(
            [sys.executable, "-m", "tests.support.upstream_stand_ins", clone, folder], cwd=project.root, check=True
        )
        unexpected = compare(folder, project.vendor.path, folder / "stock", list(intended), options)
    sys.exit(1 if unexpected else 0)


if __name__ == "__main__":
    main()
