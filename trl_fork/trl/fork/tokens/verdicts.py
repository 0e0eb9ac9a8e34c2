"""Record each row's fate in a column, drop the rows that it rules out, and say so. The label check reads that column."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from datasets import Dataset, IterableDataset

from ..common.escaping import warn
from ..data.bad_rows import BadRows
from ..data.layouts.storage import rows_of
from ..data.media.rows import Row
from ..data.media.scanning import ROW_INDEX


# A column of what is wrong with each row, as JSON. It is cached with the tokens, so a cached dataset is warned of too.
VERDICT = "trl_verdict"
BAD = "bad"  # the row cannot be encoded
DROPPED = "dropped"  # `max_length` leaves nothing to train
UNTRAINED = "untrained"  # every label is -100
DROPS = (DROPPED, UNTRAINED)
_LISTED = 20
NOTES = {
    "identical": "are identical pairs: they have the same chosen and rejected answer, at least within `max_length`, "
    "and so no preference to learn. Remove such rows, or raise `max_length` if the answers differ later.",
    "others": "have tool results or user turns inside an answer, which are scored as if the model had written them. "
    "Set `assistant_only_loss=True` to leave them out.",
    "tag": "mention `<image>`, `<video>` or the model's placeholder, but have no image or video, so that is trained as "
    "text. Add the media if they are missing.",
    "prompt": "have a prompt that changes when the answer follows. A prompt ends in {} at inference, but not before its "
    "answer, so the answer is trained from where they part. To avoid that, use a chat template that writes the prompt "
    "the same way in both, or end the prompt on a token boundary.",
    "turns": "have turns that are not trained, since the tokens before them fill `max_length`. Raise it.",
}

# For one of `DROPS` the reason, for `BAD` the error, and for each of `NOTES` that applies, its detail
Verdict = dict[str, str]


def verdict_of(row: object) -> Verdict:
    """What screening found in a row. The reason for a drop continues the phrase "Row N of the dataset"."""
    return json.loads(row.get(VERDICT) or "{}") if isinstance(row, Mapping) else {}


@dataclass
class _Tally:
    """Keeps the rows that are not dropped, and counts the verdicts."""

    name: str
    is_stream: bool
    bad_rows: BadRows
    bad: dict[int, str] = field(default_factory=dict)
    rows: defaultdict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    details: Verdict = field(default_factory=dict)

    def __call__(self, row: Row, index: int) -> bool:
        verdict = verdict_of(row)
        index = row.get(ROW_INDEX, index)
        if BAD in verdict:
            self.bad[index] = verdict[BAD]
            if self.is_stream:
                self.bad_rows.in_stream(self.bad, index, self.name)
            return False
        for kind, detail in verdict.items():
            detail = f"Row {index} of the {self.name} dataset {detail}" if kind in DROPS else detail
            self.details.setdefault(kind, detail)
            is_new = self.is_stream and index not in self.rows[kind]
            self.rows[kind][index] = f"{index}: {detail}" if kind == "turns" else str(index)
            count = len(self.rows[kind])
            if is_new and kind in DROPS:
                warn(f"Dropped a row ({count:,} so far). {detail}")
            elif is_new and (count <= 10 or count % 1000 == 0):
                note = NOTES[kind].format(detail)
                warn(
                    f"Row {self.rows[kind][index]} of the {self.name} dataset is among the rows ({count:,} so far) that {note}"
                )
        return verdict.keys().isdisjoint(DROPS)

    def refuse_all(self) -> None:
        reasons = [self.details[kind] for kind in DROPS if kind in self.details]
        count = sum(len(self.rows.get(kind, ())) for kind in DROPS)
        fault = "have nothing to train" if UNTRAINED in self.details else "are too long"
        if reasons:
            raise ValueError(f"No row of the {self.name} dataset is left: all {count:,} {fault}. {reasons[0]}")

    def announce(self, total: int) -> None:
        for kind, rows in self.rows.items():
            listed = ", ".join(islice(rows.values(), _LISTED))
            more = f" and {len(rows) - _LISTED:,} more" if len(rows) > _LISTED else ""
            share = f"{len(rows):,} of {total:,} rows of the {self.name} dataset (rows {listed}{more})"
            detail = self.details[kind]
            warn(f"Dropped {share}. {detail}" if kind in DROPS else f"{share} {NOTES[kind].format(detail)}")


def screened(
    judged: Dataset | IterableDataset, name: str, bad_rows: BadRows, may_be_empty: bool = False
) -> Dataset | IterableDataset:
    """Drop the rows that are too long or bad, and warn of every verdict. A stream is screened as it is read."""
    tally = _Tally(name, isinstance(judged, IterableDataset), bad_rows)
    if isinstance(judged, IterableDataset):
        result = judged.filter(tally, with_indices=True)
        if next(iter(result), None) is None:
            tally.refuse_all()
        return result.remove_columns(VERDICT)
    if VERDICT not in judged.column_names:
        return judged
    view = judged.select_columns([key for key in (VERDICT, ROW_INDEX) if key in judged.column_names])
    rows = (row for batch in view.with_format(None).iter(4096) for row in rows_of(batch))
    kept = [index for index, row in enumerate(rows) if row[VERDICT] is None or tally(row, index)]
    bad_rows(tally.bad, len(judged), name)
    if not kept and not may_be_empty:
        tally.refuse_all()
    tally.announce(len(judged))
    result = judged.select(kept) if len(kept) < len(judged) else judged
    return result.remove_columns(VERDICT)
