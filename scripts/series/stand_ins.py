"""
The upstream functions in whose place our code runs. A release that changes one merges cleanly, and to no effect.

A patch names each in a trailer: `Stands-In: FILE:FUNCTION MODULE`, where `MODULE` is ours and has to follow it.
"""

import ast
import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from .git import Repo
from .patch import Message


@dataclass(frozen=True)
class StandIn:
    file: str
    function: str  # with its class, as in `DPOTrainer._prepare_dataset`
    module: str

    @classmethod
    def parse(cls, trailer: str) -> "StandIn":
        place, _, module = trailer.partition(" ")
        file, _, function = place.partition(":")
        return cls(file, function, module.strip())

    def code(self, repo: Repo, commit: str) -> list[str]:
        """Return the function's lines in `commit`, without comments or docstring. It has none if it is not there."""
        if self.file not in repo.files(commit):
            return []
        node: ast.AST | None = ast.parse(repo.run("show", f"{commit}:{self.file}"))
        for name in self.function.split("."):
            node = next((child for child in getattr(node, "body", ()) if getattr(child, "name", None) == name), None)
        if not isinstance(node, ast.FunctionDef):
            return []
        node.body = node.body[1:] if ast.get_docstring(node) else node.body
        return ast.unparse(node).splitlines()


def stand_ins(repo: Repo, start: str = "base", end: str = "HEAD") -> list[StandIn]:
    messages = (Message.parse(repo.message(commit)) for commit in repo.commits(start, end))
    return [StandIn.parse(trailer) for message in messages for trailer in message.values("Stands-In")]


def changes(repo: Repo) -> Iterator[str]:
    """In a rebase, describe each such function that differs between the two releases."""
    for item in stand_ins(repo, "old-base", "old"):
        old, new = item.code(repo, "old-base"), item.code(repo, "base")
        if old != new:
            diff = list(difflib.unified_diff(old, new, lineterm=""))[2:]
            what = "changed" if new else "removed"
            yield "\n".join(
                [f"Upstream {what} `{item.function}` in {item.file}. {item.module} runs in its place:", *diff]
            )
