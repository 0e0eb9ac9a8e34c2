"""Look into a dataset or a stream of `datasets`, and change its columns, without decoding or copying its media."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Audio, Dataset, Image, IterableDataset, Value, Video
from datasets.fingerprint import Hasher

from trl import __version__


Row = Mapping[str, Any]
# A user's own collator may read a dataset of another kind, which `is_readable` tells apart
Data: TypeAlias = Dataset | IterableDataset
Datasets: TypeAlias = Data | dict[str, Data] | None


def is_readable(dataset: Data) -> bool:
    """A dataset of another kind, or with a transform, is the user's own business."""
    if isinstance(dataset, Dataset):
        return dataset.format["type"] != "custom"
    return isinstance(dataset, IterableDataset)


def walk(feature: Any) -> Iterator[Any]:
    yield feature
    if isinstance(feature, dict | list):
        for child in feature.values() if isinstance(feature, dict) else feature:
            yield from walk(child)
    elif isinstance(feature, datasets.List | datasets.LargeList):
        yield from walk(feature.feature)


def undecoded(dataset: Any) -> Any:
    """Return a view of `dataset` that gives its images and videos as `{"bytes", "path"}`, and so opens no file."""
    if not isinstance(dataset, Dataset | IterableDataset) or dataset.features is None:
        return dataset
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":  # a transform expects decoded values
        return dataset
    features = copy.deepcopy(dataset.features)
    media = [feature for feature in walk(features) if isinstance(feature, Image | Video | Audio)]
    if not media:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.decode(False)
    for feature in media:
        feature.decode = False
    view = dataset.with_format(None)
    view.info.features = datasets.Features(features)  # the storage is the same, so a cast would only copy it
    return view


def each_dataset(change: Callable[[Data, str], Data], given: Datasets, name: str) -> Datasets:
    """Call `change` with a dataset and its name, or with each one in a dictionary. `None`, or a key, stays as it is."""
    if not isinstance(given, dict):
        return given if given is None or isinstance(given, str) else change(given, name)
    result = copy.copy(given)
    result.update({key: each_dataset(change, item, key) for key, item in given.items()})
    return result


def by_name(given: Datasets, name: str = "eval") -> dict[str, Data]:
    """Return a dictionary of datasets, given that, one dataset, or `None`."""
    return given if isinstance(given, dict) else {} if given is None else {name: given}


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
