"""Find the column types under which every row comes back as it went in."""

import json
from typing import Any

import pyarrow as pa
from datasets import Features, Json, List, Value


# A shape is `None` (only missing values so far), a Python type, `[shape]`, `{key: shape}`, or `Json` for a mixture
Shape = Any
_DTYPES = {str: "string", int: "int64", float: "float64", bool: "bool", bytes: "binary"}


def widen(shape: Shape, value: Any) -> Shape:
    """Return the narrowest shape that fits `value` and all that `shape` fits."""
    kind = type(value)
    if value is None or shape is Json:
        return shape
    if kind is list and (shape is None or isinstance(shape, list)):
        item = shape[0] if shape else None
        for element in value:
            item = widen(item, element)
        return [item]
    # An Arrow struct would add the missing keys, as `None`, and chat templates test whether a key is there
    if kind is dict and value and (shape is None or (isinstance(shape, dict) and shape.keys() == value.keys())):
        return {key: widen(shape and shape[key], element) for key, element in value.items()}
    if kind in (list, dict) or (kind is int and not -(2**63) <= value < 2**63):
        return Json
    if kind not in _DTYPES:  # from Parquet: a date, say
        return shape or pa.scalar(value).type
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


def stored(shape: Shape, value: Any) -> Any:
    """Encode the mixed parts of a value. Left to itself, `Json` would read the text "42" as a number."""
    if value is None:
        return None
    if shape is Json:
        return json.dumps(value, default=str)
    if isinstance(shape, list) and (shape[0] is Json or isinstance(shape[0], list | dict)):
        return [stored(shape[0], item) for item in value]
    return {key: stored(item, value.get(key)) for key, item in shape.items()} if isinstance(shape, dict) else value
