"""Take a response apart into its reasoning, its text and its calls."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from trl import chat_template_utils
from trl.chat_template_utils import add_response_schema, parse_response

from ..checks.labels.conservation import turn_markers
from ..data.dataset import Row
from ..data.example import Example
from ..data.layouts.known import REFERENCE
from ..data.layouts.services import Turn
from ..data.layouts.turns import REASONING_KEYS, read_tools, reasoning_of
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
_TEXT, _THOUGHT = "zqtextzq", "zqthoughtzq"  # stand in for an answer's, to find what the template puts around them
_ASKING = [{"role": "user", "content": "Dim it."}]
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ResponseParser:
    """
    Reads a response back as the turn that the chat template would write it from.

    For calls, it uses a format that `reads_calls` as the template writes them, trying the tokenizer's own and trl's for it
    first. The reasoning and the text are found by what the template writes around them.
    """

    def __init__(self, renderer: Renderer) -> None:
        self.tokenizer = copy.copy(renderer.tokenizer)  # the user's is saved with the model
        self.tokenizer.chat_template = renderer.processing_class.chat_template
        self.renderer = renderer
        self._frames: dict[str, list[str]] = {}
        known: list[Any] = [getattr(self.tokenizer, "response_template", None)]
        with suppress(ValueError):
            known.append(add_response_schema(self.tokenizer).response_template)
        known = list(filter(None, known))
        fitting = self._fitting([*known, *_FORMATS])
        self.reads_calls = fitting is not None
        self.format = self.tokenizer.response_template = fitting or next(iter(known), None)

    def _written(self, turn: Turn, kwargs: dict[str, Any]) -> tuple[list[int], list[int]]:
        """Return the tokens of a prompt, and those of `turn` after it. There are none if the template refuses it."""
        try:
            (encoded,) = Turns(self.renderer).sequences(Example(_ASKING, [[turn]], template_kwargs=kwargs))
        except (TemplateError, TypeError, ValueError):
            return [], []
        ids, start = encoded.sequences[0].ids, encoded.prompt_length
        return ids[:start], ids[start:]

    def _fitting(self, formats: list[dict[str, Any]]) -> dict[str, Any] | None:
        prompt_ids, ids = self._written(_CALLING, {"tools": _TOOLS})
        for item in formats if ids else ():
            self.tokenizer.response_template = item
            if scored_text(parse_response(self.tokenizer, ids, prompt_ids, _TOOLS)) == scored_text(_CALLING):
                return item
        return None

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _unsaid(self) -> set[int]:
        tokenizer = self.tokenizer
        markers = tokenizer.convert_tokens_to_ids(turn_markers(self.renderer))
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        return {*markers, *self.renderer.media_ids, *ends} - {None}

    def text(self, ids: list[int]) -> str:
        """Leave out what opens, ends or pads a turn. Other special tokens, such as those around a box, are its text."""
        return self._decode([token for token in ids if token not in self._unsaid])

    def _find_frames(self, kwargs: dict[str, Any]) -> Iterator[str]:
        """Yield a pattern for an answer with reasoning under each key that the template reads, then for one without."""
        for key in (*REASONING_KEYS, None):
            turn = {"role": "assistant", "content": _TEXT} | ({key: _THOUGHT} if key else {})
            lead, found, _ = self._decode(self._written(turn, kwargs)[1]).partition(_TEXT)
            if found and (key is None or _THOUGHT in lead):
                pattern = "".join(f"{item}?" if item.isspace() else re.escape(item) for item in lead)
                yield pattern.replace(_THOUGHT, f"(?P<{key}>.*?)", 1) + "(?P<content>.*)"

    def _unframed(self, ids: list[int], kwargs: dict[str, Any]) -> dict[str, str]:
        kwargs = {name: value for name, value in kwargs.items() if name != "tools"}
        if repr(kwargs) not in self._frames:
            self._frames[repr(kwargs)] = list(self._find_frames(kwargs))
        written = self._decode(ids)
        for frame in self._frames[repr(kwargs)]:
            if match := re.fullmatch(frame, written, re.DOTALL):
                markers = "|".join(re.escape(self._decode([token])) for token in self._unsaid.intersection(ids))
                parts = {key: re.sub(markers, "", part) for key, part in match.groupdict().items() if part}
                return {"content": ""} | parts
        return {"content": self.text(ids)}

    def refuse_unread_calls(self) -> None:
        if not self.reads_calls:
            raise ValueError(
                "its answer calls a tool, but the chat template writes no calls, or none that can be read back. Give "
                "`chat_template_path` a template for tools, such as qwen2_5, or set the tokenizer's `response_template`."
            )

    def turn(self, ids: list[int], prompt_ids: list[int], kwargs: dict[str, Any], end: int | None = None) -> Turn:
        """The prompt was rendered with `kwargs`. The stop token, if it may be an ordinary one, is at `end`."""
        parsed = parse_response(self.tokenizer, ids, prompt_ids, kwargs.get("tools")) if self.format and ids else {}
        is_still_reasoning = reasoning_of(parsed) and not parsed["content"]
        if parsed.get("tool_calls") or is_still_reasoning:
            return parsed
        return {"role": "assistant"} | self._unframed(ids[:end], kwargs)

    def for_rewards(self, is_chat: bool, row: Row, ids: list[int], prompt_ids: list[int]) -> Any:
        """Return a completion as it was written, unless its row has calls to parse or its answer would not show."""
        text, has_calls = self.text(ids), '"tool_calls": [{' in (row.get(REFERENCE) or "")
        if has_calls:
            self.refuse_unread_calls()
        elif not is_chat:
            return text
        if has_calls or (row.get("tools") and self.reads_calls):
            return [self.turn(ids, prompt_ids, {"tools": read_tools(row.get("tools"))})]
        parts = self._unframed(ids, {})
        shows_answer = scored_text(parts).strip() == scored_text(text).strip()
        return [{"role": "assistant"} | ({"content": text} if shows_answer else parts)]


def keep_response_format(renderer: Renderer) -> None:
    """Have the tokenizer, and so the saved model, parse calls as the chat template writes them."""
    parser = ResponseParser(renderer)
    if parser.reads_calls:
        renderer.tokenizer.response_template = parser.format
