"""Load the entries of a mixture, from local files or through `datasets`."""

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from ..data_files import DataFileError, is_data_file, load_data_file
from ..data_files.batches import chunks, typical
from ..data_files.columns import Columns
from ..data_files.loader import paths_of
from ..data_files.source import Source as File
from ..rows import Reader
from ..rows.reading.storage import Data
from ..rows.reading.transforms import transform_dataset
from ..scripts.utils import DatasetConfig


Transform = Callable[[dict[str, Any]], Any]


def layout_of(path: Path, columns: Columns, encoding: str | None) -> tuple[tuple[str, bool], ...]:
    """The columns that a file is trained on, and whether each holds text. There are none if it cannot be read."""
    try:
        _, row, _ = typical(next(chunks(File(path, encoding), columns)), columns)
    except (LookupError, StopIteration, ValueError):
        return ()
    is_text = {columns.name(key): not isinstance(value, list | dict) for key, value in row.items()}
    return tuple((name, is_text.get(name, True)) for name in columns.layout(row) or ())


@dataclass
class Entry(DatasetConfig):
    """
    An entry of `datasets`, whose `path` may also be a local file or a pattern.

    Args:
        dataset_columns, dataset_transform (*optional*):
            In place of the options of these names.
        max_rows (`int`, *optional*):
            The size of a seeded sample.
    """

    dataset_columns: Mapping[str, str | None] | None = None
    dataset_transform: Any = None
    max_rows: int | None = None


@dataclass
class Source:
    """The rows that are taken, how many it has in all unless it is a stream, and how many were bad."""

    name: str
    dataset: Data
    reader: Reader
    size: int | None
    skipped: int
    fraction: float | None


@dataclass
class Loading:
    """How every source is loaded, unless its entry says otherwise. Bad rows go into `skipped`, if that is given."""

    reader: Reader
    seed: int = 42
    streaming: bool = False
    encoding: str | None = None
    transform: Transform | None = None
    skipped: list[dict[str, Any]] | None = None

    def files(self, path: str | list[Path]) -> Data:
        reader = self.reader
        options = self.streaming, self.encoding, reader.text_field, reader.columns, self.transform, self.skipped
        return load_data_file(path, reader.task, *options)

    def _by_layout(self, pattern: str) -> list[Any]:
        paths, groups = paths_of(pattern), {}  # type: ignore[var-annotated]
        for path in paths if len(paths) > 1 else ():
            groups.setdefault(layout_of(path, Columns(self.reader, self.transform), self.encoding), []).append(path)
        return list(groups.values()) if len(groups) > 1 else [pattern]

    def _from_datasets(self, entry: Entry) -> Data:
        options = {name: getattr(entry, name) for name in ("name", "data_dir", "data_files", "split")}
        dataset = datasets.load_dataset(entry.path, streaming=self.streaming, **options)
        return transform_dataset(dataset, self.transform, entry.path) if self.transform else dataset

    def _sampled(self, dataset: Data, size: Any) -> Data:
        if type(size) is not int or size < 1:
            raise ValueError(f"`max_rows` must be a whole number from 1 up, not {size!r}.")
        if not isinstance(dataset, Dataset):
            return dataset.shuffle(seed=self.seed, buffer_size=10_000).take(size)
        return dataset.select(sorted(random.Random(self.seed).sample(range(len(dataset)), min(size, len(dataset)))))

    def _source(self, entry: Entry, paths: Any) -> Source:
        before = len(self.skipped or ())
        dataset = self._from_datasets(entry) if paths is None else self.files(paths)
        dataset = dataset if entry.columns is None else dataset.select_columns(entry.columns)
        size = len(dataset) if isinstance(dataset, Dataset) else None
        dataset = dataset if entry.max_rows is None else self._sampled(dataset, entry.max_rows)
        path = Path(paths[0] if isinstance(paths, list) else entry.path)
        stem = path.name.removesuffix(".gz").rpartition(".")[0] if paths else f"{path.name}_{entry.name or ''}"
        name = re.sub(r"\W+", "_", stem).strip("_") or path.absolute().parent.name
        return Source(name, dataset, self.reader, size, len(self.skipped or ()) - before, entry.fraction)

    def sources(self, entries: list[Entry]) -> list[Source]:
        """The files of a pattern are one source for each layout among them. One error names every file's bad rows."""
        result: dict[str, Source] = {}
        errors = []
        for entry in entries:
            reader = (
                self.reader if entry.dataset_columns is None else replace(self.reader, columns=entry.dataset_columns)
            )
            own = replace(self, reader=reader, transform=entry.dataset_transform or self.transform)
            for paths in own._by_layout(entry.path) if is_data_file(entry.path) else [None]:
                try:
                    source = own._source(entry, paths)
                except DataFileError as error:
                    errors.append(str(error))
                    continue
                source.name += f"_{len(result) + 1}" if source.name in result else ""
                result[source.name] = source
        if errors:
            raise DataFileError("\n".join(errors))
        return list(result.values())
