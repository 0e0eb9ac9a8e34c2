"""Patch files and their messages."""

import re
from dataclasses import dataclass
from email import policy
from email.parser import HeaderParser
from pathlib import Path

from . import SeriesError


_TRAILER = re.compile(r"^(Bug|Forwarded|Depends-On|Test|Adds|Stands-In|Relies-On): *(.*?) *$")


@dataclass(frozen=True)
class Message:
    subject: str
    body: str
    trailers: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, text: str) -> "Message":
        subject, _, rest = text.strip().partition("\n\n")
        matches = [(line, _TRAILER.match(line)) for line in rest.splitlines()]
        body = "\n".join(line for line, match in matches if not match).strip()
        return cls(" ".join(subject.split("\n")), body, tuple((m[1], m[2]) for _, m in matches if m))

    @property
    def slug(self) -> str:
        """The name of the patch's file, and of its branch."""
        words = re.findall(r"[a-z0-9_]+", self.subject.lower().replace("'", ""))
        return "-".join(words[:10])

    def values(self, key: str) -> list[str]:
        return [value for name, value in self.trailers if name == key]

    def without(self, unwanted: set[tuple[str, str]]) -> str:
        """The text of this message, less some of its trailers."""
        trailers = "\n".join(f"{key}: {value}" for key, value in self.trailers if (key, value) not in unwanted)
        return "\n\n".join(part for part in (self.subject, self.body, trailers) if part) + "\n"


@dataclass(frozen=True)
class Patch:
    path: Path
    message: Message
    diff: str

    @classmethod
    def read(cls, path: Path) -> "Patch":
        first_line, _, mail = path.read_bytes().decode(errors="replace").partition("\n")
        headers, _, rest = mail.partition("\n\n")
        subject = HeaderParser(policy=policy.default).parsestr(headers)["Subject"]
        body, separator, diff = f"\n{rest}".partition("\n---\n")
        if not first_line.startswith("From ") or subject is None or not separator:
            raise SeriesError(f"patches/{path.name} is not a git-format patch. Restore it with `git restore patches`.")
        return cls(path, Message.parse(f"{subject}\n\n{body}"), diff)

    @property
    def subject(self) -> str:
        return self.message.subject

    @property
    def is_for_upstream(self) -> bool:
        return self.message.values("Forwarded") != ["not-needed"]

    @property
    def files(self) -> list[str]:
        return re.findall(r"^diff --git a/.* b/(.*)$", self.diff, re.MULTILINE)

    @property
    def tests(self) -> list[str]:
        return [file for file in self.files if file.startswith("tests/")]

    def lines(self, sign: str, under: str = "") -> list[str]:
        """The lines that the patch adds (`"+"`) or removes (`"-"`), in the files whose paths start with `under`."""
        header = re.compile(r"(---|\+\+\+) ([ab]/|/dev/null)")
        parts = [part for part in self.diff.split("\ndiff --git a/")[1:] if part.startswith(under)]
        lines = "\n".join(parts).split("\n")
        return [line[1:] for line in lines if line.startswith(sign) and not header.match(line)]


def find(patches: list[Patch], name: str) -> Patch:
    """Find a patch by its number in `status`, its file name, or a part of its subject."""
    if name.isdigit():
        found = patches[int(name) - 1 : int(name)]
    else:
        found = [patch for patch in patches if Path(name).name == patch.path.name or name == patch.subject]
        found = found or [patch for patch in patches if name.lower() in f"{patch.path.name}\n{patch.subject}".lower()]
    if len(found) != 1:
        raise SeriesError(f"{name!r} matches {len(found)} patches. Give a number from `status`.")
    return found[0]


def dependencies(patches: list[Patch], patch: Patch) -> list[Patch]:
    """All that `patch` depends on, in series order. One that is not meant for upstream depends on all before it."""
    before = patches[: patches.index(patch)]
    if not patch.is_for_upstream:
        return before
    wanted = set(patch.message.values("Depends-On"))
    found = []
    for earlier in reversed(before):
        if earlier.subject in wanted:
            found.append(earlier)
            wanted.update(earlier.message.values("Depends-On"))
    return found[::-1]
