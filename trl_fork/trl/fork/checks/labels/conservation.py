"""Whatever a conversation says must be found in its tokens."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...data.layouts.turns import REASONING_KEYS, Message, text_of


Ids = list[int] | np.ndarray

_END_OF_REASONING = re.compile(r"</think>|<channel\|>|\[/THINK\]")
# What templates take as an instruction to them, or write again in their own way
_MARKUP = re.compile(r"</?think>|<\|channel>(?:thought)?|<channel\|>|\[/?THINK\]|/(?:no_?)?think\b|\n")


@dataclass
class Piece:
    """Something that a turn says. `kind` is `"text"`, `"reasoning"` or `"tool call"`."""

    kind: str
    text: str


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning that a text starts with, and the rest."""
    match = _END_OF_REASONING.search(text)
    return (text[: match.start()], text[match.end() :]) if match else ("", text)


def _values(value: object) -> Iterator[str]:
    """Yield the texts and integers in a nested value. Templates spell other types in their own ways."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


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
        pieces += [Piece("tool call", value) for value in _values([function.get("name"), arguments])]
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
