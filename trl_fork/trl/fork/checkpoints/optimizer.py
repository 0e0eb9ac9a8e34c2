"""Give a restored optimizer the settings that the run has now."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import Trainer

from ..common.escaping import warn
from .folder import read_json


_SETTINGS = ("weight_decay", "betas", "eps")


@contextmanager
def restoring_optimizer(trainer: Trainer, checkpoint: str | None) -> Iterator[None]:
    """Loading puts back the checkpoint's settings. After `save_only_model` it would leave the schedule at its start."""
    groups = getattr(trainer.optimizer, "param_groups", ())
    settings = [{name: group[name] for name in _SETTINGS if name in group} for group in groups]
    yield
    if checkpoint is None or trainer.is_deepspeed_enabled:
        return
    for group, own in zip(trainer.optimizer.param_groups, settings, strict=False):
        group.update(own)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # within accelerate's
    if not Path(checkpoint, "scheduler.pt").exists() and hasattr(scheduler, "base_lrs"):
        warn(f"{checkpoint} has only the model, so the optimizer's state starts anew.")
        with warnings.catch_warnings(action="ignore"):  # of a scheduler that steps before its optimizer
            for _ in range(read_json(Path(checkpoint, "trainer_state.json"))["global_step"]):
                scheduler.step()


def change_rate(optimizer: Optimizer, scheduler: Any, old: float | None, new: float) -> bool:
    """
    Scale a restored optimizer and its schedule from the peak rate `old` to `new`. Return whether it now has `new`.

    `old` is `None` if the checkpoint does not record it.
    """
    peaks = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    scheduler = getattr(scheduler, "scheduler", scheduler)  # within accelerate's
    if old == new or (old not in peaks and new in peaks):
        return True
    if not old or old not in peaks or not hasattr(scheduler, "base_lrs"):
        return False

    def scaled(rate: float) -> float:
        return new if rate == old else rate * new / old

    for group in optimizer.param_groups:
        group["lr"], group["initial_lr"] = scaled(group["lr"]), scaled(group["initial_lr"])
    scheduler.base_lrs = list(map(scaled, scheduler.base_lrs))
    scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
    return True
