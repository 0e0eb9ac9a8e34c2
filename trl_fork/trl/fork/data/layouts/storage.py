"""Get conversations out of Arrow, and back into it, as they were meant."""

import base64
import copy
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Image, IterableDataset, Json, Value, Video
from datasets.features.features import FeatureType
from datasets.fingerprint import Hasher

from trl import __version__

from ..media.rows import Row
from ..media.scanning import walk


# A user's own collator may read a dataset of another kind, which `is_readable` tells apart
Data: TypeAlias = Dataset | IterableDataset
Datasets: TypeAlias = Data | dict[str, Data] | None


def is_readable(dataset: Data) -> bool:
    """A dataset of another kind, or with a transform, is the user's own business."""
    if isinstance(dataset, Dataset):
        return dataset.format["type"] != "custom"
    return isinstance(dataset, IterableDataset)


def each_dataset(change: Callable[[Data, str], Data], datasets: Datasets, name: str) -> Datasets:
    """Call `change` with a dataset and its name, or with each one in a dictionary. `None`, or a key, stays as it is."""
    if not isinstance(datasets, dict):
        return datasets if datasets is None or isinstance(datasets, str) else change(datasets, name)
    result = copy.copy(datasets)
    result.update({key: each_dataset(change, item, key) for key, item in datasets.items()})
    return result


def by_name(datasets: Datasets, name: str = "eval") -> dict[str, Data]:
    """Return a dictionary of datasets, given that, one dataset, or `None`."""
    return datasets if isinstance(datasets, dict) else {} if datasets is None else {name: datasets}


def column_names(dataset: Dataset | IterableDataset) -> list[str]:
    return dataset.column_names or list(next(iter(dataset), ()))


def rows_of(batch: Row) -> Iterator[Row]:
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def map_rows(dataset: Dataset, function: Callable[..., object], key: object, **kwargs: Any) -> Dataset:
    """`Dataset.map`, cached under `key`, and under our version so that the cache does not outlive a change of code."""
    fingerprint = Hasher.hash((dataset._fingerprint, key, __version__))
    return dataset.map(function, new_fingerprint=fingerprint, **kwargs)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the progress bars of `datasets`, for a step that means nothing to the user."""
    was_quiet = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if not was_quiet:
            datasets.enable_progress_bars()


def with_columns(dataset: Dataset, added: Dataset) -> Dataset:
    """
    Put the columns of `added` beside those of `dataset`, and copy none of its images.

    `datasets` first writes out a dataset that was shuffled or split. If that has images, the new columns are brought
    into the order of the stored rows instead.
    """
    is_heavy = any(isinstance(item, Image | Video) or item == Value("binary") for item in walk(dataset.features))
    if dataset._indices is None or not is_heavy:
        with quietly():
            return datasets.concatenate_datasets([dataset, added], axis=1)
    indices = dataset._indices.column(0).to_numpy()
    places = np.full(len(dataset.data), -1)
    places[indices[::-1]] = np.arange(len(indices))[::-1]
    spread = added.with_format("arrow")[:].take(pa.array(places, mask=places < 0))
    stored = Dataset(dataset.data, dataset.info, fingerprint=Hasher.hash((dataset._fingerprint, "stored")))
    joined = datasets.concatenate_datasets([stored, Dataset(spread, fingerprint=added._fingerprint)], axis=1)
    return joined.select(indices, keep_in_memory=True)


def without(dataset: Data, *names: str) -> Data:
    """Remove those of the columns that `dataset` may have."""
    known = dataset.column_names
    return dataset.remove_columns([name for name in names if known is None or name in known])


def restored(value: Any, feature: FeatureType | None) -> Any:
    """
    Undo what Arrow did to a value of the type `feature`, which is `None` if it is not known.

    A struct gives each of its values the keys of all the others, as nulls. `Json` reads 0.3 as 0.30000000000000004.
    """
    if isinstance(value, list):
        inner = getattr(feature, "feature", feature)
        return [restored(item, inner) for item in value]
    if isinstance(value, float) and isinstance(feature, Json):
        return float(f"{value:.15g}")
    if not isinstance(value, dict):
        return value
    inner = {key: feature.get(key) if isinstance(feature, dict) else feature for key in value}
    nulls = [key for key, item in value.items() if item is None]
    # A key that is null in every row was written so by someone
    if isinstance(feature, Json) or all(inner[key] == Value("null") for key in nulls):
        nulls = []
    is_turn = "role" in value
    return {
        key: restored(item, inner[key])
        for key, item in value.items()
        if key not in nulls or (is_turn and key == "content")
    }


def _media_source(value: Any) -> str:
    if isinstance(value, bytes):
        return portable(value)
    raise ValueError(f"a turn holds a {type(value).__name__}, which cannot be stored. Give a path or bytes.")


def _stored_call(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments are kept as JSON text, in which numbers stay exact. They are parsed again for the template."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _stored_call(call["function"])}
    if isinstance(call.get("arguments"), dict):
        return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return call


def with_exact_calls(turn: dict[str, Any]) -> dict[str, Any]:
    calls = turn.get("tool_calls")
    return turn | {"tool_calls": list(map(_stored_call, calls))} if calls and isinstance(calls, list) else turn


def portable(value: Any) -> Any:
    """What JSON can hold of a value. An image that is stored in the row becomes a data URL."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None):
        return portable(value["bytes"]) or value["path"]
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, dict):
        return {key: portable(item) for key, item in with_exact_calls(value).items()}
    return list(map(portable, value)) if isinstance(value, list) else value


def stored(value: Any, feature: FeatureType | None) -> Any:
    """Encode a converted value for a column of the type `feature`."""
    if value is not None and feature == datasets.List(Json()):
        return [json.dumps(with_exact_calls(turn), default=_media_source) for turn in value]
    is_text = feature in (Value("string"), Json())
    return json.dumps(value, ensure_ascii=False) if is_text and isinstance(value, list | dict) else value


def _leaves(name: str, array: pa.Array | pa.ChunkedArray) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(array, pa.ChunkedArray):
        for chunk in array.chunks:
            yield from _leaves(name, chunk)
    elif isinstance(array, pa.ExtensionArray):
        yield from _leaves(name, array.storage)
    elif isinstance(array, pa.StructArray):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(field.name, child)
    elif isinstance(array, pa.ListArray | pa.LargeListArray):
        yield from _leaves(name, array.flatten())
    else:
        yield name, array


def tables(dataset: Dataset, columns: Iterable[str]) -> Iterator[pa.Table]:
    """Go through some columns in Arrow, which is far quicker than making Python objects of them."""
    if names := [name for name in columns if name in dataset.column_names]:
        yield from dataset.select_columns(names).with_format("arrow").iter(2048)


def leaves(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    """The flat arrays inside a table, each with the name of its innermost key."""
    for name in table.column_names:
        yield from _leaves(name, table[name])


def may_hold(dataset: Dataset, columns: Iterable[str], pattern: str) -> bool:
    """Whether any text in some columns matches `pattern`."""
    arrays = (array for table in tables(dataset, columns) for _, array in leaves(table))
    texts = (array for array in arrays if pa.types.is_string(array.type) or pa.types.is_large_string(array.type))
    return any(pc.any(pc.match_substring_regex(array, pattern)).as_py() for array in texts)
