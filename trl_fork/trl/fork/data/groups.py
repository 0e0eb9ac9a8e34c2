"""
The group of a row: its images if it has any, or else its prompt.

It is read off a row in any layout, good or bad, and so is the same under every command.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import xxhash
from torch.utils._pytree import tree_map

from .dataset import Row
from .example import digest
from .files.values import LOOKS_LIKE_TURNS, parsed
from .layouts.known import CHATS, CONTEXTS, QUESTIONS, SYSTEMS
from .layouts.turns import ROLES
from .media.rows import media_sources


_ASKING = (*SYSTEMS, "history", *QUESTIONS, *CONTEXTS, *CHATS, "chosen_messages")
_ANSWERING = ("assistant", "tool", "function_call")


def _asked(value: Any) -> Iterator[str]:
    """The texts in a cell that are not the assistant's, or a tool's."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") and LOOKS_LIKE_TURNS.match(value):
        with suppress(ValueError):
            value = parsed("", str(value))
    if isinstance(value, list):
        for item in value:
            yield from _asked(item)
    elif isinstance(value, dict):
        if ROLES.get(str(value.get("role") or value.get("from")).strip().lower()) not in _ANSWERING:
            for key in ("messages", "content", "value", "parts", "text", "user", "human"):
                yield from _asked(value.get(key))
    elif value is not None and str(value).strip():
        yield str(value).strip()


def _shared_start(row: Row) -> Any:
    """The prompt of a row that has no column for it."""
    for suffix in ("", "_ids", "_input_ids"):
        chosen, rejected = row.get(f"chosen{suffix}"), row.get(f"rejected{suffix}")
        if suffix and chosen and rejected:
            return row.get("prompt_ids") or os.path.commonprefix([chosen, rejected])
        if isinstance(chosen, str) and isinstance(rejected, str) and not LOOKS_LIKE_TURNS.match(chosen):
            # Two answers may start alike, so their common start is cut back to the end of a sentence
            start = os.path.commonprefix([chosen, rejected])
            return ["".join(re.findall(r"(?s)\A.*[.?!:\n]", start)) or start or chosen]
        if chosen and not suffix:
            return list(dict.fromkeys(_asked(chosen)))
    if not isinstance(row.get("input_ids"), list):
        return None
    labels = row["labels"] if isinstance(row.get("labels"), list) else ()
    return row["input_ids"][: next((at for at, label in enumerate(labels) if int(label) != -100), 0) or None]


def _unplaced(source: Any) -> Any:
    """A file's absolute path is another on the next machine, so such a file is known by its name and size."""
    if isinstance(source, str) and os.path.isabs(source) and os.path.isfile(source):
        return os.path.basename(source), os.path.getsize(source)
    return source


def group_of(row: Row, text_field: str = "text", seed: int = 0) -> int:
    """Return a hash of 64 bits. `row` has the names that we read its columns by."""
    if media := media_sources(row):
        return xxhash.xxh3_64_intdigest(digest(tree_map(_unplaced, media)), seed)
    texts = list(dict.fromkeys(text for name in _ASKING if name in row for text in _asked(row[name])))
    shared = texts or _shared_start(row) or [row.get(text_field) or row]
    return xxhash.xxh3_64_intdigest("\0".join(map(str, shared)).encode(errors="replace"), seed)
