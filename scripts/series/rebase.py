"""`rebase`: move the series to another release, in trl_fork/vendor/, and find out what that has broken."""

import subprocess
from pathlib import Path

from . import SeriesError, audit, history, merge, upstream, vendor, watched
from .check import check
from .git import MERGING, Repo, complaint
from .merge import UPSTREAM, State
from .patch import Patch
from .pin import Pin
from .project import COMMAND, Project
from .testing import Outcome, require, run_tests


_DIFFS = "out/rebase.diff"
_GO_ON = (
    "Mend our modules where they are. Mend a patch in trl_fork/vendor/, with `git commit --all --fixup COMMIT`. "
    f"Then run `{COMMAND} rebase --continue`, or give up with `{COMMAND} rebase --abort`."
)


def _section(title: str, lines: list[str]) -> None:
    if lines:
        print(f"\n{title}", *(f"  {line}" for line in lines), sep="\n", flush=True)


def _try_bare_release(project: Project, repo: Repo, state: State) -> None:
    """Run each fix's test on the new release alone. A fix whose test passes there is not needed any more."""
    fixes = [patch for patch in project.patches() + project.offers() if patch.is_for_upstream]
    for branch in state.old_heads:
        for subject, commit in state.old_commits(repo, branch).items():
            tests = [test for patch in fixes if patch.subject == subject for test in patch.tests]
            if tests:
                repo.run("checkout", commit, "--", *tests)
    outcomes = run_tests(project, repo.path, [test for patch in fixes for test in patch.tests]) if fixes else {}
    repo.run("reset", "--quiet", "--hard")
    for patch in fixes:
        if sum((outcomes[test] for test in patch.tests), Outcome()).passed:
            state.results[patch.subject] = UPSTREAM
    state.save(repo)


def _patch_diffs(repo: Repo, state: State) -> list[str]:
    """How each patch that git could not merge alone differs from what it was."""
    new, diffs = history.by_subject(repo), []
    for branch in state.old_heads:
        for subject, old in state.old_commits(repo, branch).items():
            if subject in state.results and subject in new:
                ranges = (f"{commit}^..{commit}" for commit in (old, new[subject]))
                diffs.append(repo.run("range-diff", "--no-color", "--creation-factor=999", *ranges))
    return diffs


def _report(project: Project, repo: Repo, state: State, patches: list[Patch]) -> tuple[list[str], list[str]]:
    """Print what has changed. Return the functions that we stand in for among that, and what is broken."""
    total = sum(len(state.old_commits(repo, branch)) for branch in state.old_heads)
    conflicts = list(state.results.values()).count("conflicted")
    print(f"{total - conflicts} of {total} patches move unaided.")
    _section("Patches:", [f"{result:<18}{subject}" for subject, result in state.results.items()])
    _section("Public names and options, for the changelog:", audit.public_changes(repo))

    diffs, changed = _patch_diffs(repo, state), {"Stands-In": list[str](), "Relies-On": list[str]()}
    for function in watched.functions(patches):
        if diff := function.diff(repo, "old-base", "base"):
            changed[function.kind].append(f"{function.name} ({len(diff)} lines of diff): trl/fork/{function.module}")
            diffs.append("\n".join([f"--- {function.trailer}", *diff]))
    _section("Changed functions whose output our code reads:", changed["Relies-On"])
    _section("Changed functions in whose place our code runs, so that the change does nothing:", changed["Stands-In"])
    if diffs:
        (project.root / _DIFFS).parent.mkdir(exist_ok=True)
        (project.root / _DIFFS).write_text("\n\n".join(diffs) + "\n", encoding="utf-8")
        print(f"\nThe differences are in {_DIFFS}.")

    files = audit.our_files(repo, list(Pin.parse(state.new_pin).carried))
    broken = audit.bad_names(repo.path, files) + audit.bad_imports(project, repo.path, files)
    _section("Broken code:", broken)
    return changed["Stands-In"], broken


def _begin(project: Project, repo: Repo, pin: Pin, test: bool) -> State:
    heads = {branch: repo.run("rev-parse", branch) for branch in history.branches(repo)}
    state = State(project.pin().dump(), pin.dump(), heads, test)
    merge.begin(repo, state)
    _try_bare_release(project, repo, state)
    return state


def start(
    project: Project, version: str | None, wheel: Path | None, carry: list[str], dry_run: bool, test: bool
) -> None:
    if State.path(project.vendor).exists():
        raise SeriesError(f"A rebase is in progress. Run `{COMMAND} rebase --continue` or `--abort`.")
    release = upstream.resolve(project.pin(), version, wheel)
    if release == project.pin().release:
        print(f"The series is already on trl {release.version}. Nothing to do.")
        return
    require("pytest")
    check(project)
    pin, notes = upstream.next_pin(project, release, carry)
    print(f"trl {project.pin().release.version} -> {release.version}", *notes, sep="\n", flush=True)
    if dry_run:
        with history.built(project) as repo:
            state = _begin(project, repo, pin, test)
            merge.merge(repo, state, force=True)
            history.lay_over(project, repo.path)
            _report(project, repo, state, project.patches())
        return
    if not project.vendor.path.exists():
        vendor.apply(project)
    _begin(project, project.vendor, pin, test)
    resume(project, test)


def _keep_guards(project: Project, repo: Repo, state: State) -> None:
    """The test of a dropped patch stays, in case the fault comes back."""
    for branch in state.old_heads:
        for subject, commit in state.old_commits(repo, branch).items():
            files = repo.changed(f"{commit}^", commit) if state.results.get(subject) == UPSTREAM else []
            for test in (file for file in files if file.startswith("tests/")):
                guard = project.root / "tests/guards" / Path(test).name
                guard.parent.mkdir(parents=True, exist_ok=True)
                guard.write_bytes(repo.raw("show", f"{commit}:{test}"))
                state.guards.append(str(guard.relative_to(project.root)))
        if branch != "series" and not repo.commits("base", branch):
            repo.run("branch", "--delete", "--force", branch)
    state.save(repo)


def _fold_fixups(project: Project, repo: Repo) -> None:
    if problem := vendor.uncommitted_work(project):
        raise SeriesError(f"{problem} {_GO_ON}")
    result = repo.attempt("rebase", "--interactive", "--autosquash", "base")
    if result.returncode:
        raise SeriesError(f"A fixup conflicts:\n{complaint(result)}\nFinish `git rebase` in trl_fork/vendor/ first.")


def resume(project: Project, test: bool) -> None:
    repo = project.vendor
    state = State.load(repo)
    if (repo.git_dir / MERGING).exists():
        merge.merge(repo, state)
        _keep_guards(project, repo, state)
    _fold_fixups(project, repo)
    project.pin_path.write_text(state.new_pin, encoding="utf-8")
    vendor.write_patches(project)

    stand_ins, broken = _report(project, repo, state, project.patches())
    is_unread = stand_ins and not state.has_stopped_for_stand_ins  # going on means that the changes were read
    state.has_stopped_for_stand_ins = True
    state.save(repo)
    if broken or is_unread:
        raise SeriesError(f"The patches are merged, but the move is not done: see the lists above. {_GO_ON}")
    if test and state.run_tests and subprocess.run(["make", "test"], cwd=project.root).returncode:
        raise SeriesError(f"The patches are merged, but tests fail. {_GO_ON}")
    State.path(repo).unlink()
    untested = "" if test and state.run_tests else " It is not tested: run `make test`."
    print(f"The series is now on trl {project.pin().release.version}.{untested} Review the change and commit it.")


def abort(project: Project) -> None:
    repo = project.vendor
    state = State.load(repo)
    repo.run("checkout", "--quiet", "--force", "--detach", "old-base")
    repo.run("tag", "--force", "base", "old-base")
    for branch, head in state.old_heads.items():
        repo.run("branch", "--force", branch, head)
    repo.run("checkout", "--quiet", "series")
    for guard in state.guards:
        (project.root / guard).unlink(missing_ok=True)
    project.pin_path.write_text(state.old_pin, encoding="utf-8")
    vendor.write_patches(project)
    (repo.git_dir / MERGING).unlink(missing_ok=True)
    State.path(repo).unlink()
    print("The rebase was abandoned, and the pin and the patches are as they were. Your edits to our modules stay.")
