"""Run the trainer's collator, and cut its batch back into one sequence for each row."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...data.media.rows import Row
from ...data.task import Task
from ...tokens.verdicts import VERDICT
from .subject import Subject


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


def _sequence(ids: np.ndarray, labels: np.ndarray, mask: np.ndarray | None = None) -> Sequence:
    trained_padding = 0
    if mask is not None and not mask.all():
        trained_padding = int(np.count_nonzero(labels[~mask] != -100))
        ids, labels = ids[mask], labels[mask]
    labels[:1] = -100
    return Sequence(ids, labels, trained_padding)


def _split_batch(batch: Mapping[str, Any], task: Task) -> list[Sequence]:
    ids = np.asarray(batch["input_ids"])
    if task is not Task.SFT:  # a reward model reads every token
        scored = np.asarray(batch["completion_mask" if task is Task.DPO else "attention_mask"])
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
        return [_sequence(*row) for row in zip(ids, labels, mask, strict=True)]
    if "position_ids" not in batch:
        return [_sequence(*row) for row in zip(ids, labels, strict=True)]
    starts = np.flatnonzero(np.asarray(batch["position_ids"]).reshape(-1)[: ids.size] == 0)[1:]
    return [
        _sequence(*row) for row in zip(np.split(ids.ravel(), starts), np.split(labels.ravel(), starts), strict=True)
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


def sequences_of(batch: Mapping[str, Any], rows: list[Row], subject: Subject) -> list[Sequence]:
    """Return all the sequences of the batch that the collator made of `rows`."""
    has_pixels = any(word in key for key in batch for word in ("pixel", "image", "video", "patches", "embeds"))
    sequences = [sequence._replace(has_pixels=has_pixels) for sequence in _split_batch(batch, subject.task)]
    if not subject.is_builtin:
        return _in_row_order(sequences, rows) if len(sequences) == len(rows) else sequences
    if "attention_mask" in batch:
        return sequences
    # Without an attention mask, the padding of each row of the batch is a sequence of its own
    lengths = iter([length for row in rows for length in row.get("seq_lengths", [len(row["input_ids"])])])
    result, length = [], next(lengths, None)
    for sequence in sequences:
        if len(sequence.ids) == length and (sequence.ids != subject.collator.pad_token_id).any():
            result.append(sequence)
            length = next(lengths, None)
    return result


def _with_arrays(row: Row) -> dict[str, Any]:
    """torch makes a tensor of an array several times faster than of a list."""
    return {**row, **{key: np.asarray(row[key]) for key in ("input_ids", "labels") if isinstance(row.get(key), list)}}


def _collated_columns(row: dict[str, Any], subject: Subject) -> dict[str, Any]:
    return {key: row[key] for key in subject.columns or row if key in row and key != VERDICT}


def collate(subject: Subject, rows: list[Row]) -> list[Sequence]:
    """Return all the sequences that the collator makes of `rows`, which are not modified."""
    rows = [_collated_columns(row, subject) if isinstance(row, dict) else row for row in rows]
    given = list(map(_with_arrays, rows)) if subject.is_builtin else copy.deepcopy(rows)
    return sequences_of(subject.collator(given), rows, subject)


def by_row(sequences: list[Sequence], count: int, subject: Subject) -> list[list[Sequence]] | None:
    """Give each of `count` rows its sequences, if they can be told apart."""
    if len(sequences) != count * len(subject.answers):
        return None
    return [sequences[row::count] for row in range(count)]


def collate_each(subject: Subject, rows: list[Row]) -> list[list[Sequence]]:
    """Return each row's sequences: from one batch if the rows can be told apart in it, else one by one."""
    if subject.trains_each_turn:
        return [collate(subject, [row]) for row in rows]
    sequences = collate(subject, rows)
    if (result := by_row(sequences, len(rows), subject)) is not None:
        return result
    if len(rows) > 1:
        return [collate_each(subject, [row])[0] for row in rows]
    empty = Sequence(np.zeros(0, int), np.zeros(0, int))
    ids, labels, padding, problems, pixels = zip(empty, *sequences, strict=True)
    joined = Sequence(np.concatenate(ids), np.concatenate(labels), sum(padding), problems[-1], pixels[-1])
    return [[joined] * len(subject.answers)]
