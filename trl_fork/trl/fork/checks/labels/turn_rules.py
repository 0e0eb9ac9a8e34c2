"""Faults in which turns of a conversation SFT trains, and in what comes before them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...data.example import Example
from ...data.layouts.turns import mark_of, text_of
from ...tokens.masks import Mask
from ...tokens.render import Renderer
from .codes import Fault
from .subject import Subject


class TurnRules:
    """`count` adds up the trained `tokens` of conversations, and the `others` among them, which are not the assistant's."""

    def __init__(self, subject: Subject, is_sharegpt: bool) -> None:
        self.subject, self.is_sharegpt = subject, is_sharegpt
        self.renderer = replace(subject.renderer, finds_turns=True)
        self.at_inference = Renderer(subject.renderer.processing_class)
        self.tokens = self.others = 0

    def _trained_turns(self, example: Example) -> list[int]:
        messages, renderer = example.prompt + example.answers[0], self.renderer
        if mask := Mask.of(example, messages, renderer.assistant_only, renderer.trains_prompt):
            return [index for index, is_trained in enumerate(mask.trained) if is_trained]
        return list(range(0 if renderer.trains_prompt else len(example.prompt), len(messages)))

    def _others(self, example: Example, trained: list[int], is_sharegpt: bool) -> Iterator[Fault]:
        messages = example.prompt + example.answers[0]
        for index in trained:
            role = messages[index]["role"]
            is_meant = role == "assistant" or mark_of(messages[index])
            if not is_meant and (role in ("tool", "ipython") or (is_sharegpt and role == "user")):
                what = (
                    "a user's turn, which ShareGPT's own tools do not train" if role == "user" else "a tool's result"
                )
                cause = f"message {index} is {what}. Set `assistant_only_loss=True`."
                yield Fault("others_trained", cause, text=text_of(messages[index]) or " ")
                return

    def _contexts(self, example: Example, answers: list[int]) -> Iterator[Fault]:
        if not answers or answers[0] == 0:
            return
        text = self.renderer.render(example.prompt + example.answers[0], **example.template_kwargs)
        for index in dict.fromkeys(answers[:2] + answers[-2:]):
            before = example.at_turn(index)
            prompt = self.at_inference.render(before.prompt, add_generation_prompt=True, **before.template_kwargs)
            if not text.startswith(prompt):
                cause = f"message {index} follows other tokens than the chat template's prompt for it."
                yield Fault("context_differs", f"{cause} Set `train_each_turn=True`.", text=prompt[-200:])
                return

    def count(self, example: Example) -> None:
        """Tokenize a conversation again, to learn the turn of each token. That is slow, so give it a sample."""
        tokens = self.renderer(example).sequences[0]
        if tokens.turns is None:
            return
        kept = slice(1, self.subject.args.max_length)
        turns = tokens.turns[kept][tokens.trained[kept]]
        messages = example.prompt + example.answers[0]
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self.tokens += len(turns)
        self.others += int(np.count_nonzero(~np.isin(turns, answers)))

    def __call__(self, example: Example, read_from: str | None, is_prompt_kept: bool) -> Iterator[Fault]:
        """`is_prompt_kept` says that preparation found the row to start with its prompt's tokens."""
        messages, trained = example.prompt + example.answers[0], self._trained_turns(example)
        yield from self._others(example, trained, self.is_sharegpt or read_from == "conversations")
        answers = [index for index in trained if messages[index]["role"] == "assistant"]
        is_known = is_prompt_kept and self.renderer.chat_template is None and answers == [len(example.prompt)]
        if not is_known:
            yield from self._contexts(example, answers)
