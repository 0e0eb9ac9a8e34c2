"""Shuffle a dataset so that the rows with a common prompt or image follow each other, and so meet in a batch."""

from collections.abc import Iterator

import torch
from datasets import Dataset
from torch.utils.data import Sampler
from transformers import TrainingArguments

from ..data.example import TEXT_COLUMNS
from ..data.groups import group_of
from ..data.media.rows import MEDIA_COLUMNS
from ..data.media.scanning import undecoded


class PrefixSampler(Sampler[int]):
    """Gives each row once an epoch. The order depends on the seed and the epoch alone, so a run can be resumed."""

    def __init__(self, dataset: Dataset, text_field: str, seed: int) -> None:
        self.seed, self.epoch, self.size = seed, 0, len(dataset)
        names = [name for name in dataset.column_names if name in (*TEXT_COLUMNS, *MEDIA_COLUMNS, text_field)]
        rows = undecoded(dataset.select_columns(names or dataset.column_names)).with_format(None)
        groups: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            groups.setdefault(group_of(row, text_field), []).append(index)
        self.groups = list(groups.values())

    def __len__(self) -> int:
        return self.size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        for number in torch.randperm(len(self.groups), generator=generator).tolist():
            group = self.groups[number]
            yield from (group[place] for place in torch.randperm(len(group), generator=generator).tolist())


def refuse_ungroupable(dataset: object, args: TrainingArguments) -> None:
    if not isinstance(dataset, Dataset) or getattr(args, "packing", False):
        raise ValueError("`group_by_prefix` reorders the rows of a `Dataset`. It cannot take a stream, or `packing`.")
    if args.train_sampling_strategy != "random":
        raise ValueError("`group_by_prefix` sets the order of the rows. Leave `train_sampling_strategy` unset.")
