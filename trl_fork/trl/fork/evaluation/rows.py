"""The rows that `trl evaluate` and `trl generate` work on: each as a trainer reads it, and as the user gave it."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..common.escaping import listed, warn
from ..data.example import COLUMNS, digest
from ..data.files.batches import chunks
from ..data.files.columns import Columns
from ..data.files.loader import is_data_file, paths_of
from ..data.files.source import DataFile
from ..data.layouts.known import ANSWERS, LABELS
from ..data.layouts.reader import Reader
from ..data.layouts.storage import Data
from ..data.media.rows import Row, has_media
from ..data.media.scanning import undecoded
from ..data.sources.additions import AS_GIVEN
from ..data.task import Task
from .versions import media_version


@dataclass
class EvalRows:
    """The rows as they are `read` for a `task`, the user's columns of each as `given`, and their `numbers`."""

    task: Task
    read: list[Row]
    given: list[dict[str, Any]]
    numbers: list[int]

    def __len__(self) -> int:
        return len(self.read)

    @property
    def has_media(self) -> bool:
        return any(map(has_media, self.read))

    @cached_property
    def media(self) -> str | None:
        return media_version(self.read)

    def digest(self, text_field: str) -> str:
        """A hash of what a model gets of the rows."""
        return digest([{name: row.get(name) for name in (*COLUMNS, text_field)} for row in self.read]).hex()

    def select(self, places: list[int]) -> "EvalRows":
        read, given = [self.read[at] for at in places], [self.given[at] for at in places]
        return EvalRows(self.task, read, given, [self.numbers[at] for at in places])


def _headers(name: str | None, reader: Reader, encoding: str | None) -> dict[str, str]:
    """How a file spells the columns that loading gives our spelling."""
    paths = paths_of(name) if name and is_data_file(name) else []
    columns = Columns(reader)
    firsts = [next(chunks(DataFile(path, encoding), columns))[0][1] for path in paths[:1]]
    return {columns.name(key): key.strip() for row in firsts for key in row}


def read_rows(datasets: list[Data], reader: Reader, file: str | None = None, encoding: str | None = None) -> EvalRows:
    """`datasets` have the column `AS_GIVEN`. If they come from one `file`, its columns keep their spelling."""
    read: list[Row] = []
    for dataset in datasets:
        reading = reader(undecoded(dataset), "eval")
        if not reading.has_text:
            raise ValueError("The rows hold tokens, which belong to one tokenizer. Give the text.")
        read += reading.announced()
    headers = _headers(file, reader, encoding)
    given = [{headers.get(name, name): value for name, value in json.loads(row[AS_GIVEN]).items()} for row in read]
    read = [{name: value for name, value in row.items() if name != AS_GIVEN} for row in read]
    return EvalRows(reader.task, read, given, list(range(len(read))))


def has_answer(row: Row) -> bool:
    turns = row.get("messages")
    if isinstance(turns, list):
        return any(turn.get("role") == "assistant" for turn in turns)
    return any(row.get(name) not in (None, "") for name in ANSWERS)


def refuse_some_answers(rows: EvalRows) -> None:
    """Raise if only some rows have an answer, so that it is not clear whether to score them."""
    lacking = [number for number, row in zip(rows.numbers, rows.read, strict=True) if not has_answer(row)]
    if 0 < len(lacking) < len(rows):
        raise ValueError(
            f"There is no answer in {listed(lacking)}, but there is in the others. Add theirs, or remove those rows. To "
            "get predictions alone, use `trl generate`."
        )


def without_bad_answers(rows: EvalRows) -> EvalRows:
    """Leave out the rows whose answer is labelled as undesirable, as KTO's are."""
    is_bad = [any(str(row.get(name)).lower() == "false" for name in LABELS) for row in rows.read]
    if all(is_bad):
        raise ValueError("Every answer is labelled as false, so there is no right answer to compare with.")
    if bad := [number for number, flag in zip(rows.numbers, is_bad, strict=True) if flag]:
        warn(
            f"Left out {listed(bad)} whose label is false, since theirs is not a right answer. If the column means "
            'something else, set `dataset_columns` to {"label": null}.'
        )
    return rows.select([at for at, flag in enumerate(is_bad) if not flag])
