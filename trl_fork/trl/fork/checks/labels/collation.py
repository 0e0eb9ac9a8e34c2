"""Run the trainer's collator, and cut its batch back into one sequence for each row."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...data.dataset import Row
from ...data.task import Task
from ...data.verdicts import VERDICT


class Sequence(NamedTuple):
    """
    A row as the model gets it.

    Args:
        ids, labels (`np.ndarray`):
            Its tokens and their labels, without the padding. The first label is -100, since nothing predicts it.
        trained_padding (`int`):
            How many of its padding positions have a label.
        problem (`str`, *optional*):
            Why its labels could not be matched with its tokens.
        has_pixels (`bool`):
            Whether its batch has any input that could hold images or videos.
    """

    ids: np.ndarray
    labels: np.ndarray
    trained_padding: int = 0
    problem: str | None = None
    has_pixels: bool = False


def sequence_of(ids: np.ndarray, labels: np.ndarray, mask: np.ndarray | None = None) -> Sequence:
    if len(labels) != len(ids):
        return Sequence(
            ids, np.full_like(ids, -100), problem=f"there are {len(labels):,} labels for {len(ids):,} tokens"
        )
    trained_padding = 0
    if mask is not None and not mask.all():
        trained_padding = int(np.count_nonzero(labels[~mask] != -100))
        ids, labels = ids[mask], labels[mask]
    labels[:1] = -100
    return Sequence(ids, labels, trained_padding)


def _split_batch(batch: Mapping[str, Any], task: Task) -> list[Sequence]:
    ids = np.asarray(batch["input_ids"])
    if task is not Task.SFT:  # a reward model reads every token
        scored = np.asarray(batch["attention_mask" if task is Task.REWARD else "completion_mask"])
        labels = np.where(scored != 0, ids, -100)
    elif "shift_labels" in batch:
        labels = np.roll(np.asarray(batch["shift_labels"]), 1, axis=1)
    else:
        labels = np.asarray(batch["labels"]).copy() if "labels" in batch else np.full_like(ids, -100)
    mask = np.asarray(batch["attention_mask"]) != 0 if "attention_mask" in batch else None
    if labels.shape != ids.shape:
        problem = f"the collator returns labels of shape {labels.shape} for input_ids of shape {ids.shape}"
        return [Sequence(row, np.full_like(row, -100), problem=problem) for row in ids]
    if mask is not None and mask.shape == ids.shape:
        return [sequence_of(*row) for row in zip(ids, labels, mask, strict=True)]
    if "position_ids" not in batch:
        return [sequence_of(*row) for row in zip(ids, labels, strict=True)]
    starts = np.flatnonzero(np.asarray(batch["position_ids"]).reshape(-1)[: ids.size] == 0)[1:]
    return [
        sequence_of(*row) for row in zip(np.split(ids.ravel(), starts), np.split(labels.ravel(), starts), strict=True)
    ]


def _in_row_order(sequences: list[Sequence], rows: list[Row]) -> list[Sequence]:
    """Undo the sorting that some collators do."""
    if not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return sequences
    waiting: dict[tuple[int, ...], list[Sequence]] = {}
    for sequence in sequences:
        waiting.setdefault(tuple(sequence.ids.tolist()), []).append(sequence)
    try:
        return [waiting[tuple(np.asarray(row["input_ids"]).tolist())].pop(0) for row in rows]
    except (KeyError, IndexError):  # it changes the tokens, so there is nothing to go by
        return sequences


def _with_arrays(row: Row) -> dict[str, Any]:
    """torch makes a tensor of an array several times faster than of a list."""
    return {**row, **{key: np.asarray(row[key]) for key in ("input_ids", "labels") if isinstance(row.get(key), list)}}


@dataclass
class Collator:
    """A trainer's collator, whether it `is_builtin` and so keeps no state, and the `columns` that it gets if not all."""

    task: Task
    function: Callable[[list[Any]], Mapping[str, Any]]
    is_builtin: bool
    columns: list[str] | None = None

    def sequences_of(self, batch: Mapping[str, Any], rows: list[Row]) -> list[Sequence]:
        has_pixels = any(word in key for key in batch for word in ("pixel", "image", "video", "patches", "embeds"))
        sequences = [sequence._replace(has_pixels=has_pixels) for sequence in _split_batch(batch, self.task)]
        if not self.is_builtin:
            return _in_row_order(sequences, rows) if len(sequences) == len(rows) else sequences
        if "attention_mask" in batch:
            return sequences
        # Without an attention mask, the padding of each row of the batch is a sequence of its own
        return [sequence for sequence in sequences if (sequence.labels != -100).any()]

    def __call__(self, rows: list[Row]) -> list[Sequence]:
        """Return all the sequences that the collator makes of `rows`, which are not modified."""
        rows = [
            {name: row[name] for name in self.columns or row if name in row and name != VERDICT}
            if isinstance(row, dict)
            else row
            for row in rows
        ]
        given = list(map(_with_arrays, rows)) if self.is_builtin else copy.deepcopy(rows)
        return self.sequences_of(self.function(given), rows)

    def by_row(self, sequences: list[Sequence], count: int) -> list[list[Sequence]] | None:
        """Give each of `count` rows its sequences, if they can be told apart."""
        return [sequences[row::count] for row in range(count)] if len(sequences) == count * self.task.answers else None

    def each(self, rows: list[Row]) -> list[list[Sequence]]:
        """Return each row's sequences: from one batch if the rows can be told apart in it, else one by one."""
        sequences = self(rows)
        if len(rows) == 1:
            return [sequences]
        return self.by_row(sequences, len(rows)) or [self([row]) for row in rows]
