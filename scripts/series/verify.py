"""`verify`: on the base plus its dependencies, each patch's test fails without its code and passes with it."""

import re

from . import SeriesError, history
from .git import Repo
from .patch import Patch, dependencies, find
from .project import Project
from .testing import require_pytest, run_tests


_MISSING = re.compile(
    r"(?:unexpected keyword argument|has no attribute|cannot import name|No module named) '(?:[\w.]*\.)?(\w+)'"
)


def _counts(failure: str, patch: Patch) -> bool:
    """A test that trips over a missing option or module proves nothing, unless the patch is what adds it."""
    match = _MISSING.search(failure)
    if match is None or "'NoneType' object" in failure:
        return True
    if match[0] in patch.message.body:  # it is the crash that the patch sets out to fix
        return True
    name = match[1]
    if re.search(rf"\bAdd {name}\b", patch.subject):  # it may do so through a base class, and so not spell it
        return True
    code = [part for part in patch.diff.split("\ndiff --git a/")[1:] if not part.startswith(tuple(_tests(patch)))]
    if any(name in re.split(r"[/.]", part.split(" ")[0]) and "\nnew file mode" in part for part in code):
        return True
    # A patch that removes the use of a missing name fixes that very crash
    return any(
        re.search(rf"^(\+.*(\b(def|class) {name}\b|\b{name} *[:=])|-.*\b{name}\b)", part, re.M) for part in code
    )


def _tests(patch: Patch) -> list[str]:
    return patch.message.values("Test")


def _prove(repo: Repo, commits: dict[str, str], patches: list[Patch], patch: Patch) -> None:
    tests, needed = _tests(patch), dependencies(patches, patch)
    if not tests:
        raise SeriesError("It has no `Test:` trailer.")
    history.select(repo, commits, [*needed, patch])
    outcome = run_tests(repo.path, tests)
    if not outcome.passed:
        raise SeriesError(f"Its test fails with the patch. Is a `Depends-On:` trailer missing?\n{outcome.output}")
    if not outcome.ran:
        raise SeriesError("All of its tests were skipped. Install what they need.")

    history.select(repo, commits, needed)
    repo.run("checkout", commits[patch.subject], "--", *tests)
    outcome = run_tests(repo.path, tests, stop_at_first=True)
    if outcome.passed:
        raise SeriesError(
            "Its test passes without its code. Either upstream has made the patch unnecessary (drop it and keep the "
            "test), or the test proves nothing."
        )
    if not any(_counts(failure, patch) for failure in outcome.failures):
        outcome = run_tests(repo.path, tests)
        if not any(_counts(failure, patch) for failure in outcome.failures):
            raise SeriesError(
                f"Without the patch, its test fails only on a missing name that the patch does not add:\n{outcome.output}"
            )


def verify(project: Project, names: list[str]) -> None:
    require_pytest()
    patches = project.patches()
    chosen = [find(patches, name) for name in names] or patches
    failed = 0
    with history.built(project) as repo:
        commits = history.by_subject(repo)
        for patch in chosen:
            try:
                _prove(repo, commits, patches, patch)
                print(f"proved      {patch.path.name}", flush=True)
            except SeriesError as error:
                failed += 1
                print(f"NOT PROVED  {patch.path.name}\n{error}", flush=True)
    if failed:
        raise SeriesError(f"{failed} of {len(chosen)} patches were not proved.")
