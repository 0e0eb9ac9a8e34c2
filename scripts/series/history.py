"""
Turn the pin and the patches into git commits, and commits into patches.

The tag `base` is the release. The branch `series` has a commit for each patch, and each offer has a branch `outbox/NAME`.
"""

import os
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


def commit_release(repo: Repo, pin: Pin) -> None:
    """Put the pinned release and the carried paths in the place of the checked-out files, and commit them."""
    repo.run("rm", "-r", "--quiet", "--force", "--ignore-unmatch", ".")
    wheel = wheels.fetch(pin.release)
    wheels.extract(wheel, "trl", repo.path)
    for path, release in pin.carried.items():
        if wheels.members(wheel, path):
            raise SeriesError(f"trl {pin.release.version} ships {path}. Remove its [[carry]] entry from the pin.")
        wheels.extract(wheels.fetch(release), path, repo.path)
    repo.run("add", "--all")
    repo.run("commit", "--quiet", "--allow-empty", "--message", f"trl {pin.release.version}")


def _apply(repo: Repo, patch: Patch, pin: Pin) -> None:
    result = repo.attempt("am", "--keep", "--keep-cr", "--whitespace=nowarn", str(patch.path))
    if result.returncode:
        raise SeriesError(
            f"{patch.path.name} does not apply to trl {pin.release.version}:\n{complaint(result)}\n"
            f"Patches and the pin are generated: restore them with git. To change release, use `{COMMAND} rebase`."
        )


def build(project: Project, folder: Path) -> Repo:
    pin = project.pin()
    repo = Repo.create(folder)
    repo.exclude(["/trl/fork"])
    commit_release(repo, pin)
    repo.run("tag", "base")
    for offer in project.offers():
        repo.run("checkout", "--quiet", "-b", f"outbox/{offer.message.slug}", "base")
        _apply(repo, offer, pin)
    repo.run("checkout", "--quiet", "series")
    for patch in project.patches():
        _apply(repo, patch, pin)
    return repo


@contextmanager
def built(project: Project) -> Iterator[Repo]:
    with tempfile.TemporaryDirectory(prefix="trl-fork-") as folder:
        yield build(project, Path(folder) / "series")


def lay_over(project: Project, tree: Path, as_link: bool = False) -> None:
    """Add our own package to a tree of trl."""
    place = tree / "trl/fork"
    if as_link:
        place.symlink_to(os.path.relpath(project.package, project.vendor.path / "trl"))
    else:
        shutil.copytree(project.package, place, ignore=shutil.ignore_patterns("__pycache__"))


def branches(repo: Repo) -> list[str]:
    return ["series", *repo.lines("for-each-ref", "--format=%(refname:short)", "refs/heads/outbox/")]


def by_subject(repo: Repo, base: str = "base") -> dict[str, str]:
    """The commits of the series, and those of the offers."""
    commits = [commit for branch in branches(repo) for commit in repo.commits(base, branch)]
    return {Message.parse(repo.message(commit)).subject: commit for commit in commits}


def select(repo: Repo, patches: list[Patch]) -> None:
    """Check out the base with only `patches` on it."""
    commits = by_subject(repo)
    repo.run("checkout", "--quiet", "--force", "--detach", "base")
    repo.run("clean", "--quiet", "-dfx")
    for patch in patches:
        if repo.attempt("cherry-pick", commits[patch.subject]).returncode:
            files = ", ".join(repo.unmerged())
            repo.attempt("cherry-pick", "--abort")
            raise SeriesError(
                f"{patch.path.name} conflicts in {files} on the base with only its dependencies. Add the missing "
                "`Depends-On:` trailer, or move the edit away from the other patch's lines."
            )


def format_patches(repo: Repo, base: str, end: str) -> dict[str, bytes]:
    """Return the patch files for a range of commits, by name and in order."""
    flags = ["--keep-subject", "--zero-commit", "--no-signature", "--full-index", "--no-renames", "--stat=119"]
    files = {}
    for commit in repo.commits(base, end):
        text = repo.message(commit)
        message = Message.parse(text)
        name = f'"{message.subject}"'
        if re.match(r"(fixup|squash|amend)! ", message.subject):
            raise SeriesError(f"{name} is not folded in. Run `git rebase -i --autosquash base` in trl_fork/vendor/.")
        if re.search(r"^(---|diff -|Index: )", text, re.MULTILINE):
            raise SeriesError(f"`git am` would cut the message of {name} at its `---`, `diff -` or `Index:` line.")
        if not repo.changed(f"{commit}^", commit):
            raise SeriesError(f"{name} changes nothing. Drop the commit.")
        if f"{message.slug}.patch" in files:
            raise SeriesError(f"{name} begins like the subject of an earlier patch. Reword one.")
        files[f"{message.slug}.patch"] = repo.raw("format-patch", *flags, "--stdout", "-1", commit)
    return files


def render(source: Repo) -> dict[str, bytes]:
    """Return the files of patches/ for `source`'s commits, whatever `source`'s git settings are."""
    base = source.run("rev-parse", "base")
    files: dict[str, bytes] = {}
    with tempfile.TemporaryDirectory() as folder:
        repo = Repo.create(Path(folder) / "export")
        repo.borrow(source)
        for branch in branches(source):
            is_on_base = source.run("merge-base", base, branch) == base
            if not is_on_base or source.run("rev-list", "--merges", f"{base}..{branch}"):
                raise SeriesError(f"The branch {branch} must be a straight line of commits on the tag `base`.")
            own = format_patches(repo, base, source.run("rev-parse", branch))
            if branch == "series":
                files |= own | {"series": "".join(f"{name}\n" for name in own).encode()}
            else:
                files |= {f"outbox/{name}": content for name, content in own.items()}
    return files
