"""A data file on disk: its format, its encoding, its limits, and errors that point into it."""

import gzip
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import chardet
from torch.utils._pytree import tree_leaves

from ...common.escaping import escape
from ...common.findings import DataFileError
from ...common.origins import Origin


MAX_ROW = 16_000_000  # characters
MAX_DEPTH = 100
MAX_COLUMNS = 1000
_EVIDENCE = 2**20  # bytes
# The line on which a row starts, the row, and about how many bytes it takes. Only a plain tuple escapes the garbage collector.
Record = tuple[int, dict[str, Any], int]
_REMEDY = "Save the file as UTF-8, or name its encoding with --dataset_encoding (such as cp1252, cp1250, cp949)."


def characters(value: Any) -> int:
    return sum(len(leaf) for leaf in tree_leaves(value) if isinstance(leaf, str))


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


@dataclass
class DataFile:
    """
    A file at `path`, its `encoding` once that is known, `notes` on what was guessed, and its `bad` rows by line.

    Relative paths of images and videos start at `image_root`, or else at the file's folder.
    """

    path: Path
    encoding: str | None = None
    image_root: Path | None = None
    notes: list[str] = field(default_factory=list)
    bad: dict[int, str] = field(default_factory=dict)
    good: int = 0

    @property
    def name(self) -> str:
        """The path as text, which it may not be in another locale than it was made in."""
        return os.fsencode(self.path).decode(errors="replace")

    def error(self, line: int | None, problem: str) -> DataFileError:
        return DataFileError(escape(f"{Origin(self.name, 0, line) if line else self.name}: {problem}"))

    @property
    def is_hopeless(self) -> bool:
        """Whether the rest of the file would tell nothing new."""
        return len(self.bad) > 10_000 > self.good

    def too_long(self, line: int) -> DataFileError:
        return self.error(line, f"this row is over the limit of {MAX_ROW:,} characters. Split it, or close its quote.")

    def note(self, text: str) -> None:
        if len(self.notes) < 20 and f"{self.path}: {text}" not in self.notes:
            self.notes.append(f"{self.path}: {text}")

    def open(self, mode: str, **kwargs: Any) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, **kwargs)

    def _detect_encoding(self) -> str:
        with self.open("rb") as file:
            first = file.read(_EVIDENCE)
            chunks = chain([first], iter(partial(file.read, _EVIDENCE), b""))
            evidence = next((chunk for chunk in chunks if not chunk.isascii()), first)
        # The two that are excluded are written in ASCII, where LaTeX and base64 look like them
        options: dict[str, Any] = {"exclude_encodings": ["hz", "utf-7"], "prefer_superset": not evidence.isascii()}
        encoding = chardet.detect(evidence, max_bytes=_EVIDENCE - 1, compat_names=False, **options)["encoding"]
        if encoding is None:
            raise self.error(None, "this is no text. If it is a workbook or Parquet, give it its own extension.")
        if not encoding.startswith("utf") and (accent := re.search(rb"[\x80-\xff]", evidence)):
            line = evidence[evidence.rfind(b"\n", 0, accent.start()) + 1 : accent.end() + 40]
            shown = line.decode(encoding, "replace")
            self.note(f"guessed the encoding {encoding}, and so read {shown[-80:].strip()!r}. If wrong: {_REMEDY}")
        return encoding

    def _first_undecodable_line(self) -> int:
        with self.open("rt", encoding=self.encoding, errors="replace") as file:
            lines = enumerate(iter(partial(file.readline, MAX_ROW), ""), 1)
            return next((number for number, text in lines if "\ufffd" in text), 1)

    def read_text(self, chunk_size: int | None = None) -> Iterator[str]:
        """Yield the lines with their line ends as they are, or chunks in which every line end is `\\n`."""
        self.encoding = self.encoding or self._detect_encoding()
        try:
            with self.open("rt", encoding=self.encoding, newline="" if chunk_size is None else None) as file:
                read = partial(file.read, chunk_size) if chunk_size else partial(file.readline, MAX_ROW + 2)
                pieces = iter(read, "")
                yield next(pieces, "").lstrip("\ufeff")
                yield from pieces
        except LookupError as error:
            raise self.error(None, f"{self.encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from error
        except UnicodeError as error:
            line = self._first_undecodable_line() if isinstance(error, UnicodeDecodeError) else None
            raise self.error(line, f"this is not valid {self.encoding}. {_REMEDY}") from error
