"""Read images from the forms in which datasets hold them."""

import base64
import functools
import io
import math
import os
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

import numpy as np
import xxhash
from transformers import image_transforms, image_utils
from transformers.utils import is_vision_available


if is_vision_available():
    from PIL import ExifTags, Image, ImageOps

_TIMEOUT = 30  # seconds for which a server may be silent


@dataclass(frozen=True)
class Resized:
    """An image with the size that its part of a message gives it, as Qwen-VL's tools read that. `step` is in pixels."""

    source: Any
    step: int
    max_pixels: float = math.inf
    min_pixels: int = 0
    resized_height: int | None = None
    resized_width: int | None = None

    def size(self, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        asked = self.resized_height or height, self.resized_width or width
        return smart_resize(*asked, self.step, max(self.min_pixels, self.step**2), self.max_pixels)[::-1]


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """The dataloader's workers inherit it, and it goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="trl-media-")


def _fetched(url: str) -> str:
    path = Path(_downloads().name, xxhash.xxh3_128_hexdigest(url.encode()))
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        with urlopen(
            Request(quote(url, string.punctuation), headers={"User-Agent": "trl"}), timeout=_TIMEOUT
        ) as response:
            partial.write_bytes(response.read())
        partial.replace(path)
    return str(path)


def location_of(source: Any) -> Any:
    """Reduce `source` to a path, a URL of `fsspec` or a file object, unless it is already decoded."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url") or ""
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, str) and source.startswith(("http://", "https://")) and "::" not in source:
        return _fetched(source)
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    return os.fspath(source).removeprefix("file://") if isinstance(source, str | os.PathLike) else source


@contextmanager
def naming_source(kind: str, source: Any) -> Iterator[None]:
    """Turn a decoder's failure into a `ValueError` that names the file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # decoders raise all sorts
        path = source.get("path") if isinstance(source, dict) else getattr(source, "filename", source)
        name = repr(os.fspath(path)[:300]) if isinstance(path, str | os.PathLike) else f"({type(source).__name__})"
        if isinstance(error, Image.DecompressionBombError):
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise ValueError(f"its {kind} {name} is over the limit of {limit:,} pixels. Scale it down.") from error
        raise ValueError(
            f"its {kind} {name} cannot be read ({type(error).__name__}: {str(error)[:300]}). Correct the path, replace "
            "the file, or remove the row."
        ) from error


def _open(location: Any) -> "Image.Image":
    if isinstance(location, str) and "://" in location:
        import datasets

        return datasets.Image().decode_example({"bytes": None, "path": location})
    return Image.open(location)


def _in_8_bits(image: "Image.Image") -> "Image.Image":
    """Processors convert to RGB, for which Pillow clips deeper values at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=float))
    low, high = min(values.min(), 0), max(values.max(), 2**16 - 1 if image.mode.startswith("I;16") else 1)
    return Image.fromarray(((values - low) * 255 / (high - low)).round().astype(np.uint8))


def load_image(source: Any) -> Any:
    """Decode a PIL image, an array, a path, a URL, a data URI, bytes or a `{"bytes", "path"}` dictionary."""
    if isinstance(source, Resized):
        image = image_transforms.to_pil_image(load_image(source.source))
        return image.resize(source.size(*image.size), Image.Resampling.BICUBIC)
    with naming_source("image", source):
        location = location_of(source)
        if isinstance(location, str | io.BytesIO):
            with _open(location) as image:
                return _in_8_bits(ImageOps.exif_transpose(image))
        if isinstance(location, Image.Image):
            location.load()
            return _in_8_bits(location)
        if not image_utils.is_valid_image(location):
            raise TypeError("this is not an image")
        return location


def image_size(source: Any) -> tuple[int, int]:
    """Return the `(width, height)` that `load_image` would give. Of a local file, only the header is read."""
    if isinstance(source, Resized):
        return source.size(*image_size(source.source))
    with naming_source("image", source):
        location = location_of(source)
        if isinstance(location, str | io.BytesIO):
            with _open(location) as image:
                # Without the first test, Pillow decodes a whole PNG in search of EXIF data
                turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                return (image.height, image.width) if turned else image.size
        if isinstance(location, Image.Image):
            return location.size
        height, width = image_utils.get_image_size(location)
        return width, height
