"""Refuse a row that asks for a weight of its own, since every row is trained fully."""

import re
from functools import partial

from datasets import Dataset, IterableDataset

from ..bad_rows import refusal
from ..media.rows import Row
from ..media.scanning import naming_row
from .turns import LOSS_KEYS


_NUMBER = re.compile(r"-?\d+(\.\d*)?")


def check_weight(row: Row) -> None:
    for key in LOSS_KEYS:
        value = str(row.get(key)).strip().lower()
        is_weight = key.endswith(("weight", "scale")) and _NUMBER.fullmatch(value) and float(value) != 1
        if is_weight or value in ("0", "false"):
            raise ValueError(
                f"it has `{key}: {value}`, but every row is trained fully. Remove such rows, or set `dataset_columns` to "
                f'{{"{key}": null}} if the column means something else.'
            )


def refuse_weight(name: str, row: Row, index: int) -> bool:
    with naming_row(index, name):
        check_weight(row)
    return True


def refusing_weights(dataset: Dataset | IterableDataset, keys: list[str], name: str) -> Dataset | IterableDataset:
    if keys and isinstance(dataset, IterableDataset):
        return dataset.filter(partial(refuse_weight, name), with_indices=True)
    causes = {}
    for index, row in enumerate(dataset.select_columns(keys).with_format(None) if keys else ()):
        try:
            refuse_weight(name, row, index)
        except ValueError as error:
            causes[index] = str(error)
    if causes:
        raise refusal(causes, len(dataset))
    return dataset
