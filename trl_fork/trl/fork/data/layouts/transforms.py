"""Apply the user's function, which maps a row to one of a known layout, or to `None`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from datasets import Dataset

from ..media.rows import Row
from ..media.scanning import naming_row, undecoded
from .storage import Data, column_names, rows_of


def transformed(function: Any, row: dict[str, Any]) -> dict[str, Any] | None:
    try:
        result = function(row)
    except Exception as error:
        raise ValueError(f"the transform raised {type(error).__name__} ({error}). Correct it, or the row.") from error
    if not isinstance(result, dict | None):
        raise ValueError(f"the transform returned a {type(result).__name__}. Return a dictionary, or None.")
    return result


def _of_batch(function: Any, name: str, batch: Row, indices: list[int]) -> dict[str, list[Any]]:
    rows: list[Row] = []
    for row, index in zip(rows_of(batch), indices, strict=True):
        with naming_row(index, name):
            rows += filter(None, [transformed(function, dict(row))])
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def transform_dataset(dataset: Data, function: Callable[[dict[str, Any]], Any], name: str) -> Data:
    """Nothing is taken from the cache, which would not see an edit of the function."""
    options = {"load_from_cache_file": False} if isinstance(dataset, Dataset) else {}
    options |= {"batched": True, "with_indices": True}
    return undecoded(dataset).map(partial(_of_batch, function, name), remove_columns=column_names(dataset), **options)
