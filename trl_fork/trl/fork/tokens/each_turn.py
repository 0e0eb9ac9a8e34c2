"""Keep what a chat template would lose of a conversation, by training each answer after its own prompt."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np
from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from trl.chat_template_utils import get_training_chat_template

from ..common.escaping import warn
from ..data.dataset import Data, may_hold
from ..data.example import Example
from ..data.layouts.turns import (
    CALLS_KEY,
    END_OF_REASONING,
    Message,
    reasoning_of,
    text_of,
)
from .masks import Mask
from .render import Encoded, Renderer, Tokens
from .spans import HALF_A_TAG


_ANSWERS = ("completion", "chosen", "rejected", "messages")
_THOUGHT: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "<think>\nzqzq\n</think>\n\nYes."},
]


def _strips_reasoning(renderer: Renderer) -> bool:
    try:
        return "zqzq" not in renderer.render(_THOUGHT)
    except (TemplateError, ValueError):
        return False


def _has_reasoning(dataset: Data) -> bool:
    if isinstance(dataset, Dataset):
        return may_hold(dataset, _ANSWERS, r"<\\?/think>")
    return any("</think>" in str(row.get(name)) for row in islice(dataset, 1) for name in _ANSWERS)


def training_template(processing_class: PreTrainedTokenizerBase | ProcessorMixin) -> str | None:
    """A template that marks its answers: the model's own, or else the one that trl ships for it, if any."""
    try:
        template = get_training_chat_template(processing_class, require_prefix_preservation=False)
    except (TypeError, ValueError):
        return None
    return template or processing_class.chat_template


def keeping_reasoning(renderer: Renderer, dataset: Data, name: str, is_saved: bool) -> Renderer:
    """
    Return `renderer`, or one with trl's training template if its own would strip the answers' reasoning.

    If that `is_saved` with the model, as a reward model's must be, the train dataset decides for all.
    """
    if (is_saved and name != "train") or not _strips_reasoning(renderer) or not _has_reasoning(dataset):
        return renderer
    problem = f"The chat template strips the `<think>` blocks that the answers of the {name} dataset have"
    replaced = replace(renderer, chat_template=training_template(renderer.processing_class))
    if _strips_reasoning(replaced):
        warn(f"{problem}, so no reasoning is trained. Give the tokenizer a template that keeps them.")
        return renderer
    warn(f"{problem}, so trl's training template for this model is used in its place.")
    if is_saved:
        renderer.processing_class.chat_template = replaced.chat_template
    return replaced


def _starts(ids: list[int], start: list[int]) -> bool:
    return ids[: len(start)] == start


def _shape(turn: Message) -> tuple[object, ...]:
    """What a chat template may go by, and what may merge with the turn's header."""
    text = text_of(turn)
    return turn["role"], bool(reasoning_of(turn)), "think" in text, bool(turn.get("tool_calls")), not text[:1].strip()


@dataclass
class Turns:
    """`renderer` has the model's own chat template."""

    renderer: Renderer
    _differing: dict[object, int | None] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def _answer_renderers(self) -> list[Renderer]:
        """
        Return the ways to render an answer, in the order to try. The fallback keeps reasoning that a template strips.
        """
        return [self.renderer, replace(self.renderer, chat_template=training_template(self.renderer.processing_class))]

    def _answer_text(self, example: Example, prompt: str) -> str:
        """What the model is to write after `prompt`."""
        turn = example.answers[0][0]
        reasoning, messages = reasoning_of(turn), [*example.prompt, turn]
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
        if END_OF_REASONING.search(unwritten) and reasoning:
            raise ValueError(
                f"message {len(example.prompt)} has reasoning, but the template's prompt for it rules that out. Turn "
                'thinking on in `chat_template_kwargs`, such as with {"enable_thinking": true}.'
            )
        if END_OF_REASONING.search(unwritten):
            return END_OF_REASONING.split(answer, 1)[-1].lstrip()
        if "<think>" in header and not END_OF_REASONING.search(header + answer):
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

    def _trained(self, example: Example) -> list[int]:
        mask = Mask.of(example, example.prompt + example.answers[0], True, self.renderer.trains_prompt)
        assert mask is not None
        return np.flatnonzero(mask.trained).tolist()

    def _differs(self, before: Example, whole: Tokens, is_strict: bool) -> bool:
        if is_strict:
            turn = self._turn(before)
            own, start = turn.sequences[0], turn.prompt_length - 1
            return (
                not _starts(whole.ids, own.ids) or (whole.trained[start : len(own.ids)] != own.trained[start:]).any()
            )
        prompt = self.renderer.prompt(before).sequences[0].ids
        if not _starts(whole.ids, prompt) or not whole.trained[len(prompt) :][:1].all():
            return True
        reasoning = reasoning_of(before.answers[0][0])
        return reasoning not in whole.text and reasoning in self._turn(before).sequences[0].text

    def first_differing(self, encoded: Encoded, is_strict: bool = False) -> int | None:
        """
        Return an answer that, in this one sequence, loses its reasoning or follows other tokens than at inference.

        With `is_strict`, its own tokens must be the same too. Of the turns of one shape, only the first is tried.
        """
        example = encoded.example
        messages = example.prompt + example.answers[0]
        shapes, kwargs = tuple(map(_shape, messages)), example.template_kwargs
        answers = tuple(index for index in self._trained(example) if index and messages[index]["role"] == "assistant")
        key = shapes, answers, is_strict, repr(kwargs | {"tools": bool(kwargs.get("tools"))})
        if key not in self._differing:
            firsts = {shapes[index - 1 : index + 1]: index for index in reversed(answers)}
            tried = sorted({*firsts.values(), *answers[:2], *answers[-2:]})
            differing = (at for at in tried if self._differs(example.at_turn(at), encoded.sequences[0], is_strict))
            self._differing[key] = next(differing, None)
        return self._differing[key]

    def unsplittable(self, example: Example) -> int | None:
        """Return a turn that is trained, but that is no whole answer after a prompt."""
        trained = set(self._trained(example))
        for index, turn in enumerate(example.prompt + example.answers[0]):
            if CALLS_KEY in turn or (index in trained and (turn["role"] != "assistant" or not index)):
                return index
        return None

    def sequences(self, example: Example) -> list[Encoded]:
        """Answers that extend one another stay in one sequence."""
        kept: list[Encoded] = []
        for index in self._trained(example):
            encoded = self._turn(example.at_turn(index))
            if kept and _starts(encoded.sequences[0].ids, kept[-1].sequences[0].ids):
                earlier = kept.pop().sequences[0].trained
                encoded.sequences[0].trained[: len(earlier)] |= earlier
            kept.append(encoded)
        return kept
