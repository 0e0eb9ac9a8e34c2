"""
Find out, in the one rendering of a conversation, which turn each character comes from.

The chat template is given marks that say when a loop takes up a message, and when a `generation` block opens and closes.
They are only put where the template writes straight to its output, so that taking them out leaves its own text.
"""

import functools
import os
import re
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment

from ..data.layouts.turns import Message, text_of


TURN_KEY = "trl_turn"  # under which a message has its index
NO_TURN = -1
_MARK = re.compile("\ufdd0([\\w()|<>]*)\ufdd1")
HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")  # what `<think>` and `<tool_call>` have in common
_CAPTURES = ("macro", "call", "filter", "set")


def _mark(code: str) -> str:
    return f"\ufdd0{code}\ufdd1"


def _with_marks(tag: str, words: list[str]) -> str:
    """`words` are the tokens between the tag's delimiters."""
    if words[0] == "for":
        names = [word for word in words[1 : words.index("in")] if word.isidentifier()]
    else:
        names = words[1:2] if words[0] == "set" and words[2] == "=" else []
    bound = "".join(_mark(f"{{{{ {name}.{TURN_KEY} if {name} is mapping }}}}") for name in names)
    before = {"for": _mark("("), "endgeneration": _mark(">")}
    after = {"for": _mark("|"), "endfor": _mark(")"), "generation": _mark("<")}
    return before.get(words[0], "") + tag + after.get(words[0], "") + bound


@functools.lru_cache
def marked_template(template: str) -> str:
    parts: list[str] = []
    words: list[str] = []
    start = captures = 0
    for _, kind, value in Environment(trim_blocks=True, lstrip_blocks=True).lex(template):
        if kind == "block_begin":
            start, words = len(parts), []
        elif kind != "whitespace":
            words.append(value)
        # The lexer has dropped the space before such a tag, which may have parted it from a brace
        parts.append(f" {value}" if kind.endswith("_begin") and value.endswith("-") else value)
        if kind != "block_end":
            continue
        if words[0] in _CAPTURES and not (words[0] == "set" and "=" in words):
            captures += 1
        elif words[0].removeprefix("end") in _CAPTURES and words[0].startswith("end"):
            captures -= 1
        elif not captures:
            parts[start:] = [_with_marks("".join(parts[start:]), words)]
    return "".join(parts) + "\n"  # Jinja drops the last line break


@dataclass
class Spans:
    """A conversation's `text` and, for each character, its turn and whether the template marks it as `generated`."""

    text: str
    turns: np.ndarray
    generated: np.ndarray

    @classmethod
    def parse(cls, marked: str) -> "Spans":
        pieces = _MARK.split(marked)
        loops: list[int | None] = []  # the message that each open loop has taken up
        owners, flags, is_generated = [NO_TURN], [False], False
        for code in pieces[1::2]:
            if code == "(":
                loops.append(None)
            elif code == "|":
                loops[-1] = None
            elif code == ")":
                loops.pop()
            elif code in ("<", ">"):
                is_generated = code == "<"
            elif code and loops and loops[-1] is None:
                loops[-1] = int(code)
            owners.append(next((turn for turn in reversed(loops) if turn is not None), NO_TURN))
            flags.append(is_generated)
        lengths = [len(piece) for piece in pieces[::2]]
        return cls("".join(pieces[::2]), np.repeat(owners, lengths), np.repeat(flags, lengths))

    def extents(self) -> dict[int, tuple[int, int]]:
        """Where each turn that has any text starts and ends."""
        edges = [0, *(np.flatnonzero(np.diff(self.turns)) + 1).tolist(), len(self.text)] if self.text else []
        result: dict[int, tuple[int, int]] = {}
        for start, end in zip(edges, edges[1:], strict=False):
            turn = int(self.turns[start])
            result[turn] = result.get(turn, (start, end))[0], end
        result.pop(NO_TURN, None)
        return result

    def settle(self, messages: list[Message], header: str, closing: str) -> None:
        """
        Leave each answer with just what the model writes of it.

        That is what the template marks as generated or else all after the `header`, with which it prompts for an answer.
        A turn that no loop wrote is looked for by its text, and an answer then ends with `closing`.
        """
        extents, cursor = self.extents(), 0
        has_blocks = self.generated.any()
        answers = []
        for index, message in enumerate(messages):
            if index in extents:
                start, end = extents[index]
            else:
                content = text_of(message).strip()
                start = self.text.find(content, cursor)
                if not content or start < 0 or self.turns[start] != NO_TURN:
                    continue
                end = start + len(content)
                end += len(os.path.commonprefix([closing, self.text[end : end + len(closing)]]))
                self.turns[start:end] = index
            cursor = end
            if message["role"] != "assistant":
                continue
            answers.append((index, start))
            if index == len(messages) - 1 and self.text[end:] != header:  # some templates write EOS after their loop
                self.turns[end:][self.turns[end:] == NO_TURN] = index
            if index in extents and not has_blocks:
                shared = os.path.commonprefix([header, self.text[start:end]])
                self.turns[start : start + len(HALF_A_TAG.sub("", shared))] = NO_TURN
        if not has_blocks or not answers:
            return
        # A block may reach into the next turn, as where that turn's header is the stop token
        self.turns[np.isin(self.turns, [index for index, _ in answers])] = NO_TURN
        for (index, start), (_, end) in zip(answers, [*answers[1:], (NO_TURN, len(self.text))], strict=True):
            self.turns[start:end][self.generated[start:end]] = index

    def of_tokens(self, offsets: np.ndarray, messages: list[Message]) -> np.ndarray:
        """The turn of each token. One that reaches into an answer belongs to that answer."""
        first, last = at_both_ends(self.turns, offsets, NO_TURN)
        is_answer = np.array([*(message["role"] == "assistant" for message in messages), False])
        turns = np.where(is_answer[first] | (last == NO_TURN), first, last)
        return np.where((offsets[:, 0] == offsets[:, 1]) & (first != last), NO_TURN, turns)


def at_both_ends(values: np.ndarray, offsets: np.ndarray, outside: int) -> tuple[np.ndarray, np.ndarray]:
    """Given a value for each character, return the values at each token's first and last character."""
    padded = np.append(values, outside)
    return padded[offsets[:, 0]], padded[offsets[:, 1] - 1]
