"""Tell an adapter's folder from a model's, and keep the two from being mixed."""

import os
from typing import Any

from transformers.utils import cached_file


_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments that say where a file comes from."""
    return {name: kwargs[name] for name in ("revision", "token", "cache_dir") if kwargs.get(name) is not None}


def has_file(folder: str, name: str, revision: str | None = None, **options: Any) -> bool:
    """Whether a local folder, or a repository on the Hub, has a file."""
    if os.path.isdir(folder):
        return os.path.isfile(os.path.join(folder, name))
    try:
        return cached_file(folder, name, revision=revision, **options) is not None
    except (OSError, ValueError):
        return False


def is_adapter_folder(folder: str, revision: str | None = None, **options: Any) -> bool:
    """Raise a `ValueError` if it holds a whole model too."""
    if not has_file(folder, "adapter_config.json", revision, **options):
        return False
    if has_file(folder, "config.json", revision, **options):
        for name in (name for name in _WEIGHTS if has_file(folder, name, revision, **options)):
            raise ValueError(
                f"{folder} holds both a model ({name}) and an adapter (adapter_config.json), so it is not clear which "
                "is meant. Move one of the two to a folder of its own."
            )
    return True
