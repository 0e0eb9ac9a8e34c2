"""Choose the rows that a report reads."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from datasets import Dataset

from ...data.layouts.storage import Data, rows_of
from ...data.media.rows import MEDIA_COLUMNS, Row
from ...data.media.scanning import first_media_row


STREAM_ROWS = 10_000
IMAGE_ROWS = 200
_CHUNK = 256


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


class RowSelection:
    """The rows of one report with their places, in the user's order, and notes on what it covers."""

    def __init__(self, dataset: Data, max_rows: int | None) -> None:
        self.dataset, self.partial = dataset, False
        self.notes: list[str] = []
        self.indices = None
        if is_stream(dataset):
            self.total = max_rows or STREAM_ROWS
            return
        size = len(dataset)
        self.total = min(size, max_rows or (size if first_media_row(dataset) is None else IMAGE_ROWS))
        self.indices = np.linspace(0, size - 1, self.total).round().astype(int)
        if self.total < size:
            self._note_partial(f"the figures are of a sample of {self.total:,} of the {size:,} rows, evenly spaced.")

    def _note_partial(self, text: str) -> None:
        self.partial = True
        self.notes.append(f"Partial scan: {text} Set `check_labels_max_rows` to read more.")

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        rows = read(self.dataset, self.indices)
        yield from zip(range(self.total) if self.indices is None else self.indices.tolist(), rows, strict=False)
        if self.indices is None and any(True for _ in islice(rows, 1)):
            self._note_partial(f"only the first {self.total:,} rows of the stream were read.")
