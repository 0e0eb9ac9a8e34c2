"""Read rows for the trainers that tokenize in their own way, and refuse what they would leave out."""

from functools import partial
from typing import Any

from datasets import IterableDataset
from transformers import TrainingArguments

from ..media import MEDIA_COLUMNS, Row, has_media, naming_row, undecoded
from .example import TEXT_COLUMNS
from .reading.reader import Reader
from .reading.storage import is_readable
from .reading.turns import is_masked
from .task import Task


def _refuse_unread(unread: tuple[str, ...], name: str, row: Row, index: int) -> bool:
    with naming_row(index, name):
        for column in unread:
            if row.get(column) not in (None, "", "[]", [], {}):
                raise ValueError(
                    f"it has `{column}`, which this trainer would leave out. Use DPO or GRPO, or set `dataset_columns` "
                    f'to {{"{column}": null}}.'
                )
        texts = {key: row[key] for key in ("prompt", "chosen", "rejected") if isinstance(row.get(key), list)}
        if "image" in unread and has_media(texts):
            raise ValueError("it has an image or a video, which this trainer would leave out. Use DPO.")
        if any(is_masked(turn) for key in ("chosen", "rejected") for turn in texts.get(key, ())):
            raise ValueError("a turn of its answer is marked as not trained, but this trainer scores all. Use DPO.")
    return True


def read_plain(task: str, args: TrainingArguments, train_dataset: Any, eval_dataset: Any) -> tuple[Any, Any]:
    """Return both datasets in trl's format: pairs of text for "dpo", and prompts with at most an `image` for "grpo"."""
    reader = Reader(Task(task), args.dataset_columns)
    unread = MEDIA_COLUMNS if reader.task.answers else (*MEDIA_COLUMNS[1:], "tools", "chat_template_kwargs")

    def read(dataset: Any, name: str) -> Any:
        if isinstance(dataset, dict):
            return type(dataset)({key: read(item, key) for key, item in dataset.items()})
        if not is_readable(dataset):
            return dataset
        dataset, refuse = reader(dataset, name).announced(), partial(_refuse_unread, unread, name)
        if isinstance(dataset, IterableDataset):
            return dataset.filter(refuse, with_indices=True)
        names = [column for column in dataset.column_names if column in (*TEXT_COLUMNS, *unread)]
        for index, row in enumerate(undecoded(dataset.select_columns(names).with_format(None))):
            refuse(row, index)
        return dataset

    return read(train_dataset, "train"), read(eval_dataset, "eval")
