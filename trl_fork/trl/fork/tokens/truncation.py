"""What `max_length` does to SFT's rows of tokens: where each is cut, and which are left with nothing to train."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset
from transformers import TrainingArguments

from ..data.layouts.storage import map_rows, tables
from ..data.media.rows import Row
from ..data.media.scanning import with_columns
from .verdicts import BAD, DROPPED, UNTRAINED, VERDICT, verdict_of


_TOKENS = ["input_ids", "labels"]


@dataclass(frozen=True)
class Truncation:
    """A row keeps `length` tokens of its start, or of its end. If none of those is trained, it `drops` the row."""

    length: int
    keeps_end: bool
    drops: bool

    @classmethod
    def of(cls, args: TrainingArguments, is_packed: bool) -> "Truncation | None":
        """Return `None` if no row is cut."""
        if args.max_length is None or (is_packed and args.packing_strategy != "bfd"):
            return None
        if args.truncation_mode not in ("keep_start", "keep_end") and not is_packed:  # the trainer refuses it
            return None
        return cls(args.max_length, args.truncation_mode == "keep_end" and not is_packed, drops=not is_packed)

    @property
    def kept(self) -> slice:
        return slice(-self.length, None) if self.keeps_end else slice(self.length)

    def cut(self, row: Row) -> Row:
        return {**row, **{name: row[name][self.kept] for name in _TOKENS}}

    def _drop(self, labels: Sequence[int] | np.ndarray | None) -> str | None:
        """Return the verdict of a row that is dropped, as it is stored."""
        trained = np.asarray([] if labels is None else labels) != -100
        if trained[self.kept].any():
            return None
        if not trained.any():
            return json.dumps(
                {UNTRAINED: "has no trained token, since every label is -100. Check its mask or labels."}
            )
        first, last = np.flatnonzero(trained)[[0, -1]]
        reason = (
            f"has its answer at tokens {first:,} to {last:,} of {len(trained):,}, so max_length={self.length} leaves "
            "none of it. Raise `max_length`, or shorten the row."
        )
        return json.dumps({DROPPED: reason})

    def _verdict(self, row: Row) -> dict[str, str | None]:
        drop = None if BAD in verdict_of(row) else self._drop(row["labels"])
        return {VERDICT: drop or row.get(VERDICT)}

    def judged(self, dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
        """Record in `VERDICT` which rows are dropped. A `Dataset` that loses none is returned as it is."""
        if isinstance(dataset, IterableDataset):
            return dataset.map(self._verdict)
        verdicts, has_drops = [], False
        for table in tables(dataset, ["labels", VERDICT]):
            before = table[VERDICT].to_pylist() if VERDICT in table.column_names else [None] * len(table)
            rows = zip(table["labels"].to_numpy(), before, strict=True)
            after = [self._verdict({"labels": labels, VERDICT: verdict})[VERDICT] for labels, verdict in rows]
            verdicts += after
            has_drops |= after != before
        if not has_drops:
            return dataset
        others = [name for name in dataset.column_names if name != VERDICT]
        return dataset.select_columns(others).add_column(VERDICT, verdicts)

    def _starts(self, table: pa.Table) -> pa.Table:
        return pa.table({name: pc.list_slice(table[name].combine_chunks(), 0, self.length) for name in _TOKENS})

    def cut_in_arrow(self, dataset: Dataset | IterableDataset) -> Dataset | None:
        """Cut the rows in a tenth of the trainer's time. Return `None` where that is left to the trainer."""
        if self.keeps_end or not isinstance(dataset, Dataset) or dataset.format["type"] is not None:
            return None
        tokens = dataset.select_columns(_TOKENS).with_format("arrow")
        cut = map_rows(tokens, self._starts, self, batched=True, desc="Truncating").with_format(None)
        rest = dataset.remove_columns(_TOKENS)
        return with_columns(rest, cut) if rest.column_names else cut
