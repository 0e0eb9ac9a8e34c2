"""Where a row came from. Every message names a row by this, whatever was sampled, dropped or shuffled since."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError


ORIGIN = "trl_origin"  # the column that holds it. A dataset that has this column has been read.


@dataclass(frozen=True, slots=True)
class Origin:
    """`source` is a file or the name of a dataset, and `index` counts its rows from 0. Only a file has a `line`."""

    source: str
    index: int
    line: int | None = None

    @classmethod
    def of(cls, row: object) -> Self | None:
        return cls(**row[ORIGIN]) if isinstance(row, Mapping) and row.get(ORIGIN) else None

    @property
    def stored(self) -> dict[str, Any]:
        return {"source": self.source, "index": self.index, "line": self.line}

    @property
    def number(self) -> int:
        return self.index if self.line is None else self.line

    @property
    def unit(self) -> str:
        return "row" if self.source.lower().endswith((".parquet", ".xlsx")) else "line"

    def __str__(self) -> str:
        if self.line is None:
            return f"Row {self.index} of the {self.source} dataset"
        return f"{self.source}, {self.unit} {self.line}"


def listed(origins: Sequence[Origin]) -> str:
    """Name some rows, as in "3 rows (0, 4, 7)" or "2 rows (faq.csv, line 2, 9)"."""
    has_one_source = len({origin.source for origin in origins[:10]}) == 1
    names, source = [], None
    for origin in origins[:10]:
        is_plain = origin.source == source or (has_one_source and origin.line is None)
        names.append(str(origin.number if is_plain else origin))
        source = origin.source
    more = f" and {len(origins) - 10:,} more" if len(origins) > 10 else ""
    return f"{len(origins):,} row{'s' * (len(origins) != 1)} ({', '.join(names)}{more})"


def cause_of(error: Exception) -> str:
    """What is wrong with a row, as it follows the row's name and a colon."""
    if isinstance(error, TemplateError):
        return f"the chat template refuses it ({error}). Correct the row."
    return str(error)


@contextmanager
def naming(origin: Origin | None) -> Iterator[None]:
    """Start the message of a `ValueError` with the row that it is about."""
    try:
        yield
    except (ValueError, TemplateError) as error:
        raise ValueError(f"{origin or 'A row of the dataset'}: {cause_of(error)}") from error
