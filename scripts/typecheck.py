"""Run mypy on our source alone: `python -m scripts.typecheck`."""

import os
import subprocess
import sys

from scripts.series.project import Project


def main() -> int:
    project = Project()
    # Our modules are checked through their links in the vendored tree, where their relative imports resolve
    modules = [str(project.vendor.path / path) for path in project.modules()]
    command = [sys.executable, "-m", "mypy", "setup.py", "scripts", "examples", *modules]
    return subprocess.run(
        command, cwd=project.root, env=os.environ | {"MYPYPATH": str(project.vendor.path)}
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
