"""Take a response apart into its reasoning, its text and its calls."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from trl import chat_template_utils
from trl.chat_template_utils import add_response_schema, parse_response

from ..checks.labels.conservation import turn_markers
from ..data.example import Example
from ..data.layouts.known import REFERENCE
from ..data.layouts.turns import read_tools
from ..data.media.rows import Row
from ..tokens.each_turn import Turns
from ..tokens.render import Renderer
from .metrics import scored_text


# How trl reads the responses of the models that it knows
_FORMATS = [item for item in vars(chat_template_utils).values() if isinstance(item, dict) and "start_anchor" in item]
_TYPES = {"room": {"type": "string", "description": "A room."}, "level": {"type": "integer", "description": "From 0."}}
_SCHEMA = {"name": "dim", "description": "Dim a lamp.", "parameters": {"type": "object", "properties": _TYPES}}
_TOOLS: list[Any] = [{"type": "function", "function": _SCHEMA}]
_FUNCTION = {"name": "dim", "arguments": '{"room": "hall", "level": 3}'}
_CALL = {"id": "123456789", "type": "function", "function": _FUNCTION}
_ASKING = [{"role": "user", "content": "Dim it."}]
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ResponseParser:
    """
    Uses a format that `reads_calls` as the chat template writes them, trying the tokenizer's own and trl's for it first.

    With no format at all, `</think>` ends the reasoning.
    """

    def __init__(self, renderer: Renderer) -> None:
        self.tokenizer = copy.copy(renderer.tokenizer)  # the user's is saved with the model
        self.tokenizer.chat_template = renderer.processing_class.chat_template
        self.renderer = renderer
        known: list[Any] = [getattr(self.tokenizer, "response_template", None)]
        with suppress(ValueError):
            known.append(add_response_schema(self.tokenizer).response_template)
        known = list(filter(None, known))
        fitting = self._fitting([*known, *_FORMATS])
        self.reads_calls = fitting is not None
        self.format = self.tokenizer.response_template = fitting or next(iter(known), None)

    def _fitting(self, formats: list[dict[str, Any]]) -> dict[str, Any] | None:
        example = Example(_ASKING, [[_CALLING]], template_kwargs={"tools": _TOOLS})
        try:
            (encoded,) = Turns(self.renderer).sequences(example)
        except (TemplateError, TypeError, ValueError):
            return None
        ids, start = encoded.sequences[0].ids, encoded.prompt_length
        for item in formats if ids[start:] else ():
            self.tokenizer.response_template = item
            if scored_text(parse_response(self.tokenizer, ids[start:], ids[:start], _TOOLS)) == scored_text(_CALLING):
                return item
        return None

    @cached_property
    def _unsaid(self) -> set[int | None]:
        tokenizer = self.tokenizer
        markers = tokenizer.convert_tokens_to_ids(turn_markers(self.renderer))
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        return {*markers, *self.renderer.media_ids, *ends}

    def text(self, ids: list[int]) -> str:
        """Leave out what opens, ends or pads a turn. Other special tokens, such as those around a box, are its text."""
        said = [token for token in ids if token not in self._unsaid]
        return self.tokenizer.decode(said, clean_up_tokenization_spaces=False)

    @cached_property
    def lead(self) -> str:
        """The space that the chat template writes between a prompt and its answer, and so the model does too."""
        example = Example(_ASKING, [[{"role": "assistant", "content": "Done."}]])
        (encoded,) = Turns(self.renderer).sequences(example)
        prompt = self.renderer.prompt(example).sequences[0].text
        lead = encoded.sequences[0].text.removeprefix(prompt).partition("Done.")[0]
        return lead if lead.isspace() else ""

    def refuse_unread_calls(self) -> None:
        if not self.reads_calls:
            raise ValueError(
                "its answer calls a tool, but the chat template writes no calls, or none that can be read back. Give "
                "`chat_template_path` a template for tools, such as qwen2_5, or set the tokenizer's `response_template`."
            )

    def _parsed(self, ids: list[int], prompt_ids: list[int], tools: Any) -> dict[str, Any]:
        return parse_response(self.tokenizer, ids, prompt_ids, tools) if self.format and ids else {}

    def turn(self, ids: list[int], prompt_ids: list[int], tools: Any) -> dict[str, Any]:
        """Return a response as the assistant's turn that a chat template would write it from."""
        parsed = self._parsed(ids, prompt_ids, tools)
        if any(value for key, value in parsed.items() if key not in ("role", "content")):
            return parsed
        return {"role": "assistant", "content": self.text(ids)}

    def for_rewards(self, is_chat: bool, row: Row, ids: list[int], prompt_ids: list[int]) -> Any:
        """Return a completion, with its calls parsed if its row has tools or an answer that calls one."""
        if '"tool_calls": [{' in (row.get(REFERENCE) or ""):
            self.refuse_unread_calls()
        elif not is_chat:
            return self.text(ids)
        elif not (row.get("tools") and self.reads_calls):
            return [{"role": "assistant", "content": self.text(ids)}]
        return [self.turn(ids, prompt_ids, read_tools(row.get("tools")))]

    def __call__(self, ids: list[int], text: str, prompt_ids: list[int], tools: Any) -> tuple[str, str | None]:
        """Return the answer and the reasoning of a response. `text` is its `ids`, decoded."""
        parsed = self._parsed(ids, prompt_ids, tools)
        reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning")
        if parsed.get("tool_calls") or reasoning:
            return scored_text(parsed), reasoning
        before, mark, answer = text.partition("</think>")
        return (answer.lstrip(), before.strip().removeprefix("<think>").strip()) if mark else (text, None)


def keep_response_format(renderer: Renderer) -> None:
    """Have the tokenizer, and so the saved model, parse calls as the chat template writes them."""
    parser = ResponseParser(renderer)
    if parser.reads_calls:
        renderer.tokenizer.response_template = parser.format
