"""Rewrite one row of a known layout in trl's own columns."""

import json
from typing import Any, cast

from ..dataset import Row
from ..task import Task
from .known import ANSWERS, CHATS, GEMINI_SYSTEMS, LABEL_VALUES, Layout, starts_conversation
from .services import TOOL_KEYS
from .turns import Message, is_json_answer, is_masked, last_turn_of, read_history, read_tools, read_turns, text_of


def _value(row: Row, column: str) -> Any:
    if row.get(column) is None or row[column] == []:
        raise ValueError(f"it has no `{column}`. Fill it in, or remove the row.")
    is_json = column in (*ANSWERS, "chosen", "rejected") and is_json_answer(row[column])
    return json.dumps(row[column], ensure_ascii=False) if is_json else row[column]


def _label(value: object, column: str) -> bool:
    if (label := LABEL_VALUES.get(str(value).strip().lower())) is None:
        raise ValueError(
            f"its `{column}` is {str(value)[:40]!r}. Use true or 1 for a good answer, and false, 0 or -1."
        )
    return label


def _question(row: Row, layout: Layout) -> Any:
    assert layout.prompt is not None
    if layout.input is not None and row.get(layout.input) not in (None, ""):
        return "\n".join(str(part) for part in (row.get(layout.prompt), row[layout.input]) if part not in (None, ""))
    question = _value(row, layout.prompt)
    return question["messages"] if isinstance(question, dict) and "messages" in question else question


def _plain(row: Row, layout: Layout) -> list[Any]:
    texts = [] if layout.prompt is None else [_question(row, layout)]
    texts += [_value(row, name) for name in layout.answers]
    if any(isinstance(text, list | dict) for text in texts):
        raise ValueError("it holds a conversation, but the first row holds plain text. Use one form.")
    texts = [str(text) for text in texts]
    for name in filter(None, (layout.system, layout.history)):
        said = [turn["content"] for turn in read_history(row[name])] if name == layout.history else [row[name] or ""]
        if any(str(text).strip() not in texts[0] for text in said):
            raise ValueError(
                f"it has a `{name}` column beside plain strings, which get no chat template, so it would not be read. "
                f'Set `dataset_columns` to {{"{name}": "{name}"}} to read the row as a conversation, or to '
                f'{{"{name}": null}} to leave the column out.'
            )
    return texts


def split_pair(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Return what two conversations share, and the rest of each, which is never empty."""
    length = 0
    while length < min(len(chosen), len(rejected)) - 1 and chosen[length] == rejected[length]:
        length += 1
    if not length:
        raise ValueError("its `chosen` and `rejected` start differently, so they share no prompt. Add a `prompt`.")
    return chosen[:length], [chosen[length:], rejected[length:]]


def _cut(turns: list[Message], start: int) -> tuple[list[Message], list[Message]]:
    if not 0 < start < len(turns):
        raise ValueError("its conversation has no answer after a prompt. Add one, or remove the row.")
    return turns[:start], turns[start:]


def _prompt_and_answers(row: Row, layout: Layout, joins_text: bool) -> tuple[Any, list[Any]]:
    answers = [read_turns(_value(row, name), "assistant", joins_text) for name in layout.answers]
    if layout.prompt is None:
        if layout.task is not Task.REWARD:
            split_pair(*answers)
        return [], answers
    question = _question(row, layout)
    prompt = read_turns(question, "user", joins_text)
    if layout.answers == ("rejected_messages",):
        return split_pair(prompt, answers[0])
    if layout.answers == ("rejected_response",):  # it stands for all that follows the last question
        prompt, chosen = _cut(prompt, last_turn_of(prompt, "user") + 1)
        return prompt, [chosen, *answers]
    if layout.label is not None and not answers:
        prompt, completion = _cut(prompt, last_turn_of(prompt, "assistant"))
        return prompt, [completion]

    if answers and all(map(starts_conversation, answers)):
        if all(answer[: len(prompt)] == prompt and len(answer) > len(prompt) for answer in answers):
            return prompt, [answer[len(prompt) :] for answer in answers]
        if layout.prompt in CHATS or not isinstance(question, list):
            if len(answers) == 2:
                return split_pair(*answers)
            prompt, completion = _cut(answers[0], last_turn_of(answers[0], "assistant"))
            return prompt, [completion]
    if layout.prompt in CHATS and layout.targets != ("messages",):
        while len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            prompt.pop()
    return prompt, answers


def _chat(row: Row, layout: Layout, joins_text: bool) -> list[Any]:
    prompt, answers = _prompt_and_answers(row, layout, joins_text)
    if layout.task is Task.KTO and any(is_masked(turn) for answer in answers for turn in answer):
        raise ValueError(
            "a turn of its answer is marked as not trained, but KTO scores whole answers. Remove the mark."
        )
    history = read_history(row[layout.history]) if layout.history else []
    system = row[layout.system] if layout.system and str(row[layout.system] or "").strip() else None
    # As in LLaMA-Factory and ms-swift, a conversation's own system turn wins over the column
    has_system = (prompt or answers[0])[0]["role"] in ("system", "developer")
    opening = read_turns(system, "system") if system and not has_system else []
    if len(opening) > 1 and all(turn["role"] == "system" for turn in opening):  # blocks of one prompt
        opening = [{"role": "system", "content": "\n".join(map(text_of, opening))}]
    if layout.system in GEMINI_SYSTEMS:  # whose role Gemini ignores
        opening = [{"role": "system", "content": turn["content"]} for turn in opening]
    if layout.prompt is None:
        return [opening + history + answer for answer in answers]
    prompt = opening + prompt[:has_system] + history + prompt[has_system:]
    if history and layout.targets == ("prompt", "completion"):  # both tools train on the earlier answers too
        start = next(index for index, turn in enumerate(prompt) if turn["role"] == "assistant")
        later = [
            turn if turn["role"] == "assistant" else cast(Message, {**turn, "weight": 0}) for turn in prompt[start:]
        ]
        return [prompt[:start], later + answers[0]]
    return [prompt, *answers]


def convert(row: Row, layout: Layout, joins_text: bool = False) -> dict[str, Any]:
    """Return trl's columns for a row. The message of a `ValueError` continues the phrase "Row N of the dataset:"."""
    values = _chat(row, layout, joins_text) if layout.is_chat else _plain(row, layout)
    if layout.label is not None:
        values.append(_label(row[layout.label], layout.label))
    result = dict(zip(layout.targets, values, strict=True))
    if layout.tools is not None:
        tools = row[layout.tools]
        is_own = layout.tools == "tools" and not layout.is_foreign and tools != ""
        is_own = is_own and not any(key in str(tools) for key in TOOL_KEYS)
        result["tools"] = tools if is_own else read_tools(tools)
    elif layout.prompt == "input" and layout.answers[0:1] == ("preferred_output",):  # OpenAI keeps them in the prompt
        result["tools"] = read_tools(row["input"].get("tools")) if isinstance(row["input"], dict) else None
    if layout.is_chat and "chat_template_kwargs" in row:
        result["chat_template_kwargs"] = row["chat_template_kwargs"] or {}
    return result
