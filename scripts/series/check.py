"""`check`: do the pin, the patches and trl_fork/vendor/ agree?"""

import re
from collections.abc import Iterator

from . import SeriesError, history, vendor, watched
from .git import Repo
from .patch import Patch
from .project import COMMAND, Project


def _message_problems(patches: list[Patch]) -> Iterator[str]:
    earlier: set[str] = set()
    for patch in patches:
        name, message = patch.path.name, patch.message
        if not any(re.match(r"\s*(async )?def test", line) for line in patch.lines("+", "tests/")):
            yield f"{name} holds no test. Add one to its commit, in trl_fork/vendor/tests/."
        if not re.fullmatch(r"no|not-needed|https?://\S+", " ".join(message.values("Forwarded"))):
            yield f"{name} needs one `Forwarded:` trailer: no, not-needed or a URL."
        if patch.is_for_upstream and any(
            re.search(r"from (\S*\.fork|tests\.support)\b", line) for line in patch.lines("+")
        ):
            yield f"{name} is meant for upstream, but uses trl/fork/ or tests/support/."
        for subject in message.values("Depends-On"):
            if subject not in earlier:
                yield f'{name} depends on "{subject}", which is not the subject of an earlier patch.'
        earlier.add(patch.subject)


def _tree_problems(project: Project, repo: Repo) -> Iterator[str]:
    for function in watched.functions(project.patches()):
        if not function.code(repo, "base") or not (project.package / function.module).exists():
            yield f"`{function.trailer}` names a function or a module that is not there."
    for name, content in history.render(repo).items():
        path = project.patch_dir / name
        if not path.exists() or path.read_bytes() != content:
            yield f"patches/{name} is not what `export` writes. Run `{COMMAND} apply`, then `{COMMAND} export`."


def check(project: Project) -> None:
    problems = list(_message_problems(project.patches() + project.offers()))
    with history.built(project) as repo:
        problems += _tree_problems(project, repo)
    if project.vendor.path.exists():
        if problem := vendor.unexported_work(project):
            problems.append(problem)
        elif vendor.is_stale(project):
            problems.append(f"trl_fork/vendor/ is stale: patches/ or the pin changed since. Run `{COMMAND} apply`.")
    if problems:
        raise SeriesError("\n".join(problems))
