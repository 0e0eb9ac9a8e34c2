"""Read a workbook's cells as the sheet shows them."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import openpyxl

from .columns import Columns
from .source import MAX_COLUMNS, DataFile, Record
from .tables import HEADER_SEARCH, Cells, find_header, rows_under


_NUMBER = re.compile(r"([^#0?/]*)(#,##)?(0+)(?:\.(0+))?([^#0?/]*)")
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}
_DATE_PARTS |= {"mm": "%m", "dd": "%d", "hh": "%H", "nn": "%M", "ss": "%S"}


def _date(value: Any, code: str) -> str:
    code = "yyyy-mm-dd" if code == "mm-dd-yy" else code.lower()  # Excel shows that one as the reader's country does
    code = re.sub(r"(?<=h:)mm?|mm?(?=:s)", "nn", code)

    def part(match: re.Match[str]) -> str:
        is_short = len(match[0]) == 1
        directive = _DATE_PARTS.get(match[0] * (1 + is_short), match[0])
        text = value.strftime("%I" if directive == "%H" and "am/pm" in code else directive)
        return (text.lstrip("0") or "0") if is_short else text

    return re.sub("am/pm|y+|m+|d+|h+|n+|s+", part, code)


def _shown(source: DataFile, line: int, cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        source.note(f"row {line} shows the error {value}.")
    if value is None or isinstance(value, str | bool):
        return str(value).upper() if isinstance(value, bool) else openpyxl.utils.escape.unescape(value or "")
    # The first section of the format, without colours, locales, padding and quoting
    code = re.sub(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|[\\"]', r"\1", cell.number_format.split(";")[0])
    if isinstance(value, datetime.date | datetime.time):
        return _date(value, code)
    if isinstance(value, int | float) and (match := _NUMBER.fullmatch(code)):
        before, grouped, digits, decimals, after = match.groups("")
        width = len(digits) + len(decimals) + bool(decimals)
        number = abs(value) * (100 if "%" in code else 1) * (1 + 1e-15)  # Excel rounds a half up
        return f"{'-' * (value < 0)}{before}{number:0{width}{',' * bool(grouped)}.{len(decimals)}f}{after}"
    if code not in ("General", "@"):
        source.note(f"the format {cell.number_format!r} is not applied, so its cells are read as bare numbers.")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _records(source: DataFile, sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write wrong ones
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(source, line, cell) for cell in row]
        if any(cell.strip() for cell in cells[MAX_COLUMNS:]):
            raise source.error(line, f"it is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        if "".join(cells).strip():
            yield line, cells[:MAX_COLUMNS]


def read_workbook(source: DataFile, columns: Columns) -> Iterator[Record]:
    with source.open("rb") as file:
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        except (zipfile.BadZipFile, KeyError) as error:
            raise source.error(None, "this is not a readable workbook. Save it again, as .xlsx or CSV.") from error
        first: list[str] = []
        for sheet in (sheet for sheet in sheets if sheet.sheet_state == "visible"):
            records = _records(source, sheet)
            head = list(islice(records, HEADER_SEARCH))
            first = first or (head[0][1] if head else [])
            if header := find_header(head, columns):
                if len(sheets) > 1:
                    source.note(f"read the sheet {sheet.title!r}, and none of the {len(sheets) - 1} other(s).")
                filled = ((line, cells + [""] * (len(header[1]) - len(cells))) for line, cells in chain(head, records))
                yield from rows_under(source, columns, header, filled)
                return
        raise source.error(None, columns.mismatch(first) if first else "the workbook is empty.")
