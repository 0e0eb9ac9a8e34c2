"""Convert the rows of a dataset whose layout is known. A row that cannot be read gets a verdict."""

import json
from dataclasses import dataclass
from typing import Any

import datasets
import pyarrow.compute as pc
from datasets import Dataset, Features, IterableDataset, Json, Value

from ..dataset import Data, Row, leaves, map_rows, rows_of, tables, undecoded, with_columns
from ..example import Example
from ..task import Task
from ..verdicts import VERDICT, bad
from .conversion import convert
from .known import NUMBERS, REFERENCE, Layout, numbers_in, refuse_weight
from .storage import restored, stored
from .turns import LOSS_KEYS


_SIMPLE_TURNS = datasets.List({"role": Value("string"), "content": Value("string")})
_SIMPLE_ROLES = {"system", "user", "assistant", "tool"}


def _is_simple(text: Dataset, layout: Layout) -> bool:
    """Whether Arrow alone can tell that there is nothing to convert."""
    allowed = (_SIMPLE_TURNS,) if layout.is_chat else (Value("string"), Value("large_string"))
    if text.features.get("label", Value("bool")) != Value("bool"):
        return False
    kinds = [feature for name, feature in text.features.items() if name != "label"]
    if not set(text.column_names) <= set(layout.targets) or any(kind not in allowed for kind in kinds):
        return False
    if layout.is_chat and layout.prompt is None and layout.task is not Task.REWARD:  # each row must share a prompt
        return False
    for table in tables(text, text.column_names):
        if any(column.null_count for column in table.columns):
            return False
        for name in table.column_names if layout.is_chat else ():
            if name == "label":
                continue
            if not pc.min(pc.list_value_length(table[name])).as_py():
                return False
            openers = pc.unique(pc.struct_field(pc.list_element(table[name], 0), "role")).to_pylist()
            if name in layout.answers and layout.prompt is not None and openers != ["assistant"]:
                return False
        if any(
            key == "role" and not set(pc.unique(array).to_pylist()) <= _SIMPLE_ROLES for key, array in leaves(table)
        ):
            return False
    return True


def _with_reference(row: Row) -> dict[str, Any]:
    """Turn a row that SFT would train on into its prompt, and the answer that a metric compares with."""
    example = Example.from_text(row, Task.SFT).question()
    if not example.answers or not example.prompt:
        raise ValueError("it has no answer after a prompt, which a metric needs. Add one, or remove the row.")
    answer = example.answers[0][0] if example.is_chat else {"content": example.answers[0]}
    others = {name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}
    return others | {"prompt": example.prompt, REFERENCE: json.dumps(answer, ensure_ascii=False)}


@dataclass(frozen=True)
class Converter:
    """
    Args:
        task (`Task`):
            The trainer's. If that takes prompts and `layout` has answers, each prompt gets its `REFERENCE`.
        layout (`Layout`, *optional*):
            `None` for tokens and running text, beside which only the numbers are read.
        names (`tuple[str, ...]`), features (`Features`):
            The dataset's columns, and their types if those are known.
    """

    task: Task
    layout: Layout | None
    names: tuple[str, ...]
    features: Features
    joins_text: bool

    @property
    def _has_reference(self) -> bool:
        return self.layout is not None and self.layout.task is not self.task

    @property
    def inputs(self) -> list[str]:
        read = [*self.layout.columns, "chat_template_kwargs"] if self.layout else []
        read += [*NUMBERS.get(self.task, ()), *(LOSS_KEYS if self.task.answers else ())]
        return [name for name in self.names if name in read]

    @property
    def outputs(self) -> Features:
        types = {name: Value("float64") for name in NUMBERS.get(self.task, ()) if name in self.names}
        if (layout := self.layout) is None:
            return Features(types)
        is_simple = not layout.history and all(isinstance(self.features.get(name), Value) for name in layout.columns)
        turns = _SIMPLE_TURNS if is_simple else datasets.List(Json())
        for name in ("prompt",) if self._has_reference else layout.targets:
            types[name] = Value("bool") if name == "label" else turns if layout.is_chat else Value("string")
        if layout.tools is not None or layout.answers[:1] == ("preferred_output",):
            types["tools"] = Value("string")
        if layout.is_chat and "chat_template_kwargs" in self.names:
            types["chat_template_kwargs"] = Json()
        return Features(types | ({REFERENCE: Value("string")} if self._has_reference else {}))

    @property
    def consumed(self) -> list[str]:
        """The columns that are gone afterwards. Reward functions get all of them."""
        columns = self.layout.columns if self.layout is not None and self.task.answers else []
        return [name for name in columns if name not in self.outputs]

    def __call__(self, row: Row) -> dict[str, Any]:
        """Return the `outputs` of a row."""
        if self.task.answers:
            refuse_weight(row)
        result: dict[str, Any] = numbers_in(row, self.task)
        if self.layout is None:
            return result
        names = (*self.layout.columns, "chat_template_kwargs")
        values = {name: restored(row[name], self.features.get(name)) for name in names if name in row}
        converted = convert(dict.fromkeys(self.layout.columns) | values, self.layout, self.joins_text)
        return result | (_with_reference(converted) if self._has_reference else converted)

    def _judged(self, row: Row) -> dict[str, Any]:
        try:
            return self(row) | {VERDICT: None}
        except ValueError as error:
            return {VERDICT: bad(str(error))}

    def _of_batch(self, batch: Row, features: Features) -> dict[str, list[Any]]:
        rows = list(map(self._judged, rows_of(batch)))
        return {name: [stored(row.get(name), feature) for row in rows] for name, feature in features.items()}

    def _is_unchanged(self, inputs: Dataset) -> bool:
        if self._has_reference or (self.layout is not None and self.layout.is_foreign):
            return False
        if not inputs.column_names or (self.layout is not None and _is_simple(inputs, self.layout)):
            return True
        rows = (row for batch in inputs.iter(256) for row in rows_of(batch))
        return all(row.get(name) == value for row in rows for name, value in self._judged(row).items())

    def judged(self, dataset: Data, name: str, num_proc: int | None) -> Data:
        """Return `dataset` converted and with verdicts or, if no row would change, itself."""
        if isinstance(dataset, IterableDataset):
            return dataset.map(self._judged, remove_columns=self.consumed) if self.inputs else dataset
        inputs = undecoded(dataset.select_columns(self.inputs).with_format(None))
        if self._is_unchanged(inputs):
            return dataset
        features = Features(self.outputs | {VERDICT: Value("string")})
        options: dict[str, Any] = {"batched": True, "batch_size": 256, "num_proc": num_proc}
        options |= {"features": features, "fn_kwargs": {"features": features}, "remove_columns": self.inputs}
        converted = map_rows(inputs, self._of_batch, self, desc=f"Reading {name} dataset", **options)
        others = [name for name in dataset.column_names if name not in (*self.consumed, *features)]
        return with_columns(dataset.select_columns(others).with_format(None), converted)
