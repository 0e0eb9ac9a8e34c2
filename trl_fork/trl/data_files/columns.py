"""Which columns a task needs, and what each of them must hold."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..media import MEDIA_COLUMNS
from .source import Source


_CHATS = ("messages", "conversations")
_TOKENS = ("input_ids", "labels", "completion_mask", "assistant_masks", "prompt_ids", "chosen_ids", "rejected_ids")
_OTHERS = ("tools", "chat_template_kwargs", "rejected_images", *MEDIA_COLUMNS)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Number(str):
    """A JSON number, as it was typed."""


def plain(value: Any) -> Any:
    """Turn the `Number`s in a value into numbers."""
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return json.dumps(value)
    return value if value is None or isinstance(value, list | dict | bytes) else str(value)


@dataclass
class Columns:
    """
    The columns of one task.

    Args:
        layouts (`tuple[tuple[str, ...], ...]`):
            The sets of columns that the trainer accepts, in the order in which it prefers them.
    """

    layouts: tuple[tuple[str, ...], ...]

    def __post_init__(self) -> None:
        known = (*_CHATS, *_TOKENS, *_OTHERS, *(name for layout in self.layouts for name in layout))
        self._names = {name.lower(): name for name in known}

    @classmethod
    def of(cls, task: str, text_field: str) -> "Columns":
        layouts = {
            "sft": (("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",), (text_field,)),
            "dpo": (
                ("prompt", "chosen", "rejected"),
                ("chosen", "rejected"),
                ("prompt_ids", "chosen_ids", "rejected_ids"),
            ),
        }
        if task not in layouts:
            raise ValueError(f"`task` must be one of {list(layouts)}, got {task!r}.")
        return cls(layouts[task])

    def name(self, header: str) -> str:
        """A column that the trainer knows gets the trainer's spelling. Others only lose the spaces around them."""
        header = header.strip().strip("\ufeff\u200b")
        key = header.lower()
        return self._names.get(key) or self._names.get(key.replace(" ", "_"), header)

    def layout(self, names: Iterable[str]) -> tuple[str, ...] | None:
        present = set(names)
        return next((layout for layout in self.layouts if present.issuperset(layout)), None)

    def mismatch(self, found: Iterable[str]) -> str:
        expected = "; or ".join(", ".join(layout) for layout in self.layouts)
        return f"found the columns {[name[:60] for name in found]}, but expected {expected}. Rename the columns."


def _check_text(name: str, value: str) -> str:
    if not value.isascii() and _SURROGATE.search(value):
        raise ValueError(
            f"`{name}` has half of an escaped character (a lone \\ud800 to \\udfff). Complete or remove it."
        )
    return value


def _resolve(source: Source, value: Any) -> Any:
    """Make the relative paths in an image or video value absolute, and check that the files are there."""
    if isinstance(value, list):
        return [_resolve(source, item) for item in value]
    if isinstance(value, dict):
        keys = () if value.get("bytes") else ("path", "url")
        return {key: _resolve(source, item) if key in keys else item for key, item in value.items()}
    if not isinstance(value, str) or value.startswith("data:") or "://" in value:
        return value
    folder = source.path.absolute().parent
    candidates = [os.path.join(folder, os.path.expanduser(path)) for path in (value, value.strip().replace("\\", "/"))]
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate
    raise ValueError(f"there is no file {candidates[0][:300]!r}. Relative paths start at the data file's folder.")


def _message(source: Source, name: str, message: Any) -> dict[str, Any]:
    role, content = ("from", "value") if name == "conversations" else ("role", "content")
    if not isinstance(message, dict) or not isinstance(message.get(role), str):
        raise ValueError(f'`{name}` must be a list of messages such as {{"{role}": "user", "{content}": "..."}}.')
    value, message = _as_text(message.get(content)), plain(message)
    # Chat templates match roles exactly, and some leave out a turn whose role they do not know
    known = _ROLES.get(message[role].strip().lower())
    if known != message[role] and len(source.notes) < 20:
        fate = f"read as {known!r}" if known else "kept, but is not a usual one: the chat template may skip its turns"
        source.note(f"the role {message[role][:40]!r} is {fate}.")
    message[role] = known or message[role]
    may_be_empty = message.get("tool_calls") or message[role] in ("system", "tool")
    if not may_be_empty and not (value.strip() if isinstance(value, str) else value):
        raise ValueError(
            f"the {message[role]!r} message in `{name}` has no `{content}`. Fill it in, or remove the row."
        )
    if isinstance(value, str):
        message[content] = _check_text(name, value)
    elif isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        for part, typed in zip(message[content], value, strict=True):
            if typed.get("text") is not None:
                part["text"] = _check_text(name, str(_as_text(typed["text"])))
            for key in part.keys() & {"image", "video", "image_url", "video_url", "path", "url"}:
                part[key] = _resolve(source, part[key])
    elif value is not None:
        raise ValueError(f"the `{content}` of a message in `{name}` must be text, or a list of parts with a `type`.")
    return message


def _from_cell(name: str, value: Any) -> Any:
    """Read the JSON in a column that cannot hold text, which is how a table stores lists."""
    is_structured = name in (*_CHATS, *_TOKENS, "chat_template_kwargs")
    if not isinstance(value, str) or isinstance(value, Number) or not (is_structured or name in MEDIA_COLUMNS):
        return value
    if not value.strip():
        return None
    if not is_structured and not re.match(r'\s*\[\s*["\'\[\]]', value):
        return value
    try:
        return json.loads(value, parse_int=Number, parse_float=Number)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must hold JSON, with double quotes, but {value[:60]!r} is not: {error}."
        ) from error


def _required(source: Source, name: str, value: Any) -> Any:
    if name in _TOKENS:
        value = plain(value)
        if not isinstance(value, list) or not all(type(item) is int for item in value):
            raise ValueError(f"`{name}` must be a list of token ids.")
        return value
    value = _as_text(value)
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError(f"`{name}` is {'missing' if value is None else 'empty'}. Fill it in, or remove the row.")
    if isinstance(value, str) and name not in _CHATS:
        return _check_text(name, value)
    if isinstance(value, list) and name in (*_CHATS, "prompt", "completion", "chosen", "rejected"):
        return [_message(source, name, message) for message in value]
    expected = "a list of messages" if name in _CHATS else "text or a list of messages"
    raise ValueError(f"`{name}` must be {expected}, not {str(value)[:60]!r}.")


def clean_row(source: Source, row: dict[str, Any], layout: tuple[str, ...]) -> dict[str, Any]:
    """Check a row and bring its values into the trainer's types. A `ValueError` says what is wrong with it."""
    result = {}
    for name in {**row, **dict.fromkeys(layout)}:
        value = _from_cell(name, row.get(name))
        if name in layout:
            result[name] = _required(source, name, value)
        elif name in MEDIA_COLUMNS:
            value = _resolve(source, value)
            result[name] = [value] if name.endswith("s") and isinstance(value, str | dict) else value
        else:
            value = plain(value)
            result[name] = _check_text(name, value) if isinstance(value, str) else value
    return result
