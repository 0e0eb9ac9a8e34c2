"""Render a dataset's rows once, keep their tokens if asked, and say which would teach nothing."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset
from jinja2 import TemplateError

from ..data.bad_rows import BadRows
from ..data.example import COLUMNS, Example
from ..data.layouts.storage import Data, map_rows, rows_of
from ..data.media.lengths import ImageLengths
from ..data.media.loading import image_size
from ..data.media.rows import Row, has_media
from ..data.media.scanning import ROW_INDEX, naming_row, undecoded, with_columns
from ..data.task import Task
from .collate import needed_length, process
from .render import Encoded, Renderer, Tokens
from .verdicts import BAD, DROPPED, VERDICT, Verdict, screened, verdict_of


def _from_tokens(row: Row) -> Encoded:
    prompt, sequences = list(row.get("prompt_ids", ())), []
    for name in ("chosen", "rejected"):
        ids = list(row[f"{name}_ids"])
        trained = [0] * len(prompt) + list(row.get(f"{name}_mask", [1] * len(ids)))
        sequences.append(Tokens("", prompt + ids, np.array(trained, dtype=bool)))
    return Encoded(Example("", []), sequences, len(prompt))


def encode_rows(rows: list[Row], renderer: Renderer, task: Task, text_field: str = "text") -> list[Encoded]:
    """Encode rows in trl's own format. A pair without media may be tokenized already."""
    is_given = [task.answers == 2 and "chosen_ids" in row and not has_media(row) for row in rows]
    texts = [row for row, given in zip(rows, is_given, strict=True) if not given]
    examples = [Example.from_row(row, renderer.processing_class, task, text_field) for row in texts]
    if task is Task.REWARD:  # it reads a sequence as a whole
        examples = [example.without_prompt() for example in examples]
    encoded = iter(renderer.encode(examples) if task.answers else renderer.prompts(examples))
    return [_from_tokens(row) if given else next(encoded) for row, given in zip(rows, is_given, strict=True)]


def _token_column(name: str, rows: list[Any]) -> pa.Array:
    kind = np.int8 if name.endswith("_mask") else np.int32
    return pa.array([row.astype(kind, copy=False) for row in rows])


@dataclass
class Screen:
    """
    Args:
        task (`Task`), renderer (`Renderer`), text_field (`str`):
            How a row is encoded.
        limit (`int`, *optional*):
            The length at which the end of a sequence is cut off, or past which a reward model's row is dropped.
        name (`str`):
            The name of the dataset.
        columns (`tuple[str, ...]`):
            Those of `task.tokens` that are to be written.
        is_lenient (`bool`):
            Whether a row that cannot be encoded is kept, because the user's collator may know better.
        bad_rows (`BadRows`):
            What becomes of it otherwise. To skip such rows, their images and videos are decoded in full beforehand.
    """

    task: Task
    renderer: Renderer
    text_field: str
    limit: int | None
    name: str
    columns: tuple[str, ...] = ()
    is_lenient: bool = False
    bad_rows: BadRows = BadRows()

    @cached_property
    def _image_lengths(self) -> ImageLengths:
        return ImageLengths(self.renderer.processing_class)

    def media_length(self, encoded: Encoded) -> int:
        """The number of tokens that a row gains when the processor expands its placeholders."""
        media, length = encoded.example.media, len(encoded.sequences[0].ids)
        if (media.videos and self.task.answers) or (media and self.bad_rows.skips):
            inputs, _ = process(self.renderer, [encoded], [media.decode(self.renderer.processing_class)])
            return len(inputs[0]["input_ids"]) - length
        sizes = [image_size(source) for source in media.images]
        if self.limit is None or not hasattr(self.renderer.processing_class, "image_token"):
            return 0
        return sum(self._image_lengths(size, (self.limit - length) // len(sizes)) for size in sizes)

    def too_long(self, encoded: Encoded, gained: int) -> str | None:
        if self.limit is None:
            return None
        if self.task is Task.REWARD:
            length = max(len(sequence.ids) for sequence in encoded.sequences)
            reason = f"has {length:,} tokens, and a reward model reads whole rows of up to max_length={self.limit}."
            return (
                f"{reason} Raise `max_length`, set it to `None`, or shorten the rows." if length > self.limit else None
            )
        length, first = encoded.prompt_length + gained, encoded.sequences[0]
        if self.task is Task.SFT:
            length = needed_length(first.ids, first.trained, self.renderer.media_ids) - 1 + gained
        if length < self.limit:
            return None
        media = f" (about {gained:,} from its images or videos)" if gained else ""
        remedy = "lower the image size or the number of frames" if gained else "shorten the prompts"
        return (
            f"has {length:,} prompt tokens{media}, so max_length={self.limit} leaves no completion. Raise "
            f"`max_length`, set it to `None`, or {remedy}."
        )

    def verdict(self, encoded: Encoded) -> Verdict:
        example, first, gained = encoded.example, encoded.sequences[0], self.media_length(encoded)
        if reason := self.too_long(encoded, gained):
            return {DROPPED: reason}
        verdict = {}
        kept = slice(None if self.limit is None else self.limit - gained)
        if self.task.answers == 2 and first.ids[kept] == encoded.sequences[1].ids[kept]:
            verdict["identical"] = ""
        if self.task is Task.DPO and example.is_chat and first.turns is None:
            if any(turn["role"] != "assistant" for answer in example.answers for turn in answer):
                verdict["others"] = ""
        if self.renderer.beside_media and not example.media:
            tags = ["<image>", "<video>", *self.renderer.tokenizer.convert_ids_to_tokens(self.renderer.media_ids)]
            if any(tag in first.text for tag in tags):
                verdict["tag"] = ""
        if encoded.lost_prompt:
            verdict["prompt"] = repr(self.renderer.tokenizer.decode(encoded.lost_prompt))
        return verdict

    def tokens(self, encoded: Encoded) -> list[np.ndarray]:
        """The values of `columns`."""
        ids = [np.array(sequence.ids, dtype=np.int32) for sequence in encoded.sequences]
        if self.task is Task.SFT:
            return [ids[0], np.where(encoded.sequences[0].trained, ids[0], -100)]
        if self.task is Task.REWARD:
            return ids
        start = encoded.prompt_length
        masks = [sequence.trained[start:].astype(np.int8) for sequence in encoded.sequences]
        if "chosen_mask" not in self.columns and not all(mask.all() for mask in masks):
            raise ValueError(
                "an answer has a turn that is not to be scored. Use the default collator, which skips it."
            )
        return [ids[0][:start], *(item[start:] for item in ids), *masks]

    def _results(self, rows: list[Row]) -> Iterator[dict[str, np.ndarray | str | None]]:
        for encoded in encode_rows(rows, self.renderer, self.task, self.text_field):
            verdict = self.verdict(encoded)
            tokens = dict(zip(self.columns, self.tokens(encoded), strict=False)) if self.columns else {}
            yield {**tokens, VERDICT: json.dumps(verdict) if verdict else None}

    def _one(self, row: Row, index: int) -> dict[str, np.ndarray | str | None]:
        try:
            with naming_row(row.get(ROW_INDEX, index), self.name):
                return next(self._results([self._unstale(row)]))
        except ValueError as error:
            if self.is_lenient:
                return {VERDICT: None}
            return dict.fromkeys(self.columns, np.zeros(0, dtype=np.int8)) | {VERDICT: json.dumps({BAD: str(error)})}

    def _unstale(self, row: Row) -> Row:
        """Leave out the tokens of an earlier preparation."""
        return {key: value for key, value in row.items() if key not in self.columns}

    def _of_stream(self, row: Row, index: int) -> Row:
        result = self._one(row, index)
        return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in result.items()}

    def _of_batch(self, batch: Row, indices: list[int]) -> pa.Table:
        rows = list(rows_of(batch))
        try:
            results = list(self._results(rows))
        except (ValueError, TemplateError):  # one by one, to name the row
            results = list(map(self._one, rows, indices))
            verdicts = list(map(verdict_of, results))
            if indices[0] == 0 and all(BAD in verdict for verdict in verdicts):  # the rest would tell nothing new
                raise ValueError(verdicts[0][BAD]) from None
        columns = {name: _token_column(name, [result[name] for result in results]) for name in self.columns}
        return pa.table(columns | {VERDICT: pa.array([result[VERDICT] for result in results], pa.string())})

    def judged(self, dataset: Dataset | IterableDataset, num_proc: int | None) -> Dataset | IterableDataset:
        """Add `columns` and `VERDICT`."""
        if isinstance(dataset, IterableDataset):
            return dataset.map(self._of_stream, with_indices=True)
        dataset = dataset.remove_columns([name for name in self.columns if name in dataset.column_names])
        names = [
            name for name in dataset.column_names if name in (*COLUMNS, *self.task.tokens, self.text_field, ROW_INDEX)
        ]
        text = undecoded(dataset.select_columns(names).with_format(None))
        options = {"batched": True, "with_indices": True, "remove_columns": names, "num_proc": num_proc}
        if self.renderer.beside_media or (
            self.renderer.is_vlm and not self.task.answers
        ):  # rows may hold their images, or name files that have changed
            options |= {"batch_size": 8, "load_from_cache_file": False}
        label = f"{'Tokenizing' if self.columns else 'Checking'} {self.name} dataset"
        key = (
            type(self),
            self.task,
            self.renderer.fingerprint(),
            self.text_field,
            self.limit,
            self.columns,
            self.bad_rows.skips,
        )
        added = map_rows(text, self._of_batch, key, desc=label, **{"batch_size": 256} | options)
        return with_columns(dataset, added)


def screened_prompts(dataset: Dataset | IterableDataset, renderer: Renderer, name: str, bad_rows: BadRows) -> Data:
    """Refuse or skip the prompts that cannot be rendered. A stream's are only looked at if they are to be skipped."""
    if isinstance(dataset, IterableDataset) and not bad_rows.skips:
        return dataset
    screen = Screen(Task.GRPO, renderer, "text", None, name, bad_rows=bad_rows)
    result = screened(screen.judged(dataset, None), name, bad_rows)
    return dataset if isinstance(dataset, Dataset) and len(result) == len(dataset) else result
