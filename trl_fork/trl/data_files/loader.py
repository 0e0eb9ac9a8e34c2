"""Check the whole of some data files, and hand their rows to `datasets`."""

import copy
import glob
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from datasets.table import MemoryMappedTable, table_cast

from .. import __version__
from ..escaping import warn
from ..rows import Reader, Task
from .batches import READERS, Batches
from .columns import Columns
from .schema import Shape, features_for, stored, widen
from .source import Source, format_of


def _paths(name: str | os.PathLike[str]) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))


def is_data_file(name: str) -> bool:
    """Whether `name` means a local file or a pattern for some, rather than a folder or a dataset on the Hub."""
    path = Path(name).expanduser()
    could_be_hub_id = len(path.parts) == 2 and not path.parent.is_dir()
    is_pattern = glob.has_magic(name) and not path.is_dir()
    return path.is_file() or is_pattern or (format_of(path) in READERS and not path.exists() and not could_be_hub_id)


def has_layout(name: str, task: str, encoding: str | None, names: Mapping[str, str | None] | None = None) -> bool:
    """Whether the first row of a file has columns that `task` trains on."""
    try:
        columns, sources = Columns(Reader(Task(task), names)), [Source(path, encoding) for path in _paths(name)]
        return columns.layout(next(READERS[format_of(sources[0].path)](sources[0], columns))[1]) is not None
    except (LookupError, StopIteration, ValueError):
        return False


def _stored(batch: dict[str, list[Any]], shapes: dict[str, Shape]) -> dict[str, list[Any]]:
    count = len(next(iter(batch.values())))
    absent = shapes.keys() - batch.keys()
    blanks: dict[str, Any] = {name: [{} if name == "chat_template_kwargs" else None] * count for name in absent}
    return {name: stored(shape, batch.get(name) or blanks[name]) for name, shape in shapes.items()}


def _widened(shapes: dict[str, Shape], batch: dict[str, list[Any]]) -> dict[str, Shape]:
    result = shapes | {name: widen(shapes.get(name), values) for name, values in batch.items()}
    return result | ({"chat_template_kwargs": datasets.Json} if "chat_template_kwargs" in result else {})


def _write(sources: list[Source], columns: Columns, shapes: dict[str, Shape], file: Any) -> dict[str, Shape]:
    """
    Check every row, and return the shapes that fit them all.

    The rows are written to `file`, if there is one, for as long as they fit `shapes` or else those of the first batch.
    """
    writer, written = None, None
    for batch in Batches(columns).read(sources):
        shapes = _widened(shapes, batch)
        if file is not None and written is None:
            written, schema = copy.deepcopy(shapes), features_for(shapes).arrow_schema
            writer = pa.ipc.new_stream(file, schema)
        if writer is not None and shapes == written:
            writer.write_table(table_cast(pa.table(_stored(batch, shapes)), schema))
    if writer is not None:
        writer.close()
    return shapes


def _cached(sources: list[Source], columns: Columns) -> Dataset:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trl_data_files")
    folder.mkdir(parents=True, exist_ok=True)
    digests = []
    for source in sources:
        with open(source.path, "rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    key = Hasher.hash(
        (digests, [(item.path.absolute(), item.encoding) for item in sources], columns.reader, __version__)
    )
    path = folder / key / "rows.arrow"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "rows.arrow")
        with open(partial, "wb") as file:
            shapes = _write(sources, columns, {}, None if path.exists() else file)
        if not path.exists():
            if pa.ipc.open_stream(partial).schema != features_for(shapes).arrow_schema:  # a later row did not fit
                with open(partial, "wb") as file:
                    _write(sources, columns, shapes, file)
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
    return Dataset(MemoryMappedTable.from_file(str(path)), split=datasets.Split.TRAIN, fingerprint=key)


def _generate(sources: tuple[Source, ...], columns: Columns, shapes: dict[str, Shape]) -> Iterator[dict[str, Any]]:
    for batch in Batches(columns).read(list(sources)):
        yield from (dict(zip(shapes, row, strict=True)) for row in zip(*_stored(batch, shapes).values(), strict=True))


def load_data_file(
    path: str | os.PathLike[str],
    task: str = "sft",
    streaming: bool = False,
    encoding: str | None = None,
    text_field: str = "text",
    columns: Mapping[str, str | None] | None = None,
) -> Dataset | IterableDataset:
    """
    Load JSONL, JSON, CSV, TSV, Parquet or XLSX files for training. Text comes back exactly as it was typed.

    Every row is checked first, also when streaming. Whatever had to be guessed or skipped is logged as a warning.

    Args:
        path (`str` or `os.PathLike`):
            A file, or a pattern such as `data/*.jsonl`, whose files are read in sorted order. A text format may be
            compressed with gzip. Relative image and video paths start at the file's folder.
        task (`str`, *optional*, defaults to `"sft"`):
            `"sft"`, `"dpo"`, `"reward"`, `"kto"` or `"ppo"`, which decides the layouts that the file may have.
        streaming (`bool`, *optional*, defaults to `False`):
            Whether to return an [`~datasets.IterableDataset`], which keeps no copy of the file in the cache.
        encoding (`str`, *optional*):
            The file's encoding. If `None`, it is detected.
        text_field (`str`, *optional*, defaults to `"text"`):
            The column of a language modeling dataset.
        columns (`dict[str, str | None]`, *optional*):
            The trainer's `dataset_columns`. The columns keep their names, so give it to the trainer too.

    Raises:
        [`DataFileError`]: With the file, the line, and what was expected there.
    """
    known, sources = (
        Columns(Reader(Task(task), columns, text_field)),
        [Source(item, encoding) for item in _paths(path)],
    )
    if not sources:
        raise Source(Path(path)).error(None, f"there is no such file (the working folder is {Path.cwd()}).")
    for source in sources:
        if format_of(source.path) not in READERS:
            raise source.error(None, "expected a .jsonl, .json, .csv, .tsv, .parquet or .xlsx file. Save it as one.")
    try:
        if not streaming:
            return _cached(sources, known)
        shapes = _write(sources, known, {}, None)
    finally:
        for note in (note for source in sources for note in source.notes):
            warn(note)
    # A tuple, since `datasets` would deal the items of a list out to the workers
    kwargs = {"sources": tuple(Source(item.path.absolute(), item.encoding) for item in sources)}
    kwargs |= {"columns": known, "shapes": shapes}  # type: ignore[dict-item]
    return IterableDataset.from_generator(_generate, features=features_for(shapes), gen_kwargs=kwargs)
