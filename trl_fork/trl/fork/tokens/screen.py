"""Render a dataset's rows once, keep their tokens if asked, and give each its verdict. All of that is cached."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from datasets import IterableDataset, Value
from jinja2 import TemplateError

from ..common.findings import BAD, Fault, Findings
from ..common.origins import Origin, cause_of
from ..data.dataset import Data, Row, map_rows, rows_of, undecoded, with_columns, without
from ..data.media.loading import image_size
from ..data.media.options import ImageLengths
from ..data.task import Task
from ..data.verdicts import VERDICT, bad, faults_of, is_dropped, mapped, sifted, verdict
from .collate import process
from .encoder import Encoder
from .fitting import LENGTHS, PIECE, Fitting
from .render import Encoded


_TYPES = {VERDICT: pa.string(), PIECE: pa.int64(), LENGTHS: pa.list_(pa.int64())}
_STREAMED: dict[str, object] = {VERDICT: Value("string")}


class Rules(Protocol):
    """The label check, as far as it needs no collator."""

    def fingerprint(self) -> object: ...

    def __call__(self, row: Row, parts: list[Encoded]) -> Iterable[Fault]: ...


@dataclass
class Screen:
    """
    Args:
        columns (`tuple[str, ...]`):
            Those of the task's tokens that are to be written.
        is_lenient (`bool`):
            Whether a row that cannot be encoded is kept, because the user's collator may know better.
        decodes (`bool`):
            Whether images are decoded in full, so that a damaged one is found ahead.
    """

    encoder: Encoder
    fitting: Fitting
    rules: Rules | None = None
    columns: tuple[str, ...] = ()
    is_lenient: bool = False
    decodes: bool = False

    @cached_property
    def _image_lengths(self) -> ImageLengths:
        return ImageLengths(self.encoder.renderer.processing_class)

    def media_length(self, encoded: Encoded) -> int:
        """The number of tokens that a row gains when the processor expands its placeholders."""
        media, length, renderer = encoded.example.media, len(encoded.sequences[0].ids), self.encoder.renderer
        if (media.videos and self.encoder.task.answers) or (media and self.decodes):
            inputs, _ = process(renderer, [encoded], [media.decode(renderer.processing_class)])
            return len(inputs[0]["input_ids"]) - length
        sizes, limit = list(map(image_size, media.images)), self.fitting.cut_at or self.fitting.positions
        if limit is None or not hasattr(renderer.processing_class, "image_token"):
            return 0
        return sum(self._image_lengths(size, (limit - length) // len(sizes)) for size in sizes)

    def fitted(self, parts: list[Encoded]) -> tuple[list[Encoded], list[Fault]]:
        """Return those of a row's sequences that `max_length` leaves something of, and what it does to the row."""
        kept, drops, faults = [], [], list[Fault]()
        for encoded in parts:
            gained = self.media_length(encoded)
            if drop := self.fitting.drop(self.encoder.renderer, encoded, gained):
                drops.append(drop)
            else:
                kept.append(encoded)
                faults += self.fitting.faults(encoded, gained)
        if kept and drops:
            return kept, [Fault("truncated", f"for {len(drops):,} of its answers, {drops[0].cause}"), *faults]
        return (kept, faults) if kept else (parts, drops[:1])

    def _labels(self, parts: list[Encoded], kept: slice) -> dict[str, Any]:
        sequences = [encoded.sequences[0] for encoded in parts]
        ids = [np.array(sequence.ids, dtype=int)[kept] for sequence in sequences]
        labels = np.concatenate([sequence.labels[kept] for sequence in sequences])
        lengths = list(map(len, ids)) if len(ids) > 1 else None
        return {"input_ids": np.concatenate(ids), "labels": labels, LENGTHS: lengths}

    def _answers(self, encoded: Encoded) -> dict[str, Any]:
        values = [np.array(sequence.ids, dtype=int) for sequence in encoded.sequences]
        if self.encoder.task is not Task.REWARD:
            start = encoded.prompt_length
            masks = [sequence.trained[start:].astype(np.int8) for sequence in encoded.sequences]
            if "chosen_mask" not in self.columns and not all(mask.all() for mask in masks):
                raise ValueError(
                    "an answer has a turn that is not to be scored. Use DPO's default collator, which skips it, or score "
                    "every turn, with `assistant_only_loss=False` and no marks."
                )
            values = [values[0][:start], *(ids[start:] for ids in values), *masks]
        return dict(zip(self.columns, values, strict=False))

    def _result(self, row: Row, parts: list[Encoded]) -> dict[str, Any]:
        piece = self.fitting.piece(row, parts[0]) if self.columns else None
        kept, faults = (parts, []) if piece else self.fitted(parts)
        is_whole = piece is not None or is_dropped(faults)
        faults += self.rules(row, parts) if self.rules is not None and not is_dropped(faults) else ()
        result: dict[str, Any] = {VERDICT: verdict(faults), PIECE: piece}
        if self.columns and self.encoder.task is Task.SFT:
            return result | self._labels(kept, slice(None) if is_whole else self.fitting.kept)
        return result | (self._answers(parts[0]) if self.columns else {})

    def _results(self, rows: list[Row]) -> Iterator[dict[str, Any]]:
        """The tokens of an earlier preparation are left out."""
        stale = () if self.encoder.reads_labels else self.columns
        rows = [{name: value for name, value in row.items() if name not in stale} for row in rows]
        return map(self._result, rows, self.encoder(rows))

    def _one(self, row: Row) -> dict[str, Any]:
        try:
            return next(self._results([row]))
        except (ValueError, TemplateError) as error:
            blank = {name: np.zeros(0, dtype=int) for name in self.columns if name not in _TYPES}
            return blank | {VERDICT: None if self.is_lenient else bad(cause_of(error))}

    def _of_stream(self, row: Row) -> Row:
        result = self._one(row)
        values = {name: result.get(name) for name in self.columns}
        lists = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()}
        return lists | {VERDICT: result[VERDICT]}

    def _column(self, name: str, results: list[dict[str, Any]]) -> pa.Array:
        if name in _TYPES:
            return pa.array([result.get(name) for result in results], _TYPES[name])
        kind = np.int8 if name.endswith("_mask") else np.int64 if self.encoder.reads_labels else np.int32
        return pa.array([result[name].astype(kind, copy=False) for result in results])

    def _of_batch(self, batch: Row, indices: list[int]) -> pa.Table:
        rows = list(rows_of(batch))
        try:
            results = list(self._results(rows))
        except (ValueError, TemplateError):  # one by one, to name the row
            results = list(map(self._one, rows))
            faults = [fault for result in results for fault in faults_of(result) if fault.code == BAD]
            if indices[0] == 0 and len(faults) == len(rows):  # the rest would tell nothing new
                raise ValueError(f"{Origin.of(rows[0])}: {faults[0].cause}") from None
        return pa.table({name: self._column(name, results) for name in (*self.columns, VERDICT)})

    def judged(self, dataset: Data, name: str, num_proc: int | None) -> Data:
        """Add `columns` and `VERDICT` to rows that have their origins."""
        if isinstance(dataset, IterableDataset):
            return dataset.map(self._of_stream) if self.columns else mapped(dataset, self._of_stream, _STREAMED)
        rows, renderer = undecoded(dataset.with_format(None)), self.encoder.renderer
        options: dict[str, Any] = {"batched": True, "batch_size": 256, "with_indices": True, "num_proc": num_proc}
        if renderer.beside_media or (renderer.is_vlm and not self.encoder.task.answers):
            options |= {"batch_size": 8, "load_from_cache_file": False}  # rows may name files that have changed
        rules = self.rules and self.rules.fingerprint()
        key = self.encoder.fingerprint(), self.fitting, rules, self.columns, self.is_lenient, self.decodes
        label = f"{'Tokenizing' if self.columns else 'Checking'} {name} dataset"
        added = map_rows(rows, self._of_batch, key, desc=label, remove_columns=rows.column_names, **options)
        return with_columns(without(dataset, *self.columns), added)


def screened_prompts(dataset: Data, encoder: Encoder, rules: Rules | None, findings: Findings) -> Data:
    """Check some prompts, and leave out those that are to be skipped."""
    screen = Screen(encoder, Fitting(encoder.task), rules, decodes=findings.skips)
    return sifted(screen.judged(dataset, findings.name, None), findings)
