"""Move the series' commits onto a new base, one three-way merge at a time. The work can be resumed at any point."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import SeriesError, history, names
from .git import Repo, complaint
from .patch import Message
from .pin import Pin
from .project import COMMAND, Project


@dataclass
class State:
    digest: str  # of the series when the rebase began
    pin: str
    run_tests: bool
    conflicts: dict[str, list[str]] = field(default_factory=dict)  # files, by the subject of their patch
    has_shown_stand_ins: bool = False
    stage: str = "merging"  # or "conflict", "checking", "writing"

    @classmethod
    def load(cls, repo: Repo) -> "State":
        return cls(**json.loads((repo.git_dir / "rebase.json").read_text(encoding="utf-8")))

    def save(self, repo: Repo, stage: str) -> None:
        self.stage = stage
        partial = repo.git_dir / "rebase.json.part"
        partial.write_text(json.dumps(asdict(self)), encoding="utf-8")
        partial.replace(repo.git_dir / "rebase.json")


def prepare(project: Project, folder: Path, pin: Pin) -> Repo:
    """Build the old series (`old-base..old`), which gives git the blobs to merge with, and check out the new base."""
    repo = history.build(project, folder)
    repo.run("tag", "old")
    repo.run("tag", "old-base", "base")
    repo.run("reset", "--quiet", "--hard", "base")
    history.commit_base(repo, pin)
    repo.exclude(["/tests/__init__.py", "/tests/guard_*.py"])
    resolutions = project.root / "trl_fork/rr-cache"
    resolutions.mkdir(exist_ok=True)
    (repo.git_dir / "rr-cache").symlink_to(resolutions)
    repo.run("config", "rerere.enabled", "true")
    return repo


def _unmerged(repo: Repo) -> list[str]:
    return repo.lines("diff", "--name-only", "--diff-filter=U")


def _with_markers(repo: Repo, files: list[str]) -> list[str]:
    paths = {file: repo.path / file for file in files}
    marker = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
    return [file for file, path in paths.items() if path.exists() and marker.search(path.read_bytes())]


def _commit_resolution(repo: Repo, commit: str) -> None:
    repo.run("rerere")
    repo.run("add", "--all")
    repo.run("commit", "--quiet", "--allow-empty", "--cleanup=verbatim", f"--reuse-message={commit}")


def _conflict(subject: str, files: list[str]) -> SeriesError:
    return SeriesError(
        f'Conflict in the patch "{subject}":\n'
        + "".join(f"  trl_fork/rebase/{file}\n" for file in files)
        + f"Edit or delete these files, then run `{COMMAND} rebase --continue`. To give up: `{COMMAND} rebase --abort`."
    )


def merge(repo: Repo, state: State, force: bool = False) -> None:
    """Pick the commits that are left. With `force`, a conflict is noted and settled in the patch's favour."""
    if state.stage == "merging":  # a kill may have left half a pick behind
        (repo.git_dir / "index.lock").unlink(missing_ok=True)
        repo.run("reset", "--quiet", "--hard")
        repo.run("clean", "--quiet", "-df")
    done = history.by_subject(repo)
    for subject, commit in history.by_subject(repo, "old-base", "old").items():
        if subject in done:
            continue
        if state.stage == "conflict" and subject == list(state.conflicts)[-1]:
            if files := _with_markers(repo, state.conflicts[subject]):
                raise _conflict(subject, files)
            _commit_resolution(repo, commit)
            continue
        state.save(repo, "merging")
        result = repo.attempt("cherry-pick", "--keep-redundant-commits", commit)
        if not result.returncode:
            continue
        files = _unmerged(repo)
        if not files:
            raise SeriesError(f'git could not merge "{subject}":\n{complaint(result)}')
        state.conflicts[subject] = files
        if repo.lines("rerere", "remaining"):  # the files for which no resolution is remembered
            if not force:
                state.save(repo, "conflict")
                raise _conflict(subject, files)
            repo.run("cherry-pick", "--abort")
            repo.attempt("-c", "rerere.enabled=false", "cherry-pick", "--no-commit", "-Xtheirs", commit)
        _commit_resolution(repo, commit)
    state.save(repo, "checking")


def _code_diff(repo: Repo, commit: str) -> str:
    """The commit's changes to the package, with their context but without line numbers."""
    diff = repo.run("diff", f"{commit}^", commit, "--", "trl")
    return re.sub(r"^(index |@@ ).*\n", "", diff, flags=re.MULTILINE)


def report(repo: Repo, state: State) -> dict[str, str]:
    """Say what became of each patch that has been picked."""
    new, results = history.by_subject(repo), {}
    for subject, commit in history.by_subject(repo, "old-base", "old").items():
        if subject in new:
            before, after = _code_diff(repo, commit), _code_diff(repo, new[subject])
            if before and not after:
                results[subject] = "already upstream"
            elif subject in state.conflicts:
                results[subject] = "conflicted"
            else:
                results[subject] = "clean" if before == after else "merged"
    return results


def undefined_names(repo: Repo) -> list[str]:
    """What the series leaves undefined, less what is undefined in the release too."""
    files = [file for file in repo.changed("base", "HEAD") if file.startswith("trl/")]
    problems = names.undefined(repo.path, files)
    if problems:
        plain = Repo.create(repo.git_dir / "plain")
        plain.borrow(repo)
        plain.run("checkout", "--quiet", "--force", repo.run("rev-parse", "base"))
        problems -= names.undefined(plain.path, files)
    return sorted(problems)


def drop_upstreamed(repo: Repo, dropped: list[str]) -> str:
    """Return the series without the `dropped` patches, and without trailers for what upstream now has."""
    unwanted = {("Depends-On", subject) for subject in dropped} | {("Adds", path) for path in repo.files("base")}
    head = "base"
    guards: dict[str, bytes | None] = {}
    inherited: dict[str, list[str]] = {}
    for subject, commit in history.by_subject(repo).items():
        text = repo.message(commit)
        message = Message.parse(text)
        needs = message.values("Depends-On")
        extra = [name for need in needs for name in inherited.get(need, []) if name not in needs]
        if subject in dropped:
            guards |= dict.fromkeys(repo.changed(f"{commit}^", commit))
            inherited[subject] = [name for name in [*needs, *extra] if name not in dropped]
            continue
        if unwanted & set(message.trailers):
            text = message.without(unwanted) + "".join(f"Depends-On: {name}\n" for name in dict.fromkeys(extra))
        head = repo.recommit(commit, head, guards, text)
    return head
