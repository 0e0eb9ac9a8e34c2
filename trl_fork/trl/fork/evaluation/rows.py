"""The rows that `trl evaluate` and `trl generate` work on. They stay on disk, and are taken a window at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import xxhash

from ..common.escaping import warn
from ..common.origins import ORIGIN, Origin, listed
from ..data.dataset import Data, Row, undecoded
from ..data.example import COLUMNS, spelt, with_system
from ..data.layouts.known import ANSWERS, AS_GIVEN, TURN, is_undesirable
from ..data.layouts.storage import portable
from ..data.media.rows import MEDIA_COLUMNS, has_media
from ..data.task import Task
from .questions import scored_turns
from .versions import media_version


_WINDOW = 4096  # rows, within which those of similar length are batched together
_HASHED = (*COLUMNS, "trl_read_from")  # the last is always null, but saved scores were hashed with it


def given(row: Row) -> dict[str, Any]:
    """The user's own columns of a row."""
    own = json.loads(row[AS_GIVEN])
    return own | {name: portable(row.get(name.lower())) for name in own if name.lower() in MEDIA_COLUMNS}


@dataclass
class EvalRows:
    """
    The first `limit` rows of each of `datasets`, as they were read for `task`, but for those `left_out`.

    A conversation comes once for each turn that is scored.
    """

    task: Task
    datasets: list[Data]
    system_prompt: str | None = None
    limit: int | None = None
    left_out: frozenset[Origin] = frozenset()

    def __iter__(self) -> Iterator[Row]:
        rows = chain.from_iterable(islice(undecoded(dataset), self.limit) for dataset in self.datasets)
        kept = (with_system(row, self.system_prompt) for row in rows if Origin.of(row) not in self.left_out)
        return chain.from_iterable(map(scored_turns, kept)) if self.task is Task.SFT else kept

    def __len__(self) -> int:
        return len(self.origins)

    def windows(self) -> Iterator[list[Row]]:
        rows = iter(self)
        while window := list(islice(rows, _WINDOW)):
            yield window

    @cached_property
    def origins(self) -> list[Origin]:
        return [Origin(**row[ORIGIN]) for row in self]

    @cached_property
    def conversations(self) -> np.ndarray:
        """For each row, the number of its conversation."""
        return np.cumsum([TURN not in row for row in self]) - 1

    @cached_property
    def has_media(self) -> bool:
        return any(map(has_media, self))

    @cached_property
    def media(self) -> str | None:
        return media_version(self) if self.has_media else None

    def digest(self, text_field: str) -> str:
        """A hash of what a model gets of the rows, as one JSON list."""
        result = xxhash.xxh3_128()
        for number, row in enumerate(self):
            text = json.dumps({name: row.get(name) for name in (*_HASHED, text_field)}, default=spelt, sort_keys=True)
            result.update(f"{', ' if number else '['}{text}".encode())
        result.update(b"]")
        return result.hexdigest()


def has_answer(row: Row) -> bool:
    turns = row.get("messages")
    if isinstance(turns, list):
        return any(turn.get("role") == "assistant" for turn in turns)
    return any(row.get(name) not in (None, "") for name in ANSWERS)


def refuse_some_answers(rows: EvalRows) -> None:
    """Raise if only some rows have an answer, so that it is not clear whether to score them."""
    lacking = [origin for origin, row in zip(rows.origins, rows, strict=True) if not has_answer(row)]
    if 0 < len(lacking) < len(rows):
        raise ValueError(
            f"There is no answer in {listed(lacking)}, but there is in the others. Add theirs, or remove those rows. To "
            "get predictions alone, use `trl generate`."
        )


def without_bad_answers(rows: EvalRows) -> EvalRows:
    """Leave out the rows whose answer is labelled as undesirable, as KTO's are."""
    bad = [origin for origin, row in zip(rows.origins, rows, strict=True) if is_undesirable(row)]
    if len(bad) == len(rows):
        raise ValueError("Every answer is labelled as false, so there is no right answer to compare with.")
    if bad:
        warn(
            f"Left out {listed(bad)} whose label is false, since theirs is not a right answer. If the column means "
            'something else, set `dataset_columns` to {"label": null}.'
        )
    return replace(rows, left_out=frozenset(bad)) if bad else rows
