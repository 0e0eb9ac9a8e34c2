"""Plan each batch where it is collated, so that a step does not have to copy it back from the device."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accelerate.utils import send_to_device

from .media import CannotPack


class PlannedBatch(dict[str, Any]):
    """A collator's batch on its way to the device, where it is a plain dictionary again."""

    plan: Any = None

    def to(self, device: Any, non_blocking: bool = False) -> dict[str, Any]:
        batch = send_to_device(dict(self), device, non_blocking)
        if self.plan is not None:
            self.plan.attach(batch)
        return batch


@dataclass
class PlanningCollator:
    collator: Callable[[list[Any]], Any]
    plan: Callable[[Mapping[str, Any]], Any]

    def __call__(self, rows: list[Any]) -> Any:
        batch = self.collator(rows)
        if not isinstance(batch, Mapping):
            return batch
        planned = PlannedBatch(batch)
        with suppress(CannotPack):  # the model's hook will say why
            planned.plan = self.plan(batch)
        return planned
