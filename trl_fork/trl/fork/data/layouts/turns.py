"""Bring the turns of a conversation, as other tools spell them, into the form that chat templates read."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict, cast

from .services import Turn, usual_tools, usual_turns


class Message(TypedDict, total=False):
    """A turn. Any other key that a chat template reads goes along with it."""

    role: str
    content: Any  # text, a list of parts, or `None`
    tool_calls: list[dict[str, Any]]


ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "function_call"),
}
# The keys by which OpenAI, ms-swift, LLaMA-Factory and axolotl say that a turn is not to be trained
LOSS_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "trainable")
_PLAIN_ROLES = ("user", "assistant", "system")
_PART_KEYS = ("train_detail", "training_detail")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
END_OF_REASONING = re.compile(r"</think>|<channel\|>|\[/THINK\]")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
CALLS_KEY = "train_calls"  # the mark of a turn's tool calls, where it is not that of its text


def mark_of(message: Mapping[str, Any]) -> bool | None:
    """Whether a turn is marked to be trained, or `None` if it has no mark."""
    if message.keys() <= {"role", "content"}:
        return None
    values = {key: message[key] for key in LOSS_KEYS if message.get(key) is not None}
    for key, value in values.items():
        if value not in (0, 1):
            raise ValueError(f"a turn has `{key}: {value!r}`, but a turn is trained fully or not at all. Use 0 or 1.")
    return all(values.values()) if values else None


def is_masked(message: Mapping[str, Any]) -> bool:
    return mark_of(message) is False


def has_calls(message: Mapping[str, Any]) -> bool:
    """Olmo's templates read the calls as text, from `function_calls`."""
    return any(message.get(key) for key in ("tool_calls", "function_call", "function_calls"))


def _settle_marks(message: dict[str, Any]) -> None:
    """A mark that all parts of a turn have is the turn's. Any other mark on a part is refused."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    marks = {mark_of(part) for part in parts if isinstance(part, dict)}
    keys = [key for key in _PART_KEYS if message.get(key)]
    if len(marks) > 1:
        keys += [key for key in LOSS_KEYS if any(part.get(key) is not None for part in parts)]
    if keys:
        raise ValueError(
            f"`{keys[0]}` marks a part of a turn, but a turn is trained fully or not at all. Mark the whole turn."
        )
    if not is_masked(message) and marks - {None}:
        message["weight"] = int(marks == {True})


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning that a text starts with, and the rest."""
    match = END_OF_REASONING.search(text)
    return (text[: match.start()], text[match.end() :]) if match else ("", text)


def reasoning_of(turn: Mapping[str, Any]) -> str:
    before, _ = split_reasoning(text_of(turn))
    thoughts = [turn.get(key) for key in REASONING_KEYS] + [before.rpartition("<think>")[2]]
    return next((str(thought).strip() for thought in thoughts if thought), "")


def from_json(value: Any, name: str) -> Any:
    """Parse a value that may be given as JSON text. Blank text is no value."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise ValueError(f"its {name} must be JSON, but {value[:60]!r} is not ({error}). Correct it.") from error


def are_parts(content: object) -> bool:
    """Whether a turn's content is a list of parts, rather than some JSON that happens to be a list."""
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def is_json_answer(value: object) -> bool:
    """Whether an answer is a JSON object, rather than a turn."""
    return isinstance(value, dict) and value.keys().isdisjoint(("role", "from", "content", "parts"))


def _arguments(value: Any) -> dict[str, Any]:
    """Read a call's arguments, which may be JSON text, be encoded twice, or be spelt as Python prints them."""
    arguments = value
    with suppress(ValueError, SyntaxError):
        while isinstance(arguments, str) and arguments.strip():
            arguments = (ast.literal_eval if re.match(r"\s*\{\s*'", arguments) else json.loads)(arguments)
    if arguments and not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call must be a JSON object, but are {str(value)[:60]!r}. Correct them.")
    return arguments or {}


def _call(call: Any) -> dict[str, Any]:
    """Respell a call as chat templates read it. Its arguments stay the JSON text that they are, if that is sound."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError('a function call must look like {"name": "...", "arguments": {...}}. Correct it.')
    keys = [key for key, value in function.items() if value is not None and key not in ("name", "type", "id", "index")]
    given: Any = next((function[key] for key in ARGUMENT_KEYS if key in keys), None)
    if given is None and keys:
        raise ValueError(f"a call has {keys}, but no `arguments`. Put its arguments there.")
    arguments = _arguments(given)
    with suppress(TypeError, ValueError):
        arguments = given if json.loads(given) == arguments else arguments
    if function is not call:
        rest = {key: value for key, value in function.items() if key not in ARGUMENT_KEYS}
        return call | {"function": rest | {"arguments": arguments}}
    known = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **known, "function": {"name": call["name"], "arguments": arguments}}


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = from_json(value, "function call")
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _calling_turn(message: Turn) -> Turn:
    """A turn whose content is the call, perhaps after reasoning."""
    content, reasoning = message.get("content"), ""
    if isinstance(content, str):
        reasoning = "".join(re.findall(r"\A\s*<think>.*?</think>\s*", content, re.DOTALL))
        content = content.removeprefix(reasoning).strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    return message | {"role": "assistant", "content": reasoning, "tool_calls": _tool_calls(content)}


def _with_parts(message: Turn, joins_text: bool) -> Turn:
    """Read the parts that keep their payload under `value`, as LLaMA-Factory's do."""
    message, parts = dict(message), []
    for part in message["content"]:
        kind, value = part["type"], part.get("value")
        joins_text = joins_text or value is not None
        if value is None:
            parts.append(part)
        elif kind == "reasoning":
            message["reasoning_content"] = value
        elif kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", ()), *_tool_calls(value)]
        else:
            parts.append({"type": kind, kind: value})
    message["content"] = parts
    if joins_text and all(part["type"] == "text" for part in parts):
        message["content"] = text_of(message)
    return message


def _joined(said: Turn, calling: Turn) -> Turn:
    """ms-swift gives the text of an answer, and each of its calls, a turn. Each may have a mark."""
    turn = {key: value for key, value in calling.items() if key not in LOSS_KEYS} | said
    turn["content"] = text_of(said) + calling["content"]
    turn["tool_calls"] = [*said.get("tool_calls", ()), *calling["tool_calls"]]
    is_trained = not is_masked(calling)
    if said.get("tool_calls") and said.get(CALLS_KEY, not is_masked(said)) != is_trained:
        raise ValueError("the calls of one answer have different `loss` marks. Give them all the same.")
    if is_trained == is_masked(said):
        turn |= {"weight": int(not is_trained), CALLS_KEY: is_trained}
    return turn


def _is_plain(turn: Any) -> bool:
    return (
        type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in _PLAIN_ROLES
    )


def _turn(original: object, joins_text: bool) -> Turn:
    if not isinstance(original, dict) or not isinstance(original.get("role") or original.get("from"), str):
        raise ValueError(f'a turn must look like {{"role": "user", "content": "..."}}, not {str(original)[:60]!r}.')
    if _is_plain(original):
        return original
    names = {"from": "role", "value": "content"}
    message: dict[Any, Any] = {names.get(key, key): value for key, value in original.items() if value is not None}
    if "content" in original or "value" in original:
        message.setdefault("content", None)
    message["role"] = ROLES.get(message["role"].strip().lower(), message["role"])
    _settle_marks(message)
    if are_parts(message.get("content")):
        message = _with_parts(message, joins_text)
    elif isinstance(message.get("content"), list | dict):
        if isinstance(message["content"], list) and message["role"] not in ("tool", "function_call"):
            raise ValueError("the `content` of a turn must be text, or a list of parts with a `type`. Correct it.")
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    if message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(message["tool_calls"])
    if "function_call" in message:  # OpenAI's older form
        message["tool_calls"] = _tool_calls(message.pop("function_call"))
        message["content"] = message.get("content") or ""
    return message


def read_turns(value: Any, role: str, joins_text: bool = False) -> list[Message]:
    """
    Return `value`, which is text, a turn or a list of turns, as a list of turns. It is not modified.

    Args:
        role (`str`):
            Who speaks, if `value` is text.
        joins_text (`bool`):
            Whether a turn that has only text parts becomes a string, as the templates of text models expect.
    """
    if isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    given = value if isinstance(value, list) else [value]
    if all(map(_is_plain, given)):
        return list(given)
    turns: list[Turn] = []
    for original in usual_turns(given, role):
        turn = _turn(original, joins_text)
        if turn["role"] == "function_call":
            turn = _calling_turn(turn)
            if turns and turns[-1]["role"] == "assistant":
                turn = _joined(turns.pop(), turn)
        turns.append(turn)
    return cast(list[Message], turns)


def read_history(value: Any) -> list[Message]:
    """Read earlier exchanges, each a question and its answer."""
    turns = []
    for exchange in from_json(value, "`history`") or ():
        if isinstance(exchange, dict):
            turns += read_turns(exchange, "user")
        elif isinstance(exchange, list) and len(exchange) == 2:
            turns += read_turns(exchange[0], "user") + read_turns(exchange[1], "assistant")
        else:
            raise ValueError('its `history` must look like [["question", "answer"], ...]. Correct it.')
    return turns


def read_tools(value: Any) -> list[Any] | None:
    """Return the tools as chat templates expect them, with each function's schema under `function`."""
    tools = from_json(value, "`tools`") or []
    if isinstance(tools, dict):  # Bedrock's `toolConfig` holds the list
        tools = tools.get("tools") or ([] if "functionCallingConfig" in tools else [tools])
    tools = [from_json(tool, "`tools`") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError('its `tools` must look like [{"name": "...", "parameters": {...}}]. Correct them.')
    return [function for tool in tools for function in usual_tools(tool)] or None


def fitted_to(template: str, turn: Message) -> Message:
    """Respell a turn that a chat template would skip, or would put into tags that it has already, as Hermes' have."""
    if turn["role"] == "developer" and "developer" not in template:
        return turn | {"role": "system"}
    if turn["role"] == "tool" and isinstance(turn.get("content"), str) and "<tool_response>" in template:
        if tagged := re.fullmatch(r"\s*<tool_response>\s*(.*)</tool_response>\s*", turn["content"], re.DOTALL):
            return turn | {"content": tagged[1].rstrip()}
    return turn


def lists_tools(turns: list[Message], tools: Any) -> bool:
    """Whether the system prompt has all of `tools` between `<tools>` tags, as Hermes' has."""
    system = text_of(turns[0]) if turns and turns[0]["role"] == "system" else ""
    listed = system.partition("<tools>")[2].rpartition("</tools>")[0]
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)] if listed else []
    return bool(functions) and all(str(function.get("name")) in listed for function in functions)


def last_turn_of(turns: list[Message], role: str) -> int:
    """The index of the last turn that `role` speaks, or -1."""
    return next((index for index in reversed(range(len(turns))) if turns[index]["role"] == role), -1)
