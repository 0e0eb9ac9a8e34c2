"""Turn the records of some files into checked columns, a batch at a time."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ..rows import Task
from ..rows.reading.layouts import CHATS
from .columns import Columns
from .records import read_json, read_parquet
from .schema import depth_of
from .sheets import read_workbook
from .source import MAX_COLUMNS, MAX_DEPTH, Record, Source, format_of
from .tables import read_table
from .values import LOOKS_LIKE_TURNS, clean, is_clean


READERS = {"jsonl": read_json, "ndjson": read_json, "json": read_json, "parquet": read_parquet}
READERS |= {"csv": read_table, "tsv": read_table, "xlsx": read_workbook}
_BATCH_ROWS, _BATCH_SIZE = 1000, 2**21


def _chunks(source: Source, columns: Columns) -> Iterator[list[Record]]:
    chunk, size = [], 0
    try:
        for record in READERS[format_of(source.path)](source, columns):
            chunk.append(record)
            size += record[2]
            if len(chunk) == _BATCH_ROWS or size > _BATCH_SIZE:
                yield chunk
                chunk, size = [], 0
    except (OSError, EOFError, zlib.error) as error:
        raise source.error(None, f"the file cannot be read ({error}).") from error
    if chunk:
        yield chunk


@dataclass
class Batches:
    """One pass over some files. Their first row settles the layout, and which columns hold text."""

    columns: Columns
    layout: tuple[str, ...] = ()
    names: dict[str, str] = field(default_factory=dict)  # for each key as it is typed
    roles: dict[str, str] = field(default_factory=dict)
    is_text: dict[str, bool] = field(default_factory=dict)
    holds_turns: set[str] = field(default_factory=set)

    def _start(self, source: Source, line: int, row: dict[str, Any]) -> None:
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

    def _learn(self, source: Source, line: int, row: dict[str, Any]) -> None:
        """Take in a set of keys that no row has had."""
        self.names |= {key: self.columns.final_name(key, self.layout) for key in row if key not in self.names}
        if len(self.names) > MAX_COLUMNS:
            raise source.error(
                line, f"with this row, it is over the limit of {MAX_COLUMNS:,} columns. Nest some in one."
            )
        names = [self.names[key] for key in row]
        if len(set(names)) < len(names):
            raise source.error(line, f"the key {max(names, key=names.count)!r} appears twice. Remove one.")
        own = self.columns.layout(row)
        if own is not None and self.columns.layouts.index(own) < self.columns.layouts.index(self.layout):
            found, first = ", ".join(own), ", ".join(self.layout)
            raise source.error(line, f"this row has {found}, but the first has {first}. Use one layout.")
        self.roles = self.columns.roles(dict.fromkeys(self.names.values()))

    def _is_left_out(self, source: Source, name: str, values: list[Any]) -> bool:
        """Whether the trainer would act on a column that is not trained on."""
        role = self.roles.get(name)
        if self.columns.reader.task is not Task.SFT or role in self.layout or self.layout == ("input_ids",):
            return False
        is_class = role == "labels" and not any(isinstance(value, list) or "[" in str(value) for value in values)
        is_rival = role in ("text", "messages", "chosen", "rejected") and self.layout[0] in ("prompt", *CHATS)
        if is_class or is_rival or role == "prompt":
            source.note(f"{' and '.join(self.layout)} is trained on, so the column `{name}` is left out.")
        return is_class or is_rival or role == "prompt"

    def _cleaned(self, source: Source, name: str, lines: list[int], batch: dict[str, list[Any]]) -> list[Any]:
        role, values = self.roles.get(name), batch[name]
        is_required, holds_turns = role in self.layout, name in self.holds_turns
        is_quick = not holds_turns and is_clean(role, values, is_required)
        if is_quick and self.is_text.setdefault(name, type(values[0]) is str) == (type(values[0]) is str):
            return values
        is_deep = depth_of(values, MAX_DEPTH) > MAX_DEPTH
        second = next((batch[key] for key, other in self.roles.items() if other == "input" and key in batch), None)
        result = []
        for number, (line, value) in enumerate(zip(lines, values, strict=True)):
            # Alpaca's question may stand in `input` alone
            is_optional = role == "instruction" and second is not None and bool(second[number])
            try:
                if is_deep and depth_of([value], MAX_DEPTH) > MAX_DEPTH:
                    raise RecursionError
                value = clean(source, name, role, value, is_required and not is_optional, holds_turns)
            except (RecursionError, MemoryError):
                raise source.error(line, f"`{name}` nests past the limit of {MAX_DEPTH} levels. Flatten it.") from None
            except ValueError as error:
                raise source.error(line, str(error)) from error
            is_text = isinstance(value, str) or is_optional
            if is_required and self.is_text.setdefault(name, is_text) != is_text and role not in ("label", "kto_tag"):
                raise source.error(line, f"`{name}` is text in some rows and messages in others. Use one form.")
            result.append(value)
        return result

    def _batch(self, source: Source, chunk: list[Record], seen: set[tuple[str, ...]]) -> dict[str, list[Any]]:
        lines, rows = [record[0] for record in chunk], [record[1] for record in chunk]
        if not self.layout:
            self._start(source, lines[0], rows[0])
        for line, row in zip(lines, rows, strict=True) if not seen.issuperset(map(tuple, rows)) else ():
            if tuple(row) not in seen:
                seen.add(tuple(row))
                self._learn(source, line, row)
        batch: dict[str, list[Any]] = {}
        required = (
            key for key, name in self.names.items() if self.roles.get(name) in (*self.layout, "chat_template_kwargs")
        )
        for key in dict.fromkeys(chain(chain.from_iterable(rows), required)):
            name, values = self.names[key], [row.get(key) for row in rows]
            if name in batch:  # another spelling of it
                values = [old if new is None else new for old, new in zip(batch[name], values, strict=True)]
            batch[name] = values
        kept = [name for name, values in batch.items() if not self._is_left_out(source, name, values)]
        return {name: self._cleaned(source, name, lines, batch) for name in kept}

    def read(self, sources: list[Source]) -> Iterator[dict[str, list[Any]]]:
        for source in sources:
            seen: set[tuple[str, ...]] = set()
            is_empty = True
            for chunk in _chunks(source, self.columns):
                is_empty = False
                yield self._batch(source, chunk, seen if len(seen) < 10_000 else set())
            if is_empty:
                raise source.error(None, "the file is empty: it has no rows of data.")
