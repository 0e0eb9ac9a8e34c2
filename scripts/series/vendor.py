"""`apply`, `export` and `link`: keep trl_fork/vendor/ and patches/ in step."""

import json
import os
from pathlib import Path

from . import SeriesError, history
from .git import Repo
from .project import COMMAND, Project


def _stamp(repo: Repo) -> dict[str, str]:
    """What the series and `HEAD` were at the last `apply` or `export`."""
    try:
        return dict(json.loads((repo.git_dir / "series.json").read_text(encoding="utf-8")))
    except (OSError, ValueError) as error:
        raise SeriesError(
            f"trl_fork/vendor/ was not built by `apply`. Save what you need from it and run `{COMMAND} apply --force`."
        ) from error


def _write_stamp(project: Project, repo: Repo) -> None:
    stamp = {"digest": project.digest(), "head": repo.head()}
    (repo.git_dir / "series.json").write_text(json.dumps(stamp), encoding="utf-8")


def is_stale(project: Project) -> bool:
    return _stamp(project.vendor)["digest"] != project.digest()


def _link_target(project: Project, path: str) -> str:
    return os.path.relpath(project.source(path), (project.vendor.path / path).parent)


def _links(repo: Repo) -> list[str]:
    """The paths that were linked last, which git is told to ignore."""
    lines = (repo.git_dir / "info/exclude").read_text(encoding="utf-8").splitlines()
    return [line[1:] for line in lines if line.startswith("/")]


def _write_links(project: Project, repo: Repo, paths: list[str]) -> None:
    for path in paths:
        place = repo.path / path
        if place.exists() and not place.is_symlink() and place.read_bytes() != project.source(path).read_bytes():
            raise SeriesError(f"trl_fork/vendor/{path} exists and differs from our file of that name. Keep one.")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.unlink(missing_ok=True)
        place.symlink_to(_link_target(project, path))
    repo.exclude([f"/{path}" for path in paths])


def broken_links(project: Project) -> list[str]:
    repo = project.vendor
    return [
        path
        for path in history.added_files(repo)
        if not (repo.path / path).is_symlink() or os.readlink(repo.path / path) != _link_target(project, path)
    ]


def uncommitted_work(project: Project) -> str | None:
    repo = project.vendor
    _stamp(repo)
    if operation := repo.operation():
        return f"trl_fork/vendor/ is in the middle of {operation}. Finish or abort it with git."
    if dirty := repo.dirty():
        return f"trl_fork/vendor/ is dirty: it has uncommitted changes in {', '.join(dirty)}. Commit or undo them."
    for path in _links(repo):
        place, source = repo.path / path, project.source(path)
        if place.is_file() and not place.is_symlink():
            if not source.is_file() or place.read_bytes() != source.read_bytes():
                return (
                    f"The link trl_fork/vendor/{path} was replaced by an edited copy (`sed -i` does that). Move the "
                    f"copy to {source.relative_to(project.root)} and run `{COMMAND} link`."
                )
    return None


def has_new_commits(project: Project) -> bool:
    return project.vendor.head() != _stamp(project.vendor)["head"]


def unexported_work(project: Project) -> str | None:
    """Describe what rebuilding trl_fork/vendor/ would lose."""
    repo = project.vendor
    if problem := uncommitted_work(project):
        return problem
    if has_new_commits(project):
        if not is_stale(project):
            return f"trl_fork/vendor/ has unexported commits. Run `{COMMAND} export`."
        return (
            "trl_fork/vendor/ has unexported commits, and patches/ changed too. Save yours with `git -C "
            f"trl_fork/vendor format-patch -k -o ../../out {_stamp(repo)['head'][:12]}`, rebuild, and `git am -k` them."
        )
    if repo.run("stash", "list") or repo.run("rev-list", "--max-count=1", "--branches", "--not", "HEAD"):
        return "trl_fork/vendor/ has unexported work in a stash or on another branch. Bring it in or delete it."
    return None


def apply(project: Project, force: bool = False) -> None:
    if project.vendor.path.exists() and not force and (problem := unexported_work(project)):
        raise SeriesError(f"{problem} To discard it instead, run `{COMMAND} apply --force`.")
    with project.replacing(project.vendor.path) as folder:
        repo = history.build(project, folder)
        history.strip_added(repo)
        _write_links(project, repo, history.added_files(repo))
        _write_stamp(project, repo)


def _require_vendor(project: Project) -> Repo:
    if not project.vendor.path.exists():
        raise SeriesError(f"trl_fork/vendor/ does not exist. Run `{COMMAND} apply`.")
    _stamp(project.vendor)
    return project.vendor


def link(project: Project) -> None:
    """Link our files into trl_fork/vendor/, new modules that no patch names yet included."""
    repo = _require_vendor(project)
    paths = sorted({*history.added_files(repo), *project.modules()})
    for path in set(_links(repo)) - set(paths):
        if (repo.path / path).is_symlink():
            (repo.path / path).unlink()
    _write_links(project, repo, paths)


def write_patches(project: Project, patches: dict[str, bytes]) -> None:
    others: list[Path] = [path for path in project.patch_dir.glob("*") if path.suffix != ".patch"]
    if others:
        raise SeriesError(f"patches/ is generated, and {others[0].name} would be lost. Move it elsewhere.")
    with project.replacing(project.patch_dir) as folder:
        for name, content in patches.items():
            (folder / name).write_bytes(content)


def export(project: Project) -> None:
    repo = _require_vendor(project)
    if problem := uncommitted_work(project):
        raise SeriesError(problem)
    if is_stale(project):
        raise SeriesError(
            f"patches/ or the pin changed since `apply`, and an export would revert that. Run `{COMMAND} apply` first."
        )
    write_patches(project, history.render(project, repo))
    _write_stamp(project, repo)
    link(project)
