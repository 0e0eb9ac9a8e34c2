"""Load the entries of a mixture, from local files or through `datasets`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from trl.scripts.utils import DatasetConfig

from ..bad_rows import BadRows
from ..files.batches import chunks, typical
from ..files.columns import Columns
from ..files.documents import FORMATS
from ..files.loader import is_data_file, load_data_file, paths_of
from ..files.source import DataFile, DataFileError, format_of
from ..layouts.reader import Reader
from ..layouts.storage import Data
from ..layouts.transforms import transform_dataset
from ..media.rows import Row
from ..media.scanning import undecoded
from ..task import Task
from .additions import Addition, with_references
from .sampling import sampled, with_strata


Transform = Callable[[dict[str, Any]], Any]


def layout_of(path: Path, columns: Columns, encoding: str | None) -> tuple[tuple[str, bool], ...]:
    """The columns that a file is trained on, and whether each holds text. There are none if it cannot be read."""
    try:
        _, row, _ = typical(next(chunks(DataFile(path, encoding), columns)), columns)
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
            The size of a seeded sample, in place of the option of this name.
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
    """
    How every source is loaded, unless its entry says otherwise.

    A file's bad rows go into `skipped`, if that is given, and any other source's to `bad_rows`.
    Each of `additions` gives the rows a column.
    """

    reader: Reader
    seed: int = 42
    streaming: bool = False
    encoding: str | None = None
    transform: Transform | None = None
    skipped: list[dict[str, Any]] | None = None
    bad_rows: BadRows = BadRows()
    max_rows: int | None = None
    skip_rows: int | None = None
    stratify_by: str | None = None
    additions: Sequence[Addition] = ()

    def _files(self, path: str | list[Path]) -> Data:
        # An answer that is to be scored against is checked, and kept as typed, like one that is trained on
        reader = self.reader.for_task(Task.SFT) if with_references in self.additions else self.reader
        options = self.streaming, self.encoding, reader.text_field, reader.columns, self.transform, self.skipped
        return load_data_file(path, reader.task, *options)

    def _by_layout(self, pattern: str) -> list[Any]:
        paths, groups = paths_of(pattern), {}  # type: ignore[var-annotated]
        for path in paths if len(paths) > 1 else ():
            is_document = format_of(path) in FORMATS
            layout = is_document or layout_of(path, Columns(self.reader, self.transform), self.encoding)
            groups.setdefault(layout, []).append(path)
        return list(groups.values()) if len(groups) > 1 else [pattern]

    def _from_datasets(self, entry: Entry) -> Data:
        options = {name: getattr(entry, name) for name in ("name", "data_dir", "data_files", "split")}
        dataset = datasets.load_dataset(entry.path, streaming=self.streaming, **options)
        dataset = transform_dataset(dataset, self.transform, entry.path) if self.transform else dataset
        return self._readable_rows(dataset, f"{entry.path} ({entry.split})") if self.bad_rows.skips else dataset

    def _readable_rows(self, dataset: Data, name: str) -> Data:
        read, causes = self.reader.row_reader(dataset, name), {}

        def is_readable(row: Row, index: int) -> bool:
            try:
                read(row, index)
                return True
            except ValueError as error:
                causes[index] = str(error)
            if not isinstance(dataset, Dataset):
                self.bad_rows.in_stream(causes, index, name)
            return False

        if not isinstance(dataset, Dataset):
            return undecoded(dataset).filter(is_readable, with_indices=True)
        kept = [index for index, row in enumerate(undecoded(dataset)) if is_readable(row, index)]
        self.bad_rows(causes, len(dataset), name)
        return dataset.select(kept)

    def fits(self, entry: Entry) -> bool:
        """Whether the first rows of an entry have a layout that the reader knows."""
        columns = Columns(self.reader, self.transform)
        if is_data_file(entry.path):
            return any(layout_of(path, columns, self.encoding) for path in paths_of(entry.path)[:1])
        dataset = replace(self, transform=None)._from_datasets(entry).take(1)
        dataset = transform_dataset(dataset, self.transform, entry.path) if self.transform else dataset
        return columns.layout(next(iter(dataset), {})) is not None

    def _with_additions(self, dataset: Data) -> Data:
        for addition in self.additions:
            dataset = addition(dataset, self.reader)
        return dataset

    def whole(self, entry: Entry) -> Data:
        """Load all the rows of an entry, as an eval set is."""
        return self._with_additions(
            self._files(entry.path) if is_data_file(entry.path) else self._from_datasets(entry)
        )

    def _source(self, entry: Entry, paths: Any) -> Source:
        before = len(self.skipped or ())
        dataset = self._from_datasets(entry) if paths is None else self._files(paths)
        dataset = dataset if entry.columns is None else dataset.select_columns(entry.columns)
        size = len(dataset) if isinstance(dataset, Dataset) else None
        if self.stratify_by is not None:
            dataset = with_strata(dataset, self.stratify_by, entry.path)
        max_rows = self.max_rows if entry.max_rows is None else entry.max_rows
        dataset = self._with_additions(sampled(dataset, max_rows, self.skip_rows, self.seed, entry.path))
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
