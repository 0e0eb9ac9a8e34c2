"""Split a batch's pixels into items that are each shared whole, or not at all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


GRID_MODELS = ("qwen2_vl", "qwen2_5_vl")
ROW_MODELS = ("idefics3", "smolvlm")


class CannotPack(Exception):
    """Packing this batch would change its result."""


@dataclass
class Item:
    """An image, a video or all of a row's images: the columns of its placeholders, and its part of each input."""

    row: int
    columns: np.ndarray
    inputs: dict[str, Tensor]
    identity: int = -1


def _grid_items(kind: str, inputs: dict[str, Any], ids: np.ndarray, config: Any) -> list[Item]:
    pixels, grid_name = "pixel_values" if kind == "image" else "pixel_values_videos", f"{kind}_grid_thw"
    if pixels not in inputs or grid_name not in inputs:
        return []
    patches = inputs[grid_name].prod(1).cpu().numpy()
    rows, columns = (ids == getattr(config, f"{kind}_token_id")).nonzero()
    ends = patches.cumsum() // config.vision_config.spatial_merge_size**2
    if len(rows) != ends[-1]:
        raise CannotPack(f"its {kind} tokens do not match its pixels")
    parts = {pixels: inputs[pixels].split(patches.tolist()), grid_name: inputs[grid_name].split(1)}
    if kind == "video" and "second_per_grid_ts" in inputs:
        parts["second_per_grid_ts"] = torch.as_tensor(inputs["second_per_grid_ts"]).split(1)
    return [
        Item(int(rows[end - 1]), span, {name: values[number] for name, values in parts.items()})
        for number, (end, span) in enumerate(zip(ends, np.split(columns, ends[:-1]), strict=True))
    ]


def _row_items(inputs: dict[str, Any], ids: np.ndarray, config: Any) -> list[Item]:
    names = [name for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
    is_image = ids == config.image_token_id
    rows = is_image.any(1).nonzero()[0]
    if not names or len(inputs[names[0]]) not in (len(ids), len(rows)):
        return []
    entries = rows if len(inputs[names[0]]) == len(ids) else range(len(rows))
    return [
        Item(int(row), is_image[row].nonzero()[0], {name: inputs[name][entry : entry + 1] for name in names})
        for row, entry in zip(rows, entries, strict=True)
    ]


def media_items(inputs: dict[str, Any], ids: np.ndarray, config: Any) -> list[Item]:
    """
    Return the items of a batch. Two have one `identity` if their pixels are equal, and also their tokens from the first
    placeholder to just past the last. So sequences that share an item's first placeholder share all of them.
    """
    if config.model_type in GRID_MODELS:
        items = [item for kind in ("image", "video") for item in _grid_items(kind, inputs, ids, config)]
    else:
        items = _row_items(inputs, ids, config) if config.model_type in ROW_MODELS else []
    if not items:
        return []
    # Comparing a few pixels first keeps the full comparisons, each of which waits for the device, to the real matches
    flat = [next(iter(item.inputs.values())).flatten() for item in items]
    samples = torch.stack([pixels[torch.arange(64) * len(pixels) // 64] for pixels in flat]).tolist()
    seen: dict[Any, list[Item]] = {}
    for number, (item, sample) in enumerate(zip(items, samples, strict=True)):
        alike = seen.setdefault((ids[item.row, item.columns[0] : item.columns[-1] + 2].tobytes(), *sample), [])
        equal = (other for other in alike if all(map(torch.equal, item.inputs.values(), other.inputs.values())))
        item.identity = next((other.identity for other in equal), number)
        alike += [item] * (item.identity == number)
    return items
