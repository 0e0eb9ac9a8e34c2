"""Patch files and their messages."""

import re
from dataclasses import dataclass
from email import policy
from email.parser import HeaderParser
from pathlib import Path

from . import SeriesError


_TRAILER = re.compile(r"^(Bug|Forwarded|Depends-On|Test|Adds|Stands-In): *(.*?) *$")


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
    def files(self) -> list[str]:
        return re.findall(r"^diff --git a/.* b/(.*)$", self.diff, re.MULTILINE)

    def lines(self, sign: str) -> list[str]:
        """The lines that the patch adds (`"+"`) or removes (`"-"`)."""
        header = re.compile(r"(---|\+\+\+) ([ab]/|/dev/null)")
        return [line[1:] for line in self.diff.split("\n") if line.startswith(sign) and not header.match(line)]


def find(patches: list[Patch], name: str) -> Patch:
    """Find a patch by its number, its file name, or a part of its subject."""
    if name.isdigit():
        found = [patch for patch in patches if patch.path.name.startswith(f"{int(name):04d}-")]
    else:
        found = [patch for patch in patches if Path(name).name == patch.path.name or name == patch.subject]
        found = found or [patch for patch in patches if name.lower() in f"{patch.path.name}\n{patch.subject}".lower()]
    if len(found) != 1:
        raise SeriesError(f"{name!r} matches {len(found)} patches. Give a number from `status`.")
    return found[0]


def dependencies(patches: list[Patch], patch: Patch) -> list[Patch]:
    """All that `patch` depends on, directly or not, in series order."""
    wanted = set(patch.message.values("Depends-On"))
    found = []
    for earlier in reversed(patches[: patches.index(patch)]):
        if earlier.subject in wanted:
            found.append(earlier)
            wanted.update(earlier.message.values("Depends-On"))
    return found[::-1]
