"""What the trainers' own collators do with rows that may have images or videos."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from transformers import ProcessorMixin

from ..common.origins import Origin, naming
from ..common.wrapping import around
from ..data.dataset import Row
from ..data.media.rows import has_prefix_attention
from ..data.task import Task
from ..tokens.collate import TRAINED, Batcher, joined
from ..tokens.encoder import Encoder
from ..tokens.render import Encoded, Renderer, Tokens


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

    @around
    def decorator(theirs: Collate, self: Collator, examples: list[Row]) -> Collated:
        return theirs(self, examples) if has_prefix_attention(self.processor) else ours(self, examples)

    return decorator


def _encoded(collator: Collator, rows: list[Row], plain: Encoder) -> tuple[list[Encoded], list[Origin | None]]:
    """A trainer gives the collator that it has made a screen, whose settings are then taken for those of `plain`."""
    screen = getattr(collator, "_trl_screen", None)
    encoded: list[Encoded] = []
    origins = []
    for row in rows:
        with naming(Origin.of(row)):
            (parts,) = (plain if screen is None else screen.encoder)([row])
            parts = screen.fitted(parts)[0] if screen and len(parts) > 1 else parts
        encoded += parts
        origins += [Origin.of(row)] * len(parts)
    return encoded, origins


@_replacing
def picks_by_row(self: Collator, rows: list[Row]) -> Collated:
    """Either method takes rows of both kinds, but a subclass may have its own."""
    if rows[0].get("completion") is None:
        return self._collate_language_modeling(rows)
    return self._collate_prompt_completion(rows)


@_replacing
def collates_labels(self: Collator, rows: list[Row]) -> Collated:
    if self.completion_only_loss and any("prompt" not in row for row in rows):
        raise ValueError("The `completion_only_loss` argument is not supported for language modeling datasets.")
    trains_prompt = not self.completion_only_loss
    renderer = Renderer(self.processor, self.chat_template, trains_prompt, self.assistant_only_loss, beside_media=True)
    batcher = Batcher(renderer, self.max_length, "keep_start", self.pad_to_multiple_of)
    tokens, media = batcher(*_encoded(self, rows, Encoder(Task.SFT, renderer, self.dataset_text_field)))
    tokens["labels"] = tokens["input_ids"].masked_fill(~tokens.pop(TRAINED), -100)
    return tokens | media


@_replacing
def collates_pairs(self: Collator, rows: list[Row]) -> Collated:
    renderer = Renderer(self.processor, assistant_only=self.assistant_only_loss, beside_media=True)
    batcher = Batcher(renderer, self.max_length, self.truncation_mode, self.pad_to_multiple_of)
    tokens, media = batcher(*_encoded(self, rows, Encoder(Task.DPO, renderer)))
    tokens["completion_mask"] = tokens.pop(TRAINED).long()
    names = [name for name in ("ref_chosen_logps", "ref_rejected_logps") if name in rows[0]]
    known = {name: torch.tensor([row[name] for row in rows]) for name in names}
    return tokens | {name: joined([value, value]) for name, value in media.items()} | known


@_replacing
def collates_unpaired(self: Collator, rows: list[Row]) -> Collated:
    from trl.trainer.kto_trainer import _is_desirable

    renderer = Renderer(self.processor, beside_media=True)
    encoded, origins = _encoded(self, rows, Encoder(Task.KTO, renderer))
    answers = [row.sequences[0].ids[row.prompt_length :] for row in encoded]
    for position, row in enumerate(encoded):
        if row.example.media.videos:
            with naming(origins[position]):
                raise ValueError(
                    "it has a video, which the default collator of KTO does not read. Pass frames as `images`."
                )
        if self.calculate_kl:  # the prompt, with the answer of the row before
            ids = row.sequences[0].ids[: row.prompt_length] + answers[position - 1]
            row.sequences.append(Tokens("", ids, np.arange(len(ids)) >= row.prompt_length))
    batcher = Batcher(renderer, self.max_length, "keep_start", self.pad_to_multiple_of)
    tokens, batch = batcher(encoded, origins)
    tokens["completion_mask"] = tokens.pop(TRAINED).long()
    for name, value in tokens.items():
        batch |= dict(zip((name, f"KL_{name}"), value.split(len(rows)), strict=False))
    return batch | {"label": torch.tensor([_is_desirable(row["label"]) for row in rows])}
