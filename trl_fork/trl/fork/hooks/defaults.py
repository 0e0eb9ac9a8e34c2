"""The defaults that depend on the model, or on the checkpoint that is resumed."""

from pathlib import Path

import torch
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from ..checkpoints.claim import start_of
from ..checkpoints.folder import RUN_FILE, OutputFolder, read_json
from ..checkpoints.record import OF_ROWS
from ..common.escaping import warn


_LORA_FACTOR = 10
_LORA_RATE = 1e-4  # a default from here up, as that of reward training, suits a LoRA too


def _has_default_rate(args: TrainingArguments) -> bool:
    """A rate that the user has given is another object than the field's default, even if the two are equal."""
    default = args.__dataclass_fields__["learning_rate"].default
    return args.learning_rate is default or args.learning_rate is vars(args).get("_trl_rate")


def set_default_rate(args: TrainingArguments, rate: float) -> None:
    if _has_default_rate(args):
        args.learning_rate = args._trl_rate = rate


def choose_rate(model: PreTrainedModel, args: TrainingArguments) -> None:
    """A LoRA learns next to nothing at the rate for full fine-tuning."""
    default = args.__dataclass_fields__["learning_rate"].default
    is_raised = is_peft_model(model) and model.active_peft_config.peft_type == "LORA" and default < _LORA_RATE
    set_default_rate(args, float(f"{_LORA_FACTOR * default:g}") if is_raised else default)
    if is_raised and _has_default_rate(args):
        warn(
            f"`learning_rate` is not set, so the LoRA trains at {args.learning_rate:g}: ten times that for all weights."
        )


def keep_adapter_in_float32(model: nn.Module) -> None:
    """Half precision rounds small updates away. PEFT casts a LoRA's input and output as needed."""
    for name, weight in model.named_parameters() if is_peft_model(model) else ():
        if ".lora_" in name and weight.dtype in (torch.bfloat16, torch.float16):
            weight.data = weight.data.float()


def read_rows_as_checkpoint_did(args: TrainingArguments) -> None:
    """An option that is not set takes the value that the resumed run had, which may be an earlier default."""
    start = start_of(args.resume_from_checkpoint, OutputFolder(Path(args.output_dir)), warns=False)
    settings = {} if start is None else read_json(start / RUN_FILE).get("settings", {})
    for name in OF_ROWS:
        if getattr(args, name, False) is None:
            setattr(args, name, settings.get(name))
