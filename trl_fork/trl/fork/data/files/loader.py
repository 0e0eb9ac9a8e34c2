"""Check the whole of some data files, and hand their rows to `datasets`."""

import copy
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset, IterableDataset
from datasets.table import MemoryMappedTable, table_cast
from filelock import FileLock

from ...common.escaping import warn
from ..layouts.reader import Reader
from ..layouts.storage import note_warnings
from ..task import Task
from .batches import READERS, Batches
from .columns import Columns
from .schema import Shape, features_for, stored, widen
from .source import DataFile, DataFileError, format_of


def paths_of(name: str | os.PathLike[str]) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))


def is_data_file(name: str) -> bool:
    """Whether `name` means a local file or a pattern for some, rather than a folder or a dataset on the Hub."""
    path = Path(name).expanduser()
    could_be_hub_id = len(path.parts) == 2 and not path.parent.is_dir()
    is_pattern = glob.has_magic(name) and not path.is_dir()
    return path.is_file() or is_pattern or (format_of(path) in READERS and not path.exists() and not could_be_hub_id)


def _stored(batch: dict[str, list[Any]], shapes: dict[str, Shape]) -> dict[str, list[Any]]:
    count = len(next(iter(batch.values())))
    absent = shapes.keys() - batch.keys()
    blanks: dict[str, Any] = {name: [{} if name == "chat_template_kwargs" else None] * count for name in absent}
    return {name: stored(shape, batch.get(name) or blanks[name]) for name, shape in shapes.items()}


def _widened(shapes: dict[str, Shape], batch: dict[str, list[Any]]) -> dict[str, Shape]:
    result = shapes | {name: widen(shapes.get(name), values) for name, values in batch.items()}
    return result | ({"chat_template_kwargs": datasets.Json} if "chat_template_kwargs" in result else {})


def _write(
    sources: list[DataFile], columns: Columns, shapes: dict[str, Shape], file: Any, skips: bool
) -> dict[str, Shape]:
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
    if refused := [source for source in sources if source.is_hopeless or (source.bad and not skips)]:
        raise DataFileError("\n".join(source.bad_rows() for source in refused))
    if writer is not None:
        writer.close()
    if writer is not None and shapes != written:  # a later row did not fit
        file.seek(0)
        file.truncate()
        _write(sources, columns, shapes, file, skips)
    return shapes


def _cached(sources: list[DataFile], columns: Columns, skips: bool) -> Dataset:
    """The cache is keyed on the rows themselves. Until all are there, the file has no name, so a kill leaves nothing."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trl_data_files")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        _write(sources, columns, {}, file, skips)
        file.seek(0)
        key = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        path = folder / key / "rows.arrow"
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != file.tell():
                file.seek(0)
                with open(path, "wb") as copied:
                    shutil.copyfileobj(file, copied)
    return Dataset(MemoryMappedTable.from_file(str(path)), split=datasets.Split.TRAIN, fingerprint=key)


def _generate(sources: tuple[DataFile, ...], columns: Columns, shapes: dict[str, Shape]) -> Iterator[dict[str, Any]]:
    for batch in Batches(columns).read(copy.deepcopy(list(sources))):
        yield from (dict(zip(shapes, row, strict=True)) for row in zip(*_stored(batch, shapes).values(), strict=True))


def _streamed(sources: list[DataFile], columns: Columns, skips: bool) -> IterableDataset:
    shapes = _write(sources, columns, {}, None, skips)
    # A tuple, since `datasets` would deal the items of a list out to the workers
    files = tuple(DataFile(item.path.absolute(), item.encoding) for item in sources)
    kwargs = {"sources": files, "columns": columns, "shapes": shapes}
    return IterableDataset.from_generator(_generate, features=features_for(shapes), gen_kwargs=kwargs)


def load_data_file(
    path: str | os.PathLike[str] | list[Path],
    task: str = "sft",
    streaming: bool = False,
    encoding: str | None = None,
    text_field: str = "text",
    columns: Mapping[str, str | None] | None = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
    skipped: list[dict[str, Any]] | None = None,
) -> Dataset | IterableDataset:
    """
    Load JSONL, JSON, CSV, TSV, Parquet or XLSX files, or documents (TXT, MD), for training. Text comes back exactly as it was typed.

    Every row is checked first, also when streaming. Whatever had to be guessed or skipped is logged as a warning.

    Args:
        path (`str`, `os.PathLike` or `list[Path]`):
            Files of one layout, or a pattern such as `data/*.jsonl`, whose files are read in sorted order. A text format may be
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
        transform (`Callable`, *optional*):
            Maps a row to one of a known layout, or to `None` to leave it out.
        skipped (`list`, *optional*):
            If given, bad rows are left out, and the `file`, `line` and `cause` of each is appended to it.

    Raises:
        [`DataFileError`]: With the file, the line, and what was expected there.
    """
    known = Columns(Reader(Task(task), columns, text_field), transform)
    sources = [DataFile(item, encoding) for item in (path if isinstance(path, list) else paths_of(path))]
    if not sources:
        raise DataFile(Path(str(path))).error(None, f"there is no such file (the working folder is {Path.cwd()}).")
    for source in sources:
        if format_of(source.path) not in READERS:
            raise source.error(
                None, "expected a .jsonl, .json, .csv, .tsv, .parquet, .xlsx, .txt or .md file. Save it as one."
            )
    try:
        dataset = (_streamed if streaming else _cached)(sources, known, skipped is not None)
    finally:
        notes = [note for source in sources for note in source.notes]
        for note in notes:
            warn(note)
    note_warnings(dataset, notes)
    if skipped is not None:
        for source in sources:
            skipped += [
                {"file": str(source.path), "line": line, "cause": source.bad[line]} for line in sorted(source.bad)
            ]
    return dataset
