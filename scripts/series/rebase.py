"""`rebase`: move the series to another release. All work happens in trl_fork/rebase/ until it has succeeded."""

import shutil
import signal
import tempfile
from pathlib import Path

from . import SeriesError, history, merge, stand_ins, upstream, vendor
from .check import check
from .git import Repo, complaint
from .merge import State
from .project import COMMAND, Project
from .testing import require_pytest, run_tests


_MEND = (
    "Mend it in trl_fork/rebase/, commit with `git commit --all --fixup COMMIT`, and run "
    f"`{COMMAND} rebase --continue`. To give up: `{COMMAND} rebase --abort`."
)


def _work(project: Project) -> Repo:
    return Repo(project.root / "trl_fork/rebase")


def _in_progress(project: Project) -> tuple[Repo, State]:
    repo = _work(project)
    if not repo.path.exists():
        raise SeriesError("No rebase is in progress.")
    return repo, State.load(repo)


def _require_exported(project: Project) -> None:
    check(project)
    if project.vendor.path.exists() and (problem := vendor.unexported_work(project)):
        raise SeriesError(problem)


def _print_report(repo: Repo, state: State) -> dict[str, str]:
    results = merge.report(repo, state)
    for subject, result in results.items():
        detail = {
            "conflicted": f" ({', '.join(state.conflicts.get(subject, []))})",
            "already upstream": " (dropped; its test stays as a guard)",
        }
        print(f"{result:<17}{subject}{detail.get(result, '')}", flush=True)
    return results


def _print_changes(repo: Repo, results: dict[str, str]) -> None:
    """Show how each patch that was not clean differs from what it was."""
    old, new = history.by_subject(repo, "old-base", "old"), history.by_subject(repo)
    for subject in (subject for subject, result in results.items() if result in ("merged", "conflicted")):
        ranges = (f"{commit}^..{commit}" for commit in (old[subject], new[subject]))
        print(repo.run("range-diff", "--no-color", "--creation-factor=999", *ranges), flush=True)


def start(
    project: Project, version: str | None, wheel: Path | None, carry: list[str], dry_run: bool, test: bool
) -> None:
    if _work(project).path.exists() and not dry_run:
        raise SeriesError(f"A rebase is in progress. Run `{COMMAND} rebase --continue` or `--abort`.")
    release = upstream.resolve(project.pin(), version, wheel)
    if release == project.pin().release:
        print(f"The series is already on trl {release.version}. Nothing to do.")
        return
    _require_exported(project)
    pin, notes = upstream.next_pin(project, release, carry)
    print(f"trl {project.pin().release.version} -> {release.version}", *notes, sep="\n", flush=True)
    state = State(project.digest(), pin.dump(), test)
    if dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            repo = merge.prepare(project, Path(scratch) / "rebase", pin)
            merge.merge(repo, state, force=True)
            results = _print_report(repo, state)
            unaided = sum(result != "conflicted" for result in results.values())
            # What a conflicted file lacks depends on how it will be resolved
            conflicted = tuple(f"{file}:" for files in state.conflicts.values() for file in files)
            problems = [line for line in merge.undefined_names(repo) if not line.startswith(conflicted)]
            print(*problems, *stand_ins.changes(repo), f"{unaided} of {len(results)} patches move unaided.", sep="\n")
        return
    if test:
        require_pytest()
    with project.replacing(_work(project).path) as folder:
        state.save(merge.prepare(project, folder, pin), "merging")
    resume(project, test)


def resume(project: Project, test: bool) -> None:
    repo, state = _in_progress(project)
    if state.stage != "writing":
        if state.digest != project.digest():
            raise SeriesError(f"patches/ or the pin changed during the rebase. Run `{COMMAND} rebase --abort`.")
        if state.stage == "checking":
            _fold_fixups(repo)
        else:
            try:
                merge.merge(repo, state)
            except SeriesError:
                _print_report(repo, state)
                raise
        _print_changes(repo, _print_report(repo, state))
        _stop_for_stand_ins(repo, state)
        if problems := merge.undefined_names(repo):
            raise SeriesError("\n".join(["The series merged into broken code:", *problems, _MEND]))
        if test and state.run_tests:
            _test(project, repo)
        _require_exported(project)
    _write(project, repo, state)
    print(f"The series is now on trl {project.pin().release.version}. Review the change and commit it.")


def _stop_for_stand_ins(repo: Repo, state: State) -> None:
    """Stop once, so that going on means that the changes were read."""
    if state.has_shown_stand_ins or not (changes := list(stand_ins.changes(repo))):
        return
    state.has_shown_stand_ins = True
    state.save(repo, state.stage)
    advice = (
        f"These changes do nothing in the fork until our modules follow them. If none needs to, just go on. {_MEND}"
    )
    raise SeriesError("\n\n".join([*changes, advice]))


def _fold_fixups(repo: Repo) -> None:
    if repo.dirty() or repo.operation():
        raise SeriesError(f"trl_fork/rebase/ has uncommitted changes or an unfinished git operation. {_MEND}")
    result = repo.attempt("rebase", "--interactive", "--autosquash", "base")
    if result.returncode:
        raise SeriesError(f"A fixup conflicts:\n{complaint(result)}\nFinish `git rebase` in trl_fork/rebase/ first.")


def _test(project: Project, repo: Repo) -> None:
    require_pytest()
    # Tests whose patches were dropped by earlier rebases belong to no commit
    for guard in (*project.root.glob("tests/test_*.py"), *project.root.glob("tests/fixes/test_*.py")):
        if not (repo.path / guard.relative_to(project.root)).exists():
            shutil.copyfile(guard, repo.path / "tests" / f"guard_{guard.name}")
    tests = sorted(str(path.relative_to(repo.path)) for path in (repo.path / "tests").rglob("*test_*.py"))
    print("Running the tests...", flush=True)
    outcome = run_tests(repo.path, tests)
    if not outcome.passed:
        raise SeriesError(f"The series merged, but its tests fail:\n{outcome.output}\n{_MEND}")


def _write(project: Project, repo: Repo, state: State) -> None:
    """Update the tracked files. If the process is killed in these few writes, `--continue` repeats them."""
    dropped = [subject for subject, result in merge.report(repo, state).items() if result == "already upstream"]
    patches = history.format_patches(repo, "base", merge.drop_upstreamed(repo, dropped))
    upstream_files, added = set(repo.files("base")), history.added_files(repo)
    ours = {path: (repo.path / path).read_bytes() for path in added if (repo.path / path).exists()}

    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        state.save(repo, "writing")
        vendor.write_patches(project, patches)
        project.pin_path.write_text(state.pin, encoding="utf-8")
        for path in added:
            source = project.source(path)
            if path in upstream_files or path not in ours:
                source.unlink(missing_ok=True)
            else:
                source.parent.mkdir(parents=True, exist_ok=True)
                source.write_bytes(ours[path])
        vendor.apply(project, force=True)
        _remove(project)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _remove(project: Project) -> None:
    with tempfile.TemporaryDirectory(prefix=".tmp-", dir=project.root / "trl_fork") as trash:
        _work(project).path.rename(Path(trash) / "rebase")


def abort(project: Project) -> None:
    _, state = _in_progress(project)
    if state.stage == "writing":
        raise SeriesError(f"The rebase was killed while it wrote its result. Run `{COMMAND} rebase --continue`.")
    _remove(project)
    print("The rebase was abandoned. No tracked file changed.")
