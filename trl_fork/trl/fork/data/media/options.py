"""What images and videos cost: count their tokens, limit them, and keep the vision tower fixed."""

import copy
import functools
import math
import re
from typing import Any

from accelerate.logging import get_logger
from torch import nn
from transformers import PreTrainedModel, ProcessorMixin
from transformers.utils import is_vision_available


if is_vision_available():
    from PIL import Image


logger = get_logger(__name__)

_SMOLVLM_FRAMES = 64  # as in its published configs
_TRIAL_SIZES = ((224, 224), (224, 448), (448, 224))
_LONGEST_BLANK = 2048  # pixels on an edge


def _refuse_low(max_pixels: int, smallest: int) -> None:
    if max_pixels < smallest:
        raise ValueError(f"max_pixels={max_pixels} is too low: the model needs at least {smallest}.")


def _cap(processor: Any, max_pixels: int) -> None:
    """In the Qwen-VL family, both edges of `size` are numbers of pixels."""
    size = {key: value for key, value in dict(processor.size or {}).items() if value is not None}
    if not hasattr(processor, "merge_size") or set(size) != {"shortest_edge", "longest_edge"}:
        raise ValueError(
            f"`max_pixels` is not supported with {type(processor).__name__}, which sets the size of its images in "
            "another way. Unset it, and configure the processor that you pass as `processing_class`."
        )
    _refuse_low(max_pixels, (processor.patch_size * processor.merge_size) ** 2)
    size = {"shortest_edge": min(size["shortest_edge"], max_pixels), "longest_edge": max_pixels}
    for name, key in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if vars(processor).get(name) is not None:  # older configs have these too, and they win on loading
            setattr(processor, name, size[key])
    processor.size = type(processor.size)(**size)


def _cap_tiles(processor: Any, config: Any, max_pixels: int) -> None:
    """Idefics3 and SmolVLM scale every image to one edge, and cut it into square tiles. Below one, the tile shrinks."""
    token, whole = config.vision_config.patch_size * config.scale_factor, config.vision_config.image_size  # edges
    _refuse_low(max_pixels, token**2)
    images, edge = processor.image_processor, math.isqrt(max_pixels)
    tile = min(edge // token * token, whole)
    published = max(images.size["longest_edge"], 4 * whole)  # which an earlier stage may have lowered
    images.size = type(images.size)(longest_edge=min(published, edge // tile * tile))
    processor.image_seq_len = (tile // token) ** 2
    for part in filter(None, (images, getattr(processor, "video_processor", None))):
        part.max_image_size = {"longest_edge": tile}


def _cap_frames(video_processor: Any, max_pixels: int) -> None:
    if type(video_processor).__name__ == "Qwen2VLVideoProcessor":
        _cap(video_processor, max_pixels)
    elif hasattr(video_processor, "max_video_tokens"):
        # From Qwen3-VL on, `size` bounds the whole video. Its lower bound, times 1.05, is also the least cap on a frame.
        tokens = max_pixels // (video_processor.patch_size * video_processor.merge_size) ** 2
        if video_processor.cap_pixels_per_frame:
            tokens = min(tokens, video_processor.max_video_tokens)
        video_processor.cap_pixels_per_frame, video_processor.max_video_tokens = True, tokens
        size = {key: value for key, value in dict(video_processor.size).items() if value is not None}
        size["shortest_edge"] = min(size["shortest_edge"], int(max_pixels / 1.05))
        video_processor.size = type(video_processor.size)(**size)
    elif hasattr(video_processor, "merge_size"):
        logger.warning(f"{type(video_processor).__name__} has no cap for a frame, so `max_pixels` only caps images.")


def _set_rate(video_processor: Any, fps: float) -> None:
    video_processor.do_sample_frames, video_processor.fps = True, fps
    if type(video_processor).__name__ != "SmolVLMVideoProcessor":
        video_processor.num_frames = None  # it would win over the rate
        return
    # For SmolVLM it is the most frames to take, and `video_sampling` wins over both on loading
    video_processor.num_frames = video_processor.num_frames or _SMOLVLM_FRAMES
    if getattr(video_processor, "video_sampling", None):
        video_processor.video_sampling = video_processor.video_sampling | {"fps": fps}


def limit_media(processor: Any, config: Any, max_pixels: int | None, video_fps: float | None) -> None:
    """Write the limits into the processor, so that any collator obeys them and the checkpoint keeps them."""
    if max_pixels is None and video_fps is None:
        return
    if not isinstance(processor, ProcessorMixin):
        raise ValueError("`max_pixels` and `video_fps` need a vision-language model's processor. Unset them.")
    video_processor = getattr(processor, "video_processor", None)
    if max_pixels is not None and max_pixels <= 0:
        raise ValueError(f"`max_pixels` must be positive, got {max_pixels}.")
    if max_pixels is not None and hasattr(config, "scale_factor"):
        _cap_tiles(processor, config, max_pixels)
    elif max_pixels is not None:
        _cap(processor.image_processor, max_pixels)
        _cap_frames(video_processor, max_pixels)
    if video_fps is not None:
        if video_processor is None or video_fps <= 0:
            raise ValueError("`video_fps` must be positive, and needs a processor that takes videos.")
        _set_rate(video_processor, video_fps)


def vision_tower(model: nn.Module) -> Any:
    """The vision encoder, or `None`."""
    kind = type(getattr(model.config, "vision_config", None))
    return next(
        (module for module in model.modules() if hasattr(module, "config") and type(module.config) is kind), None
    )


def freeze_vision_tower(model: PreTrainedModel, peft_config: Any) -> Any:
    """Freeze the vision encoder, and return a copy of `peft_config` that puts no adapter in it."""
    if (tower := vision_tower(model)) is None:
        raise ValueError(f"`freeze_vision_tower=True`, but {type(model).__name__} has no vision tower. Unset it.")
    name = next(name for name, module in model.named_modules() if module is tower)
    # PEFT makes an adapter trainable again each time it switches between the policy and the reference
    if any(hasattr(module, "adapter_layer_names") for module in tower.modules()):
        raise ValueError(
            f"`freeze_vision_tower=True`, but the model has PEFT adapters in `{name}`. Leave it out of their "
            "`target_modules`, or pass the plain model with a `peft_config`."
        )
    tower.requires_grad_(False)
    if peft_config is None or not hasattr(peft_config, "exclude_modules"):
        return peft_config
    excluded = peft_config.exclude_modules or []
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(item)}" for item in sorted(excluded)]
    peft_config = copy.deepcopy(peft_config)
    peft_config.exclude_modules = "|".join([*patterns, rf"(.*\.)?{re.escape(name)}\..*"])
    return peft_config


class ImageLengths:
    """
    Gives the number of tokens that an image adds to its one placeholder.

    A processor's own formula often leaves out the tokens around and between the image's. So it is tried on three small
    images. Only if it is off by different amounts, or is missing, is each size measured, on a blank image of bounded
    size.
    """

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self._measured: dict[tuple[int, int], int] = {}
        self._tiled: dict[tuple[int, int], int] = {}

    def _measure(self, size: tuple[int, int]) -> int:
        scale = min(_LONGEST_BLANK / max(size), 1)
        size = (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1))
        if size not in self._measured:
            text = str(self.processor.image_token)
            images = [[Image.new("RGB", size)]]
            inputs = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
            self._measured[size] = inputs["input_ids"].size(1) - 1
        return self._measured[size]

    def _formula(self, size: tuple[int, int]) -> int:
        return self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]])["num_image_tokens"][0] - 1

    @functools.cached_property
    def _offsets(self) -> set[int]:
        """By how much the formula is off in the trials. Empty if there is none."""
        try:
            return {self._measure(size) - self._formula(size) for size in _TRIAL_SIZES}
        except (AttributeError, NotImplementedError, TypeError):
            return set()

    def _from_tiles(self, size: tuple[int, int]) -> int:
        _, rows, columns = self.processor.image_processor.get_number_of_image_patches(*size[::-1], {})
        if (rows, columns) not in self._tiled:
            text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            self._tiled[rows, columns] = len(self.processor.tokenizer.encode(text, add_special_tokens=False)) - 1
        return self._tiled[rows, columns]

    def __call__(self, size: tuple[int, int], room: int) -> int:
        """`size` is `(width, height)`. Where the result is well below `room`, it may be approximate."""
        processor: Any = self.processor
        if hasattr(processor, "fake_image_token") and hasattr(processor, "replace_image_token"):
            if hasattr(processor.image_processor, "max_image_size"):  # Idefics3 and SmolVLM
                return self._from_tiles(size)
        if not self._offsets:
            return self._measure(size)
        estimate = self._formula(size) + max(self._offsets)
        is_certain = len(self._offsets) == 1 or 2 * estimate < room
        return estimate if is_certain else self._measure(size)
