"""Read a dataset of any known layout as one in trl's own format."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

from datasets import Dataset, Features, IterableDataset, Value
from transformers import ProcessorMixin

from ...common.escaping import escape, warn
from ...common.findings import Fault, Findings
from ...common.origins import ORIGIN
from ..dataset import Data, Row, column_names, is_readable, rows_of, undecoded, with_columns
from ..media.rows import CHAT_COLUMNS, MEDIA_COLUMNS
from ..task import Task
from ..verdicts import sifted, with_origins
from .converter import Converter
from .known import ANSWERS, COPIED, NUMBERS, TOKENS, Layout, is_internal, known_names, recognise
from .unread import how_to_train, misleading, unread_labels, unread_margins, video_ids, with_image_column


_SAMPLE = 100  # rows that a layout is recognised from
_CHANGED = ("tools", "chat_template_kwargs", "video", "videos")  # by reading, beside a prompt


@dataclass
class Reading:
    """A `dataset` in trl's own format, whether it `has_text` to render, whether any of that `is_chat`, and whence."""

    dataset: Data
    has_text: bool = False
    is_chat: bool = False
    columns: tuple[str, ...] = ()


def _head(dataset: Data) -> list[Row]:
    view = undecoded(dataset).with_format(None)
    if isinstance(dataset, IterableDataset):
        return list(islice(view, 1))
    heavy = [name for name in MEDIA_COLUMNS if not isinstance(dataset.features.get(name, Value("null")), Value)]
    return list(rows_of(view.remove_columns(heavy)[:_SAMPLE]))


def _as_read(dataset: Data, first: Row) -> Reading:
    """Describe a dataset that has been read. It may be a mixture, whose rows differ in form."""
    if isinstance(dataset, Dataset):
        is_chat = any(not isinstance(dataset.features.get(name, Value("null")), Value) for name in CHAT_COLUMNS)
    else:
        rows = islice(undecoded(dataset), _SAMPLE)
        is_chat = any(isinstance(row.get(name), list) for row in rows for name in CHAT_COLUMNS)
    return Reading(dataset, first.keys().isdisjoint(TOKENS), is_chat)


def _copies(names: list[str], row: Row) -> Row:
    return {f"{COPIED}{name}": row[name] for name in names}


@dataclass(frozen=True)
class Reader:
    """
    Reads the datasets of one trainer.

    Args:
        columns (`dict[str, str | None]`, *optional*):
            For a column name that we know, the dataset's column that holds it. `None` leaves a column out.
        text_field (`str`):
            The column of running text, in SFT.
        joins_text (`bool`):
            Whether a turn's content becomes a string where it can, as the template of a text model expects.
        num_proc (`int`, *optional*):
            The number of processes that convert rows.
        has_system (`bool`):
            Whether every row is to get a system prompt, and so must be a conversation.
        has_references (`bool`):
            Whether each prompt is to keep the answer that SFT would train on.
        sees_images (`bool`):
            Whether the model reads images, so that a column of them is read under any name.
    """

    task: Task
    columns: Mapping[str, str | None] | None = None
    text_field: str = "text"
    joins_text: bool = False
    num_proc: int | None = None
    has_system: bool = False
    has_references: bool = False
    sees_images: bool = False

    def __post_init__(self) -> None:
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
    def of(cls, task: str, args: Any, processing_class: object = None) -> Self:
        """Return the reader that a config describes. With a tokenizer, each turn's content is read as one string."""
        joins_text = processing_class is not None and not isinstance(processing_class, ProcessorMixin)
        columns, num_proc = getattr(args, "dataset_columns", None), getattr(args, "dataset_num_proc", None)
        has_system = getattr(args, "system_prompt", None) is not None
        sees_images = isinstance(processing_class, ProcessorMixin)
        return cls(Task(task), columns, text_field_of(args), joins_text, num_proc, has_system, sees_images=sees_images)

    @property
    def mapped(self) -> dict[str, str]:
        """`columns`, without those that it leaves out."""
        return {ours: theirs for ours, theirs in (self.columns or {}).items() if theirs is not None}

    @property
    def layout_task(self) -> Task:
        """The task whose layouts are looked for."""
        return Task.ANSWERED if self.has_references else self.task

    def for_task(self, task: Task) -> Self:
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
        is_prepared = any(name in TOKENS and name not in columns.values() for name in names)
        if is_prepared or (missing and all(ours in names for ours in missing)):  # an eval set may have our names
            return {name: name for name in names}
        if missing:
            raise ValueError(f"`dataset_columns` names {list(missing.values())}, but the columns are {names}.")
        numbers = {name.lower(): name for name in NUMBERS.get(self.task, ())}
        renames = {name: numbers[name.strip().lower()] for name in names if name.strip().lower() in numbers}
        renames = {theirs: ours for theirs, ours in renames.items() if theirs not in columns}
        renames |= {theirs: ours for ours, theirs in self.mapped.items()}
        return {name: renames.get(name, name) for name in names if name in renames or name not in columns}

    def renamed(self, dataset: Data) -> Data:
        """Apply `columns`, and nothing else."""
        if not is_readable(dataset) or not (self.columns or self.task in NUMBERS):
            return dataset
        names = column_names(dataset)
        renames = self.renames(names)
        moved = {theirs: ours for theirs, ours in renames.items() if theirs != ours}
        if len(renames) < len(names):
            dataset = dataset.remove_columns([name for name in names if name not in renames])
        if not moved:
            return dataset
        # In two steps, since columns may swap their names
        dataset = dataset.rename_columns({theirs: f"\0{ours}" for theirs, ours in moved.items()})
        return dataset.rename_columns({f"\0{ours}": ours for ours in moved.values()})

    def _with_copies(self, dataset: Data, given: list[str]) -> Data:
        """Reward functions get the user's columns as they were passed."""
        settled = {name for pair in (self.columns or {}).items() for name in pair} - {"prompt"}
        names = [name for name in given if name in (*_CHANGED, *settled) and not is_internal(name)]
        if self.task.answers or not names:
            return dataset
        if isinstance(dataset, IterableDataset):
            return dataset.map(partial(_copies, names))
        return with_columns(dataset, dataset.select_columns(names).rename_columns({n: COPIED + n for n in names}))

    def _refuse_unread_mapping(self, given: list[str], layout: Layout | None) -> None:
        """`given` are the dataset's columns before they were renamed."""
        tokens = [column for column in given if column in TOKENS]
        untemplated = tokens or [ours for ours in self.mapped if ours in TOKENS] or [self.text_field]
        read = layout.columns if layout else untemplated
        always = (*TOKENS, *MEDIA_COLUMNS, *NUMBERS.get(self.task, ()), "chat_template_kwargs")
        for ours, theirs in self.mapped.items():
            is_applied = theirs in given and not (tokens and ours in given)
            if not is_applied or ours in (*read, *always) or is_internal(theirs):
                continue
            remedy = f'Name all the columns to read, or set {{"{theirs}": null}}.'
            if read == [self.text_field]:
                remedy = how_to_train(theirs, self.mapped.get(self.text_field, self.text_field))
            raise ValueError(f"`dataset_columns` maps `{theirs}` to `{ours}`, but only {read} would be read. {remedy}")

    def _layout(self, rows: list[Row], given: list[str], name: str) -> Layout | None:
        try:
            layout = recognise(rows, self.layout_task, self.text_field, list(self.columns or ()), self.has_system)
            if self.task.answers:
                self._refuse_unread_mapping(given, layout)
        except ValueError as error:
            raise ValueError(escape(f"The {name} dataset cannot be read: {error}")) from error
        return layout

    def _say_what_is_read(self, first: Row, layout: Layout, name: str) -> None:
        theirs = [self.mapped.get(column, column) for column in layout.columns]
        shown = [
            column.replace("trl_", "the template for the ") if is_internal(column) else column for column in theirs
        ]
        form = "a conversation" if layout.is_chat else "plain text"
        note = f"Read {shown} of the {name} dataset as {form} in {list(layout.targets)}."
        read = (*layout.columns, *MEDIA_COLUMNS, *NUMBERS.get(self.task, ()), "chat_template_kwargs")
        unread = [column[:60] for column in first if column not in read and not is_internal(column)]
        is_listed = unread and self.task.answers and not any(map(is_internal, theirs))
        warn(f"{note} Not read: {unread[:30]}." if is_listed else note)

    def __call__(self, dataset: Data, findings: Findings) -> Reading:
        """Read a dataset, unless it has been read. Its rows keep their order, and gain their origins."""
        given = column_names(dataset) if is_readable(dataset) else []
        if given and self.sees_images:
            dataset = with_image_column(dataset, self.columns or {})
        if ORIGIN in given and (rows := _head(dataset)):
            return _as_read(dataset, rows[0])
        return self.read(dataset, findings) if given else Reading(dataset)

    def read(self, dataset: Data, findings: Findings, total: int | None = None, is_quiet: bool = False) -> Reading:
        """`total` is the number of rows that `findings` are of, if that is more than `dataset` has."""
        given = column_names(dataset)
        dataset = self.renamed(self._with_copies(dataset, given))
        if not (rows := _head(dataset)):
            return Reading(dataset)
        first, layout = rows[0], self._layout(rows, given, findings.name)
        is_running_text = layout is None and self.task is Task.SFT and "input_ids" not in first
        faults = list(unread_margins(first, self.task))
        for column in video_ids(rows):
            faults.append(Fault("column_ignored", f"`{column}` holds no files or frames, so it is not read."))
        if is_running_text:
            faults += unread_labels(rows, self.text_field, self.mapped.get(self.text_field, self.text_field))
        for fault in faults:
            findings.add(fault)

        left_out = misleading(first, layout, self.task, self.text_field) + video_ids(rows)
        names = tuple(name for name in column_names(dataset) if name not in left_out)
        dataset = with_origins(dataset.remove_columns(left_out) if left_out else dataset, findings.name)
        converter = Converter(self.task, layout, names, dataset.features or Features(), self.joins_text)
        judged = converter.judged(dataset, findings.name, self.num_proc)
        result = sifted(judged, findings, total)
        if layout is None:
            return Reading(result, is_running_text, columns=(self.text_field if is_running_text else "tokens",))
        is_news = layout.is_foreign or self.columns or (judged is not dataset and isinstance(dataset, Dataset))
        if is_news and not is_quiet:
            self._say_what_is_read(first, layout, findings.name)
        return Reading(result, True, layout.is_chat, tuple(layout.columns))


def text_field_of(args: object) -> str:
    """Return the column of running text. Only SFT's config has a field for it."""
    return getattr(args, "dataset_text_field", "text")
