"""
Sample, skip and hold out rows, as slices of one order.

A row's place in that order follows from the seed and from its group, and not from its place in the source. So another
command, a later stage and an edited file all agree with an earlier run without being told.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from datasets import Dataset

from ...common.escaping import warn
from ...common.origins import ORIGIN
from ..dataset import Data, Row, undecoded
from ..groups import group_of
from ..layouts.reader import Reader
from ..verdicts import indices_of


@dataclass(frozen=True)
class Draw:
    """`test_size` is a share of the sample or, from 1 up, a number of rows."""

    seed: int = 42
    max_rows: int | None = None
    skip_rows: int | None = None
    test_size: float | None = None
    stratify_by: str | None = None

    def __post_init__(self) -> None:
        for option, size in (("max_rows", self.max_rows), ("skip_rows", self.skip_rows)):
            if size is not None and (type(size) is not int or size < 1):
                raise ValueError(f"`{option}` must be a whole number from 1 up, not {size!r}.")

    def __bool__(self) -> bool:
        return (self.max_rows, self.skip_rows, self.test_size) != (None, None, None)


@dataclass
class Lots:
    """The index, the group and the stratum of each row of the source `name`. A bad row has its lot too."""

    name: str
    draw: Draw
    reader: Reader
    indices: "array[int]" = field(default_factory=lambda: array("q"))
    groups: "array[int]" = field(default_factory=lambda: array("Q"))
    strata: "array[int]" = field(default_factory=lambda: array("I"))
    values: dict[str, int] = field(default_factory=dict)

    def group_of(self, row: Row) -> int:
        """`row` has the user's names for its columns."""
        columns = self.reader.columns or {}
        own = {name: value for name, value in row.items() if name not in (ORIGIN, *columns, *columns.values())}
        own |= {ours: row.get(theirs, row.get(ours)) for ours, theirs in self.reader.mapped.items()}
        return group_of(own, self.reader.text_field, self.draw.seed)

    def add(self, row: Row) -> None:
        self.indices.append(row[ORIGIN]["index"] if ORIGIN in row else len(self.indices))
        self.groups.append(self.group_of(row))
        if self.draw.stratify_by is None:
            return
        cells = {name.strip().casefold(): value for name, value in row.items()}
        column = self.draw.stratify_by.strip().casefold()
        if column not in cells and not self.values:
            raise ValueError(
                f"--stratify_by names `{column}`, but the columns of {self.name} are {[name for name in row if name != ORIGIN]}."
            )
        self.strata.append(self.values.setdefault(str(cells.get(column)).strip().casefold(), len(self.values)))

    def _order(self) -> np.ndarray:
        """The lots, with each group's together. Strata take turns, so that any slice is balanced."""
        groups = np.asarray(self.groups)
        order = np.argsort(groups, kind="stable")
        if not self.strata:
            return order
        strata = np.asarray(self.strata)[order]
        by_stratum = np.argsort(strata, kind="stable")
        ranks = np.empty(len(order), dtype=int)
        ranks[by_stratum] = np.arange(len(order)) - np.searchsorted(strata[by_stratum], strata[by_stratum])
        starts = np.searchsorted(groups[order], groups[order])
        return order[np.argsort(ranks[starts], kind="stable")]

    def sample(self) -> np.ndarray:
        """The lots that are taken, in the order of the draw."""
        skipped = self.draw.skip_rows or 0
        if skipped >= len(self.groups):
            raise ValueError(f"--skip_rows {skipped} leaves none of the {len(self.groups):,} rows of {self.name}.")
        sample = self._order()[skipped:][: self.draw.max_rows]
        if self.strata and self.draw.max_rows:
            counts = np.bincount(np.asarray(self.strata)[sample], minlength=len(self.values))
            if small := [value for value, at in self.values.items() if counts[at] < counts.max() - 1]:
                warn(
                    f"In {self.name}, {len(small):,} values of --stratify_by have too few rows for an equal share: "
                    f"{small[0][:60]!r} gives {counts[self.values[small[0]]]:,}, where others give {counts.max():,}."
                )
        return sample

    def held_groups(self, sample: np.ndarray, share: float) -> np.ndarray:
        """The first groups of `sample` that hold this share of it. One stays to train on, of each stratum if any."""
        groups = np.asarray(self.groups)
        strata = np.asarray(self.strata)[sample] if self.strata else np.zeros(len(sample))
        last = len(sample) - 1 - np.unique(strata[::-1], return_index=True)[1]
        # An earlier stage may have trained on the group that the skipped rows end in
        spared = np.concatenate([groups[sample[last]], groups[self._order()[: self.draw.skip_rows or 0][-1:]]])
        candidates = groups[sample][~np.isin(groups[sample], spared)]
        return np.unique(candidates[: max(round(share * len(sample)), 1)])


def _is_among(indices: frozenset[int], row: Row) -> bool:
    return row[ORIGIN]["index"] in indices


def chosen(dataset: Data, lots: Lots, taken: np.ndarray) -> Data:
    """The rows whose lots are `taken`, in the order that they have."""
    indices = np.asarray(lots.indices)[taken]
    if isinstance(dataset, Dataset):
        return dataset.select(np.flatnonzero(np.isin(indices_of(dataset), indices)), keep_in_memory=True)
    return dataset.filter(partial(_is_among, frozenset(indices.tolist())))


def _is_on_side(lots: Lots, is_held: Callable[[int], bool], side: bool, row: Row) -> bool:
    return is_held(lots.group_of(row)) == side


def sides_of_stream(stream: Data, lots: Lots) -> tuple[Data, Data | None]:
    """
    Return the rows to train on and those held out, of a stream that cannot be ordered since it may have no end.

    Counts are taken from its start, and a share by a threshold on the groups' hash.
    """
    draw, size = lots.draw, lots.draw.test_size
    if draw.stratify_by is not None:
        raise ValueError(f"--stratify_by needs all of {lots.name} at once. Leave out --dataset_streaming.")
    stream = undecoded(stream)
    stream = stream if draw.skip_rows is None else stream.skip(draw.skip_rows)
    stream = stream if draw.max_rows is None else stream.take(draw.max_rows)
    if size is None:
        return stream, None
    is_held: Callable[[int], bool]
    if size >= 1:
        test = stream.take(int(size))
        is_held = frozenset(map(lots.group_of, test)).__contains__
    elif draw.max_rows is None:
        raise ValueError(f"No share can be held out of the stream {lots.name}. Give a number of rows, or `max_rows`.")
    else:
        is_held = int(size * 2**64).__gt__
        test = stream.filter(partial(_is_on_side, lots, is_held, True))
    return stream.filter(partial(_is_on_side, lots, is_held, False)), test
