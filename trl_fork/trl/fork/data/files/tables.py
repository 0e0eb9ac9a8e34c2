"""Read CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from ...common.findings import DataFileError
from .columns import Columns
from .source import MAX_COLUMNS, MAX_ROW, DataFile, Record, format_of


Cells = tuple[int, list[str]]  # a record, with the line on which it starts
HEADER_SEARCH = 50  # records
_BLANK = " \t\r\n\xa0\x1a"
_SEPARATORS = ",;\t|"


def _records(source: DataFile, **dialect: Any) -> Iterator[Cells]:
    """Yield each record that is not blank."""
    line, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for text in source.read_text():
            size += len(text)
            if size > MAX_ROW:
                raise source.too_long(line)
            yield text

    csv.field_size_limit(2**31 - 1)
    dialect.setdefault("strict", True)
    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            if (cells and cells[0].strip(_BLANK)) or "".join(cells).strip(_BLANK):
                yield line, cells
            line, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise source.error(
            line,
            f"a quote in this row is not closed, or text follows it ({error}). Put the whole cell in quotes, and double "
            'each quote inside it ("").',
        ) from error


def find_header(records: list[Cells], columns: Columns) -> Cells | None:
    """Return the first record that names the task's columns, unless it stands among data, where it is a mere word."""
    widest = 0
    for number, (line, cells) in enumerate(records):
        layout = columns.header(cells) if len(cells) <= MAX_COLUMNS else None
        filled = sum(bool(cell.strip()) for cell in cells)
        following = columns.header(records[number + 1][1]) if number + 1 < len(records) else None
        is_title = filled == 1 and len(following or ()) > 1
        if layout and not is_title and (len(layout) > 1 or widest <= 1 or filled > widest):
            return line, cells
        widest = max(widest, filled)
    return None


def _separator_and_header(source: DataFile, columns: Columns) -> tuple[str, Cells]:
    samples: dict[str, list[Any]] = {}
    for separator in "\t" + _SEPARATORS if format_of(source.path) == "tsv" else _SEPARATORS:
        sample = samples[separator] = []
        with suppress(DataFileError):  # it is raised again if this turns out to be the separator
            sample.extend(
                islice(_records(source, delimiter=separator, strict=False, skipinitialspace=True), HEADER_SEARCH)
            )
    firsts = [sample[0] for sample in samples.values() if sample] or list(islice(_records(source), 1))
    if not firsts:
        raise source.error(None, "the file is empty. Expected a header line and at least one row.")
    line, widest = max(firsts, key=lambda record: len(record[1]))
    found = {key: header for key, sample in samples.items() if (header := find_header(sample, columns))}
    # With the wrong separator, each line of a quoted cell is a record of one cell
    found = {
        key: (at, cells) for key, (at, cells) in found.items() if len(cells) > 1 or at == line or len(widest) == 1
    }
    if len(widest) > MAX_COLUMNS:
        raise source.error(line, f"it has {len(widest):,} columns, over the limit of {MAX_COLUMNS:,}. Remove some.")
    if not found:
        raise source.error(line, columns.mismatch(widest) + " If this line is data, add a header line above it.")
    separator = min(found, key=lambda key: (len(found[key][1]) == 1, found[key][0], -len(found[key][1])))
    return separator, found[separator]


def _tab_quoting(source: DataFile, header_line: int, width: int) -> int:
    """Many programs write TSV with no quoting at all: one row on each line, and quotes as ordinary text."""
    lines, needless = 0, None
    for line, cells in _records(source, delimiter="\t", quoting=csv.QUOTE_NONE):
        if line >= header_line and len(cells) != width:
            lines = -1
            break
        lines += 1
        if line == header_line and '"' in "".join(cells):
            needless = 0
        elif needless is None and any(re.fullmatch('"[^"]+"', cell) for cell in cells):
            needless = line
    try:
        widths = [len(cells) == width or line < header_line for line, cells in _records(source, delimiter="\t")]
        is_quoted = all(widths) and (len(widths) == lines or width == 1)
    except DataFileError:
        is_quoted = False
    if lines >= 0 and not is_quoted:
        source.note("its quotes do not follow the CSV rules, so they were kept as text.")
        return csv.QUOTE_NONE
    if needless:
        source.note(f'line {needless} has a cell in quotes, which were removed. To keep them, write it as """text""".')
    elif 0 <= lines != len(widths):
        source.note("a quote is closed on a later line than it is opened, so those lines were read as one cell.")
    return csv.QUOTE_MINIMAL


def rows_under(source: DataFile, columns: Columns, header: Cells, records: Iterable[Cells]) -> Iterator[Record]:
    header_line, names = header[0], [cell.strip() for cell in header[1]]
    known = [columns.name(name) for name in names]
    if twice := [name for index, name in enumerate(known) if name and name in known[:index]]:
        raise source.error(header_line, f"two columns are named {twice[0]!r}. Rename or remove one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    unnamed = [index for index, name in enumerate(names) if not name]
    for line, cells in records:
        may_be_header = len(cells[0]) < 40 and columns.name(cells[0]) == known[0]
        if line > header_line and len(cells) == width and not (unnamed or may_be_header):
            yield line, dict(zip(names, cells)), sum(map(len, cells))  # noqa: B905, since `strict` is slow
        elif line < header_line:
            if not re.fullmatch("sep=.?", cells[0].strip()):
                source.note(f"skipped line {line}, above the header, as a title: {' '.join(cells)[:80]!r}.")
        elif line == header_line or (len(names) > 1 and cells == ["```"]):
            continue
        elif may_be_header and len(names) > 1 and [columns.name(cell) for cell in cells] == known:
            source.note("skipped the lines that repeat the header.")
        elif len(cells) > width and any(cell.strip() for cell in cells[width:]):
            source.bad[line] = (
                f"this row has {len(cells)} cells, but the header names {width}. Put quotes around a cell that "
                "contains the separator, or name the extra column."
            )
        elif len(cells) < width:
            source.bad[line] = (
                f"this row has {len(cells)} of {width} cells. If it is not cut short, add the missing separators."
            )
        else:
            if unnamed and any(cells[index].strip() for index in unnamed if index < len(cells)):
                source.note("left out a column that has no name.")
            row = dict(zip(names, cells, strict=False))
            row.pop("", None)
            yield line, row, sum(map(len, cells))


def read_table(source: DataFile, columns: Columns) -> Iterator[Record]:
    separator, header = _separator_and_header(source, columns)
    dialect: dict[str, Any] = {"delimiter": separator}
    if separator == "\t":
        dialect["quoting"] = _tab_quoting(source, header[0], len(header[1]))
    # A completion may well start with a space, so spaces are only layout if the header and all rows have them
    rows = (cells for line, cells in _records(source, **dialect, strict=False) if line >= header[0])
    is_spaced = (any(cell.startswith(" ") for cell in cells[1:]) for cells in rows if len(cells) > 1)
    if len(header[1]) > 1 and next(is_spaced, False):
        kinds = set(is_spaced)
        if False not in kinds:
            source.note("every row has a space after the separator, so those spaces were dropped.")
            dialect["skipinitialspace"] = True
        elif True in kinds:
            source.note("the header has a space after the separator, but not every row has, so spaces were kept.")
    return rows_under(source, columns, header, _records(source, **dialect))
