"""Move the commits onto a new base, one three-way merge at a time. The work can be resumed at any point."""

import json
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import SeriesError, history
from .git import MERGING, Repo, complaint
from .patch import Message
from .pin import Pin
from .project import COMMAND


UPSTREAM = "already upstream"


@dataclass
class State:
    """
    Args:
        old_heads (`dict[str, str]`):
            Where each branch was before the move. The tag `old-base` is the release that they were on.
        results (`dict[str, str]`):
            What became of each patch that did not merge by itself, by its subject.
        conflict (`list[str]`):
            The files that wait to be mended.
        guards (`list[str]`):
            The tests of dropped patches, which were written into the project.
    """

    old_pin: str
    new_pin: str
    old_heads: dict[str, str]
    run_tests: bool
    results: dict[str, str] = field(default_factory=dict)
    conflict: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    has_stopped_for_stand_ins: bool = False

    @staticmethod
    def path(repo: Repo) -> Path:
        return repo.git_dir / "rebase.json"

    @classmethod
    def load(cls, repo: Repo) -> "State":
        if not cls.path(repo).exists():
            raise SeriesError("No rebase is in progress.")
        return cls(**json.loads(cls.path(repo).read_text(encoding="utf-8")))

    def save(self, repo: Repo) -> None:
        partial = self.path(repo).with_suffix(".part")
        partial.write_text(json.dumps(asdict(self)), encoding="utf-8")
        partial.replace(self.path(repo))

    def old_commits(self, repo: Repo, branch: str) -> dict[str, str]:
        commits = repo.commits("old-base", self.old_heads[branch])
        return {Message.parse(repo.message(commit)).subject: commit for commit in commits}


def begin(repo: Repo, state: State) -> None:
    """Move the tag `base` and every branch to the new release, and check that out."""
    repo.run("tag", "--force", "old-base", "base")
    state.save(repo)
    (repo.git_dir / MERGING).touch()
    repo.run("checkout", "--quiet", "--detach", "base")
    history.commit_release(repo, Pin.parse(state.new_pin))
    repo.run("tag", "--force", "base")
    for branch in state.old_heads:
        repo.run("branch", "--force", branch, "base")


def _change(before: bytes, after: bytes) -> Counter[bytes]:
    """How many times each line is added or removed."""
    lines = Counter(after.splitlines())
    lines.subtract(before.splitlines())
    return lines


def _wiggle(repo: Repo, file: str) -> bool:
    """
    git stops for changes on neighbouring lines, and wiggle does not.

    Its result is taken only if that adds and removes just the lines that the patch did.
    """
    if shutil.which("wiggle") is None:
        return False
    old, new, patched = (repo.attempt("show", f":{stage}:{file}").stdout for stage in (1, 2, 3))
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"new": new, "old": old, "patched": patched}.items():
            Path(folder, name).write_bytes(content)
        for unit in ("--lines", "--words"):
            command = ["wiggle", "--merge", unit, "--no-ignore", "new", "old", "patched"]
            result = subprocess.run(command, cwd=folder, capture_output=True)
            if result.returncode == 0 and _change(new, result.stdout) == _change(old, patched):
                (repo.path / file).write_bytes(result.stdout)
                return True
    return False


def _with_markers(repo: Repo, files: list[str]) -> list[str]:
    marker = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
    return [file for file in files if (repo.path / file).exists() and marker.search((repo.path / file).read_bytes())]


def _pick(repo: Repo, state: State, subject: str, commit: str) -> list[str]:
    """Put a commit's changes into the work tree, and return the files that a person has to mend."""
    result = repo.attempt("cherry-pick", "--no-commit", commit)
    files = repo.unmerged()
    if result.returncode and not files:
        raise SeriesError(f'git could not merge "{subject}":\n{complaint(result)}')
    removed = set(repo.files("old-base")) - set(repo.files("base"))
    for file in removed.intersection(files):
        (repo.path / file).unlink()
        state.results[subject] = "lost a file"
    for file in _with_markers(repo, files):
        if _wiggle(repo, file):
            state.results[subject] = "wiggled"
    return _with_markers(repo, files)


def _commit(repo: Repo, state: State, subject: str, commit: str) -> None:
    repo.run("add", "--all")
    if not repo.run("diff", "--cached", "--name-only", "--", "trl"):
        state.results[subject] = UPSTREAM
        repo.run("reset", "--quiet", "--hard")
        return
    repo.run("commit", "--quiet", "--cleanup=verbatim", f"--reuse-message={commit}")
    message = Message.parse(repo.message(commit))
    met = {("Depends-On", other) for other, result in state.results.items() if result == UPSTREAM}
    if met & set(message.trailers):
        repo.run("commit", "--quiet", "--amend", "--file=-", stdin=message.without(met).encode())


def _move(repo: Repo, state: State, subject: str, commit: str, force: bool) -> None:
    state.conflict = state.conflict or _pick(repo, state, subject, commit)
    if state.conflict:
        state.results[subject] = "conflicted"
    if state.conflict and force:
        repo.run("reset", "--quiet", "--hard")
        repo.attempt("cherry-pick", "--no-commit", "-Xtheirs", commit)
    elif files := _with_markers(repo, state.conflict):
        state.save(repo)
        raise SeriesError(
            f'Conflict in the patch "{subject}":\n'
            + "".join(f"  trl_fork/vendor/{file}\n" for file in files)
            + f"Mend these files, then run `{COMMAND} rebase --continue`. To give up: `{COMMAND} rebase --abort`."
        )
    _commit(repo, state, subject, commit)
    state.conflict = []
    state.save(repo)


def merge(repo: Repo, state: State, force: bool = False) -> None:
    """Pick the commits that are left. With `force`, a conflict is noted and settled in the patch's favour."""
    (repo.git_dir / "index.lock").unlink(missing_ok=True)  # after a kill
    done = history.by_subject(repo)
    for branch in state.old_heads:
        for subject, commit in state.old_commits(repo, branch).items():
            if subject in done or state.results.get(subject) == UPSTREAM:
                continue
            if not state.conflict:
                repo.run("checkout", "--quiet", "--force", branch)
            _move(repo, state, subject, commit, force)
    repo.run("checkout", "--quiet", "--force", "series")
    (repo.git_dir / MERGING).unlink()
