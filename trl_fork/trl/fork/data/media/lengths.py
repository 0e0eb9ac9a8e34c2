"""Count the tokens that a processor makes of images, from their sizes alone."""

import functools
from typing import Any

from transformers import ProcessorMixin
from transformers.utils import is_vision_available


if is_vision_available():
    from PIL import Image

_TRIAL_SIZES = ((224, 224), (224, 448), (448, 224))
_LONGEST_BLANK = 2048  # pixels on an edge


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
