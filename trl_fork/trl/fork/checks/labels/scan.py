"""Run a dataset through the collator, and add up the report."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import TrainingArguments

from ...common.findings import BAD, Findings
from ...common.origins import ORIGIN, Origin
from ...data.dataset import Data, Row, rows_of, undecoded
from ...data.media.rows import MEDIA_COLUMNS
from ...data.media.scanning import first_media_row
from ...data.verdicts import is_dropped, report
from ...tokens.pipeline import Mode, Prepared
from .collation import Collator, Sequence
from .report import LabelReport, Sample, percentiles, pieces_of
from .rules import RowRules


STREAM_ROWS = 10_000
IMAGE_ROWS = 200
_CHUNK = 256
SAMPLE = 512  # rows
Sequences = list[list[int]]  # those of one row
Item = TypeVar("Item")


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


def _shared(rows: list[Sequences], step_size: int) -> float:
    """The share of the positions that a sequence has in common with an earlier one of its step."""
    shared = 0
    for start in range(0, len(rows), step_size):
        sequences = sorted(chain.from_iterable(rows[start : start + step_size]))
        shared += sum(len(os.path.commonprefix(pair)) for pair in pairwise(sequences))
    return shared / max(sum(map(len, chain.from_iterable(rows))), 1)


def sharing_notes(rows: list[Sequences], args: TrainingArguments) -> list[str]:
    if not hasattr(args, "max_tokens_per_pass") or args.prefix_sharing or args.max_tokens_per_pass:
        return []
    step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    shuffled = _shared(random.Random(0).sample(rows, len(rows)), step_size)
    grouped = _shared(sorted(rows), step_size)
    if grouped <= 1 / 3:
        return []
    groups = grouped > shuffled + 0.1 or shuffled <= 1 / 3
    flags = "--max_tokens_per_pass auto" + (" --group_by_prefix" if groups else "")
    share = grouped if groups else shuffled
    return [
        f"In {len(rows):,} of the rows, {share:.0%} of a step's positions repeat a prefix. {flags} computes each once."
    ]


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Scan:
    """One pass over one dataset. It adds to `findings` what `rules` make of the collated rows, if there are any."""

    def __init__(self, prepared: Prepared, collator: Collator, rules: RowRules | None, findings: Findings) -> None:
        self.prepared, self.collator, self.rules, self.findings = prepared, collator, rules, findings
        self.lengths: Counter[int] = Counter()
        self.rows = self.tokens = self.trained_tokens = self.lost_tokens = 0
        self.samples: list[Sample] = []
        self.first_rows: list[Sequences] = []

    def _count(self, sequences: list[Sequence]) -> None:
        self.tokens += sum(len(sequence.ids) for sequence in sequences)
        self.trained_tokens += sum(int((item.labels != -100).sum()) + item.trained_padding for item in sequences)
        for sequence in () if self.samples else sequences:
            ids, tokenizer = sequence.ids.tolist(), self.prepared.encoder.renderer.tokenizer
            self.samples.append(Sample(ids, sequence.labels.tolist(), pieces_of(tokenizer, ids)))

    def _collate(self, rows: list[Any], origins: list[Origin]) -> list[list[Sequence]]:
        if not self.collator.is_builtin:
            rows = [{key: row[key] for key in row if key != ORIGIN} if isinstance(row, dict) else row for row in rows]
        try:
            return self.collator.each(rows) if rows else []
        except Exception as error:
            for row, origin in zip(rows, origins, strict=True) if len(rows) > 1 else ():
                self._collate([row], [origin])
            raise ValueError(f"{origins[0]}: the data collator fails on it: {error}") from error

    def _add(self, batch: list[tuple[int, Any]]) -> None:
        rows, origins, lost = [], [], []
        for place, row in batch:
            faults = report(row, self.findings) if isinstance(row, Mapping) else []
            cut = max((fault.lost for fault in faults), default=0)
            self.lost_tokens += cut
            if is_dropped(faults):
                self.lengths.update([cut] if cut else ())
            elif not any(fault.code in (BAD, "labels_misaligned") for fault in faults):
                rows.append(row)
                origins.append(Origin.of(row) or Origin(self.findings.name, place))
                lost.append(cut)
        self.rows += len(batch)
        for row, origin, cut, sequences in zip(rows, origins, lost, self._collate(rows, origins), strict=True):
            self.lengths[max((len(sequence.ids) for sequence in sequences), default=0) + cut] += 1
            for fault in self.rules.collated(row, sequences) if self.rules is not None and sequences else ():
                self.findings.add(fault, origin)
            if self.prepared.is_packed:
                continue
            self._count(sequences)
            if len(self.first_rows) < SAMPLE and not any(sequence.has_pixels for sequence in sequences):
                self.first_rows.append([sequence.ids[:8192].tolist() for sequence in sequences])

    def _count_packed(self, rows: RowSelection) -> None:
        """Take the totals and the sample from the packed rows, since packing moves and cuts the sequences."""
        rows.notes.append(
            "Packing is on: row numbers and lengths are those of your rows before packing, each checked on its own. "
            "The token counts and the sample come from the packed sequences."
        )
        budget = sum(length * count for length, count in self.lengths.items())
        for row in read(self.prepared.final):
            for sequence in self.collator([row]):
                self._count([sequence])
            if rows.partial and self.tokens >= budget:
                break

    def run(self, args: TrainingArguments, shows_progress: bool) -> LabelReport:
        """Read the whole dataset, or as much of it as `check_labels_max_rows` allows."""
        name, whole = self.findings.name, self.prepared.whole
        rows = RowSelection(undecoded(whole) if self.collator.is_builtin else whole, args.check_labels_max_rows)
        total = None if is_stream(whole) else rows.total
        progress = tqdm(iter(rows), f"Checking {name} labels", total, delay=2, disable=not shows_progress)
        # trl's own collators treat a row of tokens the same in any batch, and are quickest at about this size
        is_any_size = self.collator.is_builtin and self.prepared.mode is Mode.TOKENIZED
        size = args.per_device_train_batch_size if name == "train" else args.eval_batch_size
        for batch in batches(progress, 32 if is_any_size else size):
            self._add(batch)
        if self.prepared.is_packed and not self.findings.has("labels_misaligned"):
            self._count_packed(rows)
        if self.lost_tokens:
            share = self.lost_tokens / sum(length * count for length, count in self.lengths.items())
            rows.notes.append(f"`max_length` cuts off {share:.1%} of the tokens.")
        if name == "train":
            rows.notes += sharing_notes(self.first_rows, args)
        is_pair = self.collator.task.answers == 2
        return LabelReport(
            dataset=name,
            rows=self.rows,
            tokens=self.tokens,
            trained_tokens=self.trained_tokens,
            lengths=percentiles(self.lengths),
            max_length=args.max_length,
            findings=self.findings.items,
            partial=rows.partial,
            notes=rows.notes,
            sample=self.samples[0] if self.samples else None,
            rejected_sample=self.samples[1] if is_pair and self.samples[1:] else None,
            later_samples=[] if is_pair else self.samples[1:],
        )
