"""Read a dataset through the trainer's collator, apply the rules, and add up the report."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..trainer.sft_trainer import DataCollatorForVisionLanguageModeling
from .codes import CODES
from .collation import Sequence, collate, collate_each
from .rendering import Sample, folded, pieces_of
from .report import Finding, LabelReport
from .sources import Preparation, Row, Rows, is_stream, read
from .text_rules import TextRules
from .token_rules import Fault, TokenRules


_EXCERPT = 12  # tokens on each side


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Scan:
    """One pass over one dataset. It holds a batch at a time, and the numbers of the faulty rows."""

    def __init__(self, trainer: Any, name: str, dataset: Any, preparation: Preparation | None) -> None:
        self.trainer, self.args, self.name = trainer, trainer.args, name
        self.dataset, self.preparation = dataset, preparation
        self.rows = Rows(dataset, preparation, self.args, self.args.check_labels_max_rows)
        self.batch_size = self.args.per_device_train_batch_size if name == "train" else self.args.eval_batch_size
        try:  # a collator may keep state, such as a random generator of its own
            is_ours = type(trainer.data_collator).__module__ == DataCollatorForVisionLanguageModeling.__module__
            shared = {
                id(item): item for item in (trainer, trainer.model, trainer.processing_class, trainer._tokenizer)
            }
            self.collator = trainer.data_collator if is_ours else copy.deepcopy(trainer.data_collator, shared)
        except (TypeError, RuntimeError):
            self.collator = trainer.data_collator
        trainer._set_signature_columns_if_needed()
        self.columns = trainer._signature_columns if self.args.remove_unused_columns else None
        self.is_vision = isinstance(self.collator, DataCollatorForVisionLanguageModeling)
        self.was_tokenized = preparation is None or "input_ids" in next(read(preparation.source, np.arange(1)))
        self.token_rules = TokenRules(trainer)
        self.text_rules = TextRules(trainer, renders=self.is_vision or not self.was_tokenized)

        self.findings: dict[str, Finding] = {}
        self.lengths: Counter[int] = Counter()
        self.stop_positions: set[int] = set()
        self.tokens = self.trained_tokens = self.kept = 0
        self.sample: Sample | None = None

    def _record(self, number: int, fault: Fault, ids: np.ndarray) -> None:
        if fault.code not in self.findings:
            position = fault.position % max(len(ids), 1)
            window = ids[max(position - _EXCERPT - _EXCERPT * (fault.position < 0), 0) : position + _EXCERPT]
            excerpt = fault.text or folded(pieces_of(self.trainer._tokenizer, window.tolist()))
            severity, effect = CODES[fault.code]
            message = f"{effect} In row {number}, {fault.cause}"
            accepted = fault.code in (self.args.accept_label_findings or ())
            self.findings[fault.code] = Finding(fault.code, severity, [], message, excerpt[:300], self.name, accepted)
        if self.findings[fault.code].rows[-1:] != [number]:
            self.findings[fault.code].rows.append(number)

    def _count(self, sequence: Sequence) -> None:
        self.tokens += len(sequence.ids)
        self.trained_tokens += int(np.count_nonzero(sequence.labels != -100) + sequence.trained_padding)
        if self.sample is None:
            ids = sequence.ids.tolist()
            self.sample = Sample(ids, sequence.labels.tolist(), pieces_of(self.trainer._tokenizer, ids))

    def _collate(self, rows: list[Row]) -> list[Sequence]:
        try:
            return collate_each(self.collator, [row.final for row in rows], self.columns) if rows else []
        except Exception as error:
            for row in rows if len(rows) > 1 else ():
                self._collate([row])
            numbers = f"row{'s' * (len(rows) > 1)} {', '.join(str(row.number) for row in rows)}"
            raise ValueError(f"The data collator fails on {numbers} of the {self.name} dataset: {error}") from error

    def _uncollated(self, row: Row) -> Fault | None:
        """The fault of a row that the collator never gets, or could not pad."""
        whole = row.whole
        if not isinstance(whole, Mapping) or "input_ids" not in whole or "labels" not in whole:
            return None
        if len(whole["labels"]) != len(whole["input_ids"]):
            counts = f"{len(whole['labels']):,} labels for {len(whole['input_ids']):,} tokens"
            return Fault(
                "labels_misaligned", f"there are {counts}. Give one label, and one mask value, for each token."
            )
        if row.final is not None:
            return None
        first = next((index for index, label in enumerate(whole["labels"]) if label != -100), None)
        if first is None:
            return Fault("no_trained_tokens", "every label is -100, so the row is dropped. Check its mask or labels.")
        return Fault(
            "rows_dropped",
            f"the answer starts at token {first:,}, so max_length={self.args.max_length} leaves none of it. Raise "
            "`max_length`, or shorten the prompts.",
            first,
        )

    def _whole_length(self, row: Row, sequence: Sequence) -> int:
        if self.preparation is not None and len(row.whole["input_ids"]) > len(row.final["input_ids"]):
            return len(row.whole["input_ids"])
        if self.is_vision and len(sequence.ids) == self.collator.max_length:
            uncut = dataclasses.replace(self.collator, max_length=None)
            return len(collate_each(uncut, [row.final], self.columns)[0].ids)
        return len(sequence.ids)

    def _inspect(self, row: Row, sequence: Sequence) -> None:
        whole, final = (item if isinstance(item, Mapping) else {} for item in (row.whole, row.final))
        length, kept = self._whole_length(row, sequence), len(sequence.ids)
        self.lengths[length] += 1
        self.kept += 1
        lost_end = length > kept and (self.args.truncation_mode == "keep_start" or self._is_packed)
        if length > kept:
            lost = "end" if lost_end else "start"
            if lost_end and not self.token_rules.ends_in_stop(sequence.ids.tolist()):
                lost += ", and with it the stop token"
            cause = f"max_length={self.args.max_length} keeps {kept:,} of {length:,} tokens, so it loses its {lost}."
            self._record(row.number, Fault("truncated", f"{cause} Raise `max_length`.", -lost_end), sequence.ids)
        if "attention_mask" in whole and "attention_mask" not in final:
            final = {**final, "attention_mask": whole["attention_mask"]}
        for fault in (*self.token_rules(whole, final, sequence, lost_end), *self.text_rules(whole, sequence.ids)):
            if fault.code == "no_trained_tokens" and length > kept:
                fault = fault._replace(cause=f"max_length={self.args.max_length} cuts off the whole answer. Raise it.")
            self._record(row.number, fault, sequence.ids)
            if fault.code == "eos_not_trained" and len(self.stop_positions) < 2 and sequence.labels[1:].min() >= 0:
                self.stop_positions.update(filter(None, [self.token_rules.last_stop(sequence)]))
        if not self._is_packed:
            self._count(sequence)

    @property
    def _is_packed(self) -> bool:
        return self.preparation is not None and self.preparation.packed

    def _count_packed(self) -> None:
        """Take the totals and the sample from the packed rows, since packing moves and cuts the sequences."""
        self.rows.notes.append(
            "Packing is on: row numbers and lengths are those of your rows before packing, each checked on its own. "
            "The token counts and the sample come from the packed sequences."
        )
        budget = sum(length * count for length, count in self.lengths.items())
        for batch in _batches(read(self.dataset), self.batch_size):
            for sequence in collate(self.collator, batch, self.columns):
                self._count(sequence)
            if self.rows.partial and self.tokens >= budget:
                break

    def run(self) -> LabelReport:
        hide = self.args.disable_tqdm or not self.trainer.is_world_process_zero()
        total = None if is_stream(self.dataset) else self.rows.total
        progress = tqdm(iter(self.rows), f"Checking {self.name} labels", total, delay=2, disable=hide, unit=" rows")
        for batch in _batches(progress, self.batch_size):
            usable = []
            for row in batch:
                if fault := self._uncollated(row):
                    self.lengths[len(row.whole["input_ids"])] += 1
                    for each in (fault, *self.text_rules(row.whole, row.whole["input_ids"])):
                        self._record(row.number, each, np.asarray(row.whole["input_ids"]))
                else:
                    usable.append(row)
            for row, sequence in zip(usable, self._collate(usable), strict=True):
                self._inspect(row, sequence)
        if self._is_packed and "labels_misaligned" not in self.findings:
            self._count_packed()
        return self._report()

    def _report(self) -> LabelReport:
        rows = self.lengths.total()
        # Equal blocks of concatenated documents have their stop tokens wherever the documents end
        if self.was_tokenized and len(self.lengths) == 1 and len(self.stop_positions) > 1:
            del self.findings["eos_not_trained"]
        if not self.kept and not {"no_trained_tokens", "labels_misaligned"} & self.findings.keys():
            dropped = self.findings.get("rows_dropped")
            cause = "as in every other, nothing is left. Raise `max_length`." if dropped else "there is none."
            self._record(0, Fault("no_trained_tokens", cause, text=dropped.excerpt if dropped else " "), np.zeros(0))
            self.findings["no_trained_tokens"].rows = list(dropped.rows) if dropped else []
        lengths = sorted(self.lengths)
        ranks = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if rows else {}
        return LabelReport(
            dataset=self.name,
            rows=rows,
            tokens=self.tokens,
            trained_tokens=self.trained_tokens,
            lengths={name: lengths[np.searchsorted(ranks, share * rows)] for name, share in shares.items()},
            max_length=self.args.max_length,
            findings=[self.findings[code] for code in CODES if code in self.findings],
            partial=self.rows.partial,
            notes=self.rows.notes,
            sample=self.sample,
        )
