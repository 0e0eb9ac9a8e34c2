"""Run mypy on our source alone: `python -m scripts.typecheck`."""

import os
import subprocess
import sys

from scripts.series.project import Project


def main() -> int:
    project = Project()
    # Our package is checked through its link in the vendored tree, where its imports of trl resolve
    command = [sys.executable, "-m", "mypy", "setup.py", "scripts", "examples", str(project.vendor.path / "trl/fork")]
    environment = os.environ | {"MYPYPATH": str(project.vendor.path)}
    return subprocess.run(command, cwd=project.root, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
