"""Have a trainer's dataloader plan the batches of a model that shares prefixes."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from ...prefix_sharing.loading import PlanningCollator
from ...prefix_sharing.planning import Packer
from ...prefix_sharing.support import packer_of


class SharingHooks(Trainer):
    def _planner(self, packer: Packer) -> Callable[..., Any]:
        return packer.plan_batch

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if (packer := packer_of(self.model)) is not None:
            inner = getattr(loader, "base_dataloader", loader)
            inner.collate_fn = PlanningCollator(inner.collate_fn, self._planner(packer))
        return loader
