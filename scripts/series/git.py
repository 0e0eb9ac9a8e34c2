"""Plain git, cut off from the user's configuration."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import SeriesError


MERGING = "series-merging"  # a file in `.git` while `rebase` moves the commits
_ENVIRONMENT = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    # git reads `ignore` and `attributes` from here even when the global configuration is off
    "XDG_CONFIG_HOME": os.devnull,
    "GIT_EDITOR": "true",
    "GIT_LITERAL_PATHSPECS": "1",
    "LC_ALL": "C",
    **{f"GIT_{role}_NAME": "series" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "series@localhost" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2000-01-01T00:00:00+00:00" for role in ("AUTHOR", "COMMITTER")},
}


@dataclass(frozen=True)
class Repo:
    """A git repository. With `isolated=False`, commands see the user's configuration, identity included."""

    path: Path
    isolated: bool = True

    @classmethod
    def create(cls, path: Path) -> "Repo":
        path.mkdir(parents=True, exist_ok=True)
        repo = cls(path)
        repo.run("init", "--quiet", "--template=", "--initial-branch=series")
        for key, value in {"core.autocrlf": "false", "gc.auto": "0", "core.quotePath": "false"}.items():
            repo.run("config", key, value)
        return repo

    @property
    def git_dir(self) -> Path:
        return self.path / ".git"

    def attempt(
        self, *args: str, stdin: bytes = b"", env: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        if shutil.which("git") is None:
            raise SeriesError("git was not found. Install git 2.32 or newer, or install the fork from its sdist.")
        dropped = ("GIT_",) if self.isolated else ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
        if self.isolated:
            environment |= _ENVIRONMENT
        # Without a ceiling, a folder that is no repository would act on the repository around it
        environment["GIT_CEILING_DIRECTORIES"] = str(self.path.resolve().parent)
        return subprocess.run(
            ["git", *args], cwd=self.path, input=stdin, env=environment | (env or {}), capture_output=True
        )

    def raw(self, *args: str, stdin: bytes = b"", env: dict[str, str] | None = None) -> bytes:
        result = self.attempt(*args, stdin=stdin, env=env)
        if result.returncode:
            raise SeriesError(f"`git {args[0]}` failed in {self.path}:\n{complaint(result)}")
        return result.stdout

    def run(self, *args: str, stdin: bytes = b"", env: dict[str, str] | None = None) -> str:
        return self.raw(*args, stdin=stdin, env=env).decode(errors="replace").rstrip("\n")

    def lines(self, *args: str) -> list[str]:
        return self.run(*args).splitlines()

    def head(self) -> str:
        return self.run("rev-parse", "HEAD")

    def commits(self, start: str = "base", end: str = "HEAD") -> list[str]:
        return self.lines("rev-list", "--reverse", f"{start}..{end}")

    def message(self, commit: str) -> str:
        return self.run("cat-file", "commit", commit).partition("\n\n")[2] + "\n"

    def files(self, commit: str) -> list[str]:
        return self.lines("ls-tree", "-r", "--name-only", commit)

    def changed(self, start: str, end: str) -> list[str]:
        return self.lines("diff", "--name-only", "--no-renames", start, end)

    def unmerged(self) -> list[str]:
        return self.lines("diff", "--name-only", "--diff-filter=U")

    def dirty(self) -> list[str]:
        return [line[3:] for line in self.lines("status", "--porcelain", "--untracked-files=all")]

    def operation(self) -> str | None:
        """Name the git operation that stopped halfway, if there is one."""
        marks = {
            MERGING: "a move to another release",
            "rebase-merge": "a rebase",
            "rebase-apply": "a rebase or `git am`",
            "MERGE_HEAD": "a merge",
            "CHERRY_PICK_HEAD": "a cherry-pick",
            "REVERT_HEAD": "a revert",
        }
        return next((name for mark, name in marks.items() if (self.git_dir / mark).exists()), None)

    def exclude(self, patterns: list[str]) -> None:
        (self.git_dir / "info").mkdir(exist_ok=True)
        patterns = ["__pycache__/", ".*_cache/", *patterns]
        (self.git_dir / "info" / "exclude").write_text("\n".join(patterns) + "\n", encoding="utf-8")

    def borrow(self, other: "Repo") -> None:
        """Make `other`'s objects readable here, without its configuration."""
        (self.git_dir / "objects/info/alternates").write_bytes(bytes(other.git_dir.resolve() / "objects") + b"\n")

    def recommit(self, commit: str, parent: str, files: dict[str, bytes | None], message: str | None = None) -> str:
        """Copy `commit` onto `parent`, with `files` written into its tree (`None` removes one)."""
        index = {"GIT_INDEX_FILE": str(self.git_dir.resolve() / "series-index")}
        self.run("read-tree", commit, env=index)
        entries = ""
        for path, content in files.items():
            if content is None:
                entries += f"0 {'0' * 40}\t{path}\n"
            else:
                entries += f"100644 {self.run('hash-object', '-w', '--stdin', stdin=content)}\t{path}\n"
        self.run("update-index", "--index-info", stdin=entries.encode(), env=index)
        name, email, date = self.lines("log", "-1", "--format=%an%n%ae%n%aI", commit)
        author = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": date}
        text = self.message(commit) if message is None else message
        return self.run(
            "commit-tree", self.run("write-tree", env=index), "-p", parent, stdin=text.encode(), env=author
        )


def complaint(result: subprocess.CompletedProcess[bytes]) -> str:
    """What git said, indented, without its hints: they name commands for repositories that the user never sees."""
    lines = (result.stderr or result.stdout).decode(errors="replace").splitlines()
    return "\n".join(f"  {line}" for line in lines if line and not line.startswith("hint:"))
