"""Read JSON, JSON Lines and Parquet a row at a time, and the files that are one row: a document or an image."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from statistics import mode
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Dataset, DatasetInfo, Features

from ..dataset import undecoded
from ..layouts.known import CHATS, LABELS
from .columns import Columns
from .source import MAX_DEPTH, MAX_ROW, DataFile, Record, characters
from .values import Number


_CHUNK = 2**20
# Between rows: white space, commas, Markdown fences, and the marks that concatenating files leaves behind
_GAP = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|```\w*)*")
_NEXT_ROW = re.compile(r"\n(?=[^\s}\]])|\Z")
# The start of one object that holds all rows: under a key, or column by column
_WHOLE_TABLE = re.compile(r'"(\w+)"\s*:\s*(?:\[\s*\{|\{\s*"\d+"\s*:)')
DOCUMENTS = ("txt", "md")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        twice = mode(key for key, _ in pairs)
        raise ValueError(f"the key {twice!r} appears twice. Remove one.")
    return result


_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique
)


def _values(source: DataFile) -> Iterator[tuple[int, Any, int]]:
    """Yield each value, whether the values are on lines of their own, indented, or in an array."""
    chunks = source.read_text(_CHUNK)
    text, line, open_array = next(chunks), 1, 0
    position = end = 0  # of the last value
    table = _WHOLE_TABLE.search(text[:10_000]) if text.lstrip().startswith("{") else None
    is_table = table is not None and table[1] not in (*CHATS, "prompt", "completion", "chosen", "rejected")
    limit = 64 * MAX_ROW if is_table else MAX_ROW
    while True:
        start = _GAP.match(text, end).end()  # type: ignore[union-attr]
        line, position = line + text.count("\n", position, start), start
        if position == len(text):
            text, position, end = next(chunks, ""), 0, 0
            if text:
                continue
            if open_array:
                raise source.error(line, f"the array from line {open_array} is never closed. Is the file cut short?")
            return
        if text[position] == ("]" if open_array else "["):
            end, open_array = position + 1, 0 if open_array else line
            continue
        end = -1
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # The row may simply go on in the next chunks. Doubling what is held keeps a huge row linear in time.
            if error.pos > len(text) - 16 or error.msg.startswith("Unterminated"):
                if len(text) - position > limit:
                    raise source.too_long(line) from None
                if more := "".join(next(chunks, "") for _ in range(1 + (len(text) - position) // _CHUNK)):
                    text, position, end = text[position:] + more, 0, 0
                    continue
            at = line + text.count("\n", position, error.pos)
            source.bad[line] = (
                f"this is not valid JSON ({error.msg.removesuffix(' at')} at line {at}, near "
                f"{text[max(position, error.pos - 30) : error.pos + 10]!r}). Expected a complete object, with double "
                "quotes, and with \\n for a line break inside text."
            )
        except RecursionError:
            raise source.error(line, f"this row nests past the limit of {MAX_DEPTH} levels. Flatten it.") from None
        except ValueError as error:
            source.bad[line] = str(error)
        if end < 0:
            if open_array or limit > MAX_ROW or source.is_hopeless:  # no next row can be found
                raise source.error(line, source.bad[line])
            while (end := _NEXT_ROW.search(text, position).end()) == len(text) < position + 2 * limit:  # type: ignore[union-attr]
                if not (more := next(chunks, "")):
                    break
                text += more
        else:
            yield line, value, end - position
        if end - position > limit:
            raise source.too_long(line)
        limit = MAX_ROW


def _rows_inside(source: DataFile, value: Any, columns: Columns) -> list[Any] | None:
    """The rows of an object that holds the whole table, if it is one."""
    if not isinstance(value, dict):
        return None
    indexed = [item for item in value.values() if isinstance(item, dict) and item]
    if len(indexed) == len(value) > 0 and all(item.keys() == indexed[0].keys() for item in indexed):
        if columns.layout(value) and not indexed[0].keys() & {"role", "from", "messages"}:
            source.note("read it column by column, as pandas writes it. Errors give a row's place as its line.")
            return [{name: column[key] for name, column in value.items()} for key in indexed[0]]
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)}
    keys = [key for key, rows in lists.items() if columns.layout(rows[0])]
    if len(keys) != 1 or columns.layout(value):
        return None
    source.note(f"read the rows under the key {keys[0]!r}. Errors give a row's place in that list as its line.")
    return lists[keys[0]]


def read_json(source: DataFile, columns: Columns) -> Iterator[Record]:
    for count, (line, value, size) in enumerate(_values(source)):
        inside = None if count else _rows_inside(source, value, columns)
        for number, row in ((line, value),) if inside is None else enumerate(inside, 1):
            if not isinstance(row, dict):
                source.bad[number] = f'expected an object such as {{"prompt": ...}}, found {str(row)[:60]!r}.'
            elif inside is not None and size > MAX_ROW and characters(row) > MAX_ROW:
                raise source.too_long(number)
            else:
                yield number, row, size if inside is None else size // len(inside)


def _features(schema: pa.Schema) -> Features:
    """The features of the columns that need decoding. `datasets` has none for some Arrow types, such as maps."""
    features = Features()
    for column in schema:
        with suppress(ValueError, NotImplementedError):
            features |= Features.from_arrow_schema(pa.schema([column], schema.metadata))
    return undecoded(Dataset(features.arrow_schema.empty_table(), info=DatasetInfo(features=features))).features


def read_parquet(source: DataFile, columns: Columns) -> Iterator[Record]:
    try:
        with pq.ParquetFile(source.path) as file:
            features, number = _features(file.schema_arrow), 0
            roles = columns.roles(map(columns.name, features)) if columns.layout(features) else {}
            trained = set(columns.layout(features) or ()) - set(LABELS)
            for batch in file.iter_batches(256):
                values, size = batch.to_pydict(maps_as_pydicts="lossy"), batch.nbytes
                values |= features.decode_batch({name: values[name] for name in features})
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    if pa.types.is_decimal(column.type):
                        values[name] = column.cast(pa.string()).to_pylist()
                    elif isinstance(feature := features.get(name), ClassLabel) and (
                        roles.get(columns.name(name)) in trained or columns.transform.shows(name)
                    ):
                        values[name] = [None if item in (None, -1) else feature.int2str(item) for item in values[name]]
                for row in zip(*values.values(), strict=True):
                    number += 1
                    if size > MAX_ROW and characters(list(row)) > MAX_ROW:
                        raise source.too_long(number)
                    yield number, dict(zip(values, row, strict=True)), size // len(batch)
    except pa.ArrowException as error:
        raise source.error(None, f"this is not a readable Parquet file ({error}).") from error


def read_document(source: DataFile, columns: Columns) -> Iterator[Record]:
    text = ""
    for chunk in source.read_text(_CHUNK):
        text += chunk
        if len(text) > MAX_ROW:
            raise source.error(None, f"this document is over the limit of {MAX_ROW:,} characters. Split the file.")
    if text.lstrip().startswith(('{"', '[{"')):
        source.note("it looks like JSON, but is trained as one document. If it holds rows, name it .jsonl.")
    field = columns.reader.text_field
    if text.strip():
        yield 1, {columns.reader.mapped.get(field, field): text}, len(text)


def read_image(source: DataFile, columns: Columns) -> Iterator[Record]:
    path = source.path.absolute()
    yield 1, {"image": str(path), "label": path.parent.name}, 1
