"""Tell which of a batch's images and videos are the same, and so can be shared."""

from typing import Any

import numpy as np
import torch

from ..media.ownership import Item


MEDIA_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3", "smolvlm")
TWO_WAY_MODELS = ("gemma3",)  # the tokens of an image see each other


class CannotPack(Exception):
    """Packing this batch would change its result."""


def identities(items: list[Item], ids: np.ndarray) -> np.ndarray:
    """
    Return a number at the first placeholder of each item, and -1 elsewhere: `(batch, length)`.

    Two items have one number if their pixels are equal, and also their tokens from the first placeholder to just past
    the last. So sequences that share an item's first placeholder share all of them.
    """
    result = np.full_like(ids, -1)
    if not items:
        return result
    # Comparing a few pixels first keeps the full comparisons, each of which waits for the device, to the real matches
    flat = [next(iter(item.inputs.values())).flatten() for item in items]
    samples = torch.stack([pixels[torch.arange(64) * len(pixels) // 64] for pixels in flat]).tolist()
    seen: dict[Any, list[int]] = {}
    for number, (item, sample) in enumerate(zip(items, samples, strict=True)):
        tokens = ids[item.row, item.columns[0] : item.columns[-1] + 2]
        alike = seen.setdefault((tokens.tobytes(), *sample), [])
        equal = (other for other in alike if all(map(torch.equal, item.inputs.values(), items[other].inputs.values())))
        identity = next(equal, number)
        if identity == number:
            alike.append(number)
        result[item.row, item.columns[0]] = identity
    return result
