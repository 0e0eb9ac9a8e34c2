"""What a run was started with, and how that differs from the run that wrote a checkpoint."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from transformers import TrainingArguments

from trl.trainer.base_config import without_secrets

from ..common.escaping import warn
from ..common.isolation import local_part
from ..data.dataset import leaves, tables, undecoded
from ..data.example import digest


# Options that decide what is logged, saved or evaluated, where the run takes place, or how fast it is
_NO_EFFECT = re.compile(
    r"(^|_)(log|logging|eval|save|saving|hub|report|resume|dir|name|project|trackio|rank|tqdm|best|port|host|url|timeout"
    r"|check|checkpointing|findings|token|metrics|dataloader|proc|print|sharing|pass|cpu|debug|better|predict)(_|$)"
    r"|^do_|^generation_max_samples|num_total_batches|auto_find_batch_size"
)
_OF_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size")
# With another of these, some rows would be repeated or skipped, or the samples would be others
_OF_RUN = ("seed", "data_seed", "generation_kwargs", "stop_token", "stop_token_id", "num_generations")
OF_ROWS = ("max_length", "assistant_only_loss", "train_each_turn")
_OF_ADAPTER = ("lora_alpha", "lora_dropout", "use_rslora")
_SAMPLED_ROWS = 1000
_SAMPLED_WEIGHTS = 4096  # of each tensor
_TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "label")
_TEXT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "text", "label")


def _trained_columns(names: Collection[str]) -> list[str]:
    has_tokens = any(name.endswith("_ids") for name in names)
    return [name for name in (_TOKEN_COLUMNS if has_tokens else _TEXT_COLUMNS) if name in names]


def data_digest(dataset: object) -> str | None:
    """Return a hash of all of a dataset, without its media, or of the first row of a stream."""
    if isinstance(dataset, IterableDataset):
        row: dict[str, Any] = next(iter(undecoded(dataset)), {})
        return digest([row[name] for name in _trained_columns(row)]).hex()
    if not isinstance(dataset, Dataset):
        return None
    result = xxhash.xxh3_64()
    for table in tables(dataset, _trained_columns(dataset.column_names)):
        for _, array in leaves(table.combine_chunks()):
            is_tokens = pa.types.is_integer(array.type) and not array.null_count
            result.update(array.to_numpy().astype(np.int64).tobytes() if is_tokens else digest(array.to_pylist()))
    return result.hexdigest()


def sample_digest(dataset: object) -> str | None:
    """Return a hash of some rows, which is all that versions 1 and 2 of `run.json` have."""
    if not isinstance(dataset, Dataset):
        return None
    names = _trained_columns(dataset.column_names)
    rows = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS).astype(int)).tolist()
    values = dataset.select_columns(names).with_format("arrow")[rows].to_pydict() if names else {}
    return xxhash.xxh3_64_hexdigest(repr((len(dataset), values)).encode())


def weights_digest(model: torch.nn.Module) -> str:
    """Of a model with an adapter, only the layers under that count."""
    result = xxhash.xxh3_64()
    for name, param in model.named_parameters():
        tensor = local_part(param)
        if not tensor.is_meta and (
            not is_peft_model(model) or (name.endswith("base_layer.weight") and "token_adapter" not in name)
        ):
            result.update(tensor.flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy().tobytes())
    return result.hexdigest()


def settings_of(args: TrainingArguments, model: torch.nn.Module) -> dict[str, Any]:
    """The options that shape training, as far as JSON can hold them."""

    def is_plain(value: object) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return all(isinstance(item, str | int | float | None) for item in items)

    options = args.to_dict() | {"world_size": args.world_size}
    adapter = getattr(model, "active_peft_config", None)
    options |= {name: getattr(adapter, name) for name in _OF_ADAPTER if hasattr(adapter, name)}
    if hasattr(args, "predict_with_generate"):  # there it is for evaluation
        del options["generation_kwargs"]
    shaping = {name: value for name, value in options.items() if name in _OF_RUN or not _NO_EFFECT.search(name)}
    return {name: value for name, value in shaping.items() if is_plain(value)}


@dataclass
class RunRecord:
    """
    Args:
        data, all_data (`str`, *optional*):
            Hashes of some rows of the train dataset, and of all.
        reference (`dict[str, str]`):
            A hash of the reference model or of an adapter's base, under a key that says how its weights are held.
    """

    settings: dict[str, Any]
    data: str | None = None
    reference: dict[str, str] = field(default_factory=dict)
    all_data: str | None = None

    def changes(self, then: "RunRecord") -> dict[str, str]:
        return {
            name: f"`{name}` was {value} and is {self.settings[name]}"
            for name, value in without_secrets(then.settings).items()
            if self.settings.get(name, value) != value
        }

    def breaks(self, then: "RunRecord") -> list[str]:
        """What makes this another run than `then`."""
        changes = self.changes(then)
        found = [changes[name] for name in _OF_RUN if name in changes]
        old, new = (
            prod(settings[name] for name in _OF_BATCH) for settings in (self.settings | then.settings, self.settings)
        )
        if old != new:
            found.append(
                f"a step had {old} rows and has {new} ({', '.join(changes[name] for name in _OF_BATCH if name in changes)})"
            )
        hashes = (then.data, self.data) if then.all_data is None else (then.all_data, self.all_data)
        if None not in hashes and hashes[0] != hashes[1]:
            found += [
                "the train dataset has other rows or tokens",
                *(changes[name] for name in OF_ROWS if name in changes),
            ]
        if any(then.reference.get(form, own) != own for form, own in self.reference.items()):
            found.append(
                "it had another base or reference model, which is the one that is passed, and not a checkpoint"
            )
        return found

    def compare(self, then: "RunRecord", checkpoint: Path, goes_on_anyway: bool) -> None:
        """Refuse to resume as another run, and warn of any other change."""
        breaks = self.breaks(then)
        if breaks and not goes_on_anyway:
            raise ValueError(
                f"This is not the run that wrote {checkpoint}: {'; '.join(breaks)}. Restore that, or start a new run "
                "from the checkpoint, or set `resume_anyway`, with which some rows may be repeated or skipped."
            )
        changes = [text for name, text in self.changes(then).items() if name not in (*_OF_BATCH, *_OF_RUN, *OF_ROWS)]
        if breaks or changes:
            warn(f"From {checkpoint} on, the run differs: {'; '.join(breaks + changes)}.")
