"""Respell the turns and tools of OpenAI's Responses, Anthropic, Bedrock and Gemini, and those given as pairs."""

import base64
import json
from typing import Any


Turn = dict[str, Any]

_TEXTS = ("input_text", "output_text")
_THOUGHTS = ("thinking", "redacted_thinking")
_KINDS = (*_TEXTS, *_THOUGHTS, "refusal", "input_image", "input_file", "document", "tool_use", "tool_result")
_CALLS = ("tool_use", "toolUse", "functionCall", "function_call")
_RESULTS = ("tool_result", "toolResult", "functionResponse", "function_response")
_FILES = ("image", "video", "fileData", "file_data", "inlineData", "inline_data")
_DECLARATIONS = ("functionDeclarations", "function_declarations")
TOOL_KEYS = ("input_schema", "toolSpec", *_DECLARATIONS)


def _given(value: Any) -> Any:
    """Without the keys that Arrow adds to one struct because another has them."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _one_of(value: Turn, *keys: str) -> Any:
    return next((value[key] for key in keys if value.get(key) is not None), None)


def _is_foreign(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in (None, *_KINDS) or part.get("source") is not None)


def _media(kind: str, body: Turn) -> Turn:
    source = body.get("source") or body
    mime = _one_of(source, "mimeType", "mime_type", "media_type") or ""
    kind = kind if kind in ("image", "video") else mime.partition("/")[0]
    place = _one_of(source.get("s3Location") or source, "url", "uri", "fileUri", "file_uri", "image_url")
    data = _one_of(source, "data", "bytes")
    if kind not in ("image", "video") or not (place or data):
        raise ValueError(
            "a turn has a file that is no image or video, or has only its id. Give its path, or its text."
        )
    encoded = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    return {"type": kind, kind: place or f"data:{mime};base64,{encoded}"}


def _call(body: Turn) -> Turn:
    arguments = _one_of(body, "input", "args", "arguments")
    call = {"type": "function", "function": {"name": body.get("name"), "arguments": arguments or {}}}
    return _given(call | {"id": _one_of(body, "call_id", "toolUseId", "id")})


def _result_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        values = [_one_of(part, "text", "json") for part in value]
        if None in values:
            raise ValueError("a tool's result has a part that is neither text nor JSON. Move it to a user's turn.")
        return "\n".join(map(_result_text, values))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _result(body: Turn) -> Turn:
    value = _one_of(body, "content", "response", "output")
    turn = {"role": "tool", "content": "" if value is None else _result_text(value), "name": body.get("name")}
    return _given(turn | {"tool_call_id": _one_of(body, "call_id", "tool_use_id", "toolUseId", "id")})


def _from_parts(turn: Turn, parts: list[Any]) -> list[Turn]:
    """A tool's result is a part of a user's turn there, and a turn of its own here."""
    results, calls, thoughts, content = [], [], [], []
    for part in map(_given, parts):
        if not _is_foreign(part):
            content.append(part)
            continue
        kind = part.get("type") or next((key for key in part if not key.startswith("thought")), "")
        body = part if "type" in part else _given(part.get(kind))
        if kind in _CALLS:
            calls.append(_call(body))
        elif kind in _RESULTS:
            results.append(_result(body))
        elif kind == "reasoningContent":
            thoughts.append((body.get("reasoningText") or {}).get("text") or "")
        elif kind.endswith("thinking") or part.get("thought"):
            thoughts.append(_result_text(_one_of(part, "thinking", "text") or ""))
        elif kind in ("text", "refusal", *_TEXTS):
            content.append({"type": "text", "text": _one_of(part, "text", "refusal")})
        elif kind in (*_FILES, "input_image") and isinstance(body, dict):
            content.append(_media(kind.removeprefix("input_"), body))
        elif kind in ("image", "video"):  # as the Qwen-VL cookbooks write it
            content.append({"type": kind, **part})
        elif kind != "cachePoint":
            raise ValueError(
                f"a turn has a part of the kind {kind!r}, which is not read. Give its text as a text part."
            )
    is_text = all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    turn = turn | {"content": "".join(str(part.get("text") or "") for part in content) if is_text else content}
    turn |= _given({"tool_calls": calls or None, "reasoning_content": "".join(thoughts) or None})
    return results if results and not (content or calls) else [*results, turn]


def _respelt(turn: Any, role: str) -> list[Any]:
    if not isinstance(turn, dict) or turn.get("from") is not None:
        return [turn]
    given = _given(turn)
    kind = None if "role" in given else given.get("type")
    if kind == "function_call":
        return [{"role": "assistant", "content": "", "tool_calls": [_call(given)]}]
    if kind == "function_call_output":
        return [_result(given)]
    if kind == "reasoning":
        thought = _result_text(given.get("content") or given.get("summary") or "")
        return [{"role": "assistant", "content": "", "reasoning_content": thought}]
    if "role" not in given and "assistant" in given:
        said = {"system": given.get("system") or None, "user": _one_of(given, "user", "human")}
        return [
            {"role": key, "content": text} for key, text in _given(said | {"assistant": given["assistant"]}).items()
        ]
    if "role" not in given and "text" in given:  # a block of a system prompt
        return [{"role": role, "content": given["text"]}] if role == "system" else [turn]
    parts = _one_of(given, "parts", "content")
    if not isinstance(parts, list) or not any(map(_is_foreign, parts)) or given.get("role") == "tool":
        return [turn]
    return _from_parts({"role": role} | {key: item for key, item in given.items() if key != "parts"}, parts)


def usual_turns(turns: list[Any], role: str) -> list[Any]:
    """Return turns with a `role` and a `content`. One that has them already, or is unknown, is left as it is."""
    result: list[Any] = []
    was_item = False
    for original in turns:
        # Responses give the reasoning, the text and each call of one answer an item of its own
        is_item = isinstance(original, dict) and not original.get("role") and original.get("type") is not None
        for turn in _respelt(original, role):
            roles = [item.get("role") for item in (*result[-1:], turn) if isinstance(item, dict)]
            if (is_item or was_item) and roles == ["assistant", "assistant"] and isinstance(turn["content"], str):
                first = result.pop()
                calls = [*(first.get("tool_calls") or ()), *(turn.get("tool_calls") or ())]
                turn = first | turn | {"content": first["content"] + turn["content"]}
                turn |= {"tool_calls": calls} if calls else {}
            result.append(turn)
        was_item = is_item
    return result


def usual_tools(tool: Turn) -> list[Turn]:
    """The functions that a tool declares, each with its schema under `function`."""
    if "function" in tool:
        return [tool]
    functions = []
    for declared in _one_of(tool, *_DECLARATIONS) or [tool.get("toolSpec") or tool]:
        function = {key: item for key, item in declared.items() if key not in ("type", "input_schema", "inputSchema")}
        schema = declared.get("input_schema") or (declared.get("inputSchema") or {}).get("json")
        functions.append({"type": "function", "function": function | _given({"parameters": schema})})
    return functions
