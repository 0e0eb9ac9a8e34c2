"""Pair each row that the user passed with what preparation made of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ..media import MEDIA_COLUMNS, first_media_row, undecoded
from ..trainer.sft_config import SFTConfig


STREAM_ROWS = 10_000
IMAGE_ROWS = 200
_CHUNK = 256


@dataclass
class Preparation:
    """
    The stages of one dataset in `SFTTrainer._prepare_dataset`.

    Args:
        source:
            The dataset as it was passed.
        labelled:
            The same rows in the same order, tokenized and with labels, but not yet truncated.
        final:
            What is trained on: truncated, filtered, shuffled and packed.
        packed (`bool`):
            Whether `final` is packed.
    """

    source: Any
    labelled: Any
    final: Any
    packed: bool


class Row(NamedTuple):
    """`whole` is the row before truncation, and `final` what the collator gets, or `None` if the row is dropped."""

    number: int
    whole: Any
    final: Any


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset)


def read(dataset: Any, indices: np.ndarray | None = None) -> Iterator[Any]:
    if is_stream(dataset):
        yield from dataset
        return
    indices = np.arange(len(dataset)) if indices is None else indices
    for start in range(0, len(indices), _CHUNK):
        chunk = indices[start : start + _CHUNK].tolist()
        if not isinstance(dataset, Dataset):
            yield from (dataset[index] for index in chunk)
            continue
        columns = dataset[slice(chunk[0], chunk[-1] + 1) if (np.diff(chunk) == 1).all() else chunk]
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


class Rows:
    """The rows of one scan, in the user's order, and notes on what the scan covers."""

    def __init__(self, dataset: Any, preparation: Preparation | None, args: SFTConfig, max_rows: int | None) -> None:
        self.dataset, self.preparation, self.args = dataset, preparation, args
        self.notes: list[str] = []
        self.partial = False
        self.source = undecoded(dataset if preparation is None else preparation.labelled)
        self.indices = None
        if is_stream(self.source):
            self.total = max_rows or STREAM_ROWS
            return
        size = len(self.source)
        first = next(read(self.source, np.arange(min(size, 1))), None)
        has_images = isinstance(first, dict) and "input_ids" not in first and self._has_images(first)
        self.total = min(size, max_rows or (IMAGE_ROWS if has_images else size))
        self.indices = np.linspace(0, size - 1, self.total).round().astype(int)
        if self.total < size:
            self._note_partial(f"a sample of {self.total:,} of the {size:,} rows, evenly spaced, was read.")

    def _has_images(self, first: dict[str, Any]) -> bool:
        return any(column in first for column in MEDIA_COLUMNS) or first_media_row(self.source) is not None

    def _note_partial(self, text: str) -> None:
        self.partial = True
        self.notes.append(f"Partial scan: {text} Set `check_labels_max_rows` to read more.")

    def _truncated(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """What preparation does to one row, for when the result cannot be looked up."""
        assert self.preparation is not None
        limit, packed = self.args.max_length, self.preparation.packed
        if limit is None or (packed and self.args.packing_strategy != "bfd"):
            return row
        kept = slice(-limit, None) if self.args.truncation_mode == "keep_end" and not packed else slice(limit)
        row = row | {"input_ids": row["input_ids"][kept], "labels": row["labels"][kept]}
        return row if packed or any(label != -100 for label in row["labels"]) else None

    def _places(self) -> np.ndarray:
        """Where each row is in the final dataset, or -1 if it was dropped."""
        kept = np.arange(len(self.source))
        if len(self.dataset) != len(kept):
            rows = read(self.source.select_columns(["input_ids", "labels"]))
            kept = kept[np.fromiter((self._truncated(row) is not None for row in rows), bool)]
        if self.args.shuffle_dataset and len(kept):
            kept = np.array(Dataset.from_dict({"row": kept}).shuffle(seed=self.args.seed)[:]["row"])
        places = np.full(len(self.source), -1)
        places[kept] = np.arange(len(kept))
        return places

    def __iter__(self) -> Iterator[Row]:
        rows = read(self.source, self.indices)
        numbers = range(self.total) if self.indices is None else map(int, self.indices)
        numbered = zip(numbers, rows, strict=False)
        if self.preparation is None:
            yield from (Row(number, row, row) for number, row in numbered)
        elif self.preparation.packed or self.indices is None:
            yield from (Row(number, row, self._truncated(row)) for number, row in numbered)
        else:
            dataset, places = self.dataset, self._places()
            if self.args.remove_unused_columns:  # reading the text a second time would only cost time
                dataset = dataset.select_columns(["input_ids", "labels", *{"seq_lengths"} & {*dataset.column_names}])
            finals = read(dataset, places[self.indices][places[self.indices] >= 0])
            yield from (Row(number, row, next(finals) if places[number] >= 0 else None) for number, row in numbered)
        if self.indices is None and any(True for _ in islice(rows, 1)):
            self._note_partial(f"only the first {self.total:,} rows of the stream were read.")
