"""Make a batch of encoded examples. This is the only place where pixels are decoded for training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..media import naming_row, processor_kwargs
from ..trainer.utils import pad
from .encoding import Encoded, Encoder, carried


_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", *_TOKEN_TYPES, "cross_attention_mask")
TRAINED = "trained"


def _joined(values: list[Any]) -> Any:
    if not isinstance(values[0], Tensor):
        return [entry for value in values for entry in value]
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    return pad([entry for value in values for entry in value])


def process(
    encoder: Encoder, rows: list[Encoded], decoded: list[Any]
) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """Run the processor on each row's first sequence. Return each row's per-token inputs, and the others of all rows."""
    processor, texts = encoder.processing_class, [row.sequences[0].text for row in rows]
    adds = [encoder.adds_special_tokens(text, True) for text in texts]
    # SmolVLM gives images and videos the same name, so that one call would keep only the videos
    names = getattr(getattr(processor, "video_processor", None), "model_input_names", ())
    clashes = "pixel_values" in names and all(any(kind) for kind in zip(*decoded, strict=True))
    if len(rows) > 1 and (clashes or len(set(adds)) > 1):
        parts = [process(encoder, [row], [media]) for row, media in zip(rows, decoded, strict=True)]
        keys = dict.fromkeys(key for _, shared in parts for key in shared)
        joined = {key: _joined([shared[key] for _, shared in parts if key in shared]) for key in keys}
        return [tokens[0] for tokens, _ in parts], joined
    if clashes:
        raise ValueError(f"{type(processor).__name__} cannot take an image and a video in one row. Split the row.")

    options = {"padding": True, "add_special_tokens": adds[0], "return_tensors": "pt"}
    outputs = dict(processor(text=texts, **options, **processor_kwargs(decoded)))
    masks = outputs.pop("attention_mask").bool()
    per_token = {key: outputs.pop(key) for key in _PER_TOKEN if key in outputs}
    return [{key: value[row][mask] for key, value in per_token.items()} for row, mask in enumerate(masks)], outputs


def _plain(encoded: Encoded) -> list[dict[str, Tensor]]:
    return [
        {"input_ids": torch.tensor(tokens.ids, dtype=torch.long), TRAINED: torch.tensor(tokens.trained)}
        for tokens in encoded.sequences
    ]


def _expanded(encoder: Encoder, encoded: Encoded, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Give each sequence the tokens that the processor put in place of the placeholders."""
    first, ids = encoded.sequences[0], inputs["input_ids"].tolist()
    trained = carried(first.trained, first.ids, ids) & ~np.isin(ids, encoder.media_ids)
    sequences = [inputs | {TRAINED: torch.from_numpy(trained)}]
    length = len(ids) - len(first.ids) + encoded.prompt_length
    for answer in _plain(encoded)[1:]:
        count = len(answer[TRAINED]) - encoded.prompt_length
        tails = {key: value[-1:].expand(count, *value.shape[1:]) for key, value in inputs.items()}
        tails |= {key: value[encoded.prompt_length :] for key, value in answer.items()}
        sequences.append({key: torch.cat([value[:length], tails[key]]) for key, value in sequences[0].items()})
    return sequences


def needed_length(ids: Any, trained: Any, media_ids: list[int]) -> int:
    """How many tokens must be kept for the media to stay whole, and for one token after them to be trained."""
    media_end = int(np.flatnonzero(np.isin(ids, media_ids)).max(initial=-1)) + 1
    later = np.flatnonzero(np.asarray(trained)[media_end:])
    is_first = not np.asarray(trained)[:media_end].any()
    return media_end + (int(later[0]) + 1 if len(later) and is_first else int(media_end > 0))


@dataclass
class Batcher:
    """
    Args:
        encoder (`Encoder`):
            The encoder that made the examples.
        max_length (`int`, *optional*):
            The length to cut sequences to. It is an error if that would cut an image or a video.
        truncation_mode (`str`):
            `"keep_start"` or `"keep_end"`.
        pad_to_multiple_of (`int`, *optional*):
            What the padded length is a multiple of.
        padding_side (`str`):
            `"right"` to train, `"left"` to generate.
    """

    encoder: Encoder
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    padding_side: str = "right"

    def _refuse_cut(self, sequence: Mapping[str, Tensor]) -> None:
        if self.max_length is None:
            return
        needed = needed_length(sequence["input_ids"].numpy(), sequence[TRAINED].numpy(), self.encoder.media_ids)
        if needed > self.max_length or self.truncation_mode != "keep_start":
            raise ValueError(
                f"it has {needed - 1:,} prompt tokens with its media, which max_length={self.max_length} and "
                f"truncation_mode={self.truncation_mode!r} could cut. Raise `max_length`, and keep the start."
            )

    def _padded(self, sequences: list[dict[str, Tensor]], keys: list[str]) -> dict[str, Tensor]:
        tokenizer = self.encoder.tokenizer
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        is_start = self.truncation_mode == "keep_start" or self.max_length is None
        kept = slice(self.max_length) if is_start else slice(-(self.max_length or 0), None)
        batch = {}
        for key in keys:
            like = next((sequence[key] for sequence in sequences if key in sequence), sequences[0]["input_ids"])
            blank = like.new_ones if key == "attention_mask" else like.new_zeros
            values = [item.get(key, blank((len(item[TRAINED]), *like.shape[1:])))[kept] for item in sequences]
            batch[key] = pad(values, pad_id if key == "input_ids" else 0, self.padding_side, self.pad_to_multiple_of)
        return batch

    def __call__(self, rows: list[Encoded], indices: list[int | None]) -> dict[str, Any]:
        """
        Return the model's inputs, and under `TRAINED` the mask of what is trained.

        Every row's first sequence comes first, then every second one. An image is preprocessed once for both.
        """
        decoded = {}
        for position, (row, index) in enumerate(zip(rows, indices, strict=True)):
            if row.example.media:
                with naming_row(index):
                    decoded[position] = row.example.media.decode(self.encoder.processing_class)
        sequences = [_plain(row) for row in rows]
        shared: dict[str, Any] = {}
        if decoded:
            inputs, shared = process(self.encoder, [rows[position] for position in decoded], list(decoded.values()))
            for position, own in zip(decoded, inputs, strict=True):
                sequences[position] = _expanded(self.encoder, rows[position], own)
                with naming_row(indices[position]):
                    self._refuse_cut(sequences[position][0])

        flat = [sequence for group in zip(*sequences, strict=True) for sequence in group]
        keys = ["input_ids", "attention_mask", *(key for sequence in flat for key in sequence)]
        if self.encoder.is_vlm:  # some models want token types on text too
            keys += [key for key in _TOKEN_TYPES if key in self.encoder.text_inputs]
        copies = len(sequences[0])
        repeated = {key: _joined([value] * copies) if copies > 1 else value for key, value in shared.items()}
        return self._padded(flat, list(dict.fromkeys(keys))) | repeated
