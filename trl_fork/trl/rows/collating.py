"""What the trainers' default collators do with rows that may have images or videos."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from ..media import ROW_INDEX, has_media, load_image, naming_row
from .batching import TRAINED, Batcher
from .encoding import Encoded, Encoder, Tokens
from .example import Example


REF_LOGPS = ("ref_chosen_logps", "ref_rejected_logps")
PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")
PAIR_MASKS = ("chosen_mask", "rejected_mask")


class _Options(Protocol):
    processor: Any
    max_length: int | None
    pad_to_multiple_of: int | None
    assistant_only_loss: bool


class LabelOptions(_Options, Protocol):
    """The fields of SFT's vision collator."""

    completion_only_loss: bool
    dataset_text_field: str
    chat_template: str | None


class PairOptions(_Options, Protocol):
    """The fields of DPO's vision collator."""

    truncation_mode: str


def has_prefix_attention(processor: Any) -> bool:
    """Whether the model reads all of the processor's `text` in both directions, so that no answer can be part of it."""
    return type(processor).__name__ == "PaliGemmaProcessor"


def _encoder(options: _Options, chat_template: str | None, trains_prompt: bool, assistant_only: bool) -> Encoder:
    # It says nothing, since the check before training has encoded the same rows
    return Encoder(options.processor, chat_template, trains_prompt, assistant_only, beside_media=True, is_quiet=True)


def _from_tokens(row: Mapping[str, Any]) -> Encoded:
    prompt, sequences = list(row["prompt_ids"]), []
    for ids, mask in zip(PAIR_IDS[1:], PAIR_MASKS, strict=True):
        trained = [0] * len(prompt) + list(row.get(mask, [1] * len(row[ids])))
        sequences.append(Tokens("", prompt + list(row[ids]), np.array(trained, dtype=bool)))
    return Encoded(Example("", []), sequences, len(prompt))


def encode_row(row: Mapping[str, Any], encoder: Encoder, task: str, text_field: str = "text") -> Encoded:
    """Encode a row of SFT or DPO, which for DPO may be tokenized already."""
    if task == "dpo" and all(key in row for key in PAIR_IDS) and not has_media(row):
        return _from_tokens(row)
    return encoder(Example.from_row(row, encoder.processing_class, task, text_field))


def _collate(rows: list[dict[str, Any]], batcher: Batcher, task: str, text_field: str = "text") -> dict[str, Any]:
    encoded, indices = [], [row.get(ROW_INDEX) for row in rows]
    for row, index in zip(rows, indices, strict=True):
        with naming_row(index):
            encoded.append(encode_row(row, batcher.encoder, task, text_field))
    return batcher(encoded, indices)


def collate_labels(rows: list[dict[str, Any]], options: LabelOptions) -> dict[str, Any]:
    """Make a batch for SFT."""
    if options.completion_only_loss and any(row.get("prompt") is None for row in rows):
        raise ValueError("The `completion_only_loss` argument is not supported for language modeling datasets.")
    trains_prompt = not options.completion_only_loss
    encoder = _encoder(options, options.chat_template, trains_prompt, options.assistant_only_loss)
    batcher = Batcher(encoder, options.max_length, "keep_start", options.pad_to_multiple_of)
    batch = _collate(rows, batcher, "sft", options.dataset_text_field)
    batch["labels"] = batch["input_ids"].masked_fill(~batch.pop(TRAINED), -100)
    return batch


def _collate_pairs(rows: list[dict[str, Any]], options: PairOptions) -> dict[str, Any]:
    """Make a batch for DPO."""
    encoder = _encoder(options, None, False, options.assistant_only_loss)
    batcher = Batcher(encoder, options.max_length, options.truncation_mode, options.pad_to_multiple_of)
    batch = _collate(rows, batcher, "dpo")
    batch["completion_mask"] = batch.pop(TRAINED).long()
    return batch | {key: torch.tensor([row[key] for row in rows]) for key in REF_LOGPS if key in rows[0]}


def _with_images_column(row: Mapping[str, Any], processor: Any) -> dict[str, Any]:
    """Return a copy of a prompt and its completion with all images decoded in `images`, where KTO looks for them."""
    with naming_row(row.get(ROW_INDEX)):
        example = Example.from_row(row, processor, "kto")
        if example.media.videos:
            raise ValueError(
                "it has a video, which the default collator of KTO does not read. Pass frames as `images`."
            )
        images = [load_image(source) for source in example.media.images]
    rest = {key: value for key, value in row.items() if key != "image"}
    return rest | {"prompt": example.prompt, "completion": example.answers[0], "images": images}


def encodes_pairs(torch_call: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Decorates DPO's vision collator, whose own code is then left with the models that have prefix attention."""

    @functools.wraps(torch_call)
    def wrapper(self: PairOptions, examples: list[dict[str, Any]]) -> dict[str, Any]:
        return torch_call(self, examples) if has_prefix_attention(self.processor) else _collate_pairs(examples, self)

    return wrapper


def gathers_images(torch_call: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Decorates KTO's vision collator, so that it gets a row's images wherever the row has them."""

    @functools.wraps(torch_call)
    def wrapper(self: _Options, examples: list[dict[str, Any]]) -> dict[str, Any]:
        return torch_call(self, [_with_images_column(example, self.processor) for example in examples])

    return wrapper
