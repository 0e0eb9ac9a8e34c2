"""Check the rows that cannot be checked ahead, as they are collated. After the first step, a bad one is skipped."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from datasets import Dataset

from ...common.findings import BAD, Fault, Findings
from ...common.origins import Origin
from ...data.dataset import Data, is_readable, undecoded
from ...data.example import digest
from ...data.task import Task
from ...data.verdicts import origins_at
from .collation import Collator
from .rules import RowRules


_KEYS = ("input_ids", "chosen_ids", "messages", "prompt", "chosen")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass
class Watch:
    """
    Stands in for a loader's `collate`. Without `rules`, it only looks for the rows that the collator refuses.

    `whole` is the dataset in which a row's origin is looked up, if the row does not have it.
    """

    collate: Callable[[list[Any]], Any]
    collator: Collator
    rules: RowRules | None
    findings: Findings
    whole: Data
    seen: int = 0
    last_good: list[Any] = field(default_factory=list)

    @cached_property
    def _places(self) -> tuple[str, dict[bytes, int]]:
        is_searched = isinstance(self.whole, Dataset) and is_readable(self.whole)
        for key in (key for key in _KEYS if is_searched and key in self.whole.column_names):
            values = undecoded(self.whole.select_columns(key).with_format(None))[key]
            return key, {digest(value): place for place, value in reversed(list(enumerate(values)))}
        return "", {}

    def _origin(self, row: Any, number: int) -> Origin:
        if origin := Origin.of(row):
            return origin
        key, places = self._places
        place = places.get(digest(_plain(row.get(key)))) if isinstance(row, Mapping) else None
        if place is None:
            return Origin(f"shuffled {self.findings.name}", number)
        return origins_at(self.whole, [place], self.findings.name)[0]

    def _refused(self, row: Any) -> list[Fault]:
        try:
            self.collate([row])
            return []
        except ValueError as error:
            return [Fault(BAD, str(error.__cause__ or error))]

    def _judged(self, rows: list[Any]) -> tuple[Any, list[list[Fault]]]:
        """Return the batch, and the faults of each row."""
        if self.rules is None:
            try:
                return self.collate(rows), []
            except ValueError:
                if not any(faults := list(map(self._refused, rows))):
                    raise
                return None, faults
        batch = self.collate(list(map(copy.copy, rows)))
        needed = ("input_ids", "completion_mask") if self.collator.task is Task.DPO else ("input_ids",)
        if not (isinstance(batch, Mapping) and all(name in batch for name in needed)):
            return batch, []
        each = self.collator.by_row(self.collator.sequences_of(batch, rows), len(rows)) or ()
        return batch, [list(self.rules.collated(*pair)) for pair in zip(rows, each, strict=False)]

    def __call__(self, rows: list[Any]) -> Any:
        batch, faults = self._judged(rows)
        first, self.seen, bad = self.seen, self.seen + len(rows), []
        for place, own in enumerate(faults):
            if own:
                origin = self._origin(rows[place], first + place)
                for fault in own:
                    self.findings.add(fault, origin)
                bad += [] if self.findings.keeps(origin, first + place + 1) else [place]
        self.last_good = [row for place, row in enumerate(rows) if place not in bad] or self.last_good
        if not self.last_good:
            raise ValueError(f"Every row of the first batch is bad. {self.findings.items[0]}")
        # Every process must take each step, so a batch with no row left repeats the one before
        return self.collate(list(map(copy.copy, self.last_good))) if bad else batch
