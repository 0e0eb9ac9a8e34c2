"""Read JSON, JSON Lines and Parquet, one row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, DatasetInfo, Features

from ..media import undecoded
from .columns import Columns, Number
from .source import Source


_CHUNK = 2**16
# Between rows: white space, commas, Markdown fences, and the marks that concatenating files leaves behind
_GAP = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|```\w*)*")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice. Remove one.")
    return result


def _values(source: Source) -> Iterator[tuple[int, Any]]:
    """Yield each value and its first line, whether the values are on lines of their own, indented, or in an array."""
    decoder = json.JSONDecoder(
        parse_int=Number, parse_float=Number, parse_constant=lambda name: None, object_pairs_hook=_unique
    )
    chunks = source.read_text(_CHUNK)
    text, position, line, open_array = "", 0, 1, 0
    while True:
        start = _GAP.match(text, position).end()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        if position == len(text):
            text, position = next(chunks, ""), 0
            if text:
                continue
            if open_array:
                raise source.error(line, f"the array from line {open_array} is never closed. Is the file cut short?")
            return
        if text[position] == ("]" if open_array else "["):
            position, open_array = position + 1, 0 if open_array else line
            continue
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # The row may simply go on in the next chunks. Doubling what is held keeps a huge row linear in time.
            if error.pos > len(text) - 16 or error.msg.startswith("Unterminated"):
                if more := "".join(next(chunks, "") for _ in range(1 + (len(text) - position) // _CHUNK)):
                    text, position = text[position:] + more, 0
                    continue
            at = line + text.count("\n", position, error.pos)
            raise source.error(
                line,
                f"this is not valid JSON ({error.msg.removesuffix(' at')} at line {at}, near "
                f"{text[max(position, error.pos - 30) : error.pos + 10]!r}). Expected a complete object, with double "
                "quotes, and with \\n for a line break inside text.",
            ) from error
        except (ValueError, RecursionError) as error:
            raise source.error(line, str(error)) from error
        yield line, value
        line, position = line + text.count("\n", position, end), end


def _renamed(source: Source, line: int, row: Any, columns: Columns) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise source.error(line, f'expected an object such as {{"prompt": ...}}, found {str(row)[:60]!r}.')
    try:
        return _unique([(columns.name(key), value) for key, value in row.items()])
    except ValueError as error:
        raise source.error(line, str(error)) from error


def read_json(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    for count, (line, value) in enumerate(_values(source)):
        row = _renamed(source, line, value, columns)
        wrapped = (
            [] if count or columns.layout(row) else [key for key, item in row.items() if _holds_rows(item, columns)]
        )
        if len(wrapped) == 1:
            source.note(
                f"read the rows under the key {wrapped[0]!r}. Errors give a row's place in that list as its line."
            )
            for number, item in enumerate(row[wrapped[0]], 1):
                yield number, _renamed(source, number, item, columns)
        else:
            yield line, row


def _holds_rows(value: Any, columns: Columns) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return columns.layout(map(columns.name, value[0])) is not None


def read_parquet(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with pq.ParquetFile(source.path) as file:
            info = DatasetInfo(features=Features.from_arrow_schema(file.schema_arrow))
            features = undecoded(Dataset(info.features.arrow_schema.empty_table(), info=info)).features
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, _renamed(source, number, features.decode_example(row), columns)
    except pa.ArrowException as error:
        raise source.error(None, f"this is not a readable Parquet file ({error}).") from error
