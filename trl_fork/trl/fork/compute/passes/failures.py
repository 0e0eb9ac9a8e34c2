"""Say what to change when memory has run out for good."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ...data.media.rows import MEDIA_COLUMNS, Row
from .running import RowTooLong


_ANSWERS = ("input_ids", "chosen_ids", "rejected_ids", "completion_ids")
_TEXTS = ("prompt", "completion", "chosen", "rejected", "messages", "text", *MEDIA_COLUMNS)
_SMALLER_MODEL = "Train a LoRA, load the model in 4 bits, or shard it with ZeRO-3 or FSDP."
_USEFUL_LENGTH = 8


def longest_row(dataset: Dataset) -> int:
    """Return the number of the row with the most tokens or, if the rows are not tokenized ahead, the most bytes."""
    names = [name for name in ("prompt_ids", *_ANSWERS) if name in dataset.column_names]
    texts = [name for name in _TEXTS if name in dataset.column_names]
    tables = dataset.select_columns(names or texts or dataset.column_names).with_format("arrow")
    sizes = []
    for table in tables.iter(1000 if names else 64):
        if names:
            sizes.append(sum(pc.list_value_length(table[name]).to_numpy() for name in names))
        else:
            sizes.append(np.array([table.slice(row, 1).nbytes for row in range(len(table))]))
    return int(np.concatenate(sizes).argmax())


def _sequences(row: Row) -> Iterator[list[int]]:
    return (row.get("prompt_ids", []) + row[name] for name in _ANSWERS if name in row)


def _row_number(dataset: object, ids: list[int]) -> int | None:
    """Find the row that a sequence was cut from."""
    if not isinstance(dataset, Dataset) or not set(_ANSWERS) & set(dataset.column_names):
        return None
    names = [name for name in ("prompt_ids", *_ANSWERS) if name in dataset.column_names]
    for number, row in enumerate(dataset.select_columns(names).with_format(None)):
        if any(ids in (sequence[: len(ids)], sequence[-len(ids) :]) for sequence in _sequences(row)):
            return number
    return None


def too_long(
    failure: RowTooLong, fitting: int, dataset: object, tokenizer: PreTrainedTokenizerBase, setting: str
) -> str:
    """`fitting` is a length that fits, and `setting` is what limits a row's length."""
    ids = max(failure.sequences, key=len)
    number = _row_number(dataset, ids)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    row = f"The row that ends in {text[-80:]!r}" if number is None else f"Row {number} of the train dataset"
    remedy = f"Rows of {fitting:,} tokens would fit: set {setting.format(fitting)}."
    return f"{row} has {len(ids):,} tokens, and runs out of memory even alone and with activation checkpointing. " + (
        remedy if fitting >= _USEFUL_LENGTH else f"So does any row. {_SMALLER_MODEL}"
    )


def what_to_lower(budget: int | None, obstacle: str | None, can_repeat: bool) -> str:
    """Return the advice for a lack of memory that no smaller pass was tried for."""
    if obstacle is not None:
        return (
            f"The step cannot be run in smaller passes, since {obstacle}. Lower `per_device_train_batch_size`, and raise "
            "`gradient_accumulation_steps` to match."
        )
    if not can_repeat:
        setting = (
            'Set `max_tokens_per_pass="auto"`' if budget is None else f"Set `max_tokens_per_pass` below {budget:,}"
        )
        return f"With sharded weights or gradients, a step cannot be run again. {setting}."
    return f"Memory ran out where smaller passes do not help, such as in the optimizer's step. {_SMALLER_MODEL}"
