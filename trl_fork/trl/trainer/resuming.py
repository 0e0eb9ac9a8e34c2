"""Note in each checkpoint what the run was, and compare that with the run that resumes from it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate.logging import get_logger
from accelerate.utils import gather_object, is_peft_model
from datasets import Dataset
from transformers import Trainer

from .checkpoints import find_checkpoint


logger = get_logger(__name__)

_FILE = "run.json"
_SAMPLED_ROWS = 1000
_SAMPLED_WEIGHTS = 4096  # of each tensor
_TOKEN_COLUMNS = ("input_ids", "labels", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "label")
_TEXT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "text", "label")


def _data_digest(dataset: Any) -> str | None:
    """A stream has none, since it may not be readable twice."""
    if not isinstance(dataset, Dataset):
        return None
    has_tokens = any(name.endswith("_ids") for name in dataset.column_names)
    names = [name for name in (_TOKEN_COLUMNS if has_tokens else _TEXT_COLUMNS) if name in dataset.column_names]
    rows = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS).astype(int)).tolist()
    values = dataset.select_columns(names).with_format("arrow")[rows].to_pydict() if names else {}
    return xxhash.xxh3_64_hexdigest(repr((len(dataset), values)).encode())


def _weights_digest(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_64()
    for param in model.parameters():
        tensor = getattr(param, "ds_tensor", param).data
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if not tensor.is_meta:
            digest.update(tensor.flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy().tobytes())
    return digest.hexdigest()


class ResumeHooks(Trainer):
    _reference_digest: dict[str, str] | None = None

    def _digest_reference(self) -> dict[str, str]:
        """The key says how the weights are held, since only those that are held alike can be compared."""
        has_reference = hasattr(self, "ref_model") and getattr(self, "beta", 0) != 0 and not is_peft_model(self.model)
        if not has_reference or getattr(self.args, "sync_ref_model", False):
            return {}
        model = self.model if self.ref_model is None else self.ref_model
        shards = self.args.world_size if self.is_deepspeed_enabled or self.is_fsdp_enabled else 0
        form = f"{type(model).__name__} in {next(model.parameters()).dtype} and {shards} shards"
        return {form: gather_object([_weights_digest(model)])[0]}

    @cached_property
    def _data_digest(self) -> str | None:
        return _data_digest(self.train_dataset)

    def _settings(self) -> dict[str, Any]:
        names = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed")
        return {name: getattr(self.args, name) for name in names}

    def _compare_with(self, folder: Path) -> None:
        if not (folder / "scheduler.pt").exists() and not self.is_deepspeed_enabled:
            logger.warning(f"{folder} has only the model, so the optimizer and the learning rate start anew.")
        if not (folder / _FILE).exists():
            return
        state = json.loads((folder / "trainer_state.json").read_bytes())
        if self.args.eval_strategy == "epoch" and self.args.save_strategy == "steps" and state["epoch"] % 1 == 0:
            logger.warning(
                f"{folder} was written just before its epoch's evaluation, which this run skips. So dropout and sampling "
                'may differ from an unbroken run. To avoid that, use `save_strategy="epoch"` or `eval_strategy="steps"`.'
            )
        then = json.loads((folder / _FILE).read_bytes())
        if any(
            then["reference"].get(form, digest) != digest for form, digest in (self._reference_digest or {}).items()
        ):
            raise ValueError(
                f"The run that wrote {folder} had another reference model. The reference is the model that is passed, "
                "so pass the one that the run began with, and not a checkpoint or a folder that it has saved into. To "
                "train against this one, leave out `resume_from_checkpoint`."
            )
        now = self._settings()
        changes = [
            f"`{name}` was {value} and is {now[name]}"
            for name, value in then["settings"].items()
            if now[name] != value
        ]
        if None not in (then["data"], self._data_digest) and then["data"] != self._data_digest:
            changes.append("the train dataset has other rows or tokens")
        if changes:
            logger.warning(
                f"The run will not go on as the one that wrote {folder} would have: {'; '.join(changes)}. Some rows may "
                "be repeated or skipped. If that is not meant, restore the first run's data and options."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._reference_digest is None:
            self._reference_digest = self._digest_reference()
        self.__dict__.pop("_data_digest", None)
        if resume_from_checkpoint:
            resume_from_checkpoint = find_checkpoint(resume_from_checkpoint, self.args.output_dir)
            self._compare_with(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save and self._reference_digest is not None:
            run = {"version": 1, "settings": self._settings(), "data": self._data_digest}
            text = json.dumps(run | {"reference": self._reference_digest}, indent=2)
            Path(output_dir, _FILE).write_text(text + "\n", encoding="utf-8")
