"""Take a seeded sample of a source, in which each value of a column may get an equal share."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import chain, zip_longest

from datasets import Dataset

from ...common.escaping import warn
from ..layouts.storage import Data
from ..media.scanning import with_columns


# The column that holds each row's value of `stratify_by`, since reading may rename or consume the user's own
STRATUM = "trl_stratum"
_STREAM_BUFFER = 10_000


def with_strata(dataset: Data, column: str, name: str) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise ValueError(f"--stratify_by needs all of {name} at once. Leave out --dataset_streaming.")
    spellings = {other.casefold(): other for other in dataset.column_names}
    found = column if column in dataset.column_names else spellings.get(column.casefold())
    if found is None:
        raise ValueError(f"--stratify_by names `{column}`, but the columns of {name} are {dataset.column_names}.")
    values = dataset.with_format(None)[found][:]
    return with_columns(dataset, Dataset.from_dict({STRATUM: list(map(str, values))}))


def strata_of(dataset: Data) -> list[str] | None:
    has_strata = isinstance(dataset, Dataset) and STRATUM in dataset.column_names
    return dataset[STRATUM][:] if has_strata else None


def in_turns(strata: Iterable[Hashable], seed: int, spared: int = 0) -> list[int]:
    """
    Shuffle the indices of `strata` so that the values take turns. Any start of the result is then balanced.

    `spared` indices of each value are left out.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, stratum in enumerate(strata):
        groups.setdefault(stratum, []).append(index)
    generator = random.Random(seed)
    shuffled = [generator.sample(group, len(group) - spared) for group in groups.values()]
    generator.shuffle(shuffled)
    return [index for index in chain.from_iterable(zip_longest(*shuffled)) if index is not None]


def _drawn(dataset: Dataset, size: int, seed: int) -> list[int]:
    if (strata := strata_of(dataset)) is not None:
        return sorted(in_turns(strata, seed)[:size])
    return sorted(random.Random(seed).sample(range(len(dataset)), min(size, len(dataset))))


def _warn_of_small_strata(sample: Dataset, name: str) -> None:
    counts = Counter(strata_of(sample))
    largest = max(counts.values(), default=0)
    if small := [value for value, count in counts.items() if count < largest - 1]:
        warn(
            f"In {name}, {len(small):,} values of --stratify_by have too few rows for an equal share: "
            f"{small[0][:60]!r} gives {counts[small[0]]:,}, where others give {largest:,}. Lower --max_rows to even them."
        )


def sampled(dataset: Data, max_rows: int | None, skip_rows: int | None, seed: int, name: str) -> Data:
    """Return `max_rows` rows, in their order, of those that a sample of `skip_rows` would not take."""
    for option, size in (("max_rows", max_rows), ("skip_rows", skip_rows)):
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"`{option}` must be a whole number from 1 up, not {size!r}.")
    if max_rows is None and skip_rows is None:
        return dataset
    if not isinstance(dataset, Dataset):
        stream = dataset.shuffle(seed=seed, buffer_size=_STREAM_BUFFER)
        stream = stream if skip_rows is None else stream.skip(skip_rows)
        return stream if max_rows is None else stream.take(max_rows)
    if skip_rows is not None:
        if skip_rows >= len(dataset):
            raise ValueError(f"--skip_rows {skip_rows} leaves none of the {len(dataset):,} rows of {name}. Lower it.")
        skipped = set(_drawn(dataset, skip_rows, seed))
        dataset = dataset.select([index for index in range(len(dataset)) if index not in skipped])
    if max_rows is not None:
        dataset = dataset.select(_drawn(dataset, max_rows, seed))
        _warn_of_small_strata(dataset, name)
    return dataset
