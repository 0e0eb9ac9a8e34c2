"""A row's images and videos, and a hash that tells which of them are the same."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor

from ...data.media.ownership import Item
from ...tokens.collate import joined


MEDIA_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3", "smolvlm")
TWO_WAY_MODELS = ("gemma3",)  # the tokens of an image see each other


class CannotPack(Exception):
    """Packing this batch would change its result."""


def tensor_digest(tensors: Iterable[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.intdigest()


@dataclass(eq=False)
class Pixels:
    """An image, a video or all of a row's images: the column of its first placeholder, and its part of each input."""

    column: int
    parts: dict[str, Tensor]

    @classmethod
    def of(cls, item: Item, inputs: Mapping[str, Any]) -> "Pixels":
        parts = {name: torch.as_tensor(inputs[name])[part] for name, part in item.parts.items()}
        return cls(int(item.columns[0]), parts)

    @cached_property
    def digest(self) -> int:
        return tensor_digest(self.parts.values())


def media_inputs(media: Iterable[Pixels], device: torch.device) -> dict[str, Tensor]:
    """Join them on the device, which spares the host a copy."""
    parts: dict[str, list[Tensor]] = {}
    for pixels in media:
        for name, part in pixels.parts.items():
            parts.setdefault(name, []).append(part.to(device, non_blocking=True))
    return {name: joined(values) for name, values in parts.items()}
