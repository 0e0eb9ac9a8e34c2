"""The columns of numbers that a trainer reads. They may be typed as text, under a header in any letter case."""

import math
import re
from functools import partial

from datasets import Dataset, IterableDataset, Value

from ..bad_rows import refusal
from ..media.rows import Row
from ..media.scanning import naming_row, with_columns
from ..task import Task
from .storage import column_names


# For each task, its columns, and the value of a blank cell if it has one
NUMBERS: dict[Task, dict[str, float | None]] = {
    Task.REWARD: {"margin": 0.0},
    Task.DPO: {"ref_chosen_logps": None, "ref_rejected_logps": None},
    Task.KTO: {"ref_logps": None, "ref_KL_logps": None},
}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})")  # with three digits, it may separate thousands


def number_in(row: Row, column: str, blank: float | None) -> float:
    text = "" if row.get(column) is None else str(row[column]).strip()
    if text in ("", "nan") and blank is not None:
        return blank
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"its `{column}` is {text[:40]!r}, which is not a number such as 0.5. Correct it.")
    return number


def _of_stream(column: str, name: str, blank: float | None, dataset_name: str, row: Row, index: int) -> Row:
    with naming_row(index, dataset_name):
        return {name: number_in(row, column, blank)}


def _converted(dataset: Dataset, column: str, name: str, blank: float | None, dataset_name: str) -> Dataset:
    values = dataset.with_format(None)[column][:]
    is_typed = dataset.features[column] in (Value("float32"), Value("float64"))
    if column == name and is_typed and all(value is not None and math.isfinite(value) for value in values):
        return dataset
    numbers, causes = [], {}
    for index, value in enumerate(values):
        try:
            numbers.append(_of_stream(column, name, blank, dataset_name, {column: value}, index)[name])
        except ValueError as error:
            causes[index] = str(error)
    if causes:
        raise refusal(causes, len(dataset))
    return with_columns(dataset.remove_columns(column), Dataset.from_dict({name: numbers}))


def with_numbers(dataset: Dataset | IterableDataset, task: Task, dataset_name: str) -> Dataset | IterableDataset:
    """Return `dataset` with a float in every row of each column that `task` reads as a number."""
    names = {name.lower(): name for name in NUMBERS.get(task, ())}
    for column in column_names(dataset) if names else ():
        if (name := names.get(column.strip().lower())) is None:
            continue
        options = column, name, NUMBERS[task][name], dataset_name
        if isinstance(dataset, Dataset):
            dataset = _converted(dataset, *options)
        else:
            dataset = dataset.map(
                partial(_of_stream, *options), with_indices=True, remove_columns=[column] * (column != name)
            )
    return dataset


def unread_margins(row: Row, task: Task, dataset_name: str) -> list[str]:
    """A warning if pairs have a margin, and `task` has none in its loss."""
    columns = [name for name in row if name.strip().lower() == "margin" and task in (Task.DPO, Task.KTO)]
    return [
        f'`{name}` of the {dataset_name} dataset is not read: only reward training has margins. To leave it out, set `dataset_columns` to {{"{name}": null}}.'
        for name in columns
    ]
