"""What a run was started with, and how that differs from the run that wrote a checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from datasets import Dataset
from torch.optim import Optimizer
from transformers import TrainingArguments

from trl.trainer.base_config import without_secrets

from ..common.isolation import local_part


# Options that decide what is logged, saved or evaluated, where the run takes place, or how fast it is
_NO_EFFECT = re.compile(
    r"(^|_)(log|logging|eval|save|saving|hub|report|resume|dir|name|project|trackio|rank|tqdm|best|port|host|url|timeout"
    r"|check|checkpointing|findings|token|metrics|dataloader|proc|print|sharing|pass|cpu|debug|better|predict)(_|$)"
    r"|^do_|^generation_(kwargs|max_samples)|num_total_batches|auto_find_batch_size"
)
_ORDER = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed")
_IN_OPTIMIZER_STATE = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args")
_OF_ADAPTER = ("lora_alpha", "lora_dropout", "use_rslora")
_SAMPLED_ROWS = 1000
_SAMPLED_WEIGHTS = 4096  # of each tensor
_TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "label")
_TEXT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "text", "label")


def data_digest(dataset: object) -> str | None:
    """
    Return a hash of some rows of a dataset.

    A stream has none, since it may not be readable twice.
    """
    if not isinstance(dataset, Dataset):
        return None
    has_tokens = any(name.endswith("_ids") for name in dataset.column_names)
    names = [name for name in (_TOKEN_COLUMNS if has_tokens else _TEXT_COLUMNS) if name in dataset.column_names]
    rows = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS).astype(int)).tolist()
    values = dataset.select_columns(names).with_format("arrow")[rows].to_pydict() if names else {}
    return xxhash.xxh3_64_hexdigest(repr((len(dataset), values)).encode())


def weights_digest(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_64()
    for param in model.parameters():
        tensor = local_part(param)
        if not tensor.is_meta:
            digest.update(tensor.flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def settings_of(args: TrainingArguments, model: torch.nn.Module) -> dict[str, Any]:
    """The options that shape training, as far as JSON can hold them."""

    def is_plain(value: object) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return all(isinstance(item, str | int | float | None) for item in items)

    options = args.to_dict() | {"world_size": args.world_size}
    adapter = getattr(model, "active_peft_config", None)
    options |= {name: getattr(adapter, name) for name in _OF_ADAPTER if hasattr(adapter, name)}
    return {name: value for name, value in options.items() if is_plain(value) and not _NO_EFFECT.search(name)}


@dataclass
class RunRecord:
    """
    Args:
        data (`str`, *optional*):
            A hash of the train dataset.
        reference (`dict[str, str]`):
            A hash of the reference model, under a key that says how its weights are held.
    """

    settings: dict[str, Any]
    data: str | None
    reference: dict[str, str]

    def refuse_other_reference(self, then: "RunRecord", checkpoint: Path) -> None:
        if any(then.reference.get(form, digest) != digest for form, digest in self.reference.items()):
            raise ValueError(
                f"The run that wrote {checkpoint} had another reference model. The reference is the model that is "
                "passed, so pass the one that the run began with, and not a checkpoint or a folder that it has saved "
                "into. To train against this one, leave out `resume_from_checkpoint`."
            )

    def differences(self, then: "RunRecord", checkpoint: Path) -> list[str]:
        """Return a warning for each kind of difference from the run that wrote `checkpoint`."""
        changes = {
            name: f"`{name}` was {value} and is {self.settings[name]}"
            for name, value in without_secrets(then.settings).items()
            if self.settings.get(name, value) != value
        }
        of_order = [changes.pop(name) for name in _ORDER if name in changes]
        if None not in (then.data, self.data) and then.data != self.data:
            of_order.append("the train dataset has other rows or tokens")
        ignored = [changes.pop(name) for name in _IN_OPTIMIZER_STATE if name in changes]
        warnings = {
            f"The run will not go on as the one that wrote {checkpoint} would have: {'; '.join(of_order)}. Some rows may "
            "be repeated or skipped. If that is not meant, restore the first run's data and options.": of_order,
            f"The optimizer keeps the settings of {checkpoint}, so this is ignored: {'; '.join(ignored)}. To apply it, "
            "start a new run with the checkpoint as its model.": ignored,
            f"From {checkpoint} on, the run has other settings: {'; '.join(changes.values())}.": changes,
        }
        return [warning for warning, found in warnings.items() if found]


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
