"""What becomes of rows that cannot be trained: one error for them all, or with `--skip_bad_rows` a record of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from transformers import TrainingArguments

from ..common.escaping import escape, json_line, listed, warn


MAX_BAD = 0.25  # the share of rows that may be skipped
_STREAM_START = 100  # rows of a stream, before which that share says little
PARTICULARS = re.compile(r"""\(.*\)|'.*'|".*"|\d+""")  # in which the messages of one cause differ


def refusal(causes: Mapping[int, str], total: int) -> ValueError:
    """One error for some rows, with a line for each cause. Each of `causes` names its row."""
    kinds: dict[str, list[int]] = {}
    for row, cause in causes.items():
        kinds.setdefault(PARTICULARS.sub("", cause), []).append(row)
    lines = [causes[first] + (f" Likewise {listed(others)}." if others else "") for first, *others in kinds.values()]
    if len(causes) <= MAX_BAD * total:
        lines = [*lines[:10], f"{len(causes):,} of {total:,} rows are bad. --skip_bad_rows trains on the rest."]
    return ValueError("\n".join(map(escape, lines[:11])))


@dataclass(frozen=True)
class BadRows:
    """Rows are refused unless it `skips` them. They are then recorded in the output `folder`, if there is one."""

    skips: bool = False
    folder: str | None = None

    @classmethod
    def of(cls, args: TrainingArguments) -> "BadRows":
        return cls(getattr(args, "skip_bad_rows", False), args.output_dir)

    @property
    def path(self) -> Path:
        return Path(self.folder or "", "skipped_rows.jsonl")

    def start_anew(self) -> None:
        if self.folder is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(b"")

    def record(self, records: list[dict[str, Any]], in_stream: bool = False) -> None:
        """Write skipped rows to the log file, each once, however many processes, workers and epochs meet it."""
        if not records:
            return
        if self.folder is None:
            return warn(f"Skipped {len(records):,} bad rows.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(".skipped_rows.lock")), self.path.open("a+b") as file:
            file.seek(0)
            known = set(file)
            new = [line for line in (json_line(record).encode() for record in records) if line not in known]
            file.writelines(new)
        if new or not in_stream:
            warn(f"Skipped {len(records):,} bad rows. {self.path} has the place and the cause of each.")

    def __call__(self, causes: Mapping[int, str], total: int, name: str) -> None:
        """Refuse or record the bad rows among `total` of the dataset `name`."""
        if causes and (not self.skips or len(causes) > MAX_BAD * total):
            raise refusal(causes, total)
        self.record([_record(row, cause, name) for row, cause in causes.items()])

    def in_stream(self, causes: Mapping[int, str], row: int, name: str) -> None:
        """Skip or refuse the bad `row` that a stream has just given. `causes` has all of its bad rows so far."""
        if not self.skips or len(causes) > MAX_BAD * max(max(causes) + 1, _STREAM_START):
            raise refusal(causes, max(causes) + 1)
        self.record([_record(row, causes[row], name)], in_stream=True)


def _record(row: int, cause: str, name: str) -> dict[str, Any]:
    return {"file": None, "line": None, "cause": cause, "dataset": name, "row": row}
