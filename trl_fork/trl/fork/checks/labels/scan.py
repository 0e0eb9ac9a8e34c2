"""Apply the rules to rows as the collator makes them, and add up the report."""

import copy
import random
from collections import Counter, abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from ...data.layouts.known import READ_FROM
from ...data.task import Task
from ...tokens.prepared import Mode, Prepared
from ...tokens.verdicts import BAD, DROPS, VERDICT, Verdict, verdict_of
from .classes import ClassColumns
from .codes import CODES, Fault
from .collation import Sequence, collate, collate_each
from .conservation import Ids
from .reading import VERDICT_CODES, reading_findings
from .rendering import Sample, folded, pieces_of
from .report import Finding, LabelReport
from .savings import SAMPLE, Sequences, sharing_notes
from .sources import CheckedRow, RowSelection, is_stream, read, whole_ids
from .subject import Subject
from .text_rules import TextRules
from .token_rules import TokenRules
from .turn_rules import TurnRules


Item = TypeVar("Item")

_EXCERPT = 12  # tokens on each side
_COUNTED_ROWS = 500  # about how many the share of the other turns is measured on
_LOST = " Of the checked tokens, the share that is cut off is"
_FOR_DOCUMENTS = "To train whole documents, set `packing=True` and `packing_strategy='bfd_split'`."


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _with_share(message: str, share: float) -> str:
    """Append the share of lost tokens to a message, in place of any share that it has already."""
    return f"{message.partition(_LOST)[0]}{_LOST} {share:.1%}."


class Scan:
    """One pass over one dataset. It holds a batch at a time, and the numbers of the faulty rows."""

    def __init__(self, subject: Subject, name: str, prepared: Prepared) -> None:
        self.subject, self.args, self.name, self.prepared = subject, subject.args, name, prepared
        self.batch_size = self.args.per_device_train_batch_size if name == "train" else self.args.eval_batch_size
        self.token_rules = TokenRules(subject)
        self.text_rules = TextRules(subject, prepared.is_own)
        self.turn_rules = TurnRules(subject, prepared.layout is not None and prepared.layout.prompt == "conversations")
        text_field = self.text_rules.text_field
        self.classes = ClassColumns(text_field, (self.args.dataset_columns or {}).get(text_field) or text_field)

        self.verdicts: dict[int, Verdict] = {}
        self.findings: dict[str, Finding] = {}
        self.causes: dict[str, str] = {}
        self.lengths: Counter[int] = Counter()
        self.stop_positions: set[int] = set()
        self.tokens = self.trained_tokens = self.lost_tokens = self.kept = 0
        self.samples: list[Sample] = []
        self.first_rows: list[Sequences] = []
        self.counted_share, self.rng = 0.0, random.Random(0)

    def _record(self, number: int, fault: Fault, ids: Ids) -> None:
        if fault.code not in self.findings:
            position = fault.position % max(len(ids), 1)
            window = ids[max(position - _EXCERPT - _EXCERPT * (fault.position < 0), 0) : position + _EXCERPT]
            excerpt = fault.text or folded(pieces_of(self.subject.tokenizer, np.asarray(window).tolist()))
            self.findings[fault.code] = Finding.of(fault._replace(text=excerpt), number, self.name, self.args)
            self.causes[fault.code] = fault.cause
        if self.findings[fault.code].rows[-1:] != [number]:
            self.findings[fault.code].rows.append(number)

    def _count(self, sequence: Sequence) -> None:
        self.tokens += len(sequence.ids)
        self.trained_tokens += int(np.count_nonzero(sequence.labels != -100) + sequence.trained_padding)
        if len(self.samples) < len(self.subject.answers) or (self.subject.trains_each_turn and self.kept == 1):
            ids = sequence.ids.tolist()
            self.samples.append(Sample(ids, sequence.labels.tolist(), pieces_of(self.subject.tokenizer, ids)))

    def _collate(self, rows: list[CheckedRow]) -> list[list[Sequence]]:
        try:
            return collate_each(self.subject, [row.final for row in rows]) if rows else []
        except Exception as error:
            for row in rows if len(rows) > 1 else ():
                self._collate([row])
            numbers = f"row{'s' * (len(rows) > 1)} {', '.join(str(row.number) for row in rows)}"
            raise ValueError(f"The data collator fails on {numbers} of the {self.name} dataset: {error}") from error

    def _uncollated(self, row: CheckedRow) -> Fault | None:
        """Return the fault of a row that the collator could not pad, or that is dropped before it."""
        whole = row.whole if isinstance(row.whole, Mapping) else {}
        if "input_ids" in whole and "labels" in whole and len(whole["labels"]) != len(whole["input_ids"]):
            counts = f"{len(whole['labels']):,} labels for {len(whole['input_ids']):,} tokens"
            return Fault(
                "labels_misaligned", f"there are {counts}. Give one label, and one mask value, for each token."
            )
        for kind, reason in verdict_of(whole).items():
            if kind in DROPS:
                return Fault(
                    VERDICT_CODES[kind], f"it {reason}", text=None if whole_ids(whole, self.subject.task) else " "
                )
        return None

    def _whole_ids(self, row: CheckedRow, sequences: list[Sequence]) -> abc.Sequence[Ids]:
        """The tokens of each sequence as they were before truncation."""
        given, collated = whole_ids(row.whole, self.subject.task), [sequence.ids for sequence in sequences]
        if given is not None:
            return [whole if len(whole) > len(cut) else cut for cut, whole in zip(collated, given, strict=True)]
        if self.subject.trains_each_turn or (self.subject.is_builtin and self.args.max_length in map(len, collated)):
            uncut = copy.copy(self.subject.collator)
            uncut.max_length = None
            return [sequence.ids for sequence in collate_each(replace(self.subject, collator=uncut), [row.final])[0]]
        return collated

    def _truncation(self, row: CheckedRow, sequence: Sequence, length: int, lost_end: bool) -> Fault:
        self.lost_tokens += length - len(sequence.ids)
        lost = "end" if lost_end else "start"
        if lost_end and not self.token_rules.ends_in_stop(sequence.ids.tolist()):
            lost += ", and with it the stop token"
        cause = f"max_length={self.args.max_length} keeps {len(sequence.ids):,} of {length:,} tokens"
        remedy = _FOR_DOCUMENTS if self._is_document(row) else "Raise `max_length`."
        return Fault("truncated", f"{cause}, so it loses its {lost}. {remedy}", -lost_end)

    def _is_document(self, row: CheckedRow) -> bool:
        """Whether a row is running text, of which any part can be trained alone."""
        if self.subject.task is not Task.SFT or not isinstance(row.whole, Mapping):
            return False
        has_prompt = any(row.whole.get(name) is not None for name in ("prompt", "messages"))
        return not has_prompt and -100 not in row.whole.get("labels", ())[1:]

    def _inspect_split(self, row: CheckedRow, ids: Ids) -> None:
        is_split = self.prepared.is_packed and self.args.packing_strategy != "bfd" and len(ids) > self.args.max_length
        if is_split and not self._is_document(row):
            cause = f"there are {len(ids):,} tokens for max_length={self.args.max_length}. Raise it, or set `packing_strategy` to 'bfd'."
            self._record(row.number, Fault("answer_split", cause, self.args.max_length), ids)

    def _inspect_tokens(self, row: CheckedRow, sequence: Sequence, length: int) -> None:
        whole, final = (item if isinstance(item, Mapping) else {} for item in (row.whole, row.final))
        limit = self.args.max_length
        is_cut = len(sequence.ids) < length and (self.subject.is_builtin or len(sequence.ids) == limit)
        lost_end = is_cut and (not self.subject.keeps_end or self.prepared.is_packed)
        if is_cut:
            self._record(row.number, self._truncation(row, sequence, length, lost_end), sequence.ids)
        if "attention_mask" in whole and "attention_mask" not in final:
            final = {**final, "attention_mask": whole["attention_mask"]}
        for fault in self.token_rules(whole, final, sequence, lost_end):
            if fault.code == "no_trained_tokens" and is_cut:
                fault = fault._replace(cause=f"max_length={limit} cuts off the whole answer. Raise it.")
            self._record(row.number, fault, sequence.ids)
            if fault.code == "eos_not_trained" and len(self.stop_positions) < 2 and sequence.labels[1:].min() >= 0:
                self.stop_positions.update(filter(None, [self.token_rules.last_stop(sequence)]))

    def _inspect_text(self, row: CheckedRow, ids: abc.Sequence[Ids], sequences: list[Sequence]) -> None:
        arrays = [np.asarray(item, dtype=int) for item in ids]
        is_readable = not any(np.count_nonzero(array >> 31) for array in arrays)  # none is negative, or huge
        if not (is_readable and isinstance(row.whole, Mapping)):
            return
        for fault in self.text_rules(row.whole, arrays, sequences):
            self._record(row.number, fault, ids[0])

    def _inspect_turns(self, row: CheckedRow, ids: Ids) -> None:
        subject, layout = self.subject, self.prepared.layout
        is_rendered = subject.task is Task.SFT and subject.is_builtin and layout is not None and layout.is_chat
        if not is_rendered or subject.trains_each_turn or not (example := self.text_rules.example(row.whole)):
            return
        is_prompt_kept = VERDICT in row.whole and "prompt" not in verdict_of(row.whole)
        for fault in self.turn_rules(example, row.whole.get(READ_FROM), is_prompt_kept):
            self._record(row.number, fault, ids)
        if self.rng.random() < self.counted_share:
            self.turn_rules.count(example)

    def inspect(self, row: CheckedRow, sequences: list[Sequence]) -> None:
        ids = self._whole_ids(row, sequences)
        self.lengths[max(map(len, ids))] += 1
        self.kept += 1
        if len(self.first_rows) < SAMPLE and not sequences[0].has_pixels and not self.prepared.is_packed:
            self.first_rows.append([sequence.ids[:8192].tolist() for sequence in sequences])
        for sequence, whole in zip(sequences, ids, strict=False):  # a turn may have been dropped
            self._inspect_tokens(row, sequence, len(whole))
            if not self.prepared.is_packed:
                self._count(sequence)
        self._inspect_text(row, ids, sequences)
        self._inspect_turns(row, ids[0])
        self._inspect_split(row, ids[0])
        if self.subject.task.answers == 2 and np.array_equal(sequences[0].ids, sequences[1].ids):
            cause = "they do not differ within `max_length`. Remove the row, or raise `max_length`."
            self._record(row.number, Fault("identical_answers", cause), ids[0])

    def add(self, rows: list[CheckedRow], collates: bool = True) -> None:
        """Check some rows. Without `collates`, only what shows before the collator is checked."""
        usable = []
        reads_text = self.subject.task is Task.SFT and self.prepared.is_own and self.subject.formatting_func is None
        for row in rows:
            if verdict := verdict_of(row.whole):
                self.verdicts[row.number] = verdict
            if BAD in verdict:
                self.lengths[0] += 1
                continue
            if reads_text and self.prepared.mode is not Mode.UNTOUCHED:
                self.classes.add(row.number, row.whole)
            fault, ids = self._uncollated(row), whole_ids(row.whole, self.subject.task)
            if fault is None and collates:
                usable.append(row)
                continue
            self.lengths[max(map(len, ids or [[]]))] += 1
            if fault is not None:
                self._record(row.number, fault, ids[0] if ids else [])
            elif ids and len(ids[0]) > len(row.final.get("input_ids", ids[0])):
                kept = Sequence(np.asarray(row.final["input_ids"]), np.asarray(row.final["labels"]))
                self._record(
                    row.number, self._truncation(row, kept, len(ids[0]), not self.subject.keeps_end), kept.ids
                )
            if ids is not None:
                self._inspect_text(row, ids, [])
                self._inspect_split(row, ids[0])
        for row, sequences in zip(usable, self._collate(usable), strict=True):
            self.inspect(row, sequences)

    def _count_packed(self, rows: RowSelection) -> None:
        """Take the totals and the sample from the packed rows, since packing moves and cuts the sequences."""
        rows.notes.append(
            "Packing is on: row numbers and lengths are those of your rows before packing, each checked on its own. "
            "The token counts and the sample come from the packed sequences."
        )
        budget = sum(length * count for length, count in self.lengths.items())
        for batch in batches(read(self.prepared.final), self.batch_size):
            for sequence in collate(self.subject, batch):
                self._count(sequence)
            if rows.partial and self.tokens >= budget:
                break

    def found(self) -> list[Finding]:
        """The findings so far, errors first."""
        for fault in islice(self.classes.faults(), 1) if "column_ignored" not in self.causes else ():
            self._record(self.classes.rows[0], fault, [])
            self.findings[fault.code].rows = self.classes.rows
        if "truncated" in self.findings and self.subject.task is Task.SFT and not self.subject.trains_each_turn:
            share = self.lost_tokens / sum(length * count for length, count in self.lengths.items())
            self.findings["truncated"].message = _with_share(self.findings["truncated"].message, share)
            self.causes["truncated"] = _with_share(self.causes["truncated"], share)
        # Equal blocks of concatenated documents have their stop tokens wherever the documents end
        is_given = not self.prepared.is_own or self.prepared.mode is Mode.UNTOUCHED
        is_blocks = is_given and len(self.lengths) == 1 and len(self.stop_positions) > 1
        codes = [code for code in CODES if code in self.findings and not (is_blocks and code == "eos_not_trained")]
        return [self.findings[code] for code in codes]

    def run(self, show_progress: bool) -> LabelReport:
        """Check the whole dataset, or as much of it as `check_labels_max_rows` allows."""
        rows = RowSelection(self.prepared, self.subject, self.args.check_labels_max_rows)
        total = None if is_stream(rows.source) else rows.total
        self.counted_share = _COUNTED_ROWS / total if total else 1
        progress = tqdm(iter(rows), f"Checking {self.name} labels", total, delay=2, disable=not show_progress)
        # trl's own collators treat a row of tokens the same in any batch, and are quickest at about this size
        is_any_size = self.subject.is_builtin and self.prepared.mode is Mode.TOKENIZED
        for batch in batches(progress, 32 if is_any_size else self.batch_size):
            self.add(batch)
        if self.prepared.is_packed and "labels_misaligned" not in self.findings:
            self._count_packed(rows)
        if not self.kept and not {"no_trained_tokens", "labels_misaligned"} & self.findings.keys():
            dropped = self.findings.get("rows_dropped")
            cause = "as in every other, nothing is left. Raise `max_length`." if dropped else "there is none."
            self._record(0, Fault("no_trained_tokens", cause, text=dropped.excerpt if dropped else " "), [])
            self.findings["no_trained_tokens"].rows = list(dropped.rows) if dropped else []
        if self.counted_share < 1 and self.turn_rules.others:
            rows.notes.append(f"The share that is not the assistant's is from about {_COUNTED_ROWS} random rows.")
        if self.name == "train":
            rows.notes += sharing_notes(self.first_rows, self.args)
        return self._report(rows)

    def _report(self, rows: RowSelection) -> LabelReport:
        count = self.lengths.total()
        lengths = sorted(length for length in self.lengths if length)  # a raw row that was dropped has none
        ranks = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if lengths else {}
        is_pair = self.subject.task.answers == 2
        findings = self.found()
        warned = reading_findings(self.prepared, self.verdicts, self.name, self.args)
        findings += [finding for finding in warned if not (finding.rows and finding.code in self.findings)]
        return LabelReport(
            dataset=self.name,
            rows=count,
            tokens=self.tokens,
            trained_tokens=self.trained_tokens,
            lengths={name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()},
            max_length=self.args.max_length,
            findings=findings,
            partial=rows.partial,
            notes=rows.notes,
            sample=self.samples[0] if self.samples else None,
            rejected_sample=self.samples[1] if is_pair and self.samples else None,
            later_samples=[] if is_pair else self.samples[1:],
            others_share=self.turn_rules.others / self.turn_rules.tokens if self.turn_rules.tokens else None,
        )
