"""Keep a step's batches on the host too, where a model that shares prefixes plans them."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader
from transformers import Trainer

from ...prefix_sharing.host import moved
from ...prefix_sharing.planning import PIXELS
from ...prefix_sharing.support import sharing_of


def _plans_on_host(trainer: Trainer) -> bool:
    return sharing_of(trainer.model) is not None or bool(getattr(trainer.args, "max_tokens_per_pass", None))


class SharingHooks(Trainer):
    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard) and _plans_on_host(self):
            loader.device = None
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if _plans_on_host(self):
            # Under a budget, pixels go to the device with their pass
            staying = PIXELS if getattr(self.args, "max_tokens_per_pass", None) else ()
            epoch_iterator = (moved(batch, device, staying) for batch in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)
