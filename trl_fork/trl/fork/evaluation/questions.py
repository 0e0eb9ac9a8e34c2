"""Cut rows into the prompt that inference would use and the reference answer."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trl.data_utils import common_prefix_length

from ..common.origins import Origin, naming
from ..data.dataset import Data, is_readable
from ..data.example import Example
from ..data.layouts.known import TURN, is_internal
from ..data.layouts.turns import is_masked, text_of
from ..data.media.loading import image_size
from ..data.media.rows import MEDIA_COLUMNS
from ..data.task import Task
from ..tokens.render import Encoded, Renderer, Tokens
from .metrics import scored_text
from .responses import ResponseParser


_CONSUMED = {"prompt", "completion", "chosen", "messages", "conversations", *MEDIA_COLUMNS}
_CONSUMED |= {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}
_CONSUMED |= {"prompt_ids", "chosen_ids", "rejected_ids"}


@dataclass
class Question:
    """
    One row, ready to generate from.

    Args:
        encoded (`Encoded`):
            Its prompt, with the chat template applied.
        reference (`str`, *optional*):
            The expected answer, as it is scored: without reasoning, and with tool calls in one spelling.
        written (`str`, *optional*):
            The same answer as the model would write it.
        columns (`dict[str, Any]`):
            The row's other columns.
        pixels (`int`):
            The area of its images, by which rows of similar length are batched together.
    """

    encoded: Encoded
    reference: str | None = None
    written: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    pixels: int = 0
    origin: Origin = Origin("eval", 0)

    @property
    def prompt(self) -> Tokens:
        return self.encoded.sequences[0]


def other_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that are neither the prompt nor the answer."""
    return {key: value for key, value in row.items() if key not in _CONSUMED and not is_internal(key)}


def scored_turns(row: Any) -> Iterator[Any]:
    """Yield a row and, after it, a copy for each other turn of its conversation that calls a tool."""
    yield row
    own = row.get("completion") or row.get("messages") if isinstance(row, Mapping) else None
    if not isinstance(own, list) or not any(turn.get("tool_calls") for turn in own):
        return
    example = Example.from_text(row, Task.SFT)
    scored = len(example.question().prompt)
    for index, turn in enumerate(example.answers[0], len(example.prompt)):
        if turn.get("tool_calls") and index not in (0, scored) and not is_masked(turn):
            yield {**row, TURN: index}


class QuestionBuilder:
    def __init__(self, renderer: Renderer, task: Task, needs_reference: bool) -> None:
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        self.task, self.needs_reference = task, needs_reference
        self.parser = ResponseParser(renderer)

    def _from_chat(self, example: Example, index: int | None) -> Question | None:
        turns = example.prompt + (example.answers[0] if example.answers else [])
        is_open = not example.prompt and not self.needs_reference and turns[-1]["role"] != "assistant"
        example = example.at_turn(index or (len(turns) if is_open else len(example.question().prompt)))
        if not example.prompt:
            return None
        turns, answer = example.prompt, example.answers[0][0] if example.answers else None
        question = Question(self.renderer.prompt(replace(example, answers=[])))
        if answer is None or (answer.get("content") is None and not answer.get("tool_calls")):
            return question
        question.written = text_of(answer)
        if answer.get("tool_calls"):  # only the template can spell these
            self.parser.refuse_unread_calls()
            whole = self.renderer.render([*turns, answer], **example.template_kwargs)
            prompt_ids, ids = self.tokenizer([question.prompt.text, whole], add_special_tokens=False)["input_ids"]
            start = common_prefix_length(prompt_ids, ids)
            question.written = self.tokenizer.decode(ids[start:], skip_special_tokens=True).strip()
        question.reference = scored_text(answer)
        return question

    def _from_text(self, example: Example) -> Question:
        answer = example.answers[0].removesuffix(self.tokenizer.eos_token or "") if example.answers else None
        reference = None if answer is None else scored_text(answer)
        return Question(self.renderer.prompt(example), reference, answer)

    def _from_ids(self, prompt: list[int], answer: list[int] | None) -> Question:
        tokens = Tokens(self.tokenizer.decode(prompt), prompt, np.zeros(len(prompt), dtype=bool))
        question = Question(Encoded(Example("", []), [tokens], len(prompt)))
        if answer is not None:
            eos = self.tokenizer.eos_token_id
            answer = answer[: answer.index(eos)] if eos in answer else answer
            question.written = self.parser.text(answer)
            question.reference = scored_text(question.written)
        return question

    def _from_labels(self, row: Mapping[str, Any]) -> Question | None:
        ids = np.asarray(row["input_ids"])
        masks = [np.asarray(row[key]) != 0 for key in ("completion_mask", "assistant_masks") if key in row]
        masks += [np.asarray(row["labels"]) != -100] if "labels" in row else []
        if "seq_lengths" in row or any(mask.shape != ids.shape for mask in masks):
            return None
        real = np.asarray(row.get("attention_mask", np.ones_like(ids))) != 0
        ids, trained = ids[real], np.logical_and.reduce([real, *masks])[real]
        starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
        if len(starts):
            return self._from_ids(ids[: starts[-1]].tolist(), ids[starts[-1] :][trained[starts[-1] :]].tolist())
        return None if self.needs_reference or masks else self._from_ids(ids.tolist(), None)

    def _question(self, row: Mapping[str, Any]) -> Question | None:
        is_pair = self.task is Task.DPO and row.get("chosen") is not None
        if is_pair or any(row.get(name) is not None for name in ("prompt", "messages", "conversations")):
            task = Task.SFT if self.task.answers and not is_pair else self.task
            example = Example.from_row(row, self.renderer.processing_class, task)
            return self._from_chat(example, row.get(TURN)) if example.is_chat else self._from_text(example)
        if "prompt_ids" in row:
            return self._from_ids(list(row["prompt_ids"]), list(row["chosen_ids"]) if "chosen_ids" in row else None)
        return self._from_labels(row) if "input_ids" in row else None

    def __call__(self, row: Any) -> Question:
        row = row if isinstance(row, Mapping) else {}
        question = self._question(row)
        if question is None or not question.prompt.ids:
            raise ValueError(
                f"it has no prompt to generate from (its columns: {list(row)}). `predict_with_generate` needs `prompt` "
                "and `completion`, `messages` with a turn before the answer, or `labels` that are -100 on the prompt."
            )
        if self.needs_reference and question.reference is None:
            raise ValueError(
                "it has no answer to compare with. Add a `completion` or an assistant turn, or use `predict`."
            )
        question.columns = other_columns(row)
        question.pixels = sum(math.prod(image_size(source)) for source in question.encoded.example.media.images)
        return question

    def of_rows(self, rows: Iterable[Any], name: str) -> list[Question]:
        """Return a question for each row, or raise an error that names the first unusable one."""
        questions = []
        for index, row in enumerate(rows):
            origin = Origin.of(row) or Origin(name, index)
            with naming(origin):
                questions.append(replace(self(row), origin=origin))
        if not questions:
            raise ValueError(f"The {name} dataset is empty, so there is nothing to generate from.")
        return questions


def plain_rows(dataset: Data) -> Iterable[Any]:
    if is_readable(dataset):
        return dataset.with_format(None)
    return map(dataset.__getitem__, range(len(dataset))) if hasattr(dataset, "__len__") else dataset
