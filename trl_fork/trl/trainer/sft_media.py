"""Bring SFT rows into the one shape that the vision collator reads."""

from collections.abc import Mapping
from typing import Any

from transformers import ProcessorMixin

from ..media import ROW_INDEX, MediaRow, has_media, load_image, naming_row, split_media


def _embedded(media: MediaRow, images: list[Any]) -> list[dict[str, Any]]:
    """Put the media back into their placeholders, where `apply_chat_template` looks for them."""
    sources = {"image": iter(images), "video": iter(media.videos)}
    for message in media.content:
        for part in message.get("content") or []:
            if part["type"] in sources:
                part[part["type"]] = next(sources[part["type"]])
    return media.content


def with_images_column(row: Mapping[str, Any], processor: ProcessorMixin, text_field: str) -> dict[str, Any]:
    """Return a copy of `row` with its images decoded, wherever they were, and with EOS after a plain string."""
    column = next((name for name in ("messages", text_field, "prompt") if name in row), None)
    if column is None:
        return dict(row)
    with naming_row(row.get(ROW_INDEX)):
        media = split_media(row, column, processor)
        if has_media({"completion": row.get("completion")}):
            raise ValueError("its completion has an image or a video. Move it to the prompt, or use `messages`.")
        if media.videos and column != "messages":
            raise ValueError("it has a video, which the default collator reads only from `messages` rows.")
        images = [load_image(source) for source in media.images]
    result = {key: value for key, value in row.items() if key != "image"}
    if column == "messages":
        return result | {column: _embedded(media, images), "images": []}
    result |= {column: media.content, "images": images}
    last, eos = "completion" if column == "prompt" else column, processor.tokenizer.eos_token
    # A string that was rendered with a chat template may have a newline after its EOS
    if isinstance(result.get(last), str) and not result[last].rstrip().endswith(eos):
        result[last] += eos
    return result
