"""Read rows for the trainers that tokenize in their own way, and refuse what they would leave out."""

from dataclasses import replace
from functools import partial

from datasets import IterableDataset
from transformers import TrainingArguments

from ..data.example import TEXT_COLUMNS
from ..data.layouts.reader import Reader
from ..data.layouts.storage import Data, Datasets, column_names, each_dataset, is_readable
from ..data.layouts.turns import is_masked
from ..data.media.rows import MEDIA_COLUMNS, Row, has_media
from ..data.media.scanning import naming_row, undecoded
from ..data.task import Task


_OF_TEMPLATE = ("tools", "chat_template_kwargs")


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


def _read(reader: Reader, unread: tuple[str, ...], dataset: Data, name: str) -> Data:
    if not is_readable(dataset):
        return dataset
    dataset, refuse = reader(dataset, name).announced(), partial(_refuse_unread, unread, name)
    if isinstance(dataset, IterableDataset):
        return dataset.filter(refuse, with_indices=True)
    names = [column for column in dataset.column_names if column in (*TEXT_COLUMNS, *unread)]
    for index, row in enumerate(undecoded(dataset.select_columns(names).with_format(None))):
        refuse(row, index)
    return dataset


def _read_both(
    reader: Reader, unread: tuple[str, ...], train_dataset: Data, eval_dataset: Datasets
) -> tuple[Data, Datasets]:
    read = partial(_read, reader, unread)
    return each_dataset(read, train_dataset, "train"), each_dataset(read, eval_dataset, "eval")


def read_pairs(args: TrainingArguments, train_dataset: Data, eval_dataset: Datasets) -> tuple[Data, Datasets]:
    """Return both datasets as pairs of text, in trl's format."""
    return _read_both(Reader.of(Task.DPO, args), MEDIA_COLUMNS, train_dataset, eval_dataset)


def read_student_prompts(
    args: TrainingArguments, train_dataset: Data, eval_dataset: Datasets
) -> tuple[Data, Datasets]:
    """Read prompts, with their images, for distillation."""
    return _read_both(Reader.of(Task.GRPO, args), ("video", "videos", *_OF_TEMPLATE), train_dataset, eval_dataset)


def _joined(row: Row) -> Row:
    if not isinstance(row["prompt"], list):
        raise ValueError('GKD trains on conversations. Set `dataset_columns` to {"question": "prompt"} to make them.')
    return {"messages": row["prompt"] + row["completion"]}


def _read_messages(reader: Reader, dataset: Data, name: str) -> Data:
    names = column_names(dataset) if is_readable(dataset) else ["input_ids"]
    if "input_ids" in names or ("prompt" in names and "messages" in names):
        return dataset
    dataset = _read(reader, _OF_TEMPLATE, dataset, name)
    is_split = "completion" in column_names(dataset)
    return dataset.map(_joined, remove_columns=["prompt", "completion"]) if is_split else dataset


def read_conversations(args: TrainingArguments, dataset: Data, name: str) -> Data:
    """Read `messages` for GKD, whose collator also takes tokens with a `prompt` that is already rendered."""
    reader = replace(Reader.of(Task.SFT, args), joins_text=True)
    return each_dataset(partial(_read_messages, reader), dataset, name)
