"""Which of a batch's pixels belong to which row, where one tensor lists those of all rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Item:
    """An image, a video or all of a row's images: the columns of its placeholders, and its part of each input."""

    row: int
    columns: np.ndarray
    parts: dict[str, slice]


def _slices(sizes: Any) -> list[slice]:
    return [slice(int(end - size), int(end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _split(kind: str, pixels: str, inputs: Mapping[str, Any], ids: np.ndarray, token_id: int) -> list[Item]:
    grid = f"{kind}_grid_thw"
    if grid in inputs:
        sizes = inputs[grid].prod(1).cpu().numpy()
        parts = {pixels: _slices(sizes), grid: _slices([1] * len(sizes))}
    elif inputs[pixels].ndim == 4 and "image_sizes" not in inputs:  # images of one size
        sizes = np.ones(len(inputs[pixels]), dtype=int)
        parts = {pixels: _slices(sizes)}
    else:
        return []
    if kind == "video" and "second_per_grid_ts" in inputs:
        parts["second_per_grid_ts"] = _slices([1] * len(sizes))
    # Each item has a share of the placeholders that is in proportion to its size
    rows, columns = (ids == token_id).nonzero()
    ends, remainders = np.divmod(sizes.cumsum() * len(rows), sizes.sum())
    if not len(rows) or remainders.any() or sizes.sum() != len(inputs[pixels]):
        raise ValueError(f"The batch's {kind} tokens do not match its pixels.")
    return [
        Item(int(rows[end - 1]), span, {name: values[number] for name, values in parts.items()})
        for number, (end, span) in enumerate(zip(ends, np.split(columns, ends[:-1]), strict=True))
    ]


def _by_row(inputs: Mapping[str, Any], ids: np.ndarray, token_id: int) -> list[Item]:
    """Idefics3 and SmolVLM have an entry for each row, or for each row that has images."""
    names = [name for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
    is_image = ids == token_id
    rows = is_image.any(1).nonzero()[0]
    if len(inputs["pixel_values"]) not in (len(ids), len(rows)):
        return []
    entries = rows if len(inputs["pixel_values"]) == len(ids) else range(len(rows))
    return [
        Item(int(row), is_image[row].nonzero()[0], dict.fromkeys(names, slice(entry, entry + 1)))
        for row, entry in zip(rows, entries, strict=True)
    ]


def media_items(inputs: Mapping[str, Any], ids: np.ndarray, config: Any) -> list[Item]:
    """Return the items of a batch, images first. `ids` are its tokens, with no placeholder in the padding."""
    items = []
    for kind, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        token_id = getattr(config, f"{kind}_token_id", None)
        if token_id is None or pixels not in inputs:
            continue
        if config.model_type in ("idefics3", "smolvlm"):
            items += _by_row(inputs, ids, token_id)
        else:
            items += _split(kind, pixels, inputs, ids, token_id)
    return items
