"""Map a row to one of a known layout: with the user's function, and with `--prompt_template` and `--answer_template`."""

import difflib
import json
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from datasets import ClassLabel, Dataset

from ...common.origins import ORIGIN
from ..dataset import Data, Row, column_names, quietly, rows_of, undecoded
from ..verdicts import VERDICT, bad
from .known import TEMPLATED


_PLACE = re.compile(r"\{([^{}]+)\}")


def _cells(value: Any, name: str = "") -> dict[str, Any]:
    """A row's cells by their names in lower case, and the parts of each, such as `translation.de` and `choices.0`."""
    cells = {name: value} if name else {}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        cells |= _cells(part, f"{name}{'.' * bool(name)}{str(key).strip().lower()}")
    return cells


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _filled(template: str, cells: dict[str, Any]) -> str:
    def cell(place: re.Match[str]) -> str:
        name = place[1].strip().lower()
        if cells.get(name) is not None:
            return _text(cells[name])
        if name in cells:
            raise ValueError(f"it has no `{place[1]}` for the template. Fill it in, or remove the row.")
        if close := difflib.get_close_matches(name, cells, 1, 0.75):
            raise ValueError(f"the template has {place[0]}, which is no column. Did you mean {{{close[0]}}}?")
        return place[0]

    return _PLACE.sub(cell, template)


@dataclass(frozen=True)
class Transform:
    """`function` returns a row, or `None` to leave it out. `templates` then make its `question` and its `answer`."""

    function: Callable[[dict[str, Any]], Any] | None = None
    templates: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.function is not None or bool(self.templates)

    def shows(self, column: str) -> bool:
        """Whether a template has the column, so that a class is to be written as its name."""
        return any(f"{{{column}}}".lower() in template.lower() for template in self.templates.values())

    def __call__(self, row: dict[str, Any]) -> dict[str, Any] | None:
        try:
            result = row if self.function is None else self.function(row)
        except Exception as error:
            cause = f"the transform raised {type(error).__name__} ({error})."
            raise ValueError(f"{cause} Correct it, or the row.") from error
        if not isinstance(result, dict | None):
            raise ValueError(f"the transform returned a {type(result).__name__}. Return a dictionary, or None.")
        if result is None or not self.templates:
            return result
        cells = _cells(result)
        return result | {TEMPLATED[name]: _filled(template, cells) for name, template in self.templates.items()}

    def _of_batch(self, classes: dict[str, ClassLabel], batch: Row) -> dict[str, list[Any]]:
        rows: list[Row] = []
        for row in map(dict, rows_of(batch)):
            origin = {ORIGIN: row.pop(ORIGIN), VERDICT: None}
            row |= {name: kind.int2str(row[name]) if row[name] >= 0 else None for name, kind in classes.items()}
            try:
                rows += [result | origin for result in [self(row)] if result is not None]
            except ValueError as error:
                rows.append(origin | {VERDICT: bad(str(error))})
        return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}

    def judged(self, dataset: Data) -> Data:
        """Transform rows that have their origins. Nothing is taken from the cache, which would not see an edit."""
        features = dataset.features or {}
        classes = {name: kind for name, kind in features.items() if isinstance(kind, ClassLabel) and self.shows(name)}
        options: dict[str, Any] = {"batched": True, "remove_columns": column_names(dataset)}
        if isinstance(dataset, Dataset):
            options |= {"load_from_cache_file": False, "new_fingerprint": uuid.uuid4().hex}
        with quietly():
            return undecoded(dataset).map(partial(self._of_batch, classes), **options)
