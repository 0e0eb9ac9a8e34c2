"""Make the sequences that a trainer gets of each row."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.dataset import Row
from ..data.example import Example, with_system
from ..data.media.rows import has_media
from ..data.task import Task
from .each_turn import Turns
from .render import Encoded, Renderer, Tokens


def _given_pair(row: Row) -> Encoded:
    prompt, sequences = list(row.get("prompt_ids", ())), []
    for name in ("chosen", "rejected"):
        ids = list(row[f"{name}_ids"])
        trained = [0] * len(prompt) + list(row.get(f"{name}_mask", [1] * len(ids)))
        sequences.append(Tokens("", prompt + ids, np.array(trained, dtype=bool)))
    return Encoded(Example("", []), sequences, len(prompt))


def _given_labels(row: Row) -> Encoded:
    ids, labels = np.asarray(row["input_ids"], dtype=int).tolist(), np.asarray(row["labels"], dtype=int)
    trained = labels != -100 if len(labels) == len(ids) else np.ones(len(ids), dtype=bool)
    return Encoded(Example("", []), [Tokens("", ids, trained, labels)], 0)


@dataclass
class Encoder:
    """
    Args:
        each_turn (`bool`, *optional*):
            Whether each answer is trained after its own prompt. If `None`, only where one sequence would lose something.
        reads_labels (`bool`):
            Whether SFT's rows have their tokens already. A pair without media may always have them.
        template_kwargs (`dict[str, Any]`, *optional*):
            The trainer's, which a row's own go before.
    """

    task: Task
    renderer: Renderer
    text_field: str = "text"
    system_prompt: str | None = None
    each_turn: bool | None = False
    reads_labels: bool = False
    template_kwargs: dict[str, Any] | None = None

    @cached_property
    def turns(self) -> Turns:
        return Turns(replace(self.renderer, chat_template=None, assistant_only=True))

    def fingerprint(self) -> object:
        return vars(replace(self, renderer=self.renderer.fingerprint()))  # type: ignore[arg-type]

    def _given(self, row: Row) -> Encoded | None:
        if self.reads_labels:
            return _given_labels(row)
        return _given_pair(row) if self.task.answers == 2 and "chosen_ids" in row and not has_media(row) else None

    def _example(self, row: Row) -> Example:
        row = with_system(row, self.system_prompt)
        example = Example.from_row(row, self.renderer.processing_class, self.task, self.text_field)
        if self.task is Task.PPO and not example.prompt:
            raise ValueError("it has an empty `prompt`. Fill it in, or remove the row.")
        if self.template_kwargs:
            own = {key: value for key, value in example.template_kwargs.items() if value is not None}
            example.template_kwargs = self.template_kwargs | own
        return example.without_prompt() if self.task is Task.REWARD else example  # it reads a sequence as a whole

    def whole(self, rows: list[Row]) -> list[Encoded]:
        """Encode rows in trl's own format, with one sequence for each answer."""
        given = list(map(self._given, rows))
        examples = [self._example(row) for row, encoded in zip(rows, given, strict=True) if encoded is None]
        rendered = iter(self.renderer.encode(examples) if self.task.answers else self.renderer.prompts(examples))
        return [encoded or next(rendered) for encoded in given]

    def _by_turn(self, encoded: Encoded) -> list[Encoded]:
        example = encoded.example
        if self.each_turn and not example.is_chat:
            raise ValueError("it is not a conversation with an answer, which `train_each_turn` needs.")
        if self.each_turn is False or not example.is_chat:
            return [encoded]
        differs = self.turns.first_differing(encoded, is_strict=bool(self.each_turn)) is not None
        index = self.turns.unsplittable(example) if differs or self.each_turn else None
        if differs and index is None:
            return self.turns.sequences(example)
        if index is not None and self.each_turn:
            raise ValueError(
                f"message {index} is to be trained, but `train_each_turn` trains whole answers that follow a prompt. "
                "Remove its mark, or put a user's turn before it."
            )
        return [encoded]

    def __call__(self, rows: list[Row]) -> list[list[Encoded]]:
        """Each row gives one item, or one for each of its turns that needs a sequence of its own."""
        return list(map(self._by_turn, self.whole(rows)))
