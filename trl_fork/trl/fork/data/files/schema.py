"""Find the column types under which every row comes back as it went in, a batch of rows at a time."""

import json
from itertools import chain
from typing import Any

import pyarrow as pa
from datasets import Features, Json, List, Value


# A shape is `None` (only missing values so far), a Python type, `[shape]`, `{key: shape}`, or `Json` for a mixture
Shape = Any
_DTYPES = {str: "string", int: "int64", float: "float64", bool: "bool", bytes: "binary"}
_ARROW_DEPTH = 8  # `datasets` takes twice as long to decode for each list around a `Json`
_STRUCT_KEYS = 100


def depth_of(values: list[Any], limit: int) -> int:
    """How deeply lists and objects nest in some values, counted up to just past `limit`."""
    for depth in range(limit + 1):
        if {list, dict}.isdisjoint(map(type, values)):
            return depth
        inner = (item.values() if type(item) is dict else item for item in values if type(item) in (list, dict))
        values = list(chain.from_iterable(inner))
    return limit + 1


def widen(shape: Shape, values: list[Any], depth: int = 0) -> Shape:
    """Return the narrowest shape that fits `values` and all that `shape` fits."""
    kinds = set(map(type, values))
    if type(None) in kinds:
        kinds.remove(type(None))
        values = [value for value in values if value is not None]
    if not kinds or shape is Json:
        return shape
    kind = kinds.pop()
    if kinds or depth > _ARROW_DEPTH:
        return Json
    if kind is list and (shape is None or isinstance(shape, list)):
        return [widen(shape and shape[0], list(chain.from_iterable(values)), depth + 1)]
    if kind is dict and (shape is None or isinstance(shape, dict)):
        keys = shape or values[0]
        # An Arrow struct would add missing keys as nulls, and would move keys, which tool calls show in their order
        if not 0 < len(keys) <= _STRUCT_KEYS or set(map(tuple, values)) != {tuple(keys)}:
            return Json
        columns = {key: [value[key] for value in values] for key in keys}
        if depth > 2 and any(None in column for column in columns.values()):  # it would be taken for such padding
            return Json
        return {key: widen(shape and shape[key], column, depth + 1) for key, column in columns.items()}
    if kind in (list, dict) or (kind is int and not -(2**63) <= min(values) <= max(values) < 2**63):
        return Json
    if kind not in _DTYPES:  # from Parquet: a date, say
        return shape or pa.scalar(values[0]).type
    return kind if shape is None or shape is kind else Json


def _feature(shape: Shape) -> Any:
    if isinstance(shape, list):
        return List(_feature(shape[0]))
    if isinstance(shape, dict):
        return {key: _feature(item) for key, item in shape.items()}
    if isinstance(shape, pa.DataType):
        return Features.from_arrow_schema(pa.schema({"value": shape}))["value"]
    return Json() if shape is Json else Value(_DTYPES.get(shape, "null"))


def features_for(shapes: dict[str, Shape]) -> Features:
    return Features(_feature(shapes))


def _bounded(value: Any) -> Any:
    """`Json` gives back, as one string, the whole of a value that has an integer past 64 bits."""
    if isinstance(value, list | dict):
        return list(map(_bounded, value)) if isinstance(value, list) else {k: _bounded(v) for k, v in value.items()}
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


def _stored(shape: Shape, value: Any) -> Any:
    if value is None:
        return None
    if shape is Json:
        return json.dumps(_bounded(value), default=str)
    if isinstance(shape, list):
        return [_stored(shape[0], item) for item in value]
    return {key: _stored(item, value[key]) for key, item in shape.items()} if isinstance(shape, dict) else value


def stored(shape: Shape, values: list[Any]) -> list[Any]:
    """Encode the mixed parts of a column. Left to itself, `Json` would read the text "42" as a number."""
    return [_stored(shape, value) for value in values] if "Json" in repr(shape) else values
