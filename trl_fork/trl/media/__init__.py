"""Images and videos in dataset rows: where they are, and how to read them without decoding more than is needed."""

from .loading import image_size, load_image
from .rows import MEDIA_COLUMNS, Decoded, MediaRow, Row, has_media, processor_kwargs, split_media
from .scanning import ROW_INDEX, first_media_row, naming_row, refuse_media, undecoded, with_row_index
from .video import load_video


__all__ = [
    "MEDIA_COLUMNS",
    "ROW_INDEX",
    "Decoded",
    "MediaRow",
    "Row",
    "first_media_row",
    "has_media",
    "image_size",
    "load_image",
    "load_video",
    "naming_row",
    "processor_kwargs",
    "refuse_media",
    "split_media",
    "undecoded",
    "with_row_index",
]
