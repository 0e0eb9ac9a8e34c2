"""Turn the records of some files into checked columns, a batch at a time."""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import compress
from statistics import mode
from typing import Any

from ...common.origins import ORIGIN
from ..dataset import Row
from ..layouts.known import AS_GIVEN, CHATS, LABELS, is_internal
from ..layouts.storage import portable
from ..media.rows import IMAGE_FORMATS, MEDIA_COLUMNS
from ..verdicts import origin_array
from .columns import Columns
from .records import DOCUMENTS, read_document, read_image, read_json, read_parquet
from .schema import depth_of
from .sheets import read_workbook
from .source import MAX_COLUMNS, MAX_DEPTH, DataFile, Record, format_of
from .tables import read_table
from .values import LOOKS_LIKE_TURNS, clean, is_clean, plain


READERS = {"jsonl": read_json, "ndjson": read_json, "json": read_json, "parquet": read_parquet}
READERS |= {"csv": read_table, "tsv": read_table, "xlsx": read_workbook} | dict.fromkeys(DOCUMENTS, read_document)
READERS |= dict.fromkeys(IMAGE_FORMATS, read_image)
_BATCH_ROWS, _BATCH_SIZE = 1000, 2**21


def _transformed(source: DataFile, columns: Columns) -> Iterator[Record]:
    for line, row, size in READERS[format_of(source.path)](source, columns):
        try:
            if (result := columns.transform(plain(row) if columns.transform.function else row)) is not None:
                yield line, result, size
        except ValueError as error:
            source.bad[line] = str(error)


def chunks(source: DataFile, columns: Columns) -> Iterator[list[Record]]:
    chunk, size = [], 0
    try:
        for record in (_transformed if columns.transform else READERS[format_of(source.path)])(source, columns):
            chunk.append(record)
            size += record[2]
            if len(chunk) == _BATCH_ROWS or size > _BATCH_SIZE:
                yield chunk
                chunk, size = [], 0
    except (OSError, EOFError, zlib.error) as error:
        raise source.error(None, f"the file cannot be read ({error}).") from error
    if chunk:
        yield chunk


def _as_text(value: object) -> str:
    return portable(value) if isinstance(value, bytes) else str(value)


def as_given(row: Row) -> str:
    """The user's columns as JSON, but for the values of the media, which the row that is read has."""
    own = {name.strip(): value for name, value in row.items() if not is_internal(name)}
    return json.dumps({name: None if name.lower() in MEDIA_COLUMNS else own[name] for name in own}, default=_as_text)


def typical(chunk: list[Record], columns: Columns) -> tuple[int, dict[str, Any]]:
    """The first row with the layout that most have, after its line."""
    layouts = {keys: columns.layout(keys) for keys in {tuple(row) for _, row, _ in chunk}}
    layout = mode(layouts[tuple(row)] for _, row, _ in chunk)
    return next((line, row) for line, row, _ in chunk if layouts[tuple(row)] == layout)


@dataclass
class Batches:
    """
    One pass over some files. Their first rows settle the layout, and which columns hold text.

    Args:
        on_row (`Callable`, *optional*):
            Gets every row, good or bad, under the names that we read it by.
        keeps_given (`bool`):
            Whether each row gets the column `AS_GIVEN`.
    """

    columns: Columns
    on_row: Callable[[Row], None] | None = None
    keeps_given: bool = False
    count: int = 0
    layout: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)  # for each key as it is typed
    roles: dict[str, str] = field(default_factory=dict)
    is_text: dict[str, bool] = field(default_factory=dict)
    holds_turns: set[str] = field(default_factory=set)

    def _start(self, source: DataFile, line: int, row: dict[str, Any]) -> None:
        self.layout = self.columns.layout(row) or ()
        if not self.layout:
            raise source.error(line, self.columns.mismatch(list(row)))
        self._learn(source, line, row)
        for key, value in row.items():
            name = self.names[key]
            if self.roles.get(name) in self.layout and isinstance(value, str) and LOOKS_LIKE_TURNS.match(value):
                is_list = re.match(r"""\s*(\[|\{\s*["'](messages|from|role)\b)""", value)
                if is_list and format_of(source.path) in ("csv", "tsv", "xlsx") and self.roles[name] != "text":
                    self.holds_turns.add(name)
                elif is_list and self.roles[name] not in CHATS:
                    source.note(f"`{name}` looks like messages, but is read as plain text. Give them as a list.")

    def _learn(self, source: DataFile, line: int, keys: Collection[str]) -> str | None:
        """Take in a set of keys that no row has had, and return what is wrong with it."""
        self.names |= {key: self.columns.final_name(key, self.layout) for key in keys if key not in self.names}
        if len(self.names) > MAX_COLUMNS:
            raise source.error(line, f"with this row, it is over the limit of {MAX_COLUMNS:,} columns. Nest some.")
        names = [self.names[key] for key in keys]
        if len(set(names)) < len(names):
            return f"the key {max(names, key=names.count)!r} appears twice. Remove one."
        own = self.columns.layout(keys)
        if own is not None and self.columns.layouts.index(own) < self.columns.layouts.index(self.layout):
            return f"this row has {', '.join(own)}, but the file has {', '.join(self.layout)}. Use one layout."
        self.roles = self.columns.roles(dict.fromkeys(self.names.values()))
        return None

    def _cleaned(self, source: DataFile, name: str, lines: list[int], batch: dict[str, list[Any]]) -> list[Any]:
        role, values = self.roles.get(name), batch[name]
        is_required, holds_turns = role in self.layout, name in self.holds_turns
        is_quick = not holds_turns and is_clean(role, values, is_required)
        if is_quick and self.is_text.setdefault(name, type(values[0]) is str) == (type(values[0]) is str):
            return values
        is_deep = depth_of(values, MAX_DEPTH) > MAX_DEPTH
        second = next((batch[key] for key, other in self.roles.items() if other == "input" and key in batch), None)
        result, forms = [], {}
        for number, (line, value) in enumerate(zip(lines, values, strict=True)):
            # Alpaca's question may stand in `input` alone
            is_optional = role == "instruction" and second is not None and bool(second[number])
            try:
                if is_deep and depth_of([value], MAX_DEPTH) > MAX_DEPTH:
                    raise RecursionError
                value = clean(source, name, role, value, is_required and not is_optional, holds_turns)
                forms[line] = isinstance(value, str) or is_optional
            except (RecursionError, MemoryError):
                raise source.error(line, f"`{name}` nests past the limit of {MAX_DEPTH} levels. Flatten it.") from None
            except ValueError as error:
                source.bad.setdefault(line, str(error))
            result.append(value)
        if is_required and forms and role not in LABELS:
            usual = self.is_text.setdefault(name, mode(forms.values()))
            for line in (line for line, is_text in forms.items() if is_text != usual):
                source.bad.setdefault(line, f"`{name}` is text in some rows and messages in others. Use one form.")
        return result

    def _batch(self, source: DataFile, chunk: list[Record], seen: dict[tuple[str, ...], Any]) -> dict[str, list[Any]]:
        if not self.layout:
            self._start(source, *typical(chunk, self.columns))
        lines, rows = [line for line, _, _ in chunk], [row for _, row, _ in chunk]
        lines_by_keys = defaultdict(list)
        for line, row, _ in chunk:
            lines_by_keys[tuple(row)].append(line)
        sound: list[str] = []
        for keys, own in lines_by_keys.items():
            if keys not in seen:
                seen[keys] = self._learn(source, own[0], keys)
            if seen[keys]:
                source.bad |= dict.fromkeys(own, seen[keys])
            else:
                sound += keys
        batch: dict[str, list[Any]] = {}
        required = (*self.layout, "chat_template_kwargs")
        sound += [key for key, name in self.names.items() if self.roles.get(name) in required]
        for key in dict.fromkeys(sound):
            name, values = self.names[key], [row.get(key) for row in rows]
            if name in batch:  # another spelling of it
                values = [old if new is None else new for old, new in zip(batch[name], values, strict=True)]
            batch[name] = values
        if self.on_row is not None:
            for row in rows:
                self.on_row({self.names[key]: value for key, value in row.items()})
        cleaned = {name: self._cleaned(source, name, lines, batch) for name in batch}
        origins = origin_array(source.name, self.count, lines)
        self.count += len(lines)
        if self.keeps_given:
            cleaned[AS_GIVEN] = [as_given(plain(row)) for row in rows]
        if not source.bad.keys().isdisjoint(lines):
            is_good = [line not in source.bad for line in lines]
            cleaned = {name: list(compress(values, is_good)) for name, values in cleaned.items()}
            origins = origins.filter(is_good)
        source.good += len(origins)
        return cleaned | {ORIGIN: origins} if len(origins) else {}

    def read(self, sources: list[DataFile]) -> Iterator[dict[str, list[Any]]]:
        for source in sources:
            seen: dict[tuple[str, ...], Any] = {}
            source.good = 0
            for chunk in chunks(source, self.columns):
                if batch := self._batch(source, chunk, seen if len(seen) < 10_000 else {}):
                    yield batch
                if source.is_hopeless:
                    break
            if source.good or source.bad:
                continue
            if format_of(source.path) not in DOCUMENTS or (source is sources[-1] and not self.layout):
                raise source.error(None, "the file is empty: it has no rows of data.")
            source.note("this document is empty, so it is left out.")
