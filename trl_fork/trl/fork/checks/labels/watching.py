"""
The check that runs when no option asks for one. It only warns, and cannot change what is trained.

So it reads ahead only in a plain `Dataset`, and calls only trl's own collators. A stream, or a collator of the user's,
may keep state: those are watched as training uses them.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ...common.escaping import warn
from ...data.layouts.storage import is_readable
from ...data.media.rows import Row
from ...data.media.scanning import ROW_INDEX, undecoded
from ...tokens.prepared import Mode, Prepared
from .codes import CODES
from .collation import by_row, sequences_of
from .findings import Findings
from .scan import Scan, batches
from .sources import CheckedRow, read
from .subject import Subject


SAMPLE_ROWS = 512
_STREAM_ROWS = 64
_WATCHED_ROWS = 16
_SEARCHED_ROWS = 5000
_KEYS = ("input_ids", "chosen_ids", "messages", "prompt", "chosen")


class Watch:
    """Checks some rows of one dataset within `seconds`, and warns once of each finding."""

    def __init__(self, subject: Subject, name: str, prepared: Prepared, seconds: float, findings: Findings) -> None:
        self.subject, self.name, self.prepared, self.seconds = subject, name, prepared, seconds
        self.scan, self.findings = Scan(subject, name, prepared), findings
        is_screened = prepared.mode is not Mode.UNTOUCHED
        self.known_codes = ("rows_dropped", "identical_answers") if is_screened else ()  # screening warned of these
        self.watched: list[Row] = []

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except Exception as error:  # if the fault is real, training meets it too
            warn(f"The label check of the {self.name} dataset stopped early: {type(error).__name__}: {error}")
            self.seconds = 0
        self.seconds -= time.monotonic() - start

    @property
    def _is_active(self) -> bool:
        worker = torch.utils.data.get_worker_info()
        return self.seconds > 0 and (worker is None or worker.id == 0)

    def _number_of(self, row: Row) -> int | None:
        """Look for a row that the collator got, among the first of the dataset."""
        dataset = self.prepared.whole
        if ROW_INDEX in row or not (isinstance(dataset, Dataset) and is_readable(dataset)):
            return row.get(ROW_INDEX)
        key = next((key for key in _KEYS if key in row and key in dataset.column_names), None)
        if key is None:
            return None
        start = row[key].tolist() if hasattr(row[key], "tolist") else row[key]
        values = islice(dataset.select_columns(key).with_format(None), _SEARCHED_ROWS)
        return next((number for number, value in enumerate(values) if value[key][: len(start)] == start), None)

    def _warn(self, scan: Scan) -> None:
        for finding in scan.found():
            if finding.accepted or finding.code in self.known_codes or self.findings.has(finding.code, self.name):
                continue
            number = finding.rows[0] if scan is self.scan else self._number_of(self.watched[finding.rows[0]])
            row = "one of the first batches" if number is None else f"row {number}"
            self.findings.add(
                finding,
                f"{finding.code} in {finding.count:,} of {scan.lengths.total():,} checked rows of the {self.name} "
                f"dataset: {CODES[finding.code][1]} In {row}, {scan.causes[finding.code]} "
                "`check_labels()` shows more.",
            )

    def start(self) -> None:
        """Check a sample now, or have a stream's first rows checked when they are read."""
        dataset = self.prepared.whole
        if isinstance(dataset, IterableDataset):
            self.prepared.tap.listener = self._on_row
        if not isinstance(dataset, Dataset) or not is_readable(dataset):
            return
        if not self.subject.is_builtin and self.prepared.mode is not Mode.TOKENIZED:
            return
        count = min(len(dataset), self.subject.args.check_labels_max_rows or SAMPLE_ROWS)
        spaced = np.linspace(0, len(dataset) - 1, count).round().astype(int)
        # Several sweeps, so that the rows are spread over the dataset even if time runs out
        sweeps = [spaced[start :: max(count // 64, 1)] for start in range(max(count // 64, 1))]
        numbered = (
            pair for sweep in sweeps for pair in zip(sweep.tolist(), read(undecoded(dataset), sweep), strict=True)
        )
        chunks = batches(numbered, 1 if self.prepared.mode is Mode.BATCHWISE else 8)
        chunk: list[tuple[int, Row]] | None = []
        while self._is_active and chunk is not None:
            with self._timed():
                chunk = next(chunks, None)
                rows = [CheckedRow(number, row, self.prepared.final_row(row)) for number, row in chunk or ()]
                self.scan.add(rows, self.subject.is_builtin)
        self._warn(self.scan)
        self.seconds = max(self.seconds, 0.25)  # for the batches of the user's collator

    def _on_row(self, row: Row, number: int) -> None:
        if number != self.scan.lengths.total() or number >= _STREAM_ROWS or not self._is_active:
            return
        with self._timed():
            self.scan.add([CheckedRow(number, dict(row), self.prepared.final_row(row))], self.subject.is_builtin)
            # Given tokens may be blocks of documents, which takes a few rows to tell
            if self.prepared.is_own or number >= 7:
                self._warn(self.scan)

    def __call__(self, collate: Callable[[list[Row]], Any], rows: list[Row]) -> Any:
        """Call the loader's `collate`, and check its first batches."""
        if len(self.watched) >= _WATCHED_ROWS or not self._is_active:
            return collate(rows)
        before: list[Row] = []
        with self._timed():
            before = copy.deepcopy(rows)
        batch = collate(rows)
        with self._timed():
            if not self.watched:
                self.batch_scan = Scan(self.subject, self.name, self.prepared)
            each = by_row(sequences_of(batch, before, self.subject), len(before), self.subject)
            for row, sequences in zip(before, each or (), strict=False):
                self.batch_scan.inspect(CheckedRow(len(self.watched), row, row), sequences)
                self.watched.append(row)
            self.seconds *= each is not None
            is_single = len(self.watched) < 4 and not self.prepared.is_own and len(rows) == 1
            if not is_single:
                self._warn(self.batch_scan)
        return batch
