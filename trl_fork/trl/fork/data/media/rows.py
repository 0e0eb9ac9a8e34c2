"""Find a row's images and videos, and give each one a placeholder in the row's text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from ..dataset import Row
from .loading import Resized, load_image
from .video import Clip, load_video


MEDIA_COLUMNS = ("image", "images", "video", "videos")
CHAT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages")

IMAGE_FORMATS = ("png", "jpg", "jpeg", "webp", "bmp", "gif", "tif", "tiff")

_KINDS = ("image", "video")
_PART_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
_PART_KINDS |= {"audio": "audio", "audio_url": "audio", "input_audio": "audio"}
_SOURCE_KEYS = ("image", "video", "image_url", "video_url", "url", "path", "base64")
_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
_TIMING_KEYS = {"fps": "fps", "sample_fps": "fps", "video_start": "start", "video_end": "end"}

Decoded = tuple[list[Any], list[Any]]  # a row's images, and the frames and metadata of its videos


@dataclass
class MediaRow:
    """
    Text with one placeholder for each image and video, and where to read those from.

    Args:
        content (`str` or `list[dict]`):
            A plain string with the processor's placeholder tokens, or messages with bare `{"type": "image"}` and
            `{"type": "video"}` parts.
        images (`list`):
            Sources of the images, in the order of their placeholders. Nothing has been decoded.
        videos (`list`):
            Sources of the videos, likewise.
    """

    content: Any
    images: list[Any]
    videos: list[Any]

    def __bool__(self) -> bool:
        return bool(self.images or self.videos)

    def decode(self, processor: ProcessorMixin) -> Decoded:
        """Return the images, and a `(frames, metadata)` pair for each video."""
        if self.videos and getattr(processor, "video_processor", None) is None:
            raise ValueError(f"it has a video, but {type(processor).__name__} takes none. Pass frames as `images`.")
        images = list(map(load_image, self.images))
        return images, [load_video(item, processor.video_processor) for item in self.videos]


def looks_like_image(value: object) -> bool:
    """Whether a cell, under whatever name, holds an image or a list of them."""
    if isinstance(value, list):
        return bool(value) and all(map(looks_like_image, value))
    if isinstance(value, dict):
        is_stored = value.keys() == {"bytes", "path"}
        return is_stored and (looks_like_image(value["path"]) or (value["bytes"] and not value["path"]))
    if isinstance(value, str):
        is_name = len(value) < 2000 and "\n" not in value
        extension = value.partition("?")[0].rpartition(".")[2].lower() if is_name and "." in value else None
        return extension in IMAGE_FORMATS or value.startswith("data:image/")
    return hasattr(value, "getpixel")


def media_sources(row: Row) -> list[Any]:
    """The images and videos of a row in any layout, as they are given."""
    parts = [part for value in row.values() for part in _parts(value)]
    inside = [source for part in parts if (source := _source(part)) is not None]
    columns = [row[name] for name in MEDIA_COLUMNS if row.get(name)]
    named = [item for value in columns for item in (value if isinstance(value, list) else [value]) if item is not None]
    return named or inside or [value for value in row.values() if looks_like_image(value)]


def has_prefix_attention(processor: object) -> bool:
    """Whether the model reads all of the processor's `text` in both directions, so that no answer can be part of it."""
    return type(processor).__name__ == "PaliGemmaProcessor"


def processor_kwargs(decoded: list[Decoded]) -> dict[str, Any]:
    """Turn the results of `MediaRow.decode` for a batch into arguments for the processor."""
    kwargs: dict[str, Any] = {}
    if any(images for images, _ in decoded):
        kwargs["images"] = [images for images, _ in decoded]
    if videos := [video for _, videos in decoded for video in videos]:
        kwargs["videos"] = [frames for frames, _ in videos]
        kwargs |= {"video_metadata": [metadata for _, metadata in videos], "do_sample_frames": False}
    return kwargs


def _parts(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        return []
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    return [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]


def _media_parts(row: Row) -> list[dict[str, Any]]:
    chats = [row[column] for column in CHAT_COLUMNS if column in row]
    return [part for chat in chats for part in _parts(chat) if part.get("type") in _PART_KINDS]


def _column(row: Row, kind: str) -> list[Any]:
    one, many = row.get(kind), row.get(f"{kind}s")
    # A list in `video` holds the frames of one video
    from_one = one if isinstance(one, list) and (kind == "image" or not one) else [one]
    found = [
        [item for item in items if item is not None]
        for items in (from_one, many if isinstance(many, list | tuple) else [many])
    ]
    if all(found):
        raise ValueError(f"it has both `{kind}` and `{kind}s`. Keep one of the two columns.")
    return found[0] or found[1]


def has_media(row: Row) -> bool:
    """Whether the row has an image, a video or audio, or a part of a message that stands for one."""
    for value in (row[column] for column in MEDIA_COLUMNS if column in row):
        if any(item is not None for item in (value if isinstance(value, list | tuple) else [value])):
            return True
    return bool(_media_parts(row))


def _source(part: dict[str, Any]) -> Any:
    key = next((key for key in _SOURCE_KEYS if part.get(key) is not None), None)
    if key is None:
        return None
    if key == "base64":
        return f"data:;base64,{part[key]}"
    return part[key]["url"] if isinstance(part[key], dict) and "url" in part[key] else part[key]


def has_unlisted_media(row: Row) -> bool:
    """Whether the row has media other than the images of its `image` or `images` column."""
    return has_video(row) or any(part["type"] != "image" or _source(part) is not None for part in _media_parts(row))


def has_video(row: Row) -> bool:
    return bool(_column(row, "video")) or any(_PART_KINDS[part["type"]] == "video" for part in _media_parts(row))


def _take_source(part: dict[str, Any], given: list[Any]) -> Any:
    """Leave `part` as a bare placeholder, and return what it stands for."""
    source = part.pop("source") if "source" in part else given.pop(0)
    return part.pop("wrap")(source) if "wrap" in part else source


def _count_error(kind: str, placeholders: int, given: int) -> ValueError:
    return ValueError(
        f"it has {placeholders} {kind} placeholder(s) or `<{kind}>` tag(s) for {given} {kind}(s) in its `{kind}s` "
        f"column. Give one {kind} for each."
    )


def _split_tags(parts: list[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    result = []
    for part in parts:
        if part["type"] != "text" or f"<{kind}>" not in part["text"]:
            result.append(part)
            continue
        for piece in filter(None, re.split(f"(<{kind}>)", part["text"])):
            result.append({"type": kind} if piece == f"<{kind}>" else {"type": "text", "text": piece})
    return result


def _wrapper(kind: str, part: dict[str, Any], processor: Any) -> Callable[[Any], Any] | None:
    """What gives a source the timing or the size that its part asks for, if it asks."""
    if kind == "video":
        timing = {name: part[key] for key, name in _TIMING_KEYS.items() if part.get(key) is not None}
        return partial(Clip, **timing) if timing else None
    sizes, images = {key: part[key] for key in _SIZE_KEYS if part.get(key) is not None}, processor.image_processor
    if sizes and not hasattr(images, "merge_size"):
        raise ValueError(f"an image has its own {list(sizes)}, but this model scales all alike. Set `max_pixels`.")
    return partial(Resized, step=images.patch_size * images.merge_size, **sizes) if sizes else None


def _structured(message: dict[str, Any], processor: ProcessorMixin) -> dict[str, Any]:
    """Copy a message, with its content as parts and without the `None` values that Arrow fills structs with."""
    content = message.get("content")
    if content is None:
        return dict(message)
    parts = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        kind = _PART_KINDS.get(part["type"])
        if kind == "audio":
            raise ValueError("it has audio, which the default collator does not support. Pass a `data_collator`.")
        if kind is not None:
            part = {"type": kind, "source": _source(part), "wrap": _wrapper(kind, part, processor)}
        parts.append({key: value for key, value in part.items() if value is not None})
    return {**message, "content": parts}


def _split_messages(row: Row, original: list[dict[str, Any]], processor: ProcessorMixin) -> MediaRow:
    messages = [_structured(message, processor) for message in original]
    users = [index for index, message in enumerate(messages) if message["role"] == "user" and message.get("content")]
    sources = {}
    for kind in reversed(_KINDS):  # each goes to the front, so images end up before videos
        given = _column(row, kind)
        if given and not any(part["type"] == kind for part in _parts(messages)):
            for message in (item for item in messages if item["role"] != "assistant" and item.get("content")):
                message["content"] = _split_tags(message["content"], kind)
            if users and not any(part["type"] == kind for part in _parts(messages)):
                first = next((index for index in users if isinstance(original[index]["content"], str)), users[0])
                messages[first]["content"][:0] = [{"type": kind} for _ in given]
        parts = [part for part in _parts(messages) if part["type"] == kind]
        inside = [part.get("source") for part in parts]
        if all(isinstance(item, str) for item in given) and inside == given:  # the column only repeats them
            given = []
        if (bare := sum("source" not in part for part in parts)) != len(given):
            raise _count_error(kind, bare, len(given))
        sources[kind] = [_take_source(part, given) for part in parts]
    return MediaRow(messages, sources["image"], sources["video"])


def _split_text(row: Row, text: str, processor: ProcessorMixin) -> MediaRow:
    sources = {kind: _column(row, kind) for kind in _KINDS}
    for kind in reversed(_KINDS):
        token = getattr(processor, f"{kind}_token", None)
        if token is None or not sources[kind]:
            continue
        token = placeholder = str(token)
        if "<|vision_start|>" in processor.tokenizer.added_tokens_encoder:  # the Qwen-VL family
            placeholder = f"<|vision_start|>{token}<|vision_end|>"
        if token not in text:
            tag = f"<{kind}>"
            text = text.replace(tag, placeholder) if tag in text else placeholder * len(sources[kind]) + text
        if text.count(token) != len(sources[kind]):
            raise _count_error(kind, text.count(token), len(sources[kind]))
    return MediaRow(text, sources["image"], sources["video"])


def split_media(row: Row, column: str, processor: ProcessorMixin) -> MediaRow:
    """
    Gather the media that belong to `row[column]`, from the media columns and from inside the messages.

    Media from a column fill bare placeholder parts, or else `<image>` and `<video>` tags, or else go before the first
    user turn. In a row without media, a tag stays text. The row is not modified. The message of a `ValueError`
    continues the phrase "Row N of the dataset:".
    """
    if isinstance(row[column], str):
        return _split_text(row, row[column], processor)
    return _split_messages(row, row[column], processor)


@cache
def _prompt_marks(template: str) -> list[str]:
    """The words that a chat template writes between a question and its answer."""
    turn = {"role": "user", "content": [{"type": "text", "text": "zqzq"}]}
    (text,), _ = render_jinja_template([[turn]], chat_template=template, add_generation_prompt=True, eos_token="")
    return re.findall(r"<[^<>\s]+>|[^<>\s]*[:\]]", text.partition("zqzq")[2])


def lacks_template(prompt: str, processor: ProcessorMixin) -> bool:
    """Whether a plain prompt is a bare question to a chat model, rather than text that has been rendered for it."""
    if not prompt or not isinstance(processor.chat_template, str):
        return False
    marks = [*_prompt_marks(processor.chat_template), *processor.tokenizer.added_tokens_encoder]
    return not any(mark in prompt for mark in marks if mark not in ("<image>", "<video>") and mark.strip())
