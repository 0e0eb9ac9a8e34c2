"""Make a sequence of each answer of a conversation, after the prompt that the model gets for it at inference."""

import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data.example import Example
from ..data.layouts.turns import CALLS_KEY, REASONING_KEYS, Message, text_of
from ..data.media.rows import Row
from .masks import Mask
from .render import Encoded, Renderer, Tokens
from .screen import Screen
from .spans import HALF_A_TAG
from .templates import training_template
from .verdicts import DROPPED, VERDICT


_END_OF_REASONING = re.compile(r"</think>|<channel\|>")


def _reasoning(turn: Message) -> str:
    before, *rest = _END_OF_REASONING.split(text_of(turn))
    thoughts = [turn.get(key) for key in REASONING_KEYS] + [before.rpartition("<think>")[2] if rest else None]
    return next((str(thought).strip() for thought in thoughts if thought), "")


def _extends(earlier: Encoded, later: Encoded) -> bool:
    ids = earlier.sequences[0].ids
    return later.sequences[0].ids[: len(ids)] == ids


@dataclass
class TurnScreen(Screen):
    """Its renderer has the model's own chat template."""

    @cached_property
    def _answer_renderers(self) -> list[Renderer]:
        """
        Return the ways to render an answer, in the order to try. The fallback keeps reasoning that a template strips.
        """
        return [self.renderer, replace(self.renderer, chat_template=training_template(self.renderer.processing_class))]

    def _answer_text(self, example: Example, prompt: str) -> str:
        """What the model is to write after `prompt`."""
        turn = example.answers[0][0]
        reasoning, messages = _reasoning(turn), [*example.prompt, turn]
        for renderer in self._answer_renderers:
            spans = renderer.spans(messages, example.template_kwargs)
            start, _ = spans.extents().get(len(example.prompt), (len(os.path.commonprefix([prompt, spans.text])), 0))
            if reasoning in spans.text[start:]:
                break
        if spans.text.startswith(prompt):
            return spans.text[len(prompt) :]
        # The template writes the start of an answer in another way than it prompts for it
        header = self.renderer.header(example.template_kwargs)
        shared = HALF_A_TAG.sub("", os.path.commonprefix([header, spans.text[start:]]))
        answer, unwritten = spans.text[start + len(shared) :], header[len(shared) :]
        if _END_OF_REASONING.search(unwritten) and reasoning:
            raise ValueError(
                f"message {len(example.prompt)} has reasoning, but the template's prompt for it rules that out. Turn "
                'thinking on in `chat_template_kwargs`, such as with {"enable_thinking": true}.'
            )
        if _END_OF_REASONING.search(unwritten):
            return _END_OF_REASONING.split(answer, 1)[-1].lstrip()
        if "<think>" in header and not _END_OF_REASONING.search(header + answer):
            return f"\n</think>\n\n{answer}"
        return answer.removeprefix("<think>") if "<think>" in unwritten else answer

    def _turn(self, example: Example) -> Encoded:
        prompt = self.renderer.prompt(example).sequences[0]
        answer = self._answer_text(example, prompt.text)
        before, both, alone = self.renderer.tokenizer(
            [prompt.text, prompt.text + answer, answer], add_special_tokens=False, verbose=False
        )["input_ids"]
        ids = prompt.ids + (both[len(before) :] if both[: len(before)] == before else alone)
        trained = np.arange(len(ids)) >= len(prompt.ids)
        return Encoded(example, [Tokens(prompt.text + answer, ids, trained)], len(prompt.ids))

    def _answer_spans(
        self, example: Example, messages: list[Message], answers: list[int], text: str
    ) -> list[int] | None:
        """Where each answer starts and ends in `text`, the whole conversation, if that has each after its own prompt."""
        kwargs, cuts = example.template_kwargs, []
        for index in answers:
            prompt = self.renderer.render(messages[:index], **{"add_generation_prompt": True} | kwargs)
            whole = self.renderer.render(messages[: index + 1], **kwargs)
            if not (
                text.startswith(whole)
                and whole.startswith(prompt)
                and _reasoning(messages[index]) in whole[len(prompt) :]
            ):
                return None
            cuts += [len(prompt), len(whole)]
        return cuts

    def _as_one(self, example: Example, messages: list[Message], answers: list[int]) -> Encoded | None:
        """Return the one sequence that holds every answer, if there is one. It is tokenized once, and not once a turn."""
        tokenizer = self.renderer.tokenizer
        if (
            example.media
            or not answers
            or self.renderer.is_vlm
            or getattr(tokenizer, "sanitize_control_tokens", False)
        ):
            return None
        text = self.renderer.render(messages[: answers[-1] + 1], **example.template_kwargs)
        cuts = self._answer_spans(example, messages, answers, text)
        encoding = tokenizer(text, add_special_tokens=False, verbose=False)
        if cuts is None or not encoding.encodings:
            return None
        ids, starts = encoding["input_ids"], [start for start, _ in encoding.encodings[0].offsets]
        anchors = [0, *np.flatnonzero(np.isin(ids, list(tokenizer.added_tokens_decoder))).tolist()]
        places = [bisect_left(starts, cut) for cut in cuts]
        for cut, place in zip(cuts, places, strict=True):
            # No token reaches across an added one, so a prefix can differ from the whole only after its last
            anchor = anchors[max(bisect_left(anchors, place) - 1, 0)]
            if tokenizer.encode(text[starts[anchor] : cut], add_special_tokens=False) != ids[anchor:place]:
                return None
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in zip(places[::2], places[1::2], strict=True):
            trained[start:end] = True
        is_too_long = self.limit is not None and places[-2] >= self.limit
        return None if is_too_long else Encoded(example.at_turn(answers[-1]), [Tokens(text, ids, trained)], places[-2])

    def sequences(self, row: Row) -> tuple[list[Encoded], dict[int, str]]:
        """Return a row's sequences, and for each turn that `limit` leaves no room for, the reason."""
        example = Example.from_row(row, self.renderer.processing_class, self.task, self.text_field)
        if not example.is_chat or not example.answers:
            raise ValueError("it is not a conversation with an answer, which `train_each_turn` needs.")
        messages = example.prompt + example.answers[0]
        mask = Mask.of(example, messages, True, self.renderer.trains_prompt)
        assert mask is not None
        for index, (turn, is_trained) in enumerate(zip(messages, mask.trained, strict=True)):
            if CALLS_KEY in turn or (is_trained and (turn["role"] != "assistant" or not index)):
                raise ValueError(
                    f"message {index} is to be trained, but `train_each_turn` trains whole answers that follow a prompt. "
                    "Remove its mark, or put a user's turn before it."
                )
        answers = np.flatnonzero(mask.trained).tolist()
        if (whole := self._as_one(example, messages, answers)) is not None:
            return [whole], {}
        kept: list[Encoded] = []
        dropped = {}
        for index in answers:
            encoded = self._turn(example.at_turn(index))
            if reason := self.too_long(encoded, self.media_length(encoded)):
                dropped[index] = reason
                continue
            if kept and _extends(kept[-1], encoded):
                earlier = kept.pop().sequences[0].trained
                encoded.sequences[0].trained[: len(earlier)] |= earlier
            kept.append(encoded)
        return kept, dropped

    def _results(self, rows: list[Row]) -> Iterator[dict[str, np.ndarray | str | None]]:
        for row in rows:
            kept, dropped = self.sequences(row)
            if not kept and not dropped:
                raise ValueError("it has no assistant turn to train. Add one, or remove the row.")
            verdict = {"turns": f"messages {list(dropped)}"} if kept else {DROPPED: next(iter(dropped.values()))}
            yield {VERDICT: json.dumps(verdict) if dropped else None}
