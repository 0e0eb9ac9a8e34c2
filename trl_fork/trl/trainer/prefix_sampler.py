"""Shuffle a dataset so that the rows with a common prompt or image follow each other, and so meet in a batch."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from datasets import Dataset
from torch.utils.data import Sampler
from transformers import Trainer

from ..media import MEDIA_COLUMNS, undecoded


_COLUMNS = (
    "prompt_ids",
    "prompt",
    "messages",
    "chosen_ids",
    "rejected_ids",
    "chosen",
    "rejected",
    "labels",
    "input_ids",
)


def _prompt(row: Mapping[str, Any]) -> Any:
    for name in (*MEDIA_COLUMNS, "prompt_ids", "prompt"):
        if row.get(name):
            return row[name]
    if row.get("messages"):
        return row["messages"][:-1]
    for names in (("chosen", "rejected"), ("chosen_ids", "rejected_ids")):
        if all(row.get(name) for name in names):
            return os.path.commonprefix([json.dumps(row[name], default=repr) for name in names])
    if row.get("labels") and row.get("input_ids"):
        start = next((index for index, label in enumerate(row["labels"]) if label != -100), 0)
        return row["input_ids"][:start] or None
    return None


def _spelt(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else repr(value)


class PrefixSampler(Sampler[int]):
    """Gives each row once an epoch. The order depends on the seed and the epoch alone, so a run can be resumed."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self.seed, self.epoch, self.size = seed, 0, len(dataset)
        names = [name for name in (*MEDIA_COLUMNS, *_COLUMNS) if name in dataset.column_names]
        if "prompt" in names or "messages" in names:  # tokens are slow to read
            names = [name for name in names if not name.endswith("_ids") and name != "labels"]
        groups: dict[int | bytes, list[int]] = {}
        for index, row in enumerate(undecoded(dataset.select_columns(names)).with_format(None)):
            prompt = _prompt(row)
            key = index if prompt is None else xxhash.xxh3_128_digest(json.dumps(prompt, default=_spelt).encode())
            groups.setdefault(key, []).append(index)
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


class GroupingHooks(Trainer):
    """Adds `group_by_prefix` to a trainer."""

    def get_train_dataloader(self) -> Any:
        if not self.args.group_by_prefix:
            return super().get_train_dataloader()
        if not isinstance(self.train_dataset, Dataset) or getattr(self.args, "packing", False):
            raise ValueError(
                "`group_by_prefix` reorders the rows of a `Dataset`. It cannot take a stream, or `packing`."
            )
        if getattr(self.args, "train_sampling_strategy", "random") != "random":
            raise ValueError("`group_by_prefix` sets the order of the rows. Leave `train_sampling_strategy` unset.")
        return super().get_train_dataloader()

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if not self.args.group_by_prefix:
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return PrefixSampler(self.train_dataset, seed)
