"""Which turns of a conversation are trained."""

from dataclasses import dataclass

import numpy as np

from ..data.example import Example
from ..data.layouts.turns import CALLS_KEY, Message, mark_of, text_of
from .spans import Spans, at_both_ends


def asks_for_prompt(example: Example) -> bool:
    """Whether a turn of the prompt is marked to be trained. In a pair it would cancel out."""
    return example.is_chat and len(example.answers) == 1 and any(map(mark_of, example.prompt))


@dataclass
class Mask:
    """The `messages` of a sequence, whether each is `trained`, and whether any mark had a say in that."""

    messages: list[Message]
    trained: list[bool]
    has_marks: bool

    @classmethod
    def of(
        cls, example: Example, messages: list[Message], assistant_only: bool | None, trains_prompt: bool
    ) -> "Mask | None":
        """Return `None` if every turn is trained. With `assistant_only=None`, a mask is made only if it is needed."""
        marks = list(map(mark_of, messages))
        has_marks = any(mark is not None for mark in marks)
        start = 0 if trains_prompt else len(example.prompt)
        if assistant_only is None:
            speakers = {turn["role"] for turn in messages[start:]}
            assistant_only = "assistant" in speakers and len(speakers) > 1
        if not has_marks and not assistant_only:
            return None
        is_answer = [turn["role"] == "assistant" and index >= start for index, turn in enumerate(messages)]
        trained = [default if mark is None else mark for mark, default in zip(marks, is_answer, strict=True)]
        return cls(messages, trained, has_marks)

    def is_found_in(self, spans: Spans) -> bool:
        """Whether each turn that is trained, and that says anything, can be told apart."""
        if spans.generated.any() and not self.has_marks:
            return True
        found = np.zeros(len(self.messages) + 1, dtype=bool)
        found[spans.turns] = True
        lost = (at for at, is_trained in enumerate(self.trained) if is_trained and not found[at])
        return not any(text_of(self.messages[at]).strip() or self.messages[at].get("tool_calls") for at in lost)

    def __call__(self, spans: Spans, turns: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Whether each token is trained."""
        if spans.generated.any() and not self.has_marks:
            first, last = at_both_ends(spans.generated, offsets, False)
            return np.where(offsets[:, 0] == offsets[:, 1], first & last, first | last)
        if not self.has_marks and not any(self.trained):
            raise ValueError("`assistant_only_loss=True` leaves nothing of it to train on. Give it an assistant turn.")
        result = np.array([*self.trained, False])[turns]
        extents = spans.extents() if self.has_marks else {}
        for index, message in enumerate(self.messages):
            content = text_of(message).strip()
            if self.trained[index] and message["role"] != "assistant" and index in extents and content:
                content_start = spans.text.rfind(content, *extents[index])  # what precedes it is the turn's header
                result[(turns == index) & (offsets[:, 1] <= content_start)] = False
            if CALLS_KEY in message and index in extents:
                start, end = extents[index]
                calls_start = max(spans.text.find(content, start, end) + len(content), start)
                result[(turns == index) & (offsets[:, 0] >= calls_start)] = message.get(CALLS_KEY)
        return result
