"""Find the rows that would teach nothing, and say which they are."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from accelerate.utils import tqdm
from datasets import Dataset, IterableDataset

from .reading import warn


@dataclass
class Verdict:
    """
    Args:
        too_long (`str`, *optional*):
            Why the row is dropped, and the remedy. It continues the phrase "Row N of the dataset".
        notes (`list[str]`):
            What else is wrong with it. Each continues the phrase "N rows of the dataset".
    """

    too_long: str | None = None
    notes: list[str] = field(default_factory=list)


Judge = Callable[[Mapping[str, Any], int], Verdict]


def no_room(prompt_length: int, limit: int, media_length: int = 0) -> str:
    media = f" (about {media_length:,} from its images or videos)" if media_length else ""
    remedy = "lower the image size or the number of frames" if media_length else "shorten the prompts"
    return (
        f"has {prompt_length:,} prompt tokens{media}, so max_length={limit} leaves no completion. Raise `max_length`, "
        f"set it to `None`, or {remedy}."
    )


def _listed(rows: Iterable[int]) -> str:
    rows = list(rows)
    return ", ".join(map(str, rows[:20])) + (f" and {len(rows) - 20:,} more" if len(rows) > 20 else "")


class _Screen:
    def __init__(self, judge: Judge, name: str, is_stream: bool) -> None:
        self.judge, self.name, self.is_stream = judge, name, is_stream
        self.dropped: dict[int, None] = {}
        self.noted: dict[str, dict[int, None]] = {}
        self.example = ""

    def __call__(self, row: Mapping[str, Any], index: int) -> bool:
        verdict = self.judge(row, index)
        if verdict.too_long is not None:
            reason = f"Row {index} of the {self.name} dataset {verdict.too_long}"
            if self.is_stream and index not in self.dropped:
                warn(f"Dropped a row ({len(self.dropped) + 1:,} so far). {reason}")
            self.dropped[index] = None
            self.example = self.example or reason
            return False
        for note in verdict.notes:
            rows = self.noted.setdefault(note, {})
            count = len(rows) + 1
            if self.is_stream and index not in rows and (count <= 10 or count % 1000 == 0):
                warn(f"Row {index} of the {self.name} dataset is among the rows ({count:,} so far) that {note}")
            rows[index] = None
        return True


def screen(dataset: Dataset | IterableDataset, name: str, judge: Judge, view: Any = None, quiet: bool = False) -> Any:
    """
    Drop the rows that `judge` finds too long, and warn of them and of its notes. A stream is screened as it is read.

    Args:
        view ([`~datasets.Dataset`], *optional*):
            The same rows in a form that is quicker to read, for `judge`.
        quiet (`bool`):
            Whether to show no progress bar.
    """
    keeps = _Screen(judge, name, isinstance(dataset, IterableDataset))
    if isinstance(dataset, IterableDataset):
        screened = dataset.filter(keeps, with_indices=True)
        is_empty = next(iter(screened), None) is None
    else:
        rows = tqdm(dataset if view is None else view, desc=f"Checking {name} dataset", delay=2, disable=quiet)
        kept = [index for index, row in enumerate(rows) if keeps(row, index)]
        screened, is_empty = dataset.select(kept) if keeps.dropped else dataset, not kept
    count = len(keeps.dropped)
    if is_empty and count:
        raise ValueError(f"No row of the {name} dataset is left: all {count:,} are too long. {keeps.example}")
    if isinstance(dataset, Dataset):
        among = f"of {len(dataset):,} rows of the {name} dataset"
        if count:
            warn(f"Dropped {count:,} {among} (rows {_listed(keeps.dropped)}). {keeps.example}")
        for note, indices in keeps.noted.items():
            warn(f"{len(indices):,} {among} (rows {_listed(indices)}) {note}")
    return screened
