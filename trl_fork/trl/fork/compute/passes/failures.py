"""Say what to change when memory has run out for good."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ...common.origins import Origin
from ...data.dataset import Row
from ...data.media.rows import MEDIA_COLUMNS
from ...data.verdicts import origins_at
from .running import Passes, RowTooLong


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


def origins_of(dataset: object, sequences: list[list[int]]) -> list[Origin]:
    """Find the rows that some sequences were cut from."""
    if not isinstance(dataset, Dataset) or not set(_ANSWERS) & set(dataset.column_names):
        return []
    names = [name for name in ("prompt_ids", *_ANSWERS) if name in dataset.column_names]
    left, numbers = list(sequences), []
    for number, row in enumerate(dataset.select_columns(names).with_format(None)):
        found = [ids for ids in left for own in _sequences(row) if ids in (own[: len(ids)], own[-len(ids) :])]
        numbers += [number] * bool(found)
        left = [ids for ids in left if ids not in found]
        if not left:
            break
    return origins_at(dataset, numbers)


def too_long(
    failure: RowTooLong, fitting: int, dataset: object, tokenizer: PreTrainedTokenizerBase, setting: str
) -> str:
    """`fitting` is a length that fits, and `setting` is what limits a row's length."""
    ids = max(failure.sequences, key=len)
    origins = origins_of(dataset, [ids])
    text = tokenizer.decode(ids, skip_special_tokens=True)
    row = str(origins[0]) if origins else f"The row that ends in {text[-80:]!r}"
    remedy = f"Rows of {fitting:,} tokens would fit: set {setting.format(fitting)}."
    return f"{row} has {len(ids):,} tokens, and runs out of memory even alone and with activation checkpointing. " + (
        remedy if fitting >= _USEFUL_LENGTH else f"So does any row. {_SMALLER_MODEL}"
    )


def what_to_lower(passes: Passes) -> str:
    """Return the advice for a lack of memory that no smaller pass was tried for."""
    budget, obstacle, processes = passes.budget.training, passes.obstacle, passes.processes
    if obstacle is not None:
        return (
            f"The step cannot be run in smaller passes, since {obstacle}. Lower `per_device_train_batch_size`, and raise "
            "`gradient_accumulation_steps` to match."
        )
    is_ddp = processes.accelerator.num_processes > 1 and not processes.are_in_lockstep
    if not processes.can_repeat_step and is_ddp and budget is None:
        return 'Under DDP, a step is run again in smaller passes only with `max_tokens_per_pass="auto"` or `auto_find_batch_size`.'
    if not processes.can_repeat_step:
        setting = (
            'Set `max_tokens_per_pass="auto"`' if budget is None else f"Set `max_tokens_per_pass` below {budget:,}"
        )
        return f"With sharded weights or gradients, a step cannot be run again. {setting}."
    return f"Memory ran out where smaller passes do not help, such as in the optimizer's step. {_SMALLER_MODEL}"
