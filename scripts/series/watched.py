"""
The upstream functions that our code must follow. A release that changes one merges cleanly, and may leave us wrong.

A patch names each in a trailer, with the module under trl/fork/ that follows it:

    Stands-In: FILE:FUNCTION MODULE    our code runs in its place, so a change does nothing
    Relies-On: FILE:FUNCTION MODULE    our code reads what it returns or logs
"""

import ast
import difflib
from dataclasses import dataclass

from .git import Repo
from .patch import Patch


_SPEAKERS = ("warn", "warning", "warning_once", "info", "debug", "error")


class _WithoutWording(ast.NodeTransformer):
    """Takes out what is only said to people: docstrings, and the arguments of exceptions and of log calls."""

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(node.exc.func) if isinstance(node.exc, ast.Call) else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(node.test)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant):
            return None
        if isinstance(node.value, ast.Call) and getattr(node.value.func, "attr", None) in _SPEAKERS:
            return ast.Expr(node.value.func)
        return node


@dataclass(frozen=True)
class Function:
    kind: str
    file: str
    name: str  # with its class, as in `DPOTrainer._prepare_dataset`
    module: str

    @property
    def trailer(self) -> str:
        return f"{self.kind}: {self.file}:{self.name} {self.module}"

    def code(self, repo: Repo, commit: str) -> list[str]:
        """Return the function's lines in `commit`, without comments or wording. It has none if it is not there."""
        source = repo.attempt("show", f"{commit}:{self.file}").stdout
        node: ast.AST | None = ast.parse(source)
        for name in self.name.split("."):
            node = next((child for child in getattr(node, "body", ()) if getattr(child, "name", None) == name), None)
        if not isinstance(node, ast.FunctionDef):
            return []
        return ast.unparse(_WithoutWording().visit(node)).splitlines()

    def diff(self, repo: Repo, old: str, new: str) -> list[str]:
        return list(difflib.unified_diff(self.code(repo, old), self.code(repo, new), lineterm="", n=2))[2:]


def functions(patches: list[Patch]) -> list[Function]:
    found = []
    for kind, value in (trailer for patch in patches for trailer in patch.message.trailers):
        if kind in ("Stands-In", "Relies-On"):
            place, _, module = value.partition(" ")
            file, _, name = place.partition(":")
            found.append(Function(kind, file, name, module.strip()))
    return found
