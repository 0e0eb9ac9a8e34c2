"""Pair each row that the user passed with what the collator gets of it."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ...data.layouts.storage import Data, rows_of
from ...data.media.rows import MEDIA_COLUMNS, Row
from ...data.media.scanning import first_media_row, undecoded
from ...data.task import Task
from ...tokens.prepared import Prepared
from .subject import Subject


STREAM_ROWS = 10_000
IMAGE_ROWS = 200
_CHUNK = 256


class CheckedRow(NamedTuple):
    """`whole` is the row before truncation, and `final` what the collator gets: `None` if it is dropped."""

    number: int
    whole: Row
    final: Any  # a `Row`, or whatever else the user's own collator reads


def is_stream(dataset: Data) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset)


def read(dataset: Data, indices: np.ndarray | None = None) -> Iterator[Row]:
    if is_stream(dataset):
        yield from dataset
        return
    indices = np.arange(len(dataset)) if indices is None else indices
    size = _CHUNK if isinstance(dataset, Dataset) and not set(MEDIA_COLUMNS) & set(dataset.column_names) else 4
    for start in range(0, len(indices), size):
        chunk = indices[start : start + size].tolist()
        if not isinstance(dataset, Dataset):
            yield from (dataset[index] for index in chunk)
            continue
        columns = dataset[slice(chunk[0], chunk[-1] + 1) if (np.diff(chunk) == 1).all() else chunk]
        yield from rows_of(columns)


def whole_ids(row: object, task: Task) -> list[list[int]] | None:
    """The tokens of each of a row's sequences, if it has them."""
    if not isinstance(row, Mapping):
        return None
    if task is Task.SFT:
        return [row["input_ids"]] if "input_ids" in row else None
    if "chosen_ids" not in row:
        return None
    prompt = list(row["prompt_ids"]) if task is Task.DPO else []
    return [prompt + list(row[key]) for key in ("chosen_ids", "rejected_ids")]


class RowSelection:
    """The rows of one scan, in the user's order, and notes on what the scan covers."""

    def __init__(self, prepared: Prepared, subject: Subject, max_rows: int | None) -> None:
        self.prepared, self.subject = prepared, subject
        self.notes: list[str] = []
        self.partial = False
        self.source = undecoded(prepared.whole) if subject.is_builtin else prepared.whole
        self.indices = None
        if is_stream(self.source):
            self.total = max_rows or STREAM_ROWS
            return
        size = len(self.source)
        self.total = min(size, max_rows or (IMAGE_ROWS if self._has_images() else size))
        self.indices = np.linspace(0, size - 1, self.total).round().astype(int)
        if self.total < size:
            self._note_partial(f"a sample of {self.total:,} of the {size:,} rows, evenly spaced, was read.")

    def _has_images(self) -> bool:
        first = next(read(undecoded(self.source), np.arange(min(len(self.source), 1))), None)
        if not isinstance(first, dict) or whole_ids(first, self.subject.task) is not None:
            return False
        return any(column in first for column in MEDIA_COLUMNS) or first_media_row(self.source) is not None

    def _note_partial(self, text: str) -> None:
        self.partial = True
        self.notes.append(f"Partial scan: {text} Set `check_labels_max_rows` to read more.")

    def __iter__(self) -> Iterator[CheckedRow]:
        rows = read(self.source, self.indices)
        numbers = range(self.total) if self.indices is None else map(int, self.indices)
        for number, row in zip(numbers, rows, strict=False):
            yield CheckedRow(number, row, self.prepared.final_row(row))
        if self.indices is None and any(True for _ in islice(rows, 1)):
            self._note_partial(f"only the first {self.total:,} rows of the stream were read.")
