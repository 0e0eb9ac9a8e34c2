"""Read a dataset of any known layout as one in trl's own format."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import datasets
import pyarrow.compute as pc
from datasets import Dataset, Features, IterableDataset, Json, Value
from transformers import ProcessorMixin, TrainingArguments

from ...common.escaping import escape, warn
from ..media.rows import MEDIA_COLUMNS, Row
from ..media.scanning import naming_row, undecoded, with_columns
from ..task import Task
from .conversion import convert
from .known import ANSWERS, GIVEN_SYSTEM, READ_FROM, TOKENS, Layout, is_internal, known_names, recognise
from .numbers import NUMBERS, number_in, unread_margins, with_numbers
from .storage import Data, column_names, is_readable, leaves, map_rows, restored, rows_of, stored, tables
from .turns import LOSS_KEYS
from .weights import check_weight, refuse_weight, refusing_weights


_SAMPLE = 100  # rows that a layout is recognised from
_OWN_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "conversations")
_SIMPLE_TURNS = datasets.List({"role": Value("string"), "content": Value("string")})
_SIMPLE_ROLES = {"system", "user", "assistant", "tool"}
_FILE_NAME = re.compile(r"[/\\]|\.\w{2,4}$|^data:")


@dataclass(frozen=True)
class _Converter:
    layout: Layout
    features: Features
    joins_text: bool
    name: str

    def __call__(self, row: Row, index: int) -> dict[str, Any]:
        names = (*self.layout.columns, "chat_template_kwargs")
        with naming_row(index, self.name):
            values = {name: restored(row[name], self.features.get(name)) for name in names if name in row}
            return convert(dict.fromkeys(self.layout.columns) | values, self.layout, self.joins_text)

    def store(self, batch: Row, indices: list[int], features: Features) -> dict[str, list[Any]]:
        rows = [self(row, index) for row, index in zip(rows_of(batch), indices, strict=True)]
        return {name: [stored(row[name], feature) for row in rows] for name, feature in features.items()}

    def features_of(self, example: Row) -> Features:
        layout = self.layout
        is_simple = not layout.history and all(isinstance(self.features[name], Value) for name in layout.columns)
        turns = _SIMPLE_TURNS if is_simple else datasets.List(Json())
        others = {"label": Value("bool"), "tools": Value("string"), "chat_template_kwargs": Json()}
        return Features({name: others.get(name, turns if layout.is_chat else Value("string")) for name in example})


def _is_simple(text: Dataset, layout: Layout) -> bool:
    """Whether Arrow alone can tell that there is nothing to convert."""
    allowed = (_SIMPLE_TURNS,) if layout.is_chat else (Value("string"), Value("large_string"))
    if text.features.get("label", Value("bool")) != Value("bool"):
        return False
    kinds = [feature for name, feature in text.features.items() if name != "label"]
    if not set(text.column_names) <= set(layout.targets) or any(kind not in allowed for kind in kinds):
        return False
    if layout.is_chat and layout.prompt is None and layout.task is not Task.REWARD:  # each row must share a prompt
        return False
    for table in tables(text, text.column_names):
        if any(column.null_count for column in table.columns):
            return False
        for name in table.column_names if layout.is_chat else ():
            if name == "label":
                continue
            if not pc.min(pc.list_value_length(table[name])).as_py():
                return False
            openers = pc.unique(pc.struct_field(pc.list_element(table[name], 0), "role")).to_pylist()
            if name in layout.answers and layout.prompt is not None and openers != ["assistant"]:
                return False
        if any(
            key == "role" and not set(pc.unique(array).to_pylist()) <= _SIMPLE_ROLES for key, array in leaves(table)
        ):
            return False
    return True


def _is_unchanged(text: Dataset, converter: _Converter) -> bool:
    if converter.layout.is_foreign:
        return False
    if _is_simple(text, converter.layout):
        return True
    rows = (row for batch in text.iter(256) for row in rows_of(batch))
    converted = ((row, converter(row, index)) for index, row in enumerate(rows))
    return all(row.get(name) == value for row, result in converted for name, value in result.items())


@dataclass
class Reading:
    """
    A `dataset` in trl's own format, its former `layout`, `notes` on that, and whether it `has_text` to render.

    `warnings` name the columns that look as if they were meant to be read, and are not.
    """

    dataset: Data
    layout: Layout | None = None
    notes: list[str] = field(default_factory=list)
    has_text: bool = False
    warnings: list[str] = field(default_factory=list)

    def announced(self) -> Data:
        """Log the warnings and the notes, and return the dataset."""
        for note in (*self.warnings, *self.notes):
            warn(note)
        return self.dataset


@dataclass(frozen=True)
class Reader:
    """
    Reads the datasets of one trainer.

    Args:
        task (`str`):
            `"sft"`, `"dpo"`, `"reward"`, `"kto"`, `"ppo"` or `"grpo"`.
        columns (`dict[str, str | None]`, *optional*):
            For a column name that we know, the dataset's column that holds it. `None` leaves a column out.
        text_field (`str`):
            The column of running text, in SFT.
        joins_text (`bool`):
            Whether the model is a text model, whose template expects a turn's content to be a string.
        num_proc (`int`, *optional*):
            The number of processes that convert rows.
    """

    task: Task
    columns: Mapping[str, str | None] | None = None
    text_field: str = "text"
    joins_text: bool = False
    num_proc: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", Task(self.task))
        known = known_names(self.task, self.text_field)
        if not isinstance(self.columns, Mapping | None):
            raise ValueError('`dataset_columns` must be a dictionary, such as {"prompt": "your_column"}.')
        unknown = sorted(self.mapped.keys() - known)
        if not self.task.answers:  # any name but a typo of ours may be an argument of a reward function
            unknown = [name for name in unknown if difflib.get_close_matches(name, known, cutoff=0.85)]
        if unknown:
            raise ValueError(
                f"`dataset_columns` maps our names to your columns, but {unknown} are not among ours: {sorted(known)}."
            )

    @classmethod
    def of(cls, task: str, args: TrainingArguments, processing_class: object = None) -> "Reader":
        """Return the reader that a config describes. With a tokenizer, each turn's content is read as one string."""
        joins_text = processing_class is not None and not isinstance(processing_class, ProcessorMixin)
        columns, num_proc = getattr(args, "dataset_columns", None), getattr(args, "dataset_num_proc", None)
        return cls(Task(task), columns, text_field_of(args), joins_text, num_proc)

    @property
    def mapped(self) -> dict[str, str]:
        """`columns`, without those that it leaves out."""
        return {ours: theirs for ours, theirs in (self.columns or {}).items() if theirs is not None}

    def for_task(self, task: Task) -> "Reader":
        """A reader of the same columns, as far as `task` knows them."""
        known = known_names(task, self.text_field)
        columns = {ours: theirs for ours, theirs in (self.columns or {}).items() if theirs is None or ours in known}
        return replace(self, task=task, columns=columns or None)

    def renames(self, names: list[str]) -> dict[str, str]:
        """The name under which each column is read. One that is left out is not in the result."""
        columns = self.columns or {}
        missing = {ours: theirs for ours, theirs in self.mapped.items() if theirs not in names}
        if not self.task.answers:  # prompts may come with or without their answers
            missing = {ours: theirs for ours, theirs in missing.items() if ours not in ANSWERS}
        is_prepared = any(name in (*TOKENS, READ_FROM) and name not in columns.values() for name in names)
        if is_prepared or (missing and all(ours in names for ours in missing)):  # an eval set may have our names
            return {name: name for name in names}
        if missing:
            raise ValueError(f"`dataset_columns` names {list(missing.values())}, but the columns are {names}.")
        renames = {theirs: ours for ours, theirs in self.mapped.items()}
        return {name: renames.get(name, name) for name in names if name in renames or name not in columns}

    def renamed(self, dataset: Data) -> Data:
        """Apply `columns`, and nothing else."""
        if not self.columns or not is_readable(dataset):
            return dataset
        names = column_names(dataset)
        renames = self.renames(names)
        dataset = dataset.remove_columns([name for name in names if name not in renames])
        # In two steps, since columns may swap their names
        moved = {theirs: ours for theirs, ours in renames.items() if theirs != ours}
        dataset = dataset.rename_columns({theirs: f"\0{ours}" for theirs, ours in moved.items()})
        return dataset.rename_columns({f"\0{ours}": ours for ours in moved.values()})

    def _head(self, dataset: Dataset | IterableDataset) -> list[Row]:
        view = undecoded(dataset).with_format(None)
        if isinstance(dataset, IterableDataset):
            return list(islice(view, 1))
        heavy = [name for name in MEDIA_COLUMNS if not isinstance(dataset.features.get(name, Value("null")), Value)]
        return list(rows_of(view.remove_columns(heavy)[:_SAMPLE]))

    def _layout(self, rows: list[Row], name: str) -> Layout | None:
        try:
            return recognise(rows, self.task, self.text_field, list(self.columns or ()))
        except ValueError as error:
            raise ValueError(escape(f"The {name} dataset cannot be read: {error}")) from error

    def _left_out(self, rows: list[Row], layout: Layout | None) -> list[str]:
        """The columns that are not read, but that a trainer would act on."""
        first = rows[0]
        # SFT would take classes for its token labels
        classes = ["labels"] * (self.task is Task.SFT and not isinstance(first.get("labels", []), list))
        if layout is None:
            is_text = self.task is Task.SFT and "input_ids" not in first
            return classes + [name for name in _OWN_COLUMNS if name in first and is_text and name != self.text_field]
        unread = [name for name in _OWN_COLUMNS if name in first and name not in (*layout.columns, *layout.targets)]
        unread += classes
        if not self.task.answers:  # reward functions get every column
            return []
        if not layout.is_chat:
            return unread + [self.text_field] * (self.task is Task.SFT and self.text_field in first)
        # Trainers tell a conversation from plain text by whichever of these columns they come upon
        return [name for name in unread if name in ("prompt", "conversations") or not isinstance(first[name], list)]

    def _refuse_unread_mapping(self, given: list[str], layout: Layout | None, name: str) -> None:
        """`given` are the dataset's columns before they were renamed."""
        tokens = [column for column in given if column in TOKENS]
        read = (
            layout.columns
            if layout
            else tokens or [ours for ours in self.mapped if ours in TOKENS] or [self.text_field]
        )
        for ours, theirs in self.mapped.items():
            is_applied = theirs in given and not (tokens and ours in given)
            if not is_applied or ours in (
                *read,
                *TOKENS,
                *MEDIA_COLUMNS,
                *NUMBERS.get(self.task, ()),
                "chat_template_kwargs",
            ):
                continue
            remedy = f'Name all the columns to read, or set {{"{theirs}": null}}.'
            if read == [self.text_field]:
                remedy = how_to_train(theirs, self.mapped.get(self.text_field, self.text_field))
            raise ValueError(
                escape(
                    f"`dataset_columns` maps `{theirs}` to `{ours}`, but of the {name} dataset only {read} would be read. {remedy}"
                )
            )

    def row_reader(self, dataset: Dataset | IterableDataset, name: str = "train") -> Callable[[Row, int], Row]:
        """Return a function that reads one row of `dataset`, given with its number."""
        renames, renamed = self.renames(column_names(dataset)), self.renamed(dataset)
        layout = self._layout(self._head(renamed), name)
        converter = _Converter(layout, renamed.features or Features(), self.joins_text, name) if layout else None
        return partial(_read_row, renames, converter, bool(self.task.answers), name)

    def faults(self, rows: Mapping[int, Row]) -> dict[int, str]:
        """Why some of these renamed rows cannot be read. What is wrong with them all is left for a call to say."""
        try:
            layout = self._layout(list(islice(rows.values(), _SAMPLE)), "") if rows else None
        except ValueError:
            return {}
        faults = {}
        for number, row in rows.items():
            try:
                if self.task.answers:
                    check_weight(row)
                for column, blank in NUMBERS.get(self.task, {}).items():
                    if column in row:
                        number_in(row, column, blank)
                if layout is not None:
                    convert(row, layout)
            except ValueError as error:
                faults[number] = str(error)
        return faults if len(faults) < len(rows) else {}

    def check(self, dataset: Dataset | IterableDataset, name: str) -> None:
        """Raise now if the dataset's layout is unknown or ambiguous, as far as its first rows show."""
        is_long = isinstance(dataset, IterableDataset) or len(dataset) > _SAMPLE
        replace(self, num_proc=None)(dataset.take(_SAMPLE) if is_long else dataset, name)

    def __call__(self, dataset: Data, name: str = "train") -> Reading:
        """Read `dataset`. Its rows keep their order, and if none has to change, it stays the very same object."""
        given = column_names(dataset) if self.columns and is_readable(dataset) else []
        dataset = self.renamed(dataset)
        if not is_readable(dataset) or not (rows := self._head(dataset)):
            return Reading(dataset)
        dataset = with_numbers(dataset, self.task, name)
        if READ_FROM in rows[0]:
            return Reading(dataset, Layout(self.task, None, (), _has_conversations(dataset)), has_text=True)
        layout = self._layout(rows, name)
        if self.task.answers:
            self._refuse_unread_mapping(given, layout, name)
            dataset = refusing_weights(dataset, [key for key in LOSS_KEYS if key in rows[0]], name)
        labels = [column for column in ("video", "videos") if _holds_labels([row.get(column) for row in rows])]
        warnings = [
            f"The `{column}` column of the {name} dataset holds no files or frames, so it is not read."
            for column in labels
        ]
        warnings += unread_margins(rows[0], self.task, name)
        if left_out := self._left_out(rows, layout) + labels:
            dataset = dataset.remove_columns(left_out)
        if layout is None:
            has_text = self.task is Task.SFT and "input_ids" not in rows[0]
            warnings += [
                f"Only `{self.text_field}` of the {name} dataset is trained. {how_to_train(column, self.text_field)}"
                for column in left_out
                if has_text and column in ("labels", "completion")
            ]
            return Reading(dataset, None, [], has_text, warnings)

        converter = _Converter(layout, dataset.features or Features(), self.joins_text, name)
        example = converter(rows[0], 0)
        kept = (
            []
            if self.task.answers
            else [column for column in layout.columns if column not in (layout.history, GIVEN_SYSTEM)]
        )
        consumed = [column for column in layout.columns if column not in (*kept, *example)]
        result = self._converted(dataset, converter, example, consumed)
        is_rewritten = any(rows[0].get(column) != example[column] for column in layout.targets)
        notes = []
        if is_rewritten or (result is not dataset and isinstance(dataset, Dataset)):
            form = "a conversation" if layout.is_chat else "plain text"
            mapping = f", after applying {json.dumps(dict(self.columns))}" if self.columns else ""
            numbers = NUMBERS.get(self.task, ())
            own = [column for column in rows[0] if not is_internal(column) and column.lower() not in numbers]
            note = f"Read {[column for column in layout.columns if not is_internal(column)]} of the {name} dataset as {form} in {list(layout.targets)}{mapping}."
            read = (*layout.columns, *MEDIA_COLUMNS, "chat_template_kwargs")
            unread = [column[:60] for column in own if column not in read and self.task.answers]
            notes.append(f"{note} Not read: {unread[:30]}." if unread else note)
        return Reading(result, layout, notes, True, warnings)

    def _converted(self, dataset: Data, converter: _Converter, example: dict[str, Any], consumed: list[str]) -> Data:
        if isinstance(dataset, IterableDataset):
            # A stream loses its column names unless it is given its types, which plain text is sure to keep
            known = dataset.features or {}
            keeps_types = not (consumed or converter.layout.is_chat) and all(
                known.get(name) == Value("string") for name in example
            )
            features = dataset.features if keeps_types else None
            return dataset.map(converter, with_indices=True, remove_columns=consumed, features=features)
        read = [name for name in dataset.column_names if name in (*converter.layout.columns, *example)]
        text = undecoded(dataset.select_columns(read).with_format(None))
        if _is_unchanged(text, converter):
            return dataset
        features = converter.features_of(example)
        options: dict[str, Any] = {"batched": True, "batch_size": 256, "with_indices": True, "num_proc": self.num_proc}
        options |= {"features": features, "fn_kwargs": {"features": features}, "remove_columns": read}
        converted = map_rows(text, converter.store, converter, desc=f"Reading {converter.name} dataset", **options)
        others = [name for name in dataset.column_names if name not in (*consumed, *example)]
        if not others:
            return converted
        rest = dataset.select_columns(others).with_format(None)
        if any(name in MEDIA_COLUMNS for name in others):
            return with_columns(rest, converted)
        return datasets.concatenate_datasets([rest, converted], axis=1)


def text_field_of(args: TrainingArguments) -> str:
    """Return the column of running text. Only SFT's config has a field for it."""
    return getattr(args, "dataset_text_field", "text")


def how_to_train(answer: str, question: str) -> str:
    """The remedy for a column of answers beside one that is read as running text."""
    mapping = json.dumps({"question": question, "answer": answer}, ensure_ascii=False)
    return f"To train `{answer}` as the answer to `{question}`, set `dataset_columns` to {mapping}."


def _read_row(
    renames: dict[str, str], converter: _Converter | None, has_weights: bool, name: str, row: Row, index: int
) -> Row:
    renamed = {ours: row[theirs] for theirs, ours in renames.items() if theirs in row}
    if has_weights:
        refuse_weight(name, renamed, index)
    return renamed if converter is None else converter(renamed, index)


def _has_conversations(mixture: Data) -> bool:
    if isinstance(mixture, Dataset):
        return any(mixture.data[READ_FROM].unique().to_pylist())
    return any(row[READ_FROM] for row in islice(undecoded(mixture), _SAMPLE))


def _holds_labels(values: list[Any]) -> bool:
    """Whether a `video` column has ids or titles, rather than videos."""
    values = [value for value in values if value not in (None, "")]
    is_label = (
        isinstance(value, int | float)
        or (isinstance(value, str) and not (_FILE_NAME.search(value) or os.path.exists(value)))
        for value in values
    )
    return bool(values) and all(is_label)


def read(dataset: Data, task: str, columns: Mapping[str, str | None] | None = None) -> Data:
    """
    Return a [`~datasets.Dataset`] or [`~datasets.IterableDataset`] as a trainer reads it: in trl's own format.

    Args:
        dataset:
            A dataset of any known layout. One that needs no change is returned itself.
        task (`str`):
            `"sft"`, `"dpo"`, `"reward"`, `"kto"`, `"ppo"` or `"grpo"`.
        columns (`dict[str, str | None]`, *optional*):
            As `dataset_columns` in the trainers' configs.
    """
    return Reader(Task(task), columns)(dataset, "given").announced()
