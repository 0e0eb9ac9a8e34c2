"""Hold out some rows of each source for evaluation, with no prompt on both sides."""

import random
from collections import Counter

from datasets import Dataset

from ..example import prompt_key
from ..layouts.reader import Reader
from ..layouts.storage import Data
from ..media.scanning import undecoded
from .sampling import in_turns, strata_of


def _kept(dataset: Data, indices: list[int]) -> Data:
    if isinstance(dataset, Dataset):
        return dataset.select(indices)
    wanted = frozenset(indices)
    return dataset.filter(lambda _, index: index in wanted, with_indices=True)


def _candidates(keys: list[bytes], strata: list[str] | None, seed: int) -> list[bytes]:
    """The prompts in the order in which they are held out. One always stays to train on, of each stratum if any."""
    prompts = list(dict.fromkeys(keys))
    if strata is None:
        return random.Random(seed).sample(prompts, max(len(prompts) - 1, 0))
    stratum_of = dict(zip(keys, strata, strict=True))
    return [prompts[index] for index in in_turns(stratum_of.values(), seed, spared=1)]


def hold_out(sources: list[Data], size: float, seed: int, reader: Reader) -> list[tuple[Data, Data]]:
    """
    Return each source's rows to train on, and those held out. Either is `None` if there are none.

    `size` is a share of the rows or, from 1 up, a number, to which each source gives in proportion.
    """
    readings = (reader(undecoded(dataset)).dataset for dataset in sources)
    keys = [[prompt_key(row, reader.task, reader.text_field) for row in rows] for rows in readings]
    total = sum(map(len, keys))
    share = size if size < 1 else size / total
    held: set[bytes] = set()
    for dataset, own in zip(sources, keys, strict=True) if 0 < share and round(share * total) < total else ():
        groups = Counter(own)
        missing = max(round(share * len(own)), 1) - sum(key in held for key in own)
        for key in _candidates(own, strata_of(dataset), seed):
            if missing > 0 and key not in held:
                held.add(key)
                missing -= groups[key]
    if not held:
        raise ValueError(
            f"--test_split_size {size:g} cannot be held out of {total:,} rows with {len(set().union(*keys)):,} different "
            "prompts. Give a share between 0 and 1, or --dataset_eval_file."
        )
    result = []
    for dataset, own in zip(sources, keys, strict=True):
        train = [index for index, key in enumerate(own) if key not in held]
        test = [index for index, key in enumerate(own) if key in held]
        result.append((_kept(dataset, train) if train else None, _kept(dataset, test) if test else None))
    return result
