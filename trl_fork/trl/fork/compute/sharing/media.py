"""Tell which of a batch's images and videos are the same, and so can be shared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...data.media.ownership import Item


MEDIA_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3", "smolvlm")
TWO_WAY_MODELS = ("gemma3",)  # the tokens of an image see each other


class CannotPack(Exception):
    """Packing this batch would change its result."""


def identities(items: list[Item], inputs: Mapping[str, Any], ids: np.ndarray) -> np.ndarray:
    """
    Return a number at the first placeholder of each item, and -1 elsewhere: `(batch, length)`.

    Two items have one number if their pixels are equal, and also their tokens from the first placeholder to just past
    the last. So sequences that share an item's first placeholder share all of them.
    """
    result = np.full_like(ids, -1)
    if not items:
        return result
    # Comparing a few pixels first keeps the full comparisons, each of which waits for the device, to the real matches
    values = [[torch.as_tensor(inputs[name])[part] for name, part in item.parts.items()] for item in items]
    flat = [pixels.flatten() for pixels, *_ in values]
    samples = torch.stack([pixels[torch.arange(64) * len(pixels) // 64] for pixels in flat]).tolist()
    seen: dict[Any, list[int]] = {}
    for number, (item, sample) in enumerate(zip(items, samples, strict=True)):
        tokens = ids[item.row, item.columns[0] : item.columns[-1] + 2]
        alike = seen.setdefault((tokens.tobytes(), *sample), [])
        equal = (other for other in alike if all(map(torch.equal, values[number], values[other])))
        identity = next(equal, number)
        if identity == number:
            alike.append(number)
        result[item.row, item.columns[0]] = identity
    return result
