"""Read rows for the trainers that tokenize in their own way, and refuse what they would leave out."""

from dataclasses import replace
from functools import partial

from datasets import IterableDataset
from transformers import TrainingArguments

from ..common.findings import Findings, refuse
from ..common.origins import ORIGIN, Origin, naming
from ..data.dataset import Data, Datasets, Row, column_names, each_dataset, is_readable, undecoded
from ..data.example import TEXT_COLUMNS, with_system
from ..data.layouts.known import is_internal
from ..data.layouts.reader import Reader
from ..data.layouts.turns import is_masked
from ..data.media.rows import MEDIA_COLUMNS, has_media
from ..data.task import Task


_OF_TEMPLATE = ("tools", "chat_template_kwargs")


def _refuse_unread(unread: tuple[str, ...], row: Row) -> bool:
    with naming(Origin.of(row)):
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


def _read(args: TrainingArguments, reader: Reader, unread: tuple[str, ...], dataset: Data, name: str) -> Data:
    if not is_readable(dataset):
        return dataset
    findings = Findings.of(args, name)
    dataset = reader(dataset, findings).dataset
    refuse(findings.items)
    if isinstance(dataset, IterableDataset):
        dataset = dataset.filter(partial(_refuse_unread, unread))
    else:
        names = [column for column in dataset.column_names if column in (*TEXT_COLUMNS, *unread, ORIGIN)]
        for row in undecoded(dataset.select_columns(names).with_format(None)):
            _refuse_unread(unread, row)
    dataset = dataset.remove_columns(list(filter(is_internal, column_names(dataset))))
    return dataset.map(partial(with_system, text=args.system_prompt)) if reader.has_system else dataset


def _read_both(
    args: TrainingArguments, task: Task, unread: tuple[str, ...], train_dataset: Data, eval_dataset: Datasets
) -> tuple[Data, Datasets]:
    read = partial(_read, args, Reader.of(task, args), unread)
    return each_dataset(read, train_dataset, "train"), each_dataset(read, eval_dataset, "eval")


def read_pairs(args: TrainingArguments, train_dataset: Data, eval_dataset: Datasets) -> tuple[Data, Datasets]:
    """Return both datasets as pairs of text, in trl's format."""
    return _read_both(args, Task.DPO, MEDIA_COLUMNS, train_dataset, eval_dataset)


def read_student_prompts(
    args: TrainingArguments, train_dataset: Data, eval_dataset: Datasets
) -> tuple[Data, Datasets]:
    """Read prompts, with their images, for distillation."""
    return _read_both(args, Task.GRPO, ("video", "videos", *_OF_TEMPLATE), train_dataset, eval_dataset)


def _joined(row: Row) -> Row:
    if not isinstance(row["prompt"], list):
        raise ValueError('GKD trains on conversations. Set `dataset_columns` to {"question": "prompt"} to make them.')
    return {"messages": row["prompt"] + row["completion"]}


def _read_messages(args: TrainingArguments, dataset: Data, name: str) -> Data:
    names = column_names(dataset) if is_readable(dataset) else ["input_ids"]
    if "input_ids" in names or ("prompt" in names and "messages" in names):
        return dataset
    dataset = _read(args, replace(Reader.of(Task.SFT, args), joins_text=True), _OF_TEMPLATE, dataset, name)
    is_split = "completion" in column_names(dataset)
    return dataset.map(_joined, remove_columns=["prompt", "completion"]) if is_split else dataset


def read_conversations(args: TrainingArguments, dataset: Data, name: str) -> Data:
    """Read `messages` for GKD, whose collator also takes tokens with a `prompt` that is already rendered."""
    return each_dataset(partial(_read_messages, args), dataset, name)
