"""Keep a step's batches on the host too, where a model that shares prefixes plans them."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from transformers import Trainer

from ...prefix_sharing.host import moved
from ...prefix_sharing.support import sharing_of


class SharingHooks(Trainer):
    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard) and sharing_of(self.model) is not None:
            loader.device = None
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if sharing_of(self.model) is not None:
            epoch_iterator = (moved(batch, device) for batch in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)
