"""Shuffle a dataset so that the rows with a common prompt or image follow each other, and so meet in a batch."""

from collections.abc import Iterator

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler

from ...media import MEDIA_COLUMNS, has_media, undecoded
from ...rows import Task
from ...rows.example import TEXT_COLUMNS, prompt_key
from ...rows.reading.reader import text_field_of
from .rows import RowHooks


class PrefixSampler(Sampler[int]):
    """Gives each row once an epoch. The order depends on the seed and the epoch alone, so a run can be resumed."""

    def __init__(self, dataset: Dataset, task: Task, text_field: str, seed: int) -> None:
        self.seed, self.epoch, self.size = seed, 0, len(dataset)
        names = [name for name in dataset.column_names if name in (*TEXT_COLUMNS, *MEDIA_COLUMNS, text_field)]
        rows = undecoded(dataset.select_columns(names or dataset.column_names)).with_format(None)
        groups: dict[bytes, list[int]] = {}
        for index, row in enumerate(rows):
            media = {name: row.get(name) for name in MEDIA_COLUMNS}
            shared = (
                media | {"prompt": "", "completion": "", "chosen": "", "rejected": ""} if has_media(media) else row
            )
            groups.setdefault(prompt_key(shared, task, text_field), []).append(index)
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


class GroupingHooks(RowHooks):
    """Adds `group_by_prefix` to a trainer."""

    def get_train_dataloader(self) -> DataLoader:
        if self._trl_rows is None or not self.args.group_by_prefix:
            return super().get_train_dataloader()
        if not isinstance(self.train_dataset, Dataset) or getattr(self.args, "packing", False):
            raise ValueError(
                "`group_by_prefix` reorders the rows of a `Dataset`. It cannot take a stream, or `packing`."
            )
        if getattr(self.args, "train_sampling_strategy", "random") != "random":
            raise ValueError("`group_by_prefix` sets the order of the rows. Leave `train_sampling_strategy` unset.")
        return super().get_train_dataloader()

    def _get_train_sampler(self, train_dataset: Dataset | None = None) -> Sampler[int] | None:
        if self._trl_rows is None or not self.args.group_by_prefix:
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return PrefixSampler(self.train_dataset, self._trl_rows.task, text_field_of(self.args), seed)
