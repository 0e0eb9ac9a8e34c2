"""Make one dataset of several, whose rows keep the form that each has."""

import json
import pickle
from functools import partial
from typing import Any

import datasets
from datasets import Dataset, Features, Json, Value

from ..layouts.storage import Data, column_names, map_rows, portable, quietly, restored
from ..media.rows import Row
from ..media.scanning import undecoded


_PACKED = "trl_packed"


def _as_json(value: Any, name: str, features: Features | None) -> str | None:
    if value is None:
        return None
    value = portable(restored(value, (features or {}).get(name)))
    if name == "tools" and not isinstance(value, str):  # as text, in which numbers stay exact
        value = json.dumps(value, ensure_ascii=False)
    return json.dumps(value, default=str)


def _encoded(names: list[str], features: Features | None, row: Row) -> Row:
    return {name: _as_json(row.get(name), name, features) for name in names}


def _packed(names: list[str], features: Features | None, row: Row) -> Row:
    return {_PACKED: pickle.dumps({name: restored(row.get(name), (features or {}).get(name)) for name in names})}


def _unpacked(row: Row) -> Row:
    return pickle.loads(row[_PACKED])


def _interleaved(streams: list[Data]) -> Data:
    """`datasets` interleaves only streams of one type, so each row goes through it in one piece."""
    names = list(dict.fromkeys(name for stream in streams for name in column_names(stream)))
    alike = []
    for stream in streams:
        pack = partial(_packed, names, stream.features)
        alike.append(
            stream.map(pack, remove_columns=column_names(stream), features=Features({_PACKED: Value("binary")}))
        )
    mixed = datasets.interleave_datasets(alike, stopping_strategy="all_exhausted_without_replacement")
    return mixed.map(_unpacked, remove_columns=_PACKED)


def joined(sources: list[Data]) -> Data:
    """A column that the sources have in different types becomes JSON, and one that a source lacks is `None` there."""
    if len(sources) == 1:
        return sources[0]
    if not isinstance(sources[0], Dataset):
        return _interleaved(sources)
    kinds: dict[str, set[str]] = {}
    for dataset in sources:
        for name, feature in dataset.features.items():
            kinds.setdefault(name, set()).update(() if feature == Value("null") else [repr(feature)])
    alike = []
    for dataset in sources:
        if names := [name for name in dataset.column_names if len(kinds[name]) > 1]:
            features = Features(undecoded(dataset).features | dict.fromkeys(names, Json()))
            encode = partial(_encoded, names, dataset.features)
            with quietly():
                dataset = map_rows(undecoded(dataset), encode, ("joined", names), features=features)
        alike.append(dataset)
    return datasets.concatenate_datasets(alike)
