"""Check the whole of some data files, and hand their rows to `datasets`."""

import copy
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset, IterableDataset
from datasets.table import MemoryMappedTable, table_cast
from filelock import FileLock

from ...common.findings import BAD, EFFECTS, MAX_BAD, Fault, Findings
from ...common.origins import ORIGIN, Origin
from ..dataset import Data, Row, rows_of, without
from ..layouts.reader import Reader
from ..task import Task
from .batches import READERS, Batches
from .columns import Columns
from .records import DOCUMENTS
from .schema import Shape, features_for, stored, widen
from .source import DataFile, format_of


def paths_of(name: str | os.PathLike[str]) -> list[Path]:
    path = Path(name).expanduser()
    return [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))


def existing(name: str | os.PathLike[str]) -> list[Path]:
    if not (paths := paths_of(name)):
        raise DataFile(Path(name)).error(None, f"there is no such file (the working folder is {Path.cwd()}).")
    return paths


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
    result = shapes | {name: widen(shapes.get(name), values) for name, values in batch.items() if name != ORIGIN}
    result[ORIGIN] = {"source": str, "index": int, "line": int}
    return result | ({"chat_template_kwargs": datasets.Json} if "chat_template_kwargs" in result else {})


@dataclass
class Files:
    """Some files of one layout, read as `batches` reads them."""

    sources: list[DataFile]
    batches: Batches

    def _anew(self) -> Iterator[dict[str, list[Any]]]:
        return Batches(self.batches.columns, keeps_given=self.batches.keeps_given).read(copy.deepcopy(self.sources))

    def _write(self, batches: Iterator[dict[str, list[Any]]], shapes: dict[str, Shape], file: IO[bytes]) -> None:
        """The rows are written for as long as they fit `shapes` or else the first batch's, and then all over again."""
        writer, written = None, None
        for batch in batches:
            shapes = _widened(shapes, batch)
            if written is None:
                written, schema = copy.deepcopy(shapes), features_for(shapes).arrow_schema
                writer = pa.ipc.new_stream(file, schema)
            if writer is not None and shapes == written:
                writer.write_table(table_cast(pa.table(_stored(batch, shapes)), schema))
        if writer is not None:
            writer.close()
        if writer is not None and shapes != written:
            file.seek(0)
            file.truncate()
            self._write(self._anew(), shapes, file)

    def _cached(self) -> Dataset:
        """The cache is keyed on the rows themselves. Until all are there, the file has no name, so a kill leaves nothing."""
        folder = Path(datasets.config.HF_DATASETS_CACHE, "trl_data_files")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            self._write(self.batches.read(self.sources), {}, file)
            if not file.tell():
                return Dataset.from_dict({})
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

    def _generate(self, shapes: dict[str, Shape]) -> Iterator[Row]:
        for batch in self._anew():
            yield from rows_of(_stored(batch | {ORIGIN: cast(pa.Array, batch[ORIGIN]).to_pylist()}, shapes))

    def _streamed(self) -> IterableDataset:
        shapes: dict[str, Shape] = {}
        for batch in self.batches.read(self.sources):
            shapes = _widened(shapes, batch)
        again = Files(self.sources, Batches(self.batches.columns, keeps_given=self.batches.keeps_given))
        return IterableDataset.from_generator(again._generate, features_for(shapes), {"shapes": shapes})

    @property
    def total(self) -> int:
        return sum(source.good + len(source.bad) for source in self.sources)

    def load(self, findings: Findings, streaming: bool) -> Data:
        """Return the rows that are sound as far as a file can tell, with their origins. The others go to `findings`."""
        for source in self.sources:
            if format_of(source.path) not in READERS:
                formats = ".jsonl, .json, .csv, .tsv, .parquet, .xlsx, .txt or .md"
                raise source.error(None, f"expected a {formats} file. Save it as one.")
        try:
            dataset = self._streamed() if streaming else self._cached()
        finally:
            for note in (note for source in self.sources for note in source.notes):
                findings.add(Fault("file_warning", note))
            findings.announce()
        for source in self.sources:
            for line in sorted(source.bad):
                findings.add(Fault(BAD, source.bad[line]), Origin(source.name, -1, line))
        if streaming or len(findings.bad) > MAX_BAD * self.total:
            findings.settle(self.total)
        return dataset


def load_data_file(
    path: str | os.PathLike[str],
    task: str = "sft",
    streaming: bool = False,
    encoding: str | None = None,
    text_field: str = "text",
    columns: Mapping[str, str | None] | None = None,
) -> Dataset | IterableDataset:
    """
    Load JSONL, JSON, CSV, TSV, Parquet or XLSX files, or documents (TXT, MD), for training. Text comes back as it was typed.

    Every row is checked first, also when streaming. Whatever had to be guessed is logged as a warning.

    Args:
        path (`str` or `os.PathLike`):
            A file, or a pattern such as `data/*.jsonl` for files of one layout, which are read in sorted order. A text
            format may be compressed with gzip. Relative image and video paths start at the file's folder.
        task (`str`, *optional*, defaults to `"sft"`):
            `"sft"`, `"dpo"`, `"reward"`, `"kto"`, `"grpo"` or `"ppo"`, which decides the layouts that the file may have.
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
    reader, findings = Reader(Task(task), columns, text_field), Findings()
    files = Files([DataFile(item, encoding) for item in existing(path)], Batches(Columns(reader)))
    dataset = files.load(findings, streaming)
    if all(format_of(source.path) in DOCUMENTS for source in files.sources):  # by their origins, they are never cut
        return reader.read(dataset, findings).dataset
    if streaming:
        findings.settle(files.total)
    else:
        reader.read(dataset, replace(findings, accepted=EFFECTS), files.total, is_quiet=True)
    return without(dataset, ORIGIN)
