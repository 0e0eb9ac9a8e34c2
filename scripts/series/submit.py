"""`submit`: prepare one patch, with its dependencies, as an upstream pull request. Nothing is pushed."""

import itertools
import tempfile
from pathlib import Path

from . import SeriesError, history
from .git import Repo, complaint
from .linting import lint, move_tests
from .patch import Patch, dependencies, find
from .project import Project


def _description(patch: Patch, needed: list[Patch], clone: Path | None) -> str:
    """The text goes under the first heading of trl's template. Its boxes are for a person to tick."""
    path = clone and clone / ".github/PULL_REQUEST_TEMPLATE.md"
    template = path.read_text(encoding="utf-8") if path and path.is_file() else ""
    parts = [f"<!-- Title: {patch.subject} -->", "# What does this PR do?", patch.message.body]
    parts += [f"See {url}" if "/pull/" in url else f"Fixes {url}" for url in patch.message.values("Bug")]
    if needed:
        parts.append("\n".join(["It builds on these commits, included here:\n", *(f"- {p.subject}" for p in needed)]))
    _, heading, rest = template.partition("\n## ")
    parts.append(
        heading.lstrip() + rest or "<!-- Add the rest of trl's template, which `submit --into` does for you. -->"
    )
    return "\n\n".join(parts).rstrip() + "\n"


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


def _make_branch(clone: Repo, branch: str, mails: dict[str, bytes], patches: list[Patch]) -> None:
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
            for patch, (name, mail) in zip(patches, mails.items(), strict=True):
                result = tree.attempt("am", "--keep", "--3way", stdin=mail)
                if result.returncode:
                    raise SeriesError(
                        f"`git am` of {name} failed in {clone.path}:\n{complaint(result)}\nIf it does not apply, "
                        "check out the tag of the pinned release there, submit again, and rebase the branch."
                    )
                move_tests(tree, patch.tests, [file for file in patch.files if file not in patch.tests])
            lint(tree, head.stdout.decode().strip())
            tree.run("branch", branch)
        finally:
            clone.run("worktree", "remove", "--force", str(tree.path))


def _mails(repo: Repo, patches: list[Patch]) -> dict[str, bytes]:
    history.select(repo, patches)
    repo.run("reset", "--quiet", "--hard", _for_upstream(repo, patches))
    lint(repo, "base")
    mails = history.format_patches(repo, "base", "HEAD")
    return {f"{number}-{name}": mail for number, (name, mail) in enumerate(mails.items(), 1)}


def try_all(project: Project) -> None:
    """Prepare every patch that is meant for upstream, and write nothing."""
    patches, problems = project.patches() + project.offers(), []
    meant = [patch for patch in patches if patch.is_for_upstream]
    with history.built(project) as repo:
        for patch in meant:
            try:
                _mails(repo, [*dependencies(patches, patch), patch])
            except SeriesError as error:
                problems.append(f"{patch.path.name}: {error}")
    if problems:
        raise SeriesError("\n".join(problems))
    print(f"All {len(meant)} patches that are meant for upstream can be sent.")


def submit(project: Project, name: str, into: Path | None) -> None:
    patches = project.patches() + project.offers()
    patch = find(patches, name)
    needed = dependencies(patches, patch)
    for member in (patch, *needed):
        if not member.is_for_upstream:
            raise SeriesError(f"{member.path.name} is marked `Forwarded: not-needed`: it is not meant for upstream.")

    with history.built(project) as repo:
        mails = _mails(repo, [*needed, patch])

    slug = patch.message.slug
    folder = project.root / "submit" / slug
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.patch"):
        old.unlink()
    for file, mail in mails.items():
        (folder / file).write_bytes(mail)
    description = folder / "PR.md"
    text = _description(patch, needed, into)
    if description.exists() and description.read_text(encoding="utf-8") != text:
        description = folder / "PR.new.md"  # the first may hold the user's edits
    description.write_text(text, encoding="utf-8")
    print(f"Wrote {len(mails)} patch file(s) and {description.name} to {folder}. Apply them with `git am -k`.")
    if into is not None:
        if not into.is_dir():
            raise SeriesError(f"{into} does not exist. Clone trl there first.")
        _make_branch(Repo(into.resolve(), isolated=False), slug, mails, [*needed, patch])
        print(f"Made the branch {slug} in {into}. Nothing was pushed.")
