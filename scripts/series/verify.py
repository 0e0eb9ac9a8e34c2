"""`verify`: on the base plus its dependencies, each patch's test fails without its code and passes with it."""

import re

from . import SeriesError, history
from .git import Repo
from .patch import Patch, dependencies, find
from .project import Project
from .testing import Outcome, run_tests


_MISSING = re.compile(
    r"(?:unexpected keyword argument|has no attribute|cannot import name|No module named) '(?:[\w.]*\.)?(\w+)'"
)


def _counts(failure: str, patch: Patch) -> bool:
    """A test that trips over a missing name proves nothing, unless the patch's code or message has that name."""
    match = _MISSING.search(failure)
    if match is None or "'NoneType' object" in failure:
        return True
    code = [*patch.lines("+", "trl/"), *patch.lines("-", "trl/"), *set(patch.files) - set(patch.tests)]
    return bool(re.search(rf"\b{match[1]}\b", "\n".join([patch.subject, patch.message.body, *code])))


def _test_on(project: Project, repo: Repo, applied: list[Patch], patch: Patch) -> Outcome:
    history.select(repo, applied)
    repo.run("checkout", history.by_subject(repo)[patch.subject], "--", *patch.tests)
    if not patch.is_for_upstream:
        history.lay_over(project, repo.path)
    return sum(run_tests(project, repo.path, patch.tests).values(), Outcome())


def _prove(project: Project, repo: Repo, needed: list[Patch], patch: Patch) -> None:
    if not patch.tests:
        raise SeriesError("It has no test.")
    outcome = _test_on(project, repo, [*needed, patch], patch)
    if outcome.failures:
        raise SeriesError(f"Its test fails with the patch. Is a `Depends-On:` trailer missing?\n{outcome.failures[0]}")
    if not outcome.passes:
        raise SeriesError("All of its tests were skipped. Install what they need.")
    outcome = _test_on(project, repo, needed, patch)
    if not outcome.failures:
        raise SeriesError(
            "Its test passes without its code. Either upstream has made the patch unnecessary (drop it and keep the "
            "test), or the test proves nothing."
        )
    if not any(_counts(failure, patch) for failure in outcome.failures):
        raise SeriesError(
            f"Without the patch, its test fails only on a missing name that the patch does not add:\n{outcome.failures[0]}"
        )


def verify(project: Project, names: list[str]) -> None:
    patches = project.patches() + project.offers()
    chosen = [find(patches, name) for name in names] or patches
    failed = 0
    with history.built(project) as repo:
        for patch in chosen:
            try:
                _prove(project, repo, dependencies(patches, patch), patch)
                print(f"proved      {patch.path.name}", flush=True)
            except SeriesError as error:
                failed += 1
                print(f"NOT PROVED  {patch.path.name}\n{error}", flush=True)
    if failed:
        raise SeriesError(f"{failed} of {len(chosen)} patches were not proved.")
