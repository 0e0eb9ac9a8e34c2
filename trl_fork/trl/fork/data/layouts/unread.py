"""The columns that a layout does not read: those that would mislead a trainer, and those that were meant to be read."""

import json
import os
import re
from collections.abc import Iterator, Mapping

from datasets import Dataset

from ...common.escaping import warn
from ...common.findings import Fault
from ..dataset import Data, Row, undecoded, with_columns
from ..media.rows import MEDIA_COLUMNS, has_media, looks_like_image
from ..task import Task
from .known import ANSWERS, QUESTIONS, Layout, is_internal


_OWN_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "conversations")
_FILE_NAME = re.compile(r"[/\\]|\.\w{2,4}$|^data:")
_CLASS_NAME = re.compile(r"label|categor|class|intent|topic|sentiment|target")
# Where a document comes from, or how it was filtered: corpora have such columns, with few values
_PROVENANCE = re.compile(
    r"(^|_)(id|source|src|url|lang|licen[cs]e|meta|date|time|year|dataset|split|dump|score|count)"
)
_LONGEST_CLASS = 64  # characters


def how_to_train(answer: str, question: str) -> str:
    """The remedy for a column of answers beside one that is read as running text."""
    mapping = json.dumps({"question": question, "answer": answer}, ensure_ascii=False)
    return f"To train `{answer}` as the answer to `{question}`, set `dataset_columns` to {mapping}."


def video_ids(rows: list[Row]) -> list[str]:
    """The `video` columns that hold ids or titles, rather than videos."""

    def is_id(value: object) -> bool:
        if isinstance(value, str):
            return not (_FILE_NAME.search(value) or os.path.exists(value))
        return isinstance(value, int | float)

    columns = {name: [row[name] for row in rows if row.get(name) not in (None, "")] for name in ("video", "videos")}
    return [name for name, values in columns.items() if values and all(map(is_id, values))]


def with_image_column(dataset: Data, columns: Mapping[str, str | None]) -> Data:
    """If the rows have no media under a name of ours, copy the column that holds images, unless `columns` settles it."""
    first: Row = next(iter(undecoded(dataset).with_format(None)), {})
    if has_media(first) or not {*first, *columns}.isdisjoint(MEDIA_COLUMNS):
        return dataset
    spoken_for = (*columns, *columns.values(), *QUESTIONS, *ANSWERS, *_OWN_COLUMNS, "text")
    names = [
        name for name in first if name not in spoken_for and not is_internal(name) and looks_like_image(first[name])
    ]
    if len(names) > 1:
        raise ValueError(
            f'{names} all hold images. Set `dataset_columns` to {{"image": "{names[0]}"}}, or to another.'
        )
    if not names:
        return dataset
    warn(
        f'`{names[0]}` is read as the rows\' images. To leave it out, set `dataset_columns` to {{"{names[0]}": null}}.'
    )
    if isinstance(dataset, Dataset):
        return with_columns(dataset, dataset.select_columns(names).rename_column(names[0], "image"))
    return undecoded(dataset).map(lambda row: {"image": row[names[0]]})


def misleading(first: Row, layout: Layout | None, task: Task, text_field: str) -> list[str]:
    """The columns that are not read, but that a trainer would act on."""
    if not task.answers:  # reward functions get every column
        return []
    # SFT would take classes for its token labels
    classes = ["labels"] * (task is Task.SFT and not isinstance(first.get("labels", []), list))
    if layout is None:
        is_text = task is Task.SFT and "input_ids" not in first
        return classes + [name for name in _OWN_COLUMNS if name in first and is_text and name != text_field]
    unread = [name for name in _OWN_COLUMNS if name in first and name not in (*layout.columns, *layout.targets)]
    if not layout.is_chat:
        return unread + classes + [text_field] * (task is Task.SFT and text_field in first)
    # Trainers tell a conversation from plain text by whichever of these columns they come upon
    return classes + [name for name in unread if name in ("prompt", "conversations") or type(first[name]) is not list]


def unread_margins(first: Row, task: Task) -> Iterator[Fault]:
    for name in first if task in (Task.DPO, Task.KTO) else ():
        if name.strip().lower() == "margin":
            remedy = f'To leave it out, set `dataset_columns` to {{"{name}": null}}.'
            yield Fault("column_ignored", f"`{name}` is not read: only reward training has margins. {remedy}")


def unread_labels(rows: list[Row], text_field: str, text_column: str) -> Iterator[Fault]:
    """
    Find the columns of classes or answers beside running text, which the user knows as `text_column`.

    A name that says so makes that an error. Short values that repeat make it a warning.
    """
    for name in rows[0]:
        values = [row[name] for row in rows if row.get(name) is not None]
        if name == text_field or is_internal(name) or not values or not all(isinstance(v, str | int) for v in values):
            continue
        is_short = max(len(str(value)) for value in values) <= _LONGEST_CLASS
        is_certain = name.lower() in ANSWERS or (is_short and bool(_CLASS_NAME.search(name.lower())))
        repeats = is_short and 2 <= len(set(values)) <= 0.75 * len(rows) and not _PROVENANCE.search(name.lower())
        if is_certain or repeats:
            cause = f"`{name}` looks like a label, but only `{text_column}` is trained, as plain text."
            remedy = f'{how_to_train(name, text_column)} If it is no answer, set that to {{"{name}": null}}.'
            examples = ", ".join(sorted(set(map(str, values)))[:10])
            yield Fault("column_ignored", f"{cause} {remedy}", examples, is_certain)
