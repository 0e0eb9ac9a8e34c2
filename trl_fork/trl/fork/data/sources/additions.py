"""Columns that a command adds to a source before it is read. Each function takes the source and its reader."""

import json
from collections.abc import Callable
from functools import partial

from datasets import Dataset, Features, Value

from ..example import Example
from ..layouts.known import GIVEN_SYSTEM, is_internal
from ..layouts.reader import Reader
from ..layouts.storage import Data, restored
from ..layouts.turns import text_of
from ..media.rows import Row
from ..media.scanning import naming_row, undecoded, with_columns
from ..task import Task
from .joining import portable


REFERENCE = "trl_reference"  # the row's own answer, as text
AS_GIVEN = "trl_as_given"  # the user's columns, as JSON

Addition = Callable[[Data, Reader], Data]


def _cell(name: str, function: Callable[[Row, int], str], row: Row, index: int) -> Row:
    return {name: function(row, index)}


def _with_text(dataset: Data, name: str, function: Callable[[Row, int], str]) -> Data:
    rows = undecoded(dataset)
    if isinstance(dataset, Dataset):
        texts = [function(row, index) for index, row in enumerate(rows)]
        return with_columns(dataset, Dataset.from_dict({name: texts}))
    features = None if rows.features is None else Features(rows.features | {name: Value("string")})
    return rows.map(partial(_cell, name, function), with_indices=True, features=features)


def _constant(text: str, row: Row, index: int) -> str:
    return text


def with_system_prompt(text: str, dataset: Data, reader: Reader) -> Data:
    return _with_text(dataset, GIVEN_SYSTEM, partial(_constant, text))


def _as_given(features: Features | None, row: Row, index: int) -> str:
    own = {name: restored(value, (features or {}).get(name)) for name, value in row.items() if not is_internal(name)}
    return json.dumps({name: portable(value) for name, value in own.items()}, default=str)


def with_rows_as_given(dataset: Data, reader: Reader) -> Data:
    return _with_text(dataset, AS_GIVEN, partial(_as_given, dataset.features))


def _reference(read: Callable[[Row, int], Row], row: Row, index: int) -> str:
    example = Example.from_text(read(row, index), Task.SFT).question()
    with naming_row(index):
        if not example.answers or not example.prompt:
            raise ValueError("it has no answer after a prompt, which a metric needs. Add one, or remove the row.")
    answer = example.answers[0]
    return text_of(answer[0]) if example.is_chat else answer


def with_references(dataset: Data, reader: Reader) -> Data:
    """Give each row the answer that SFT would train on."""
    return _with_text(dataset, REFERENCE, partial(_reference, reader.for_task(Task.SFT).row_reader(dataset)))
