"""`check`: do the pin, the patches, our tracked files and trl_fork/vendor/ agree?"""

import re
from collections.abc import Iterator

from . import SeriesError, history, stand_ins, vendor
from .git import Repo
from .patch import Patch
from .project import COMMAND, Project


def _message_problems(patches: list[Patch]) -> Iterator[str]:
    earlier: set[str] = set()
    for patch in patches:
        name, message = f"patches/{patch.path.name}", patch.message
        if not message.values("Test"):
            yield f"{name} holds no test. Add one, and name it in `Test:` and `Adds:` trailers."
        for test in message.values("Test"):
            if not test.startswith("tests/") or test not in patch.files:
                yield f"{name} names the test {test}, but does not hold it. Add `Adds: {test}` to its message."
        if message.values("Test") and not any(re.match(r"\s*(async )?def test", line) for line in patch.lines("+")):
            yield f"{name} holds a test file with no test function in it."
        if not re.fullmatch(r"no|not-needed|https?://\S+", " ".join(message.values("Forwarded"))):
            yield f"{name} needs one `Forwarded:` trailer: no, not-needed or a URL."
        for subject in message.values("Depends-On"):
            if subject not in earlier:
                yield f'{name} depends on "{subject}", which is not the subject of an earlier patch.'
        if patch.subject in earlier:
            yield f"{name} has the same subject as an earlier patch. Reword one."
        earlier.add(patch.subject)


def _file_problems(project: Project, repo: Repo) -> Iterator[str]:
    added, present = history.added_files(repo), set(repo.files("HEAD"))
    for path in added:
        source = project.source(path)
        name = source.relative_to(project.root)
        if not source.is_file():
            yield f"{name} is missing, but a patch adds it. Restore it, or remove its `Adds:` trailer."
        elif path not in present or source.read_bytes() != (repo.path / path).read_bytes():
            yield f"{name} differs from the copy in its patch. Run `{COMMAND} export`."
    for item in stand_ins.stand_ins(repo):
        if not item.code(repo, "base") or item.module not in present:
            yield f"`Stands-In: {item.file}:{item.function} {item.module}` names a function or a module that is not there."
    for path in sorted(set(project.modules()) - set(added)):
        yield f"trl_fork/{path} belongs to no patch. Add `Adds: {path}` to a commit's message and export."


def _format_problems(project: Project, repo: Repo) -> Iterator[str]:
    history.strip_added(repo)
    expected = history.render(project, repo)
    for path in project.patch_paths():
        if expected.get(path.name) != path.read_bytes():
            yield f"patches/{path.name} is not what `export` writes. Run `{COMMAND} apply`, then `{COMMAND} export`."


def vendor_problems(project: Project) -> Iterator[str]:
    if problem := vendor.uncommitted_work(project):
        yield problem
    elif vendor.is_stale(project):
        yield f"trl_fork/vendor/ is stale: patches/ or the pin changed since it was built. Run `{COMMAND} apply`."
    elif vendor.has_new_commits(project):
        yield f"trl_fork/vendor/ has unexported commits. Run `{COMMAND} export`."
    else:
        for path in vendor.broken_links(project):
            yield f"trl_fork/vendor/{path} is not a link to our file. Run `{COMMAND} link`."


def check(project: Project) -> None:
    problems = list(_message_problems(project.patches()))
    with history.built(project) as repo:
        problems += list(_file_problems(project, repo)) or _format_problems(project, repo)
    if project.vendor.path.exists():
        problems += vendor_problems(project)
    if problems:
        raise SeriesError("\n".join(problems))
