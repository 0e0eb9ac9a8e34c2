"""Read images and videos from the forms in which datasets hold them."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from transformers import image_utils, video_utils
from transformers.utils import is_av_available, is_vision_available


if is_vision_available():
    from PIL import ExifTags, Image, ImageOps


def _location(source: Any) -> Any:
    """Reduce `source` to a path, a URL or a file object, unless it is already decoded."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url") or ""
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    return os.fspath(source).removeprefix("file://") if isinstance(source, str | os.PathLike) else source


def _is_remote(location: Any) -> bool:
    return isinstance(location, str) and "://" in location


@contextmanager
def _naming(kind: str, source: Any) -> Iterator[None]:
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # decoders raise all sorts
        path = source.get("path") if isinstance(source, dict) else getattr(source, "filename", source)
        name = repr(os.fspath(path)[:300]) if isinstance(path, str | os.PathLike) else f"({type(source).__name__})"
        raise ValueError(
            f"its {kind} {name} cannot be read ({type(error).__name__}: {str(error)[:300]}). Correct the path, replace "
            "the file, or remove the row."
        ) from error


def _open(location: Any) -> "Image.Image":
    if _is_remote(location):
        if location.startswith(("http://", "https://")) and "::" not in location:
            return image_utils.load_image(location)
        import datasets

        return datasets.Image().decode_example({"bytes": None, "path": location})
    return Image.open(location)


def load_image(source: Any) -> Any:
    """Decode a PIL image, an array, a path, a URL, a data URI, bytes or a `{"bytes", "path"}` dictionary."""
    with _naming("image", source):
        location = _location(source)
        if isinstance(location, str | io.BytesIO):
            with _open(location) as image:
                return ImageOps.exif_transpose(image)
        if isinstance(location, Image.Image):
            location.load()
        elif not image_utils.is_valid_image(location):
            raise TypeError("this is not an image")
        return location


def image_size(source: Any) -> tuple[int, int]:
    """Return the `(width, height)` that `load_image` would give. Of a local file, only the header is read."""
    with _naming("image", source):
        location = _location(source)
        if isinstance(location, str | io.BytesIO):
            with _open(location) as image:
                # Without the first test, Pillow decodes a whole PNG in search of EXIF data
                turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                return (image.height, image.width) if turned else image.size
        if isinstance(location, Image.Image):
            return location.size
        height, width = image_utils.get_image_size(location)
        return width, height


def _read_video_file(source: Any, video_processor: Any) -> tuple[np.ndarray, video_utils.VideoMetadata]:
    if not is_av_available():
        raise ImportError("Reading a video file needs PyAV. Run `pip install av`, or give the video as its frames.")
    import av

    def sample(metadata: video_utils.VideoMetadata, **kwargs: Any) -> list[int]:
        if not metadata.total_num_frames:  # WebM and Matroska do not store it
            with av.open(_location(source)) as container:
                metadata.total_num_frames = sum(packet.size > 0 for packet in container.demux(video=0))
        if video_processor.do_sample_frames:
            return [int(index) for index in video_processor.sample_frames(metadata)]
        return list(range(metadata.total_num_frames))

    return video_utils.read_video_pyav(_location(source), sample)


def load_video(source: Any, video_processor: Any) -> tuple[Any, video_utils.VideoMetadata]:
    """Decode a video. A file is sampled as `video_processor` samples it; given frames are all kept."""
    if isinstance(source, list | tuple):
        frames = [load_image(frame) for frame in source]
        arrays = [np.asarray(frame.convert("RGB") if isinstance(frame, Image.Image) else frame) for frame in frames]
        if len({array.shape for array in arrays}) != 1:
            raise ValueError("its video has no frames, or frames of different sizes. Give them one size.")
        source = np.stack(arrays)
    if hasattr(source, "shape"):
        return source, video_utils.make_batched_metadata([source], None)[0]
    with _naming("video", source):
        return _read_video_file(source, video_processor)
