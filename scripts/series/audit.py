"""Find what a textually clean merge has broken, and what the release has changed for our users."""

import ast
import json
import subprocess
import sys
from pathlib import Path

from .git import Repo
from .project import Project
from .testing import environment, require


def our_files(repo: Repo, carried: list[str]) -> list[str]:
    """The modules that nobody but us has tested on this release: the patched ones, the carried ones, and our own."""
    paths = [repo.path / file for file in repo.changed("base", "series") if file.startswith("trl/")]
    paths += [path for folder in (*carried, "trl/fork") for path in (repo.path / folder).rglob("*.py")]
    paths += [repo.path / file for file in carried]
    return sorted({str(path.relative_to(repo.path)) for path in paths if path.suffix == ".py" and path.exists()})


def bad_names(tree: Path, files: list[str]) -> list[str]:
    """Names that are undefined or defined twice, and syntax errors."""
    require("ruff")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--target-version=py311"]
    command += ["--select=F821,F811", "--output-format=concise", "--quiet", *files]
    return subprocess.run(command, cwd=tree, capture_output=True, text=True).stdout.splitlines()


def bad_imports(project: Project, tree: Path, files: list[str]) -> list[str]:
    """Import every module of `tree` in another process. `files` must all import, and so must what they import late."""
    command = [sys.executable, "-m", f"{__package__}.importing", *files]
    result = subprocess.run(command, cwd=tree, env=environment(project, tree), capture_output=True, text=True)
    if result.returncode:
        return [f"Importing the modules failed:\n{result.stderr[-2000:]}"]
    return json.loads(result.stdout.splitlines()[-1])


def _public_names(repo: Repo, commit: str) -> set[str]:
    """What the packages export, and the fields of the configs."""
    names = set()
    for file in repo.files(commit):
        if not file.endswith(("__init__.py", "_config.py")):
            continue
        package = ".".join(Path(file).parent.parts)
        for node in ast.walk(ast.parse(repo.raw("show", f"{commit}:{file}"))):
            if isinstance(node, ast.ImportFrom) and node.level and file.endswith("__init__.py"):
                names |= {f"{package}.{alias.name}" for alias in node.names if not alias.name.startswith("_")}
            elif isinstance(node, ast.ClassDef):
                fields = [item.target for item in node.body if isinstance(item, ast.AnnAssign)]
                names |= {f"{node.name}.{ast.unparse(target)}" for target in fields}
    return names


def public_changes(repo: Repo) -> list[str]:
    old, new = _public_names(repo, "old-base"), _public_names(repo, "base")
    # A class that has come or gone is listed, and its fields are not
    kept = {name.partition(".")[0] for name in old} & {name.partition(".")[0] for name in new}
    changed = [name for name in sorted(old ^ new) if name.startswith("trl.") or name.partition(".")[0] in kept]
    return sorted(f"{'removed' if name in old else 'added':<9}{name}" for name in changed)
