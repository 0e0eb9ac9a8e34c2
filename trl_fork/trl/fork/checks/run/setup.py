"""What the model and the config show before the first step."""

import inspect
from collections.abc import Iterator

from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from ..labels.codes import Fault


_LORA_RATE = 1e-4  # a default from here up, as that of reward training, suits a LoRA too


def _unmatched_targets(model: nn.Module) -> Iterator[Fault]:
    if not is_peft_model(model):
        return
    targets = vars(model).get("asked_targets") or getattr(model.active_peft_config, "target_modules", None)
    paths = [f".{path}" for path, _ in model.named_modules()]
    names = sorted(targets) if isinstance(targets, list | set | tuple) else []
    if unmatched := [name for name in names if not any(path.endswith(f".{name}") for path in paths)]:
        linear = (path for path, module in model.named_modules() if hasattr(module, "in_features"))
        known = dict.fromkeys(
            path.removesuffix(".base_layer").rpartition(".")[2] for path in linear if "lora_" not in path
        )
        yield Fault("target_unmatched", f"{unmatched} in `target_modules` match nothing. The model has {list(known)}.")


def _leaking_packs(model: nn.Module, args: TrainingArguments) -> Iterator[Fault]:
    is_packed = getattr(args, "packing", False) and args.packing_strategy != "wrapped"
    if not (is_packed or getattr(args, "padding_free", False)):
        return
    backbones = [module for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    if not any("position_ids" in inspect.signature(type(module).forward).parameters for module in backbones):
        cause = "The model takes no `position_ids`, which are what keeps them apart."
        yield Fault("packing_leaks", f"{cause} Turn `packing` and `padding_free` off.")


def _default_rate(model: PreTrainedModel, args: TrainingArguments, rate: float) -> Iterator[Fault]:
    default = args.__dataclass_fields__["learning_rate"].default
    has_lora = is_peft_model(model) and model.active_peft_config.peft_type == "LORA"
    if has_lora and rate == default < _LORA_RATE:
        rates = f"{10 * default:g} to {50 * default:g}"
        yield Fault(
            "rate_too_low",
            f"`learning_rate` is {default:g}. Give {rates}, and put the LoRA on every linear layer, with "
            '`target_modules="all-linear"` (--lora_target_modules all-linear).',
        )


def setup_faults(model: nn.Module, args: TrainingArguments, rate: float) -> list[Fault]:
    """`rate` is the learning rate of the optimizer, before any schedule."""
    return [*_unmatched_targets(model), *_default_rate(model, args, rate), *_leaking_packs(model, args)]
