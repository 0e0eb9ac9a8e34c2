"""Load the entries of a mixture, from local files or through `datasets`, and take each one's sample."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets import Dataset, Value

from trl.scripts.utils import DatasetConfig

from ...common.findings import Findings
from ...common.origins import ORIGIN
from ..dataset import Data, Row, map_rows, quietly, rows_of, undecoded, with_columns
from ..files.batches import Batches, as_given, chunks, typical
from ..files.columns import Columns
from ..files.folders import files_in
from ..files.loader import Files, existing, is_data_file
from ..files.records import DOCUMENTS
from ..files.source import DataFile, format_of
from ..layouts.known import AS_GIVEN
from ..layouts.reader import Reader, Reading
from ..layouts.storage import restored
from ..layouts.transforms import Transform
from ..media.rows import IMAGE_FORMATS
from ..verdicts import mapped, sifted, with_origins
from .draw import Draw, Lots, chosen, sides_of_stream


@dataclass
class Entry(DatasetConfig):
    """
    An entry of `datasets`, whose `path` may also be a local file or a pattern.

    Args:
        dataset_columns, dataset_transform, max_rows (*optional*):
            In place of the options of these names.
    """

    dataset_columns: Mapping[str, str | None] | None = None
    dataset_transform: Any = None
    max_rows: int | None = None

    def files(self) -> list[Path]:
        """The local files that we read for it. There are none if `datasets` reads it."""
        if is_data_file(self.path):
            return existing(self.path)
        return files_in(self) if Path(self.path).expanduser().is_dir() else []


@dataclass
class Source:
    """
    The rows that are taken of one source, as they are read.

    Args:
        size (`int`, *optional*):
            The number of rows in all, unless it is a stream.
        sample (`np.ndarray`, *optional*):
            The lots that are taken, in the order of the draw, if there is one.
        held_out (`Data`, *optional*):
            Of a stream that cannot be ordered, the rows that are held out. `reading` has the others.
    """

    name: str
    reading: Reading
    findings: Findings
    lots: Lots
    size: int | None
    sample: np.ndarray | None = None
    held_out: Data | None = None
    fraction: float | None = None


def _given(features: Mapping[str, Any], row: Row) -> Row:
    return {AS_GIVEN: as_given({name: restored(value, features.get(name)) for name, value in row.items()})}


def _with_rows_as_given(dataset: Data) -> Data:
    rows, give = undecoded(dataset), partial(_given, dataset.features or {})
    if not isinstance(dataset, Dataset):
        return mapped(rows, give, {AS_GIVEN: Value("string")})
    with quietly():
        return with_columns(dataset, map_rows(rows, give, AS_GIVEN, remove_columns=rows.column_names))


@dataclass
class Loading:
    """
    How every source is loaded, unless its entry says otherwise.

    Args:
        findings (`Findings`):
            Each source gets a copy of its own.
        keeps_given (`bool`):
            Whether each row gets the column `AS_GIVEN`.
        converts (`bool`):
            Whether the rows are brought into trl's format, rather than left to the user's collator.
    """

    reader: Reader
    findings: Findings = field(default_factory=Findings)
    draw: Draw = Draw()
    streaming: bool = False
    encoding: str | None = None
    image_root: Path | None = None
    transform: Transform = Transform()
    keeps_given: bool = False
    converts: bool = True

    def for_entry(self, entry: Entry) -> "Loading":
        reader = self.reader if entry.dataset_columns is None else replace(self.reader, columns=entry.dataset_columns)
        transform = replace(self.transform, function=entry.dataset_transform or self.transform.function)
        draw = self.draw if entry.max_rows is None else replace(self.draw, max_rows=entry.max_rows)
        return replace(self, reader=reader, transform=transform, draw=draw)

    def _layout_of(self, path: Path) -> tuple[tuple[str, bool], ...]:
        """The columns that a file is trained on, and whether each holds text. There are none if it cannot be read."""
        columns = Columns(self.reader, self.transform)
        try:
            _, row = typical(next(chunks(DataFile(path, self.encoding), columns)), columns)
        except (LookupError, StopIteration, ValueError):
            return ()
        is_text = {columns.name(key): not isinstance(value, list | dict) for key, value in row.items()}
        return tuple((name, is_text.get(name, True)) for name in columns.layout(row) or ())

    def by_layout(self, paths: list[Path]) -> list[list[Path]]:
        groups: dict[object, list[Path]] = {}
        for path in paths:
            is_alike = len(paths) == 1 or format_of(path) in (*DOCUMENTS, *IMAGE_FORMATS)
            groups.setdefault(is_alike or self._layout_of(path), []).append(path)
        return list(groups.values())

    def _from_datasets(self, entry: Entry) -> Data:
        options = {name: getattr(entry, name) for name in ("name", "data_dir", "data_files", "split")}
        dataset = datasets.load_dataset(entry.path, streaming=self.streaming, **options)
        return with_origins(dataset, f"{entry.path} ({entry.split})")

    def fits(self, entry: Entry) -> bool:
        """Whether the first rows of an entry have a layout that the reader knows."""
        if paths := entry.files():
            return bool(self._layout_of(paths[0]))
        rows = self._from_datasets(entry).take(1)
        rows = self.transform.judged(rows) if self.transform else rows
        return Columns(self.reader).layout(next(iter(rows), {})) is not None

    def _read(self, dataset: Data, entry: Entry, findings: Findings, total: int | None) -> Reading:
        if entry.columns is not None:
            dataset = dataset.select_columns([*entry.columns, ORIGIN, *[AS_GIVEN] * self.keeps_given])
        if not self.converts:
            findings.settle(total or 0)
            return Reading(dataset.remove_columns(ORIGIN))
        return self.reader.read(dataset if isinstance(dataset, Dataset) else undecoded(dataset), findings, total)

    def source(self, entry: Entry, paths: list[Path], name: str) -> Source:
        """Load `paths`, which are of one layout, or else the entry through `datasets`."""
        findings = Findings(name, self.findings.accepted, self.findings.skips, self.findings.folder)
        lots = Lots(entry.path, self.draw, self.reader)
        total: int | None
        if paths:
            batches = Batches(Columns(self.reader, self.transform), lots.add if self.draw else None, self.keeps_given)
            files = Files([DataFile(path, self.encoding, self.image_root) for path in paths], batches)
            dataset, total = files.load(findings, self.streaming), files.total
        else:
            dataset = self._from_datasets(entry)
            total = len(dataset) if isinstance(dataset, Dataset) else None
            dataset = sifted(self.transform.judged(dataset), findings) if self.transform else dataset
            dataset = _with_rows_as_given(dataset) if self.keeps_given else dataset
            if total is None:
                train, test = sides_of_stream(dataset, lots)
                held_out = None if test is None else self._read(test, entry, findings, None).dataset
                return Source(name, self._read(train, entry, findings, None), findings, lots, None, None, held_out)
            for batch in undecoded(dataset).iter(256) if self.draw else ():
                for row in rows_of(batch):
                    lots.add(row)
        sample = lots.sample() if self.draw else None
        if sample is not None and len(sample) < len(lots.groups):
            dataset = chosen(dataset, lots, sample)
        return Source(name, self._read(dataset, entry, findings, total), findings, lots, total, sample)


def name_of(entry: Entry, paths: list[Path]) -> str:
    """What a source is called in a mixture's table and in its metrics."""
    path = Path(entry.path)
    if not paths or path.is_dir():
        stem = f"{path.name}_{entry.name or ''}"
    else:
        is_whole = len(paths) == len(entry.files())
        stem = (path if is_whole else paths[0]).name.removesuffix(".gz").rpartition(".")[0]
    return re.sub(r"\W+", "_", stem).strip("_") or path.absolute().parent.name
