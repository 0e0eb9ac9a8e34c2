"""Turn the pin and the patches into git commits, and commits into patches."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import SeriesError, wheels
from .git import Repo, complaint
from .patch import Message, Patch
from .pin import Pin
from .project import COMMAND, Project


def commit_base(repo: Repo, pin: Pin) -> None:
    """Commit the pinned release and the carried paths, and tag the commit `base`."""
    shutil.rmtree(repo.path / "trl", ignore_errors=True)
    wheel = wheels.fetch(pin.release)
    wheels.extract(wheel, "trl", repo.path)
    for path, release in pin.carried.items():
        if wheels.members(wheel, path):
            raise SeriesError(f"trl {pin.release.version} ships {path}. Remove its [[carry]] entry from the pin.")
        wheels.extract(wheels.fetch(release), path, repo.path)
    repo.run("add", "--all", "--force")
    repo.run("commit", "--quiet", "--allow-empty", "--message", f"trl {pin.release.version}")
    repo.run("tag", "--force", "base")


def build(project: Project, folder: Path) -> Repo:
    """Make a repository with the base and one whole commit for each patch."""
    pin, patches = project.pin(), project.patches()
    repo = Repo.create(folder)
    commit_base(repo, pin)
    for patch in patches:
        result = repo.attempt("am", "--keep", "--keep-cr", "--whitespace=nowarn", str(patch.path))
        if result.returncode:
            raise SeriesError(
                f"patches/{patch.path.name} does not apply to trl {pin.release.version}:\n{complaint(result)}\n"
                f"Patches and the pin are generated: restore them with git. To change release, use `{COMMAND} rebase`."
            )
    return repo


@contextmanager
def built(project: Project) -> Iterator[Repo]:
    with tempfile.TemporaryDirectory(prefix="trl-fork-") as folder:
        yield build(project, Path(folder) / "series")


def select(repo: Repo, commits: dict[str, str], patches: list[Patch]) -> None:
    """Check out the base with only `patches` on it. `commits` maps subjects to the commits of the whole series."""
    repo.run("checkout", "--quiet", "--force", "--detach", "base")
    repo.run("clean", "--quiet", "-dfx")
    for patch in patches:
        if repo.attempt("cherry-pick", commits[patch.subject]).returncode:
            files = ", ".join(repo.lines("diff", "--name-only", "--diff-filter=U"))
            repo.attempt("cherry-pick", "--abort")
            raise SeriesError(
                f"{patch.path.name} conflicts in {files} on the base with only its dependencies. Add the missing "
                "`Depends-On:` trailer, or move the hook away from the other patch's lines."
            )


def by_subject(repo: Repo, start: str = "base", end: str = "HEAD") -> dict[str, str]:
    return {Message.parse(repo.message(commit)).subject: commit for commit in repo.commits(start, end)}


def added_files(repo: Repo) -> list[str]:
    return [path for commit in repo.commits() for path in Message.parse(repo.message(commit)).values("Adds")]


def strip_added(repo: Repo) -> None:
    """Take the files that we wrote whole out of the commits, which then hold only edits to upstream's files."""
    head = "base"
    files: dict[str, bytes | None] = dict.fromkeys(added_files(repo))
    for commit in repo.commits():
        head = repo.recommit(commit, head, files)
    repo.run("reset", "--quiet", "--hard", head)


def fold_added(project: Project, repo: Repo, base: str, end: str) -> str:
    """The reverse of `strip_added`, from the tracked files. Return the last of the new commits."""
    head, upstream = base, set(repo.files(base))
    files: dict[str, bytes | None] = {}
    for commit in repo.commits(base, end):
        text = repo.message(commit)
        message = Message.parse(text)
        name = f'"{message.subject}"'
        if re.match(r"(fixup|squash|amend)! ", message.subject):
            raise SeriesError(f"{name} is not folded in. Run `git rebase -i --autosquash base` in trl_fork/vendor/.")
        if re.search(r"^(---|diff -|Index: )", text, re.MULTILINE):
            raise SeriesError(f"`git am` would cut the message of {name} at its `---`, `diff -` or `Index:` line.")
        for path in message.values("Adds"):
            source = project.source(path)
            if path in files or path in upstream:
                raise SeriesError(f"{name} adds {path}, which {'another patch' if path in files else 'upstream'} has.")
            if not source.is_file():
                raise SeriesError(f"{name} adds {path}, but {source.relative_to(project.root)} does not exist.")
            files[path] = source.read_bytes()
        parent, head = head, repo.recommit(commit, head, files)
        if not repo.changed(parent, head):
            raise SeriesError(f"{name} changes nothing. Drop the commit, or name its files in `Adds:` trailers.")
    return head


def format_patches(repo: Repo, base: str, end: str) -> dict[str, bytes]:
    """Return the patch files for a range of commits, by name."""
    flags = ["--keep-subject", "--zero-commit", "--no-signature", "--full-index", "--no-renames", "--stat=119"]
    with tempfile.TemporaryDirectory() as folder:
        repo.run("format-patch", *flags, "--output-directory", folder, f"{base}..{end}")
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def render(project: Project, source: Repo) -> dict[str, bytes]:
    """Return the patch files for `source`'s commits and our tracked files, whatever `source`'s git settings are."""
    base = source.run("rev-parse", "base")
    if source.attempt("merge-base", "--is-ancestor", base, "HEAD").returncode or source.run(
        "rev-list", "--merges", "base..HEAD"
    ):
        raise SeriesError("trl_fork/vendor/ must be a straight line of commits on the tag `base`. Rebase onto it.")
    with tempfile.TemporaryDirectory() as folder:
        repo = Repo.create(Path(folder) / "export")
        repo.borrow(source)
        return format_patches(repo, base, fold_added(project, repo, base, source.head()))
