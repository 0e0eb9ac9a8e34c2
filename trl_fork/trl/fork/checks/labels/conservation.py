"""Whatever a conversation says must be found in its tokens, and no text may become a marker of turns."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedTokenizerBase

from ...common.findings import Fault
from ...data.layouts.turns import REASONING_KEYS, Message, split_reasoning, text_of
from ...tokens.render import Renderer


Ids = list[int] | np.ndarray

# What templates take as an instruction to them, or write again in their own way
_MARKUP = re.compile(r"</?think>|<\|channel>(?:thought)?|<channel\|>|\[/?THINK\]|/(?:no_?)?think\b|\n")
_CHAT: list[Message] = [{"role": role, "content": "?"} for role in ("user", "assistant", "user", "assistant")]


@dataclass
class Piece:
    """Something that a turn says. `kind` is `"text"`, `"reasoning"` or `"tool call"`."""

    kind: str
    text: str


def pieces_of_turn(turn: Message) -> list[Piece]:
    reasoning, text = split_reasoning(text_of(turn)) if turn["role"] == "assistant" else ("", text_of(turn))
    thoughts = [reasoning, *(turn.get(key) for key in REASONING_KEYS)]
    pieces = [Piece("text", text), *(Piece("reasoning", thought) for thought in thoughts if isinstance(thought, str))]
    if isinstance(turn.get("content"), list):  # a template may write something between two parts
        parts = [part.get("text") or "" for part in turn["content"]]
        pieces[0] = Piece("text", text if reasoning else "\n".join(parts))
    if isinstance(calls := turn.get("function_calls"), str):
        pieces.append(Piece("tool call", calls))
    for call in turn.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments")
        with suppress(ValueError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        values = tree_leaves([function.get("name"), arguments])  # templates spell the other types in their own ways
        pieces += [Piece("tool call", str(value)) for value in values if isinstance(value, str) or type(value) is int]
    return [piece for piece in pieces if piece.text.strip()]


def tool_names(tools: Any) -> list[str]:
    functions = [tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping)]
    return [function["name"] for function in functions if function.get("name")]


def _squeezed(text: str) -> str:
    """Reduce a text to its words, which survive a template's escaping and a tokenizer's normalizing."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


class TokenText:
    """The text of some tokens, to search in. It is decoded unless it is `known`."""

    def __init__(self, ids: Ids, tokenizer: PreTrainedTokenizerBase, known: str = "") -> None:
        self.ids, self.tokenizer, self.known = ids, tokenizer, known

    def _decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def text(self) -> str:
        return self.known or self._decode(self.ids)

    @cached_property
    def _squeezed(self) -> str:
        return _squeezed(self.text)

    def _has(self, line: str) -> bool:
        if line.strip() in self.text:
            return True
        spellings = (line, json.dumps(line), json.dumps(line, ensure_ascii=False))
        if any(_squeezed(spelling) in self._squeezed for spelling in spellings):
            return True
        return _squeezed(self._decode(self.tokenizer.encode(line, add_special_tokens=False))) in self._squeezed

    def missing(self, text: str) -> str | None:
        """The first line of `text` that is not there."""
        if text.strip() in self.text:
            return None
        return next((line.strip() for line in _MARKUP.split(text) if not self._has(line)), None)


def turn_markers(renderer: Renderer) -> list[str]:
    with suppress(TemplateError, ValueError):
        text = renderer.render(_CHAT)
        added = renderer.tokenizer.added_tokens_decoder.items()
        special = [token.content for number, token in added if token.special and number not in renderer.media_ids]
        return [token for token in special if token in text and "think" not in token.lower()]
    return []


def markers_in(messages: list[Message], markers: list[str], renderer: Renderer) -> Iterator[Fault]:
    if getattr(renderer.tokenizer, "sanitize_control_tokens", False):
        return
    for index, message in enumerate(messages):
        text = text_of(message)
        if message["role"] == "assistant":  # one at its end is `duplicate_special_token`
            text = text.rstrip().removesuffix(renderer.tokenizer.eos_token or "")
        for marker in (marker for marker in markers if marker in text):
            remedy = "Remove it or, if it is meant as text, set the tokenizer's `sanitize_control_tokens`."
            yield Fault("marker_in_text", f"message {index} has {marker}. {remedy}", text)
            return
