"""Hold out some rows for evaluation, with no prompt on both sides."""

import random

from ..media import undecoded
from ..rows import Reader
from ..rows.example import prompt_key
from ..rows.reading.storage import Data


def hold_out(dataset: Data, size: float, seed: int, reader: Reader) -> tuple[Data, Data]:
    """Return the rows to train on and those held out. `size` is a share of the rows or, from 1 up, a number."""
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(reader(undecoded(dataset)).dataset):
        groups.setdefault(prompt_key(row, reader.task, reader.text_field), []).append(index)
    total = sum(map(len, groups.values()))
    wanted = max(round(size * total), 1) if size < 1 else size
    if size <= 0 or wanted >= total or len(groups) < 2:
        raise ValueError(
            f"--test_split_size {size:g} cannot be held out of {total:,} rows with {len(groups):,} different prompts. "
            "Give a share between 0 and 1, or --dataset_eval_file."
        )
    held: set[int] = set()
    for group in random.Random(seed).sample(list(groups.values()), len(groups) - 1):
        if len(held) < wanted:
            held.update(group)
    train = dataset.filter(lambda _, index: index not in held, with_indices=True)
    return train, dataset.filter(lambda _, index: index in held, with_indices=True)
