"""Read the values of a workbook's cells, as text."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import escape, get_column_letter, range_boundaries

from .columns import Columns
from .source import MAX_COLUMNS, DataFile, Record
from .tables import HEADER_SEARCH, Cells, find_header, rows_under


class _NoValue(str):
    """In the place of a cell, the reason why it has no value."""


def _hidden_facts(sheet: Any) -> tuple[set[str], dict[tuple[int, int], int]]:
    """
    Return what openpyxl does not tell while it streams a sheet.

    Those are the formulas with no stored value and, for the top cell of each merged range, the range's last row.
    """
    formulas, merged = set(), {}
    with sheet._get_source() as file:
        for _, element in iterparse(file):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and element.find("{*}f") is not None:
                if not element.findtext("{*}v") and element.get("t") != "str":
                    formulas.add(element.get("r", ""))
            elif tag == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref"))
                merged[first, column - 1] = last
            elif tag == "row":
                element.clear()
    return formulas, merged


def _text(source: DataFile, cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return _NoValue(f"shows the error {value}. Correct it.")
    if value is None or isinstance(value, str | bool):
        return str(value).upper() if isinstance(value, bool) else escape.unescape(value or "")
    if cell.number_format not in ("General", "@"):
        source.note(f"the format {cell.number_format!r} is not applied. To keep what the sheet shows, save it as CSV.")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _records(source: DataFile, sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write wrong ones
    formulas, merged = _hidden_facts(sheet)
    above: dict[int, tuple[int, str]] = {}  # by column, the last row and the text of a merged cell
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(source, cell) for cell in row]
        for column, text in enumerate(cells) if formulas or merged else ():
            if f"{get_column_letter(column + 1)}{line}" in formulas:
                cells[column] = _NoValue("is a formula with no stored value. Open the workbook, and save it.")
            elif (line, column) in merged:
                above[column] = merged[line, column], text
        if any(cell.strip() for cell in cells[MAX_COLUMNS:]):
            raise source.error(line, f"it is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        if not "".join(cells).strip():
            continue
        for column, (last, text) in above.items():
            if line <= last:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        yield line, cells[:MAX_COLUMNS]


def _with_values(source: DataFile, columns: Columns, records: Iterator[Record]) -> Iterator[Record]:
    """A cell with no value makes a bad row, unless its column means nothing to us."""
    for line, row, size in records:
        for name in [name for name, cell in row.items() if isinstance(cell, _NoValue)]:
            if columns.transform or columns.knows(name):
                source.bad.setdefault(line, f"`{name}` {row[name]}")
            row[name] = ""
        yield line, row, size


def read_workbook(source: DataFile, columns: Columns) -> Iterator[Record]:
    with source.open("rb") as file:
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        except (zipfile.BadZipFile, KeyError) as error:
            raise source.error(None, "this is not a readable workbook. Save it again, as .xlsx or CSV.") from error
        records = {sheet.title: _records(source, sheet) for sheet in sheets if sheet.sheet_state == "visible"}
        heads = {title: head for title, rest in records.items() if (head := list(islice(rest, HEADER_SEARCH)))}
        headers = {title: header for title, head in heads.items() if (header := find_header(head, columns))}
        if not headers:
            first = next(iter(heads.values()), None)
            raise source.error(None, columns.mismatch(first[0][1]) if first else "the workbook is empty.")
        if len(headers) > 1:
            remedy = "Hide all but one, or save each as a file of its own."
            raise source.error(None, f"the sheets {list(headers)} all hold rows. {remedy}")
        ((title, header),) = headers.items()
        if len(heads) > 1:
            source.note(f"read the sheet {title!r}. The other {len(heads) - 1} have no such columns.")
        rows = chain(heads[title], records[title])
        filled = ((line, cells + [""] * (len(header[1]) - len(cells))) for line, cells in rows)
        yield from _with_values(source, columns, rows_under(source, columns, header, filled))
