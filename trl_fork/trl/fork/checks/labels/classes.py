"""Find a column of classes beside running text, of which only the text would be trained."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ...data.layouts.known import ANSWERS, is_internal
from ...data.layouts.reader import how_to_train
from .codes import Fault


_CLASS_NAME = re.compile(r"label|categor|class|intent|topic|sentiment|target")
# Where a document comes from, or how it was filtered: corpora have such columns, with few values
_PROVENANCE = re.compile(
    r"(^|_)(id|source|src|url|lang|licen[cs]e|meta|date|time|year|dataset|split|dump|score|count)"
)
_LONGEST = 64  # characters
_MOST_VALUES = 1000


class ClassColumns:
    """A column holds classes if its values are short, and either its name says so or they repeat."""

    def __init__(self, text_field: str, text_column: str) -> None:
        """`text_column` is the user's name for `text_field`."""
        self.text_field, self.text_column = text_field, text_column
        self.rows: list[int] = []
        self.values: defaultdict[str, set[str | int]] = defaultdict(set)
        self.ruled_out = {text_field}

    def add(self, number: int, row: Mapping[str, object]) -> None:
        if not isinstance(row.get(self.text_field), str):
            return
        self.rows.append(number)
        for name, value in row.items():
            if value is None or name in self.ruled_out:
                continue
            if not isinstance(value, str | int) or len(str(value)) > _LONGEST or is_internal(name):
                self.ruled_out.add(name)
            elif len(self.values[name]) <= _MOST_VALUES:
                self.values[name].add(value)

    def _holds_classes(self, name: str) -> bool:
        if _CLASS_NAME.search(name.lower()) or name.lower() in ANSWERS:
            return True
        repeats = 2 <= len(self.values[name]) <= min(0.75 * len(self.rows), _MOST_VALUES)
        return repeats and not _PROVENANCE.search(name.lower())

    def faults(self) -> Iterator[Fault]:
        for name in (name for name in self.values if name not in self.ruled_out and self._holds_classes(name)):
            remedy = f'{how_to_train(name, self.text_column)} If it is no answer, set that to {{"{name}": null}}.'
            cause = f"`{name}` looks like a label, but only `{self.text_column}` is trained, as plain text. {remedy}"
            yield Fault("column_ignored", cause, text=", ".join(sorted(map(str, self.values[name]))[:10]))
