"""Get conversations out of Arrow, and back into it, as they were meant."""

import base64
import json
from typing import Any

import datasets
from datasets import Json, Value
from datasets.features.features import FeatureType


def restored(value: Any, feature: FeatureType | None) -> Any:
    """
    Undo what Arrow did to a value of the type `feature`, which is `None` if it is not known.

    A struct gives each of its values the keys of all the others, as nulls. `Json` reads 0.3 as 0.30000000000000004.
    """
    if isinstance(value, list):
        inner = getattr(feature, "feature", feature)
        return [restored(item, inner) for item in value]
    if isinstance(value, float) and isinstance(feature, Json):
        return float(f"{value:.15g}")
    if not isinstance(value, dict):
        return value
    inner = {key: feature.get(key) if isinstance(feature, dict) else feature for key in value}
    nulls = [key for key, item in value.items() if item is None]
    # A key that is null in every row was written so by someone
    if isinstance(feature, Json) or all(inner[key] == Value("null") for key in nulls):
        nulls = []
    is_turn = "role" in value
    return {
        key: restored(item, inner[key])
        for key, item in value.items()
        if key not in nulls or (is_turn and key == "content")
    }


def _media_source(value: Any) -> str:
    if isinstance(value, bytes):
        return portable(value)
    raise ValueError(f"a turn holds a {type(value).__name__}, which cannot be stored. Give a path or bytes.")


def _stored_call(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments are kept as JSON text, in which numbers stay exact. They are parsed again for the template."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _stored_call(call["function"])}
    if isinstance(call.get("arguments"), dict):
        return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return call


def with_exact_calls(turn: dict[str, Any]) -> dict[str, Any]:
    calls = turn.get("tool_calls")
    return turn | {"tool_calls": list(map(_stored_call, calls))} if calls and isinstance(calls, list) else turn


def portable(value: Any) -> Any:
    """What JSON can hold of a value. An image that is stored in the row becomes a data URL."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None):
        return portable(value["bytes"]) or value["path"]
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, dict):
        return {key: portable(item) for key, item in with_exact_calls(value).items()}
    return list(map(portable, value)) if isinstance(value, list) else value


def stored(value: Any, feature: FeatureType | None) -> Any:
    """Encode a converted value for a column of the type `feature`."""
    if value is not None and feature == datasets.List(Json()):
        return [json.dumps(with_exact_calls(turn), default=_media_source) for turn in value]
    is_text = feature in (Value("string"), Json())
    return json.dumps(value, ensure_ascii=False) if is_text and isinstance(value, list | dict) else value
