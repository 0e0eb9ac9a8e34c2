"""Import every module of the trl in the working folder, and print what fails, as JSON. The arguments are our files."""

import ast
import importlib
import importlib.util
import json
import sys
from pathlib import Path


def _import_all_that_is_named(path: Path) -> None:
    """An import inside a function would fail only when that is called."""
    package = ".".join(path.parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if not isinstance(node, ast.ImportFrom):
            continue
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        if source.partition(".")[0] == "trl":
            exec(f"from {source} import {', '.join(alias.name for alias in node.names)}", {})


def failures(ours: list[str]) -> list[str]:
    found: dict[str, str] = {}
    for path in sorted(Path("trl").rglob("*.py")) + list(map(Path, ours)):
        is_ours = str(path) in ours
        try:
            importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
            if is_ours:
                _import_all_that_is_named(path)
        except Exception as error:
            # Upstream's own modules may need a library that is not installed
            if is_ours or (getattr(error, "name", None) or "").startswith("trl"):
                found.setdefault(f"{type(error).__name__}: {error}", str(path))
    return [f"{path}: {error}" for error, path in found.items()]


if __name__ == "__main__":
    print(json.dumps(failures(sys.argv[1:])))
