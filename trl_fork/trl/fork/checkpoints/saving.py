"""Put a model into a folder whole or not at all, and say which files are the model."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers.trainer
from huggingface_hub import HfApi

from ..common.isolation import swapped


CARD = "README.md"
_KEYS = ("config.json", "adapter_config.json")  # without which a folder does not load
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_ADAPTER = ("adapter_config.json", "adapter_model.*")
_PROCESSOR = (
    "tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json merges.txt "
    "chat_template.jinja chat_template.json *processor_config.json"
).split()
MODEL_FILES = (*_KEYS, *_WEIGHTS, *_ADAPTER, *_PROCESSOR, "generation_config.json", "training_args.bin")
_STAGE = ".saving"
_FULL = 64 * 2**20  # bytes that are free on a disk that counts as full


def files_of(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """torch reports a full disk as "unexpected pos", and safetensors in an error of its own."""
    try:
        yield
    except Exception as error:
        free = shutil.disk_usage(folder.parent).free
        says_full = any(sign in str(error) for sign in ("unexpected pos", "No space left", "quota", "too large"))
        if (free > _FULL and not says_full) or "the disk is full" in str(error):
            raise
        raise OSError(
            f"{folder} could not be written, since the disk is full or a quota is used up ({free / 2**20:,.0f} MiB were "
            "free). Make room, or set `save_total_limit`."
        ) from error


def _publish(stage: Path, folder: Path, clears: bool) -> list[str]:
    names = [path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file()]
    keys = [name for name in _KEYS if name in names]
    stale = MODEL_FILES if clears else _ADAPTER if "adapter_config.json" in names else _WEIGHTS
    for path in [*(folder / name for name in keys), *files_of(folder, stale)]:
        path.unlink(missing_ok=True)
    for name in sorted(names, key=keys.__contains__):
        if name != CARD or not (folder / CARD).exists():  # PEFT brings a blank card
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            shutil.move(stage / name, folder / name)
    return names


@contextmanager
def whole_model(folder: Path, clears: bool, names: list[str]) -> Iterator[Path]:
    """
    Yield a place to save a model. Once that is done, move the files into `folder`, the config last.

    Args:
        clears (`bool`):
            Whether all of an earlier model goes, and not only its weights.
        names (`list[str]`):
            Gets the names of the files.
    """
    stage = folder / _STAGE
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        with naming_a_full_disk(folder):
            yield stage
            names[:] = _publish(stage, folder, clears)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def uploading_only(output_dir: str, names: list[str]) -> AbstractContextManager[None]:
    """`Trainer` uploads all of its output folder, and has no setting for that. `names` may grow within the block."""

    def upload_folder(api: HfApi, **kwargs: Any) -> Any:
        if kwargs["folder_path"] == output_dir:
            files = [glob.escape(name) for name in names if name != "training_args.bin"]
            kwargs["allow_patterns"] = [*files, CARD, "*events.out.tfevents.*"]
        return api.upload_folder(**kwargs)

    def limited_api(make: Any = transformers.trainer.hf_api) -> Any:
        api = make()
        return SimpleNamespace(create_repo=api.create_repo, upload_folder=partial(upload_folder, api))

    return swapped(transformers.trainer, hf_api=limited_api)
