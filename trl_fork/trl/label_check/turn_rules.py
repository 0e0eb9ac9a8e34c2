"""Faults in which turns of a conversation SFT trains, and in what comes before them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..rows import Example, Renderer
from ..rows.reading.turns import mark_of, text_of
from ..rows.render import Tokens
from .codes import Fault
from .subject import Subject


class TurnRules:
    """Counts the trained `tokens` of conversations, and the `others` among them, which are not the assistant's."""

    def __init__(self, subject: Subject, is_sharegpt: bool) -> None:
        self.subject, self.is_sharegpt = subject, is_sharegpt
        self.renderer = replace(subject.renderer, finds_turns=True)
        self.at_inference = Renderer(subject.renderer.processing_class)
        self.tokens = self.others = 0

    def _others(self, example: Example, trained: set[int], is_sharegpt: bool) -> Iterator[Fault]:
        messages = example.prompt + example.answers[0]
        for index in sorted(trained):
            role = messages[index]["role"]
            is_meant = role == "assistant" or mark_of(messages[index])
            if not is_meant and (role in ("tool", "ipython") or (is_sharegpt and role == "user")):
                what = (
                    "a user's turn, which ShareGPT's own tools do not train" if role == "user" else "a tool's result"
                )
                cause = f"message {index} is {what}. Set `assistant_only_loss=True`."
                yield Fault("others_trained", cause, text=text_of(messages[index]) or " ")
                return

    def _contexts(self, example: Example, answers: list[int], tokens: Tokens) -> Iterator[Fault]:
        for index in dict.fromkeys(answers[:2] + answers[-2:]) if answers and answers[0] else ():
            before = example.at_turn(index)
            prompt = self.at_inference.render(before.prompt, add_generation_prompt=True, **before.template_kwargs)
            if not tokens.text.startswith(prompt):
                cause = f"message {index} follows other tokens than the chat template's prompt for it."
                yield Fault("context_differs", f"{cause} Set `train_each_turn=True`.", text=prompt[-200:])
                return

    def __call__(self, example: Example, read_from: str | None) -> Iterator[Fault]:
        tokens = self.renderer(example).sequences[0]
        if tokens.turns is None:
            return
        messages = example.prompt + example.answers[0]
        turns = tokens.turns[1 : self.subject.args.max_length][tokens.trained[1 : self.subject.args.max_length]]
        trained = set(turns[turns >= 0].tolist())
        answers = sorted(index for index in trained if messages[index]["role"] == "assistant")
        self.tokens += len(turns)
        self.others += int(np.count_nonzero(~np.isin(turns, answers)))
        yield from self._others(example, trained, self.is_sharegpt or read_from == "conversations")
        yield from self._contexts(example, answers, tokens)
