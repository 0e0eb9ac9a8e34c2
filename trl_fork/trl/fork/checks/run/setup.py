"""What the model, its weights and the config show of whether a run can learn."""

import inspect
from collections.abc import Iterable, Iterator

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers import TrainingArguments

from ...common.findings import Fault
from ...common.isolation import local_part


LEAST_MOVED = 0.05  # of a matrix in half precision
_TENSORS, _VALUES = 32, 4096


class WeightSample:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        held = [weight for weight in weights if weight.requires_grad and local_part(weight).numel()]
        # A norm's scale of about 1 may well be too coarse to move in half precision
        held = [weight for weight in held if len(getattr(weight, "ds_shape", weight.shape)) > 1] or held
        places = torch.linspace(0, len(held) - 1, min(len(held), _TENSORS)).round().int().tolist()
        self.weights = [held[place] for place in places]
        self.start = self._values()

    def _values(self) -> list[Tensor]:
        flat = [local_part(weight).flatten() for weight in self.weights]
        return [values[:: max(len(values) // _VALUES, 1) | 1].clone() for values in flat]

    @property
    def is_half(self) -> bool:
        return 2 * sum(values.element_size() == 2 for values in self.start) > len(self.start)

    def moved(self) -> list[float]:
        """For each tensor, the share of its values that have changed, in ascending order."""
        pairs = zip(self.start, self._values(), strict=True)
        return sorted(float((old != new).float().mean()) for old, new in pairs)

    def movable(self, step: float) -> float:
        """The share of the values for which a step of this size is more than half their spacing."""
        spacings = [values.float().abs() * torch.finfo(values.dtype).eps * 0.75 for values in self.start]
        return float((torch.cat([item.cpu() for item in spacings]) < 2 * step).float().mean())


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


def _rounded_updates(model: nn.Module, args: TrainingArguments) -> Iterator[Fault]:
    """Adam moves a weight by about the learning rate. An engine keeps float32 copies, and a `dtype` is a choice."""
    is_plain_adam = (
        args.optim.value.startswith("adamw") and "torch_4bit" not in args.optim and "torch_8bit" not in args.optim
    )
    is_chosen = (getattr(args, "model_init_kwargs", None) or {}).get("dtype") is not None
    if is_chosen or is_peft_model(model) or not is_plain_adam or not args.learning_rate:
        return
    weights = WeightSample(model.parameters())
    if weights.is_half and (share := weights.movable(args.learning_rate)) < LEAST_MOVED:
        yield Fault(
            "updates_rounded_away",
            f"A step of {args.learning_rate:g} can move {share:.1%} of them. Load the model with `dtype=torch.float32`, or "
            "pass its name (`bf16=True` still computes in bf16). Or use a LoRA, DeepSpeed or FSDP.",
        )


def setup_faults(model: nn.Module, args: TrainingArguments, has_own_optimizer: bool) -> list[Fault]:
    rounded = () if has_own_optimizer else _rounded_updates(model, args)
    return [*_unmatched_targets(model), *rounded, *_leaking_packs(model, args)]
