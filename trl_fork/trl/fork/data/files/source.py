"""A data file on disk: its format, its encoding, its limits, and errors that point into it."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from ...common.escaping import escape
from ..bad_rows import MAX_BAD, PARTICULARS


MAX_ROW = 16_000_000  # characters
MAX_DEPTH = 100
MAX_COLUMNS = 1000
# What people's programs really save. With more to choose from, short Western text is taken for something else.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932".split()
_REMEDY = "Save the file as UTF-8, or name its encoding with --dataset_encoding (such as cp1252, cp1250, cp949)."

# A row as a reader gives it: the line on which it starts, its values, and about how many bytes it takes
Record = tuple[int, dict[str, Any], int]


class DataFileError(ValueError):
    """A data file cannot be used. The message names the file, the place and what was expected."""


def characters(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


@dataclass
class DataFile:
    """A file at `path`, its `encoding` once that is known, `notes` on what was guessed, and its `bad` rows by line."""

    path: Path
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)
    bad: dict[int, str] = field(default_factory=dict)
    good: int = 0

    def error(self, line: int | None, problem: str) -> DataFileError:
        unit = "row" if format_of(self.path) in ("parquet", "xlsx") else "line"
        return DataFileError(escape(f"{self.path}{f', {unit} {line}' if line else ''}: {problem}"))

    @property
    def is_hopeless(self) -> bool:
        return len(self.bad) > MAX_BAD * (self.good + len(self.bad))

    def bad_rows(self) -> str:
        """A line for each cause, with the first rows that have it."""
        causes: dict[str, list[int]] = {}
        for line in sorted(self.bad):
            causes.setdefault(PARTICULARS.sub("", self.bad[line]), []).append(line)
        report = []
        for first, *others in list(causes.values())[:10]:
            more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
            also = f" Likewise {', '.join(map(str, others[:5]))}{more}." if others else ""
            report.append(str(self.error(first, self.bad[first] + also)))
        remedy = "Correct them, or pass --skip_bad_rows to train on the rest."
        if self.is_hopeless:
            remedy = f"Over {MAX_BAD:.0%} cannot be skipped. If the layout is another, give --dataset_transform."
        counts = f"{len(self.bad):,} of the {self.good + len(self.bad):,} rows that were read are bad."
        return "\n".join([*report, str(self.error(None, f"{counts} {remedy}"))])

    def too_long(self, line: int) -> DataFileError:
        return self.error(line, f"this row is over the limit of {MAX_ROW:,} characters. Split it, or close its quote.")

    def note(self, text: str) -> None:
        if len(self.notes) < 20 and f"{self.path}: {text}" not in self.notes:
            self.notes.append(f"{self.path}: {text}")

    def open(self, mode: str, **kwargs: Any) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, **kwargs)

    def _undecodable(self, encoding: str) -> tuple[int, bytes]:
        """The first line that is not in `encoding`, or 0, and the bytes of the text from shortly before it."""
        with self.open("rt", encoding=encoding, newline="") as file:
            try:
                while file.read(2**20):
                    pass
                return 0, b""
            except UnicodeDecodeError as error:
                around = error.object[max(error.start - 2000, 0) :]
        with self.open("rt", encoding=encoding, errors="replace") as file:
            lines = enumerate(iter(lambda: file.readline(MAX_ROW), ""), 1)
            return next((number for number, text in lines if "\ufffd" in text), 1), around

    def _guess_encoding(self) -> str:
        with self.open("rb") as file:
            head = file.read(4096)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise self.error(None, "this is a workbook, an archive or Parquet, not text. Give it its own extension.")
        is_wide = b"\0" in head[:8] or head.startswith((b"\xff\xfe", b"\xfe\xff"))
        line, sample = (1, head) if is_wide else self._undecodable("utf-8")
        if not line:
            return "utf-8"
        if not is_wide:  # plain English around them would outvote the lines that tell
            sample = b"\n".join(text for text in sample.splitlines() if not text.isascii())
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "cp1252"
        if not is_wide and self._undecodable("ascii")[0] < line:
            raise self.error(line, f"this line is not UTF-8, but other lines are. {_REMEDY}")
        if encoding not in ("utf-16", "utf-32"):  # those have a mark that says so
            lines = sample.decode(encoding, "replace").splitlines()
            shown = next((text for text in lines if not text.isascii()), lines[0])
            start = max(next((index for index, letter in enumerate(shown) if not letter.isascii()), 0) - 40, 0)
            self.note(
                f"guessed the encoding {encoding}, and so read {shown[start : start + 80]!r}. If wrong: {_REMEDY}"
            )
        return encoding

    def read_text(self, chunk_size: int | None = None) -> Iterator[str]:
        """Yield the lines with their line ends as they are, or chunks in which every line end is `\\n`."""
        self.encoding = self.encoding or self._guess_encoding()
        try:
            with self.open("rt", encoding=self.encoding, newline="" if chunk_size is None else None) as file:
                read = partial(file.read, chunk_size) if chunk_size else partial(file.readline, MAX_ROW + 2)
                pieces = iter(read, "")
                yield next(pieces, "").lstrip("\ufeff")
                yield from pieces
        except LookupError as error:
            raise self.error(None, f"{self.encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from error
        except UnicodeError as error:
            line = self._undecodable(self.encoding)[0] if isinstance(error, UnicodeDecodeError) else None
            raise self.error(line, f"this is not valid {self.encoding}. {_REMEDY}") from error
