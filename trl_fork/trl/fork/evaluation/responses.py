"""Take a response apart into its reasoning and the answer that is scored."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from trl.chat_template_utils import add_response_schema, parse_response

from ..data.layouts.turns import text_of
from ..tokens.render import Renderer


def _spelt(calls: list[Mapping[str, Any]]) -> str:
    """Tool calls as JSON in one spelling, so that two are the same text if their names and arguments are equal."""
    result = []
    for call in calls:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        with suppress(ValueError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        result.append({"name": function.get("name"), "arguments": arguments})
    return json.dumps(result, ensure_ascii=False, sort_keys=True)


def without_reasoning(text: str) -> str:
    _, mark, answer = text.partition("</think>")
    return answer.lstrip() if mark else text


def scored_text(turn: Any) -> str:
    """What a metric compares of an answer: its calls if it has any, or else its text."""
    if isinstance(turn, str):
        return without_reasoning(turn)
    return _spelt(turn["tool_calls"]) if turn.get("tool_calls") else without_reasoning(text_of(turn))


def _has_schema(tokenizer: PreTrainedTokenizerBase) -> bool:
    return any(getattr(tokenizer, name, None) is not None for name in ("response_template", "response_schema"))


class ResponseParser:
    """Uses the tokenizer's response schema, or trl's for its chat template. With neither, `</think>` ends reasoning."""

    def __init__(self, renderer: Renderer) -> None:
        self.tokenizer = copy.copy(renderer.tokenizer)  # the user's is saved with the model, and stays as it is
        if not _has_schema(self.tokenizer):
            self.tokenizer.chat_template = renderer.processing_class.chat_template
            with suppress(ValueError):
                add_response_schema(self.tokenizer)
        self.has_schema = _has_schema(self.tokenizer)

    def expected(self, turn: Mapping[str, Any], written: str) -> str:
        """The reference for a turn, which the model would write as `written`."""
        if turn.get("tool_calls") and self.has_schema:
            return _spelt(turn["tool_calls"])
        return without_reasoning(written)

    def turn(self, ids: list[int], prompt_ids: list[int], tools: Any) -> dict[str, Any]:
        """Return a response as the assistant's turn that a chat template would write it from."""
        parsed = parse_response(self.tokenizer, ids, prompt_ids, tools) if self.has_schema else {}
        if any(value for key, value in parsed.items() if key not in ("role", "content")):
            return parsed
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return {"role": "assistant", "content": text}

    def __call__(self, ids: list[int], text: str, prompt_ids: list[int], tools: Any) -> tuple[str, str | None]:
        """Return the answer and the reasoning of a response. `text` is its `ids`, decoded."""
        parsed = parse_response(self.tokenizer, ids, prompt_ids, tools) if self.has_schema else {}
        reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning")
        if parsed.get("tool_calls"):
            return _spelt(parsed["tool_calls"]), reasoning
        if reasoning:
            return parsed["content"], reasoning
        before, mark, answer = text.partition("</think>")
        return (answer.lstrip(), before.strip().removeprefix("<think>").strip()) if mark else (text, None)
