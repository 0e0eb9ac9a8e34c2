"""`apply` and `export`: keep trl_fork/vendor/ and patches/ in step."""

import json

from . import SeriesError, history
from .git import Repo
from .project import COMMAND, Project


def _heads(repo: Repo) -> str:
    return repo.run("rev-parse", "HEAD", "--branches")


def _stamp(repo: Repo) -> dict[str, str]:
    """What the series and the branches were at the last `apply` or `export`."""
    try:
        return dict(json.loads((repo.git_dir / "series.json").read_text(encoding="utf-8")))
    except (OSError, ValueError) as error:
        raise SeriesError(
            f"trl_fork/vendor/ was not built by `apply`. Save what you need from it and run `{COMMAND} apply --force`."
        ) from error


def _write_stamp(project: Project, repo: Repo) -> None:
    stamp = {"digest": project.digest(), "head": _heads(repo)}
    (repo.git_dir / "series.json").write_text(json.dumps(stamp), encoding="utf-8")


def is_stale(project: Project) -> bool:
    return _stamp(project.vendor)["digest"] != project.digest()


def uncommitted_work(project: Project) -> str | None:
    repo = project.vendor
    _stamp(repo)
    if operation := repo.operation():
        return f"trl_fork/vendor/ is in the middle of {operation}. Finish or abort it."
    if dirty := repo.dirty():
        return f"trl_fork/vendor/ is dirty: it has uncommitted changes in {', '.join(dirty)}. Commit or undo them."
    return None


def unexported_work(project: Project) -> str | None:
    """Describe what rebuilding trl_fork/vendor/ would lose."""
    repo = project.vendor
    if problem := uncommitted_work(project):
        return problem
    if repo.run("stash", "list") or repo.run("rev-list", "-1", "--branches", "--not", *history.branches(repo)):
        return "trl_fork/vendor/ has unexported work in a stash or on another branch. Bring it in or delete it."
    if _stamp(repo)["head"].split() in ([repo.head()], _heads(repo).split()):
        return None
    if not is_stale(project):
        return f"trl_fork/vendor/ has unexported commits. Run `{COMMAND} export`."
    return (
        "trl_fork/vendor/ has unexported commits, and patches/ changed too. Save yours with `git -C trl_fork/vendor "
        f"format-patch -k -o ../../out {_stamp(repo)['head'][:12]}`, rebuild, and `git am -k` them."
    )


def apply(project: Project, force: bool = False) -> None:
    if project.vendor.path.exists() and not force and (problem := unexported_work(project)):
        raise SeriesError(f"{problem} To discard it instead, run `{COMMAND} apply --force`.")
    with project.replacing(project.vendor.path) as folder:
        repo = history.build(project, folder)
        history.lay_over(project, folder, as_link=True)
        _write_stamp(project, repo)


def write_patches(project: Project) -> None:
    files = history.render(project.vendor)
    for name, content in files.items():
        (project.patch_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (project.patch_dir / name).write_bytes(content)
    for path in project.patch_dir.rglob("*.patch"):
        if path.relative_to(project.patch_dir).as_posix() not in files:
            path.unlink()
    _write_stamp(project, project.vendor)


def export(project: Project) -> None:
    if not project.vendor.path.exists():
        raise SeriesError(f"trl_fork/vendor/ does not exist. Run `{COMMAND} apply`.")
    if problem := uncommitted_work(project):
        raise SeriesError(problem)
    if is_stale(project):
        raise SeriesError(
            f"patches/ or the pin changed since `apply`, and an export would revert that. Run `{COMMAND} apply` first."
        )
    write_patches(project)
