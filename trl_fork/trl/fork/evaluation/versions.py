"""Hashes of what a prediction depends on, by content, so that nothing stale is used again."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fsspec
import xxhash
from transformers.utils import cached_file

from ..adapters.loading import is_adapter_folder
from ..data.dataset import Row
from ..data.example import digest
from ..data.media.loading import location_of
from ..data.media.rows import has_media, media_sources


_OF_A_MODEL = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")


def _file_hash(source: str | Path) -> str | None:
    try:
        with fsspec.open(location_of(source), expand=False) as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:  # whatever reads it next names the row
        return None


def model_version(path: str, revision: str | None = None) -> str:
    """Of a model's files and, if it is an adapter, of its base's."""
    is_adapter = is_adapter_folder(path, revision)
    config = Path(cached_file(path, "adapter_config.json" if is_adapter else "config.json", revision=revision))
    hashes = [_file_hash(file) for file in sorted(config.parent.iterdir()) if file.suffix in _OF_A_MODEL]
    if is_adapter:
        settings = json.loads(config.read_bytes())
        hashes.append(model_version(settings["base_model_name_or_path"], settings.get("revision")))
    return digest(hashes).hex()


def media_version(rows: Iterable[Row]) -> str | None:
    """Of the images and videos that some rows name by a path or a URL."""
    sources = (source for row in rows if has_media(row) for source in media_sources(row))
    items = (item for source in sources for item in (source if isinstance(source, list) else [source]))
    places = (
        not item.get("bytes") and (item.get("path") or item.get("url")) if isinstance(item, dict) else item
        for item in items
    )
    named = dict.fromkeys(place for place in places if isinstance(place, str) and not place.startswith("data:"))
    return digest(list(map(_file_hash, named))).hex() if named else None


def function_version(function: Any) -> str | None:
    """Of the file that defines a user's function."""
    module = inspect.getmodule(function)
    if module is None or module.__name__.startswith("trl."):
        return None
    return _file_hash(inspect.getfile(module))
