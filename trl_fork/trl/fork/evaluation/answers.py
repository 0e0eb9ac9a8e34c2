"""What is compared of an answer: its calls if it has any, or else its text without the reasoning."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..data.layouts.turns import text_of


_CALLS_START = '[{"arguments": '


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _call(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    with suppress(ValueError):
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments), parse_float=_number)
    return json.dumps({"name": function.get("name"), "arguments": arguments}, ensure_ascii=False, sort_keys=True)


def without_reasoning(text: str) -> str:
    _, mark, answer = text.partition("</think>")
    return answer.lstrip() if mark else text


def scored_text(turn: Any) -> str:
    """Calls are JSON in one spelling, so that they are the same text if their names and values are equal, in any order."""
    if isinstance(turn, str):
        return without_reasoning(turn)
    if turn.get("tool_calls"):
        return f"[{', '.join(sorted(map(_call, turn['tool_calls'])))}]"
    return without_reasoning(text_of(turn))


def _called(text: str) -> list[str]:
    """The names of the functions in what `scored_text` has returned."""
    with suppress(ValueError, TypeError, KeyError):
        return sorted(str(call["name"]) for call in json.loads(text)) if text.startswith(_CALLS_START) else []
    return []


def call_scores(predictions: list[str], references: list[str], has_tools: bool) -> dict[str, list[float | None]]:
    """Whether each answer rightly calls or does not and, where it should, has the right names, and arguments too."""
    said, right = list(map(_called, predictions)), list(map(_called, references))
    scores: dict[str, list[float | None]] = {}
    if has_tools or any(right):
        scores["call_decision"] = [float(bool(own) == bool(names)) for own, names in zip(said, right, strict=True)]
    if any(right):
        scores["call_name"] = [float(own == names) if names else None for own, names in zip(said, right, strict=True)]
        rows = zip(predictions, references, right, strict=True)
        scores["call_arguments"] = [float(text == expected) if names else None for text, expected, names in rows]
    return scores
