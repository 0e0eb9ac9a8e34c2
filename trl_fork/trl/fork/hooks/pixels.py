"""Preprocess a prompt's images and videos once, where GRPO and RLOO would for each pass of each of its completions."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from ..common.wrapping import Function, around
from ..compute.sharing.host import moved
from ..tokens.collate import TOKEN_TYPES, joined


PIXELS = "pixels"  # the key of each row's inputs in a batch, as plain dictionaries that a checkpoint can hold


class RowMedia(list[Any]):
    """
    A row's images, as the trainer passes them along, with what the processor made of them and of the row's videos.

    In `inputs`, each kind of token type is a dictionary from a token's id to its type.
    """

    def __init__(self, images: Iterable[Any], inputs: dict[str, Any]) -> None:
        super().__init__(images)
        self.inputs = inputs

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # the processes gather only the images, to log them


def types_by_id(ids: Tensor, per_token: Mapping[str, Tensor]) -> dict[str, dict[int, int]]:
    result = {}
    for name in filter(per_token.__contains__, TOKEN_TYPES):
        is_marked = per_token[name] != 0
        result[name] = dict(zip(ids[is_marked].tolist(), per_token[name][is_marked].tolist(), strict=True))
    return result


def _model_inputs(rows: list[dict[str, Any]], ids: Tensor) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row)
    inputs = {name: joined([row[name] for row in rows if name in row]) for name in names if name not in TOKEN_TYPES}
    inputs = moved(inputs, ids.device)
    for name in filter(names.__contains__, TOKEN_TYPES):
        inputs[name] = torch.zeros_like(ids)
        for token, kind in {pair for row in rows for pair in row.get(name, {}).items()}:
            inputs[name].masked_fill_(ids == token, kind)
    return inputs


@around
def reuses_pixels(get_inputs: Function, trainer: Trainer, images: list[Any], input_ids: Tensor) -> dict[str, Any]:
    """Decorates `_get_image_inputs`, which is then left with the rows to which a tool has added images."""
    if all(isinstance(row, RowMedia) for row in images):
        return _model_inputs([row.inputs for row in images], input_ids)
    return get_inputs(trainer, images, input_ids)


def _of_older_checkpoint(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """On trl 1.20, a saved micro-batch had its image inputs in whole tensors. They go with its first row."""
    rows = [dict(row) for row in batch.get("videos") or [{}] * len(batch["prompt_ids"])]
    if len(batch.get("pixel_values", ())):
        rows[0] |= {name: batch[name] for name in batch if name.startswith(("pixel_", "image_", "spatial_"))}
    ids = batch["prompt_ids"]
    rows[0] |= types_by_id(ids, {name: batch[name][:, : ids.size(1)] for name in TOKEN_TYPES if name in batch})
    return rows


def with_pixels(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a micro-batch whose `images` have their inputs with them."""
    rows = _of_older_checkpoint(batch) if batch.keys() & {"pixel_values", "videos"} else batch.get(PIXELS)
    if rows is None:
        return batch
    images = batch.get("images") or [[]] * len(rows)
    return batch | {"images": [RowMedia(*row) for row in zip(images, rows, strict=True)]}
