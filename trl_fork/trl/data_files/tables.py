"""Read CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .columns import Columns
from .source import Source, format_of


_SEPARATORS = ",;\t|"
_HEADER_SEARCH = 50  # records
_LONGEST_CELL = 2**31 - 1


def _records(source: Source, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the line on which it starts."""
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(source.read_text(), **dict(dialect, strict=dialect.get("strict", True)))
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip(" \t\r\n\xa0\x1a"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise source.error(
            line,
            f"a quote in this row is not closed, or text follows it ({error}). Put the whole cell in quotes, and double "
            'each quote inside it ("").',
        ) from error


def _find_header(source: Source, columns: Columns) -> tuple[str, int, list[str]]:
    """Return the separator, and the line and the cells of the first record that names the task's columns."""
    separators = "\t" + _SEPARATORS if format_of(source.path) in ("tsv", "tab") else _SEPARATORS
    found, first = [], []
    for separator in separators:
        dialect = {"delimiter": separator, "strict": False, "skipinitialspace": True}
        records = list(islice(_records(source, dialect), _HEADER_SEARCH))
        first += records[:1]
        for line, cells in records:
            if layout := columns.layout(map(columns.name, cells)):
                found.append(((columns.layouts.index(layout), line, -len(cells)), (separator, line, cells)))
                break
    if not first:
        raise source.error(None, "the file is empty. Expected a header line and at least one row.")
    if not found:
        line, cells = max(first, key=lambda record: len(record[1]))
        raise source.error(line, columns.mismatch(cells) + " If this line is data, add a header line above it.")
    return min(found, key=lambda item: item[0])[1]


def _is_quoted(source: Source, dialect: dict[str, Any], width: int) -> bool:
    """Many programs write TSV with no quoting at all: one row on each line, and quotes as ordinary text."""
    if any(len(cells) != width for _, cells in _records(source, dialect | {"quoting": csv.QUOTE_NONE})):
        return True
    try:
        return all(len(cells) == width for _, cells in _records(source, dialect))
    except ValueError:
        return False


def _needless_quotes(source: Source, header_line: int) -> int | None:
    """Find a TSV cell that is in quotes though the header is not and nothing in it needs them: they may be text."""
    lines = (item for item in enumerate(source.read_text(), 1) if item[0] >= header_line)
    if '"' in next(lines)[1]:
        return None
    return next((number for number, text in lines if re.search(r'(^|\t)"[^"\t]+"(\t|\r?$)', text)), None)


def _dialect(source: Source, separator: str, header_line: int, width: int) -> dict[str, Any]:
    dialect: dict[str, Any] = {"delimiter": separator}
    if separator == "\t" and not _is_quoted(source, dialect, width):
        source.note("its quotes do not follow the CSV rules, so they were kept as text.")
        dialect["quoting"] = csv.QUOTE_NONE
    elif separator == "\t" and (line := _needless_quotes(source, header_line)):
        source.note(f'line {line} has a cell in quotes, which were removed. To keep them, write it as """text""".')
    # A completion may well start with a space, so spaces are only layout if the header and all rows have them
    rows = (cells for line, cells in _records(source, dialect | {"strict": False}) if line >= header_line)
    if width > 1 and all(cells[1].startswith(" ") for cells in rows if len(cells) > 1):
        source.note("every row has a space after the separator, so those spaces were dropped.")
        dialect["skipinitialspace"] = True
    return dialect


def read_table(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    separator, header_line, header = _find_header(source, columns)
    names = [columns.name(cell) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise source.error(header_line, f"two columns are named {name!r}. Rename or remove one.")
    unnamed = [index for index, name in enumerate(names) if not name]
    last = max(index for index, name in enumerate(names) if name)

    for line, cells in _records(source, _dialect(source, separator, header_line, len(names))):
        if line < header_line:
            if not re.fullmatch("sep=.?", cells[0].strip()):
                source.note(f"skipped line {line}, above the header, as a title: {separator.join(cells)[:80]!r}.")
        elif line == header_line or (len(names) > 1 and cells == ["```"]):
            continue
        elif len(names) > 1 and columns.name(cells[0]) == names[0] and [columns.name(cell) for cell in cells] == names:
            source.note("skipped the lines that repeat the header.")
        elif len(cells) > last + 1 and any(cell.strip() for cell in cells[last + 1 :]):
            raise source.error(
                line,
                f"this row has {len(cells)} cells, but the header names {last + 1}. Put quotes around a cell that "
                f"contains {separator!r}, or name the extra column.",
            )
        else:
            if unnamed and any(cells[index].strip() for index in unnamed if index < len(cells)):
                source.note("left out a column that has no name.")
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
