"""The pin: which release the series sits on, and which paths are carried over from older ones."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from . import SeriesError


VERSION = re.compile(r"\d[0-9a-z.]*")


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str

    def __post_init__(self) -> None:
        if not VERSION.fullmatch(self.version):
            raise ValueError(f"{self.version!r} is not the version of a release")
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise ValueError(f"{self.sha256!r} is not a SHA-256 hash")


@dataclass(frozen=True)
class Pin:
    release: Release
    carried: dict[str, Release]

    @classmethod
    def read(cls, path: Path) -> "Pin":
        try:
            return cls.parse(path.read_text(encoding="utf-8"))
        except KeyError as error:
            raise SeriesError(f"The pin {path} lacks the key {error}.") from error
        except (OSError, ValueError, TypeError) as error:
            raise SeriesError(f"Cannot read the pin {path}: {error}") from error

    @classmethod
    def parse(cls, text: str) -> "Pin":
        data = tomllib.loads(text)
        carried = {
            entry["path"].rstrip("/"): Release(entry["version"], entry["sha256"]) for entry in data.get("carry", [])
        }
        return cls(Release(data["version"], data["sha256"]), carried)

    def dump(self) -> str:
        text = "# The release that the series sits on. `python -m scripts.series rebase` rewrites this file.\n"
        text += f'version = "{self.release.version}"\nsha256 = "{self.release.sha256}"\n'
        return text + "".join(f"\n{carry_entry(path, release)}" for path, release in self.carried.items())


def carry_entry(path: str, release: Release) -> str:
    return f'[[carry]]\npath = "{path}"\nversion = "{release.version}"\nsha256 = "{release.sha256}"\n'
