"""Have a trainer's dataloader plan the batches of a model that shares prefixes."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from ..prefix_sharing.loading import PlanningCollator
from ..prefix_sharing.planning import Packer
from ..prefix_sharing.support import packer_of


class SharingHooks(Trainer):
    def _planner(self, packer: Packer) -> Callable[..., Any]:
        return packer.plan_batch

    def get_train_dataloader(self) -> Any:
        collator: Any = self.data_collator
        if (packer := packer_of(self.model)) is not None:
            self.data_collator: Any = PlanningCollator(collator, self._planner(packer))
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collator
