"""Find the files of a folder's split, as `datasets` would."""

from collections import Counter
from pathlib import Path

import datasets
from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns

from trl.scripts.utils import DatasetConfig

from ...common.escaping import warn
from ..media.rows import IMAGE_FORMATS
from .batches import READERS
from .records import DOCUMENTS
from .source import format_of


_KINDS = (
    dict.fromkeys(READERS, "rows") | dict.fromkeys(DOCUMENTS, "documents") | dict.fromkeys(IMAGE_FORMATS, "images")
)


def _splits(entry: DatasetConfig) -> DataFilesDict:
    folder = Path(entry.path).expanduser()
    card = folder / "README.md"
    if entry.name or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        options = {"name": entry.name, "data_dir": entry.data_dir, "data_files": entry.data_files}
        return datasets.load_dataset_builder(str(folder), **options).config.data_files
    base = str((folder / (entry.data_dir or "")).absolute())
    patterns = get_data_patterns(base) if entry.data_files is None else sanitize_patterns(entry.data_files)
    return DataFilesDict.from_patterns(patterns, base)


def files_in(entry: DatasetConfig) -> list[Path]:
    """
    Return the files with rows or, if there are none, the images or the documents.

    There are no files if `datasets` must read them, for their format or for a split such as `train[:10%]`.
    """
    if not entry.split.replace("_", "").isalnum():
        return []
    splits = _splits(entry)
    if entry.split not in splits:
        raise ValueError(f"The dataset {entry.path} has no split {entry.split!r}. It has {list(map(str, splits))}.")
    here = Path.cwd()
    paths = [path.relative_to(here) if path.is_relative_to(here) else path for path in map(Path, splits[entry.split])]
    if any(format_of(path) in ("arrow", "tar", "zip", "zst", "bz2", "xz") for path in paths):
        return []
    kinds = Counter(_KINDS[name] for name in map(format_of, paths) if name in _KINDS)
    kind = "rows" if "rows" in kinds else max(kinds, key=kinds.__getitem__, default="")
    if kind != "documents" and "documents" in kinds:
        warn(f"{entry.path} holds {kind}, so its {kinds['documents']:,} .txt and .md files are not read.")
    return sorted(path for path in paths if _KINDS.get(format_of(path)) == kind)


def has_only_train(name: str) -> bool:
    """Whether `name` is a folder whose files are not divided into splits."""
    return Path(name).expanduser().is_dir() and list(_splits(DatasetConfig(name))) == ["train"]
