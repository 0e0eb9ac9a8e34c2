"""What the trainers' own collators do with rows that may have images or videos."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from transformers import ProcessorMixin

from ..data.layouts.known import READ_FROM
from ..data.media.rows import Row, has_prefix_attention
from ..data.media.scanning import ROW_INDEX, naming_row
from ..data.task import Task
from ..tokens.collate import TRAINED, Batcher, joined
from ..tokens.render import Encoded, Renderer, Tokens
from ..tokens.screen import encode_rows


Collated = dict[str, Any]


class Collator(Protocol):
    """The fields that the vision collators have between them."""

    processor: ProcessorMixin
    max_length: int | None
    pad_to_multiple_of: int | None
    assistant_only_loss: bool
    completion_only_loss: bool
    dataset_text_field: str
    chat_template: str | None
    truncation_mode: str
    calculate_kl: bool
    _collate_language_modeling: Callable[[list[Row]], Collated]
    _collate_prompt_completion: Callable[[list[Row]], Collated]


Collate = Callable[[Collator, list[Row]], Collated]


def _replacing(ours: Collate) -> Callable[[Collate], Collate]:
    """Make `ours` a decorator of a collator's method, which is then left with the models that have prefix attention."""

    def decorate(theirs: Collate) -> Collate:
        @functools.wraps(theirs)
        def wrapper(self: Collator, examples: list[Row]) -> Collated:
            return theirs(self, examples) if has_prefix_attention(self.processor) else ours(self, examples)

        return wrapper

    return decorate


def _encoded(rows: list[Row], renderer: Renderer, task: Task, text_field: str = "text") -> list[Encoded]:
    encoded = []
    for row in rows:
        with naming_row(row.get(ROW_INDEX)):
            encoded += encode_rows([row], renderer, task, text_field)
    return encoded


@_replacing
def picks_by_row(self: Collator, rows: list[Row]) -> Collated:
    """Either method takes rows of both kinds, but a subclass may have its own."""
    if rows[0].get("completion") is None:
        return self._collate_language_modeling(rows)
    return self._collate_prompt_completion(rows)


@_replacing
def collates_labels(self: Collator, rows: list[Row]) -> Collated:
    if self.completion_only_loss and any(row.get("prompt") is None and READ_FROM not in row for row in rows):
        raise ValueError("The `completion_only_loss` argument is not supported for language modeling datasets.")
    trains_prompt = not self.completion_only_loss
    renderer = Renderer(self.processor, self.chat_template, trains_prompt, self.assistant_only_loss, beside_media=True)
    encoded = _encoded(rows, renderer, Task.SFT, self.dataset_text_field)
    batcher = Batcher(renderer, self.max_length, "keep_start", self.pad_to_multiple_of)
    tokens, media = batcher(encoded, [row.get(ROW_INDEX) for row in rows])
    tokens["labels"] = tokens["input_ids"].masked_fill(~tokens.pop(TRAINED), -100)
    return tokens | media


@_replacing
def collates_pairs(self: Collator, rows: list[Row]) -> Collated:
    renderer = Renderer(self.processor, assistant_only=self.assistant_only_loss, beside_media=True)
    batcher = Batcher(renderer, self.max_length, self.truncation_mode, self.pad_to_multiple_of)
    tokens, media = batcher(_encoded(rows, renderer, Task.DPO), [row.get(ROW_INDEX) for row in rows])
    tokens["completion_mask"] = tokens.pop(TRAINED).long()
    names = [name for name in ("ref_chosen_logps", "ref_rejected_logps") if name in rows[0]]
    known = {name: torch.tensor([row[name] for row in rows]) for name in names}
    return tokens | {name: joined([value, value]) for name, value in media.items()} | known


@_replacing
def collates_unpaired(self: Collator, rows: list[Row]) -> Collated:
    from trl.trainer.kto_trainer import _is_desirable

    renderer = Renderer(self.processor, beside_media=True)
    encoded = _encoded(rows, renderer, Task.KTO)
    answers = [row.sequences[0].ids[row.prompt_length :] for row in encoded]
    for position, row in enumerate(encoded):
        if row.example.media.videos:
            with naming_row(rows[position].get(ROW_INDEX)):
                raise ValueError(
                    "it has a video, which the default collator of KTO does not read. Pass frames as `images`."
                )
        if self.calculate_kl:  # the prompt, with the answer of the row before
            ids = row.sequences[0].ids[: row.prompt_length] + answers[position - 1]
            row.sequences.append(Tokens("", ids, np.arange(len(ids)) >= row.prompt_length))
    batcher = Batcher(renderer, self.max_length, "keep_start", self.pad_to_multiple_of)
    tokens, batch = batcher(encoded, [row.get(ROW_INDEX) for row in rows])
    tokens["completion_mask"] = tokens.pop(TRAINED).long()
    for name, value in tokens.items():
        batch |= dict(zip((name, f"KL_{name}"), value.split(len(rows)), strict=False))
    return batch | {"label": torch.tensor([_is_desirable(row["label"]) for row in rows])}
