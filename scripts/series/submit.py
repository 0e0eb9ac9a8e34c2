"""`submit`: prepare one patch, with its dependencies, as an upstream pull request. Nothing is pushed."""

import importlib.util
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from . import SeriesError, history
from .git import Repo, complaint
from .patch import Patch, dependencies, find
from .project import Project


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


def _lint(tree: Path, files: list[str]) -> None:
    if importlib.util.find_spec("ruff") is None:
        raise SeriesError(f"{sys.executable} has no ruff. Run `make venv`, and use .venv/bin/python.")
    files = [file for file in files if file.endswith(".py") and (tree / file).exists()]
    if not (tree / "pyproject.toml").exists():
        (tree / "ruff.toml").write_text(_RUFF_SETTINGS, encoding="utf-8")
    for command in (["check", "--output-format=concise"], ["format", "--check"]):
        result = subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--no-cache", *files], cwd=tree, capture_output=True, text=True
        )
        if result.returncode:
            raise SeriesError(f"`ruff {command[0]}` fails with trl's settings:\n{result.stdout}{result.stderr}")


def _description(patch: Patch, needed: list[Patch]) -> str:
    message = patch.message
    parts = [f"# {patch.subject}", message.body, *(f"Related: {url}" for url in message.values("Bug"))]
    if needed:
        parts.append("\n".join(["It builds on these commits, included here:\n", *(f"- {p.subject}" for p in needed)]))
    parts.append(f"To test it: `pytest {' '.join(patch.tests)}`")
    parts.append(
        "<!-- Before you send this: read CONTRIBUTING.md, run `make precommit`, and fill in trl's PR template, which "
        "asks how AI was used. You must understand the change and vouch for it. trl does not review fully "
        "AI-generated PRs from first-time contributors. -->"
    )
    return "\n\n".join(parts) + "\n"


def _for_upstream(repo: Repo, patches: list[Patch]) -> str:
    """Rewrite the checked-out commits without our trailers, and with trl's licence on new files. Return the last."""
    lines = repo.lines("show", "base:trl/__init__.py")
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    licence = "".join(f"{line}\n" for line in comments).encode()
    head = "base"
    files: dict[str, bytes | None] = {}
    for patch, commit in zip(patches, repo.commits(), strict=True):
        for path in repo.lines("diff", "--name-only", "--diff-filter=A", f"{commit}^", commit):
            if licence and path.endswith(".py"):
                content = repo.raw("show", f"{commit}:{path}")
                gap = b"\n\n" if content.startswith((b"def ", b"class ", b"@")) else b"\n"
                files[path] = licence + gap + content
        bookkeeping = {trailer for trailer in patch.message.trailers if trailer[0] != "Bug"}
        head = repo.recommit(commit, head, files, patch.message.without(bookkeeping))
    return head


def _make_branch(clone: Repo, branch: str, mails: dict[str, bytes], files: list[str]) -> None:
    """Commit in a temporary worktree, so that the user's checkout stays as it is, whatever happens."""
    head = clone.attempt("rev-parse", "HEAD", env={"LC_ALL": "C"})
    if b"dubious ownership" in head.stderr:
        raise SeriesError(f"git refuses {clone.path}, which belongs to another user:\n{complaint(head)}")
    if head.returncode or not (clone.path / "trl").is_dir():
        raise SeriesError(f"{clone.path} is not a git clone of trl.")
    if not clone.attempt("rev-parse", "--verify", f"refs/heads/{branch}").returncode:
        raise SeriesError(f"{clone.path} already has the branch {branch}. Delete or rename it first.")
    with tempfile.TemporaryDirectory() as folder:
        tree = Repo(Path(folder) / "trl", isolated=False)
        clone.run("worktree", "add", "--quiet", "--detach", str(tree.path))
        try:
            for name, mail in mails.items():
                result = tree.attempt("am", "--keep", "--3way", stdin=mail)
                if result.returncode:
                    raise SeriesError(
                        f"`git am` of {name} failed in {clone.path}:\n{complaint(result)}\nIf it does not apply, "
                        "check out the tag of the pinned release there, submit again, and rebase the branch."
                    )
            _lint(tree.path, files)
            tree.run("branch", branch)
        finally:
            clone.run("worktree", "remove", "--force", str(tree.path))


def submit(project: Project, name: str, into: Path | None) -> None:
    patches = project.patches() + project.offers()
    patch = find(patches, name)
    needed = dependencies(patches, patch)
    for member in (patch, *needed):
        if not member.is_for_upstream:
            raise SeriesError(f"{member.path.name} is marked `Forwarded: not-needed`: it is not meant for upstream.")

    with history.built(project) as repo:
        history.select(repo, [*needed, patch])
        files = repo.changed("base", "HEAD")
        repo.run("reset", "--quiet", "--hard", _for_upstream(repo, [*needed, patch]))
        _lint(repo.path, files)
        mails = history.format_patches(repo, "base", "HEAD")
    mails = {f"{number}-{name}": mail for number, (name, mail) in enumerate(mails.items(), 1)}

    slug = patch.message.slug
    folder = project.root / "submit" / slug
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.patch"):
        old.unlink()
    for file, mail in mails.items():
        (folder / file).write_bytes(mail)
    description = folder / "PR.md"
    text = _description(patch, needed)
    if description.exists() and description.read_text(encoding="utf-8") != text:
        description = folder / "PR.new.md"  # the first may hold the user's edits
    description.write_text(text, encoding="utf-8")
    print(f"Wrote {len(mails)} patch file(s) and {description.name} to {folder}. Apply them with `git am -k`.")
    if into is not None:
        if not into.is_dir():
            raise SeriesError(f"{into} does not exist. Clone trl there first.")
        _make_branch(Repo(into.resolve(), isolated=False), slug, mails, files)
        print(f"Made the branch {slug} in {into}. Nothing was pushed.")
