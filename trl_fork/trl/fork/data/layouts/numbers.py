"""The columns of numbers that a trainer reads, or must refuse. They may be typed as text."""

import math
import re

from ..media.rows import Row
from ..task import Task
from .turns import LOSS_KEYS


# For each task, its columns, and the value of a blank cell if it has one
NUMBERS: dict[Task, dict[str, float | None]] = {
    Task.REWARD: {"margin": 0.0},
    Task.DPO: {"ref_chosen_logps": None, "ref_rejected_logps": None},
    Task.KTO: {"ref_logps": None, "ref_KL_logps": None},
}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})")  # with three digits, it may separate thousands
_NUMBER = re.compile(r"-?\d+(\.\d*)?")


def _number_in(row: Row, column: str, blank: float | None) -> float:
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


def numbers_in(row: Row, task: Task) -> dict[str, float]:
    return {name: _number_in(row, name, blank) for name, blank in NUMBERS.get(task, {}).items() if name in row}


def refuse_weight(row: Row) -> None:
    """Refuse a row that asks for a weight of its own."""
    for key in row.keys() & LOSS_KEYS:
        value = str(row[key]).strip().lower()
        is_weight = key.endswith(("weight", "scale")) and _NUMBER.fullmatch(value) and float(value) != 1
        if is_weight or value in ("0", "false"):
            raise ValueError(
                f"it has `{key}: {value}`, but every row is trained fully. Remove such rows, or set `dataset_columns` to "
                f'{{"{key}": null}} if the column means something else.'
            )
