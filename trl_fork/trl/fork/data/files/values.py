"""Check a column's values, and bring them into the trainer's types. A `ValueError` says what is wrong with one."""

import ast
import json
import os
import re
from itertools import chain
from typing import Any

from ..layouts.known import ANSWERS, CHATS, LABELS, QUESTIONS, SYSTEMS, USUAL_CHATS
from ..layouts.services import usual_turns
from ..layouts.turns import ARGUMENT_KEYS, ROLES, are_parts, has_calls, is_json_answer
from ..media.rows import MEDIA_COLUMNS, looks_like_image
from .columns import TOKEN_COLUMNS
from .source import DataFile


_SURROGATE = re.compile("[\ud800-\udfff]")
LOOKS_LIKE_TURNS = re.compile(
    r"""\s*\[?\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""", re.DOTALL
)
_STRUCTURED = (*USUAL_CHATS, *TOKEN_COLUMNS, "chat_template_kwargs", "history", "chosen_messages", "rejected_messages")


class Number(str):
    """A JSON number, as it was typed."""


def plain(value: Any, name: str | None = None) -> Any:
    """Turn `Number`s into numbers. Half of a character is an error in the column `name`, and otherwise replaced."""
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    if isinstance(value, list):
        return [plain(item, name) for item in value]
    if isinstance(value, dict):
        return {plain(key, name): plain(item, name) for key, item in value.items()}
    if not isinstance(value, str) or value.isascii() or not _SURROGATE.search(value):
        return value
    if name is not None:
        raise ValueError(
            f"`{name}` has half of an escaped character (a lone \\ud800 to \\udfff). Complete or remove it."
        )
    return _SURROGATE.sub("\ufffd", value)


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return json.dumps(value)
    return value if value is None or isinstance(value, list | dict | bytes) else str(value)


def _exact(value: Any) -> Any:
    """Return `value`, as JSON text if it has a number that `datasets` would not give back as it is."""
    from pandas.io.json import ujson_loads

    text = json.dumps(value, ensure_ascii=False, default=str)
    try:
        is_exact = ujson_loads(text) == value == json.loads(text, parse_float=lambda x: float(f"{float(x):.15g}"))
    except ValueError:
        is_exact = False
    return value if is_exact else text


def _found(source: DataFile, path: str) -> str | None:
    folder = (source.image_root or source.path.parent).absolute()
    candidates = (os.path.join(folder, os.path.expanduser(name)) for name in (path, path.strip().replace("\\", "/")))
    return next(filter(os.path.isfile, candidates), None)


def _resolve(source: DataFile, value: Any, is_media: bool = True) -> Any:
    """Make the relative paths in an image or video value absolute. Unless it `is_media`, it may be any value."""
    if isinstance(value, list):
        return [_resolve(source, item, is_media) for item in value]
    if isinstance(value, dict):
        keys = ("path", "url") if is_media and not value.get("bytes") else ()
        return {key: _resolve(source, item) if key in keys else item for key, item in value.items()}
    if not isinstance(value, str) or value.startswith("data:") or "://" in value:
        return value
    if not is_media:
        return looks_like_image(value) and _found(source, value) or value
    if (path := _found(source, value)) is None:
        folder = source.image_root or source.path.absolute().parent
        raise ValueError(
            f"there is no file {value[:300]!r} in {folder}. --image_root says where relative paths start."
        )
    return path


def _message(source: DataFile, name: str, original: Any) -> dict[str, Any]:
    role, content = ("from", "value") if isinstance(original, dict) and "from" in original else ("role", "content")
    if not isinstance(original, dict) or not isinstance(original.get(role), str):
        raise ValueError(f'`{name}` must be a list of messages such as {{"role": "user", "content": "..."}}.')
    value, message = _as_text(original.get(content)), plain(original, name)
    may_be_empty = has_calls(message) or ROLES.get(message[role].strip().lower()) in ("system", "tool")
    if not may_be_empty and not (value.strip() if isinstance(value, str) else value):
        raise ValueError(
            f"the {message[role]!r} message in `{name}` has no `{content}`. Fill it in, or remove the row."
        )
    if isinstance(value, str):
        message[content] = value
    elif are_parts(value):
        for part, typed in zip(message[content], value, strict=True):
            if typed.get("text") is not None:
                part["text"] = str(_as_text(typed["text"]))
            keys = {"image", "video", "image_url", "video_url", "path", "url"}
            for key in part.keys() & (keys | {"value"} if part["type"] in keys else keys):
                part[key] = _resolve(source, part[key])
    elif isinstance(value, dict) or (value is not None and may_be_empty):
        message[content] = json.dumps(message[content], ensure_ascii=False)
    for call in message.get("tool_calls") if isinstance(message.get("tool_calls"), list) else ():
        function = call.get("function", call) if isinstance(call, dict) else {}
        for key in function.keys() & ARGUMENT_KEYS:
            function[key] = _exact(function[key])
    return message


def parsed(name: str, cell: Any) -> Any:
    """Read the list in a cell, as JSON or as Python and so pandas spell it."""
    if type(cell) is not str:
        return cell
    if not cell.strip():
        return None
    try:
        return json.loads(cell, parse_int=Number, parse_float=Number)
    except ValueError as error:
        try:
            if len(cell) < 1_000_000:  # Python's parser takes a hundred times the memory
                return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError):
            pass
        raise ValueError(f"`{name}` must hold JSON, but {cell[:60]!r} is not: {error}.") from error


def _required(source: DataFile, name: str, role: str, value: Any) -> Any:
    if role in TOKEN_COLUMNS:
        value = plain(value)
        if not isinstance(value, list) or not all(type(item) is int for item in value):
            raise ValueError(f"`{name}` must be a list of token ids.")
        return value
    if role in LABELS and value not in (None, ""):
        return plain(value)
    value = _as_text(value)
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError(f"`{name}` is {'missing' if value is None else 'empty'}. Fill it in, or remove the row.")
    if isinstance(value, str) and role not in CHATS:
        return plain(value, name)
    if role in (*ANSWERS, "chosen", "rejected") and is_json_answer(value):
        return json.dumps(plain(value, name), ensure_ascii=False)
    if isinstance(value, list) and role != "text":
        return [
            _message(source, name, message)
            for message in usual_turns(value, "assistant" if role in ANSWERS else "user")
        ]
    if isinstance(value, dict) and role == "input" and "messages" in value:  # OpenAI's pairs
        turns = _required(source, name, "messages", value["messages"])
        return {"messages": turns, "tools": _exact(plain(value.get("tools"), name))}
    if isinstance(value, dict) and role in ("chosen", "rejected"):
        return _message(source, name, value)
    expected = "a list of messages" if role in CHATS else "text or a list of messages"
    raise ValueError(f"`{name}` must be {expected}, not {str(value)[:60]!r}.")


def clean(source: DataFile, name: str, role: str | None, value: Any, is_required: bool, holds_turns: bool) -> Any:
    """`role` is what the column `name` is read as, and `holds_turns` whether its cells are conversations in JSON."""
    is_listed = role in MEDIA_COLUMNS and isinstance(value, str) and re.match(r"""\s*(\[\s*["'\[\]]|$)""", value)
    if holds_turns or is_listed or role in _STRUCTURED:
        value = parsed(name, value)
    if is_required and role is not None:
        return _required(source, name, role, value)
    if role in MEDIA_COLUMNS:
        is_label = role.startswith("video") and isinstance(value, str) and not re.search(r"[./\\]", value)
        value = plain(value) if is_label else _resolve(source, value)
        return [value] if role.endswith("s") and isinstance(value, str | dict) and not is_label else value
    if role in (*SYSTEMS, *QUESTIONS, *ANSWERS) and isinstance(value, Number):
        return str(value) if role in (*SYSTEMS, "input", "instruction") else plain(value)
    if role == "chat_template_kwargs":  # the trainers unpack it
        return plain(value, name) or {}
    return _exact(plain(value, name)) if role == "tools" else _resolve(source, plain(value), False)


def _is_text(values: list[Any], is_required: bool) -> bool:
    if set(map(type, values)) != {str} or (is_required and (not all(values) or any(map(str.isspace, values)))):
        return False
    try:
        "".join(values).encode()
    except UnicodeEncodeError:  # half of a character
        return False
    return True


def is_clean(role: str | None, values: list[Any], is_required: bool) -> bool:
    """Whether `clean` would leave a column as it is. This takes a fraction of the time."""
    if role not in (*_STRUCTURED, *CHATS, *MEDIA_COLUMNS) and _is_text(values, is_required):
        return is_required or not looks_like_image(values[0])
    if not is_required or role in ("text", *TOKEN_COLUMNS) or set(map(type, values)) != {list} or not all(values):
        return False
    turns = list(chain.from_iterable(values))
    if set(map(type, turns)) != {dict} or set(map(len, turns)) != {2}:
        return False
    roles = [turn.get("role") for turn in turns]
    if not _is_text(roles, True) or not set(roles) <= {"system", "user", "assistant"}:
        return False
    return _is_text([turn.get("content") for turn in turns], True)
