"""Faults in what a row says of its images, and in what the processor makes of them."""

import re
from collections.abc import Iterator
from typing import Any

from ...common.findings import Fault
from ...data.media.loading import image_size
from ...data.media.rows import IMAGE_FORMATS
from ...tokens.render import Encoded, Renderer


_TAGGED_IMAGE = re.compile(rf"<img>[^<>]+\.({'|'.join(IMAGE_FORMATS)})</img>", re.IGNORECASE)
_BOX = re.compile(r"""(?:bbox|point)_2d\W+(\d[\d.]*(?:,\s*\d[\d.]*)+)""")


def _boxes_outside(text: str, sizes: list[tuple[int, int]], images: Any) -> Iterator[Fault]:
    """Qwen2.5-VL counts in pixels of the resized image."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    limits = images.patch_size * images.merge_size, images.size["shortest_edge"], images.size["longest_edge"]
    resized = [smart_resize(height, width, *limits) for width, height in sizes]
    for box in _BOX.finditer(text):
        values = list(map(float, box[1].split(",")))
        if not any(max(values[::2]) <= width and max(values[1::2]) <= height for height, width in resized):
            height, width = resized[0]
            cause = f"it has [{box[1]}], but the model sees {width} × {height} pixels of its {sizes[0][0]} × {sizes[0][1]}."
            yield Fault("box_outside", f"{cause} Scale the boxes of all rows likewise.", box[0])


def media_faults(encoded: Encoded, renderer: Renderer) -> Iterator[Fault]:
    media, text, processor = encoded.example.media, encoded.sequences[0].text, renderer.processing_class
    if renderer.is_vlm and (tagged := _TAGGED_IMAGE.search(text)):
        yield Fault("content_lost", "an image in `<img>` tags is not read. Move it to `images`.", tagged[0])
    if renderer.beside_media and not media:
        tags = ["<image>", "<video>", *renderer.tokenizer.convert_ids_to_tokens(renderer.media_ids)]
        for tag in filter(text.__contains__, tags):
            yield Fault("media_missing", f"it mentions `{tag}`. Add the media if they are missing.", tag)
    if not media.images:
        return
    images = processor.image_processor
    if type(processor).__name__ == "Qwen2_5_VLProcessor" and "_2d" in text:
        yield from _boxes_outside(text, list(map(image_size, media.images)), images)
    if hasattr(images, "max_image_size") and images.do_image_splitting:  # Idefics3 and SmolVLM
        (width, height), tile = image_size(media.images[0]), images.max_image_size["longest_edge"]
        if max(width, height) <= tile < images.size["longest_edge"]:
            cause = f"its image of {width} × {height} is scaled to an edge of {images.size['longest_edge']:,}."
            yield Fault("image_enlarged", f"{cause} For one tile, set `max_pixels={tile**2}`, or less.")
