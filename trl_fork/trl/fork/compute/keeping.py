"""Keep on the host what a frozen part of a model gave, so that it runs once for each input."""

import functools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ..common.isolation import swapped
from ..data.media.options import vision_tower
from .sharing.media import MEDIA_MODELS, tensor_digest
from .sharing.trial import autocast_dtype


_SHARE = 0.25  # of the host's free memory
_STAYING = 0.75  # of that. The rest holds the latest results, so that the passes of one step still share them.
_IMAGES_AT_ONCE = 8


class Kept(dict[object, Any]):
    """Results by key, within `room` bytes. The first stay, since an epoch would push the oldest out before their turn."""

    def __init__(self) -> None:
        self.room = _SHARE * psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.size = 0
        self.passing: deque[tuple[object, int]] = deque()

    def add(self, key: object, result: Any) -> None:
        size = sum(tensor.nbytes for tensor in tree_leaves(result))
        self[key] = tree_map(lambda tensor: tensor.to("cpu", copy=True), result)
        self.size += size
        if self.size > _STAYING * self.room:
            self.passing.append((key, size))
        while self.size > self.room:
            key, size = self.passing.popleft()
            self.pop(key, None)
            self.size -= size


def _may_vary(module: nn.Module) -> bool:
    """Whether it has an adapter, which may be switched, or drops anything out."""
    rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
    return hasattr(module, "adapter_layer_names") or any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)


class _KeptTower:
    """Stands in for a tower's `forward`. Its inputs and outputs list the images along their first axis."""

    def __init__(self, tower: Any, kept: Kept) -> None:
        self.tower, self.kept, self.eager = tower, kept, tower.forward
        self.weights = list(tower.parameters())
        self.version = functools.lru_cache(1)(self._version)

    def _version(self, changes: int) -> tuple[object, ...]:
        """`changes` counts the weights' changes in place, so that they are hashed anew after a checkpoint is loaded."""
        settings = self.tower.config.to_json_string(), self.tower.config._attn_implementation
        return *settings, tensor_digest(self.tower.state_dict().values())

    def _run(self, images: list[dict[str, Tensor]], options: dict[str, Any]) -> list[dict[str, Any]]:
        inputs = {name: torch.cat([image[name] for image in images]) for name in images[0]}
        output = self.eager(inputs.pop("pixel_values"), **inputs, **options)
        self.kept[type(self.tower)] = type(output)
        fields = dict(output)
        if "grid_thw" in inputs:  # Qwen-VL reads only the merged patches
            del fields["last_hidden_state"]
        sizes = [len(image["pixel_values"]) for image in images]

        def part(number: int, value: Tensor) -> Tensor:
            return value.split([size * len(value) // sum(sizes) for size in sizes])[number]

        return [tree_map(functools.partial(part, number), fields) for number in range(len(images))]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        options = {name: value for name, value in kwargs.items() if name not in inputs}
        inputs |= dict(zip(["pixel_values"], args, strict=False))
        is_known = len(args) <= 1 and inputs.keys() <= {"pixel_values", "patch_attention_mask", "grid_thw"}
        wants_more = options.get("output_hidden_states") or options.get("output_attentions")
        if not is_known or wants_more or any(item.requires_grad for item in (*self.weights, *inputs.values())):
            return self.eager(*args, **kwargs)

        parts = {name: value.split(1) for name, value in inputs.items()}
        if "grid_thw" in inputs:
            parts["pixel_values"] = inputs["pixel_values"].split(inputs["grid_thw"].prod(1).tolist())
        images = [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]
        device = inputs["pixel_values"].device
        version = self.version(sum(weight._version for weight in self.weights)), autocast_dtype(device)
        keys = [(version, tensor_digest(image.values())) for image in images]

        outputs = {key: self.kept[key] for key in keys if key in self.kept}
        new = list({key: image for key, image in zip(keys, images, strict=True) if key not in outputs}.items())
        for start in range(0, len(new), _IMAGES_AT_ONCE):
            some = dict(new[start : start + _IMAGES_AT_ONCE])
            with torch.no_grad():
                outputs |= zip(some, self._run(list(some.values()), options), strict=True)
            for key in some:
                self.kept.add(key, outputs[key])
        joined = tree_map(lambda *values: torch.cat([value.to(device) for value in values]), *map(outputs.get, keys))
        return self.kept[type(self.tower)](**joined)


@contextmanager
def keeping_images(model: nn.Module, kept: Kept) -> Iterator[None]:
    """Have a model's vision tower use `kept` for as long as it is frozen. Its weights must be whole."""
    tower = (
        vision_tower(model) if getattr(getattr(model, "config", None), "model_type", None) in MEDIA_MODELS else None
    )
    if tower is None or isinstance(tower.forward, _KeptTower) or any(map(_may_vary, tower.modules())):
        yield
        return
    with swapped(tower, forward=_KeptTower(tower, kept)):
        yield
