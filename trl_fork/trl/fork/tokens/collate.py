"""Make a batch of encoded examples. This is the only place where pixels are decoded for training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl.trainer.utils import pad

from ..common.origins import Origin, naming
from ..data.media.rows import Decoded, processor_kwargs
from .render import Encoded, Renderer, Tokens


TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", *TOKEN_TYPES, "cross_attention_mask")
_RUN = 8  # tokens: too many to be found by chance in what a processor writes for an image
TRAINED = "trained"

PerToken = dict[str, Tensor]


def joined(values: list[Any]) -> Any:
    """Put one input of several rows together."""
    if not isinstance(values[0], Tensor):
        return [entry for value in values for entry in value]
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    return pad([entry for value in values for entry in value])


def process(renderer: Renderer, rows: list[Encoded], decoded: list[Decoded]) -> tuple[list[PerToken], dict[str, Any]]:
    """Run the processor on each row's first sequence. Return each row's per-token inputs, and the others of all rows."""
    processor, texts = renderer.processing_class, [row.sequences[0].text for row in rows]
    adds = [renderer.adds_special_tokens(text, True) for text in texts]
    # SmolVLM gives images and videos the same name, so that one call would keep only the videos
    names = getattr(getattr(processor, "video_processor", None), "model_input_names", ())
    clashes = "pixel_values" in names and all(any(kind) for kind in zip(*decoded, strict=True))
    if len(rows) > 1 and (clashes or len(set(adds)) > 1):
        parts = [process(renderer, [row], [media]) for row, media in zip(rows, decoded, strict=True)]
        keys = dict.fromkeys(key for _, shared in parts for key in shared)
        together = {key: joined([shared[key] for _, shared in parts if key in shared]) for key in keys}
        return [tokens[0] for tokens, _ in parts], together
    if clashes:
        raise ValueError(f"{type(processor).__name__} cannot take an image and a video in one row. Split the row.")

    options = {"padding": True, "add_special_tokens": adds[0], "return_tensors": "pt"}
    outputs = dict(processor(text=texts, **options, **processor_kwargs(decoded)))
    masks = outputs.pop("attention_mask").bool()
    per_token = {key: outputs.pop(key) for key in _PER_TOKEN if key in outputs}
    return [{key: value[row][mask] for key, value in per_token.items()} for row, mask in enumerate(masks)], outputs


def _next_match(old: str, new: str, start: int, cursor: int) -> tuple[int, int]:
    """Find the next run of tokens that `old` (from `start`) and `new` (from `cursor`) have in common."""
    for first in range(start, len(old) - _RUN + 1, _RUN):
        places = range(first, min(first + 2 * _RUN, len(old) - _RUN + 1))
        matches = [(new.find(old[place : place + _RUN], cursor), place) for place in places]
        if found := [match for match in matches if match[0] >= 0]:
            return min(found)[::-1]
    return len(old), len(new)


def _trained_after_expansion(tokens: Tokens, expanded: np.ndarray, media_ids: list[int]) -> np.ndarray:
    """Find the text between the placeholders again, among the tokens that the processor made."""
    ids, result = np.array(tokens.ids), np.zeros(len(expanded), dtype=bool)
    old, new = "".join(map(chr, tokens.ids)), "".join(map(chr, expanded.tolist()))  # to search in
    tail = len(os.path.commonprefix([old[::-1], new[::-1]]))
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    result[len(new) :] = tokens.trained[len(old) :]
    start = cursor = 0
    while start < len(old):
        while start < len(old) and old[start] == new[cursor : cursor + 1]:
            result[cursor] = tokens.trained[start]
            start, cursor = start + 1, cursor + 1
        end, found = _next_match(old, new, start, cursor)
        # Beside and between placeholders, a token is known by its id alone
        result[cursor:found] = np.isin(expanded[cursor:found], ids[start:end][tokens.trained[start:end]])
        start, cursor = end, found
    return result & ~np.isin(expanded, media_ids)


def _plain(tokens: Tokens) -> PerToken:
    return {"input_ids": torch.tensor(tokens.ids, dtype=torch.long), TRAINED: torch.tensor(tokens.trained)}


def _expanded(renderer: Renderer, encoded: Encoded, inputs: PerToken) -> list[PerToken]:
    """Give each sequence the tokens that the processor put in place of the placeholders."""
    first, ids = encoded.sequences[0], inputs["input_ids"].numpy()
    sequences = [inputs | {TRAINED: torch.from_numpy(_trained_after_expansion(first, ids, renderer.media_ids))}]
    length = len(ids) - len(first.ids) + encoded.prompt_length
    for answer in map(_plain, encoded.sequences[1:]):
        count = len(answer[TRAINED]) - encoded.prompt_length
        tails = {key: value[-1:].expand(count, *value.shape[1:]) for key, value in inputs.items()}
        tails |= {key: value[encoded.prompt_length :] for key, value in answer.items()}
        sequences.append({key: torch.cat([value[:length], tails[key]]) for key, value in sequences[0].items()})
    return sequences


def needed_length(ids: Sequence[int] | np.ndarray, trained: np.ndarray, media_ids: list[int]) -> int:
    """How many tokens must be kept for the media to stay whole, and for one token after them to be trained."""
    media_end = int(np.flatnonzero(np.isin(ids, media_ids)).max(initial=-1)) + 1
    later = np.flatnonzero(trained[media_end:])
    is_first = not trained[:media_end].any()
    return media_end + (int(later[0]) + 1 if len(later) and is_first else int(media_end > 0))


@dataclass
class Batcher:
    """
    Args:
        renderer (`Renderer`):
            What encoded the examples.
        max_length (`int`, *optional*):
            The length to cut sequences to. It is an error if that would cut an image or a video.
        truncation_mode (`str`):
            `"keep_start"` or `"keep_end"`.
        pad_to_multiple_of (`int`, *optional*):
            What the padded length is a multiple of.
        padding_side (`str`):
            `"right"` to train, `"left"` to generate.
    """

    renderer: Renderer
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    padding_side: str = "right"

    def _refuse_cut(self, sequence: PerToken) -> None:
        if self.max_length is None:
            return
        needed = needed_length(sequence["input_ids"].numpy(), sequence[TRAINED].numpy(), self.renderer.media_ids)
        if needed > self.max_length or self.truncation_mode != "keep_start":
            raise ValueError(
                f"it has {needed - 1:,} prompt tokens with its media, which max_length={self.max_length} and "
                f"truncation_mode={self.truncation_mode!r} could cut. Raise `max_length`, and keep the start."
            )

    def _padded(self, sequences: list[PerToken]) -> PerToken:
        tokenizer = self.renderer.tokenizer
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        is_start = self.truncation_mode == "keep_start" or self.max_length is None
        kept = slice(self.max_length) if is_start else slice(-(self.max_length or 0), None)
        keys = ["input_ids", "attention_mask", *(key for sequence in sequences for key in sequence)]
        if self.renderer.is_vlm:  # some models want token types on text too
            keys += [key for key in TOKEN_TYPES if key in self.renderer.text_inputs]
        batch = {}
        for key in dict.fromkeys(keys):
            like = next((sequence[key] for sequence in sequences if key in sequence), sequences[0]["input_ids"])
            blank = like.new_ones if key == "attention_mask" else like.new_zeros
            values = [item.get(key, blank((len(item[TRAINED]), *like.shape[1:])))[kept] for item in sequences]
            batch[key] = pad(values, pad_id if key == "input_ids" else 0, self.padding_side, self.pad_to_multiple_of)
        return batch

    def __call__(self, rows: list[Encoded], origins: Sequence[Origin | None]) -> tuple[PerToken, dict[str, Any]]:
        """
        Return the inputs that have a value for each token, with the mask `TRAINED`, and those of the media.

        Every row's first sequence comes first, then every second one. The media are those of the first sequences.
        """
        decoded = {}
        for position, (row, origin) in enumerate(zip(rows, origins, strict=True)):
            if row.example.media:
                with naming(origin):
                    decoded[position] = row.example.media.decode(self.renderer.processing_class)
        sequences = [list(map(_plain, row.sequences)) for row in rows]
        media: dict[str, Any] = {}
        if decoded:
            inputs, media = process(self.renderer, [rows[position] for position in decoded], list(decoded.values()))
            for position, own in zip(decoded, inputs, strict=True):
                with naming(origins[position]):
                    sequences[position] = _expanded(self.renderer, rows[position], own)
                    self._refuse_cut(sequences[position][0])
        return self._padded([sequence for group in zip(*sequences, strict=True) for sequence in group]), media
