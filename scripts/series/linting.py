"""Lint a change as trl would, and place its tests where trl keeps them."""

import ast
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from . import SeriesError
from .git import Repo
from .testing import require


# trl's ruff settings, for when there is no checkout to read them from
_RUFF_SETTINGS = """\
target-version = "py311"
line-length = 119
src = ["trl"]
[lint]
select = ["E", "F", "I", "W", "UP", "B", "T", "C"]
ignore = ["B028", "C408", "C901", "E501"]
[lint.per-file-ignores]
"trl/cli/**.py" = ["T201"]
"__init__.py" = ["F401"]
[lint.isort]
lines-after-imports = 2
known-first-party = ["trl"]
"""


def _ruff(tree: Path, path: str, content: bytes, *command: str) -> bytes:
    require("ruff")
    if not (tree / "pyproject.toml").exists():
        (tree / "ruff.toml").write_text(_RUFF_SETTINGS, encoding="utf-8")
    words = [sys.executable, "-m", "ruff", *command, "--no-cache", "--stdin-filename", path]
    result = subprocess.run(words, cwd=tree, input=content, capture_output=True)
    if result.returncode > 1:
        raise SeriesError(f"ruff fails on {path}:\n{result.stderr.decode()}")
    return result.stdout


def _complaints(tree: Repo, commit: str, path: str) -> Counter[str]:
    content = tree.attempt("show", f"{commit}:{path}").stdout
    found = json.loads(_ruff(tree.path, path, content, "check", "--output-format=json"))
    formatted = Counter(_ruff(tree.path, path, content, "format").splitlines())
    lines = Counter(content.splitlines()) - formatted or formatted - Counter(content.splitlines())
    complaints = [f"{item['code']} {item['message']}" for item in found]
    return Counter([*complaints, *(f"`ruff format` changes {line.decode()!r}" for line in lines.elements())])


def lint(tree: Repo, start: str) -> None:
    """Raise for what ruff finds in the checked-out commit, and did not find at `start`."""
    problems = []
    for path in (path for path in tree.changed(start, "HEAD") if path.endswith(".py")):
        problems += [f"{path}: {text}" for text in _complaints(tree, "HEAD", path) - _complaints(tree, start, path)]
    if problems:
        raise SeriesError("\n".join(["ruff fails with trl's settings:", *problems]))


def _names(module: ast.Module) -> set[str]:
    targets = [target for node in module.body if isinstance(node, ast.Assign) for target in node.targets]
    return {getattr(node, "name", getattr(node, "id", "")) for node in (*module.body, *targets)} - {""}


def _home_of(source: str) -> str:
    """trl has a test file for each module."""
    name = "model_utils.py" if source == "trl/models/utils.py" else Path(source).name
    return f"tests/{'experimental/' if source.startswith('trl/experimental/') else ''}test_{name}"


def move_tests(tree: Repo, tests: list[str], sources: list[str]) -> None:
    """Append the tests of the last commit to trl's file for one of `sources`, unless they would act on its others."""
    home = next((home for home in map(_home_of, sources) if (tree.path / home).is_file()), None)
    for test in tests if home else ():
        ours, theirs = ((tree.path / str(path)).read_text(encoding="utf-8") for path in (test, home))
        own, other = ast.parse(ours), ast.parse(theirs)
        if _names(own) & _names(other) or re.search(r"^\S.*(importorskip|autouse|pytestmark|__main__)", ours, re.M):
            continue
        imports = [node for node in own.body if isinstance(node, ast.Import | ast.ImportFrom)]
        first = next(node.lineno for node in other.body if isinstance(node, ast.Import | ast.ImportFrom)) - 1
        lines, body = theirs.splitlines(), ours.splitlines()[imports[-1].end_lineno :]
        content = "\n".join([*lines[:first], *map(ast.unparse, imports), *lines[first:], *body, ""]).encode()
        content = _ruff(tree.path, str(home), content, "check", "--select=I", "--fix-only")
        (tree.path / str(home)).write_bytes(_ruff(tree.path, str(home), content, "format"))
        tree.run("rm", "--quiet", test)
        tree.run("commit", "--quiet", "--all", "--amend", "--no-edit")
