"""A data file on disk: its format, its encoding, and errors that point into it."""

import codecs
import gzip
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any


_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Unlike Western text in Windows-1252: three accented letters in a row, a sign or a capital inside a word, and so on
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{3}|[^\x00-\x7f]{5}|[a-z][À-ÖØ-ÞŒŽŠŸƒ‚†‡ˆ‰˜¹³¿¸¥¾][a-z]|[a-z][ŒŽŠŸƒ‚ˆ˜]|[À-ÿ][¡-¨ª-¬¯-º¼-¿]|\ufffd"
)


class DataFileError(ValueError):
    """A data file cannot be used. The message names the file, the place and what was expected."""


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


@dataclass
class Source:
    """
    A file, and what has been found out about how to read it.

    Args:
        path (`Path`):
            The file.
        encoding (`str`, *optional*):
            Its encoding. If `None`, it is detected when the text is first read.
        notes (`list[str]`):
            What was guessed or skipped, for the user to see.
    """

    path: Path
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)

    def error(self, line: int | None, problem: str) -> DataFileError:
        unit = "row" if format_of(self.path) == "parquet" else "line"
        return DataFileError(f"{self.path}{f', {unit} {line}' if line else ''}: {problem}")

    def note(self, text: str) -> None:
        if f"{self.path}: {text}" not in self.notes:
            self.notes.append(f"{self.path}: {text}")

    def open(self, mode: str, **kwargs: Any) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, **kwargs)

    def digest(self) -> str:
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _numbered(self, encoding: str, errors: str) -> Iterator[tuple[int, str]]:
        with self.open("rt", encoding=encoding, errors=errors) as file:
            yield from enumerate(file, 1)

    def _detect_encoding(self) -> str:
        with self.open("rb") as file:
            head = file.read(64)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise self.error(None, "this is a workbook, an archive or Parquet, not text. Save it as CSV UTF-8.")
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                return encoding
        for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
            if head[offset::2].count(0) > len(head) / 4:
                self.note(f"guessed the encoding {encoding}.")
                return encoding

        first_bad, has_utf8 = None, False
        for number, line in self._numbered("utf-8", "surrogateescape"):
            if not line.isascii():
                if _UNDECODED.search(line):
                    first_bad = first_bad or number
                elif _NON_ASCII.search(line):
                    has_utf8 = True
        if first_bad is None:
            return "utf-8"
        remedy = "Save the file as UTF-8, or name its encoding with --dataset_encoding (such as cp1252, cp1251, gbk)."
        if has_utf8:
            raise self.error(first_bad, f"this line is not UTF-8, but other lines are. {remedy}")
        for number, line in self._numbered("cp1252", "replace"):
            if not line.isascii() and _NOT_WESTERN.search(line):
                raise self.error(number, f"the encoding is not UTF-8, and does not look like Windows-1252. {remedy}")
        self.note(
            f"line {first_bad} is not UTF-8, so guessed the encoding cp1252. If that is wrong, set --dataset_encoding."
        )
        return "cp1252"

    def read_text(self, chunk_size: int | None = None) -> Iterator[str]:
        """Yield the lines with their line ends as they are, or chunks in which every line end is `\\n`."""
        self.encoding = self.encoding or self._detect_encoding()
        try:
            with self.open("rt", encoding=self.encoding, newline="" if chunk_size is None else None) as file:
                pieces = iter(file.readline if chunk_size is None else lambda: file.read(chunk_size), "")
                yield next(pieces, "").lstrip("\ufeff")
                yield from pieces
        except LookupError as error:
            raise self.error(None, f"{self.encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from error
        except UnicodeError as error:
            lines = self._numbered(self.encoding, "replace") if isinstance(error, UnicodeDecodeError) else iter(())
            line = next((number for number, text in lines if "\ufffd" in text), None)
            raise self.error(line, f"this is not valid {self.encoding}. Save the file as UTF-8.") from error
